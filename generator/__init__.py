"""Turns cuDNN's headers into the Cython bindings: headers -> model -> rules and overrides -> rendered files."""
