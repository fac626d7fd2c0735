"""Turns calls into programs, and finds the compiled steps of a call that was seen before."""

from cudnn_cy._tracing.floats import static
from cudnn_cy._tracing.operations import operation, passing_operation, view_operation
from cudnn_cy._tracing.trace import Traced, set_tensor_class, update

__all__ = ["Traced", "operation", "passing_operation", "set_tensor_class", "static", "update", "view_operation"]
