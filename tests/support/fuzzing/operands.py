"""Arguments for the fixed-function calls, which take each tensor as a descriptor followed by its memory."""

from typing import Any, NamedTuple

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._api.array import asarray

DATA_TYPES = {"float16": b.DataType.HALF, "float32": b.DataType.FLOAT, "float64": b.DataType.DOUBLE}
FLOATS = list(DATA_TYPES)


class Operand(NamedTuple):
    """Unpacks into a call: `b.scale_tensor(handle, *x, 2.0)`."""

    desc: Any
    data: Any

    def numpy(self):
        return self.data.numpy()


def accumulator(dtype):
    """The type in which cuDNN computes, and keeps the statistics of, tensors of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def describe(array):
    desc = b.TensorDescriptor()
    strides = [stride // array.itemsize for stride in array.strides]
    b.set_tensor_nd_descriptor(desc, DATA_TYPES[array.dtype.name], array.shape, strides)
    return desc


def tensor(array):
    return Operand(describe(array), asarray(array))


def filters(array):
    desc = b.FilterDescriptor()
    layout = b.TensorFormat.NCHW if array.flags.c_contiguous else b.TensorFormat.NHWC
    b.set_filter_nd_descriptor(desc, DATA_TYPES[array.dtype.name], layout, array.shape)
    return Operand(desc, asarray(array))


def nans(like, shape=None):
    """What an output starts as, so that an element left unwritten, or read although beta is 0, shows."""
    return np.full_like(like, np.nan, shape=shape)


def scratch(size):
    """Device memory and its size, in the order most calls take them."""
    return (asarray(np.zeros(size, np.uint8)) if size else None), size


def int32s(values):
    return asarray(np.array(values, np.int32))


def activation(mode, coefficient=0.0):
    desc = b.ActivationDescriptor()
    b.set_activation_descriptor(desc, mode, b.NanPropagation.PROPAGATE_NAN, coefficient)
    return desc


def dropout(handle, probability, seed=1):
    """A dropout descriptor that holds the only reference to its generator's state."""
    desc = b.DropoutDescriptor()
    b.set_dropout_descriptor(desc, handle, probability, *scratch(b.dropout_get_states_size(handle)), seed)
    return desc
