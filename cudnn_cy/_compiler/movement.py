"""Copies and fills: by a fixed-function call where there is one, and otherwise by the generic kernel."""

from __future__ import annotations

from cudnn_cy._compiler import fixed, generic, places
from cudnn_cy._compiler.calls import Call, FixedCall
from cudnn_cy._compiler.places import INDEX_LIMIT, Place
from cudnn_cy._runtime import tensor_steps
from cudnn_cy._runtime.steps import FixedStep


def copy(source: Place, target: Place) -> Call:
    """The two have one shape and dtype, except that a host number takes the dtype of the target."""
    order = target.order
    sizes, (reading, writing) = places.collapse(target.shape, [source.strides, target.strides], order)
    forward = min([*reading, *writing], default=1) >= 0 and max(source.span, target.span) < INDEX_LIMIT
    if target.dtype in fixed.FLOATS and forward and target.descends(order):
        is_double = target.dtype == "float64"
        descriptors = [fixed.walked(target.dtype, sizes, writing)]
        step: type[FixedStep] = tensor_steps.Set
        function = ""
        if source.buffer.on_host:
            function, source = "cudnnSetTensor", source._replace(dtype="float64" if is_double else "float32")
        elif all(reading) and source.descends(source.order):
            function, step = "cudnnTransformTensor", tensor_steps.Transform
        elif len(sizes) <= 4 and source.descends(order):
            function, step = "cudnnAddTensor", tensor_steps.Spread
        if function:
            descriptors += [] if source.buffer.on_host else [fixed.walked(source.dtype, sizes, reading)]
            return FixedCall(
                reads=[source],
                writes=[target],
                function=function,
                step=step,
                operands=[target, source],
                descriptors=descriptors,
                is_double=is_double,
            )
    return generic.copy(source, target)
