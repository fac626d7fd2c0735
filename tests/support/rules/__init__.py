"""The interpreter's rules for the larger primitives."""
