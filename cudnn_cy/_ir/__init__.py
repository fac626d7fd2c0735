"""Graphs as plain data: values, and primitives with their shape and gradient rules. Nothing here knows cuDNN."""
