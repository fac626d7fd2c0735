"""The public functions, one file a family. Each checks its arguments and emits primitives."""
