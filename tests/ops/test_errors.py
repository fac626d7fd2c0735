"""An invalid call names the operation, the argument and the cause."""

import re

import pytest

import cudnn_cy as dnn


class Arrays:
    """`a(2, 3)` is a traced array of that shape."""

    def __init__(self):
        self.graph, self.count = dnn.Graph(), 0

    def __call__(self, *shape, dtype="float32"):
        self.count += 1
        return self.graph.input(f"x{self.count}", shape, dtype)


def conv(a, **arguments):
    return dnn.conv2d(a(1, 4, 5, 5), a(6, 4, 3, 3), **arguments)


VALUE_ERRORS = {
    "conv2d: the input must have 4 dimensions, or 3 unbatched": lambda a: dnn.conv2d(a(5, 5), a(1, 1, 3, 3)),
    "conv1d: the weight must have 3 dimensions": lambda a: dnn.conv1d(a(1, 1, 5), a(1, 1, 3, 3)),
    "takes 8 channels, but the input has 4": lambda a: conv(a, groups=2),
    "conv2d: groups=4 does not divide": lambda a: conv(a, groups=4),
    "conv2d: groups must be at least 1": lambda a: conv(a, groups=0),
    "conv2d: stride must be at least 1": lambda a: conv(a, stride=(1, 0)),
    "conv2d: dilation must be one integer, or one for each of 2": lambda a: conv(a, dilation=(1, 1, 1)),
    "conv2d: padding must not be negative": lambda a: conv(a, padding=-1),
    "conv2d: padding must be one integer": lambda a: conv(a, padding=((1, 1, 1), 1)),
    "conv2d: padding must be one of 'same', 'valid'": lambda a: conv(a, padding="full"),
    "conv2d: padding='same' needs a stride of 1": lambda a: conv(a, padding="same", stride=2),
    "conv2d: the kernel spans (7, 7)": lambda a: conv(a, dilation=3),
    "conv2d: bias must have shape (6,)": lambda a: conv(a, bias=a(4)),
    "conv2d: mode must be one of": lambda a: conv(a, mode="flip"),
    "a beta of 1.0 needs out": lambda a: conv(a, beta=1.0),
    "conv2d: out has shape (3,)": lambda a: conv(a, beta=1.0, out=a(3)),
    "output_padding (1,) must be smaller": lambda a: dnn.conv_transpose1d(a(1, 5), a(1, 1, 3), output_padding=1),
    "leaves an output of size (-1,)": lambda a: dnn.conv_transpose1d(a(1, 5), a(1, 1, 3), padding=4),
    "but the convolution gives (1, 1, 3)": lambda a: dnn.conv_backward_data((1, 1, 5), a(1, 1, 3), a(1, 1, 4)),
    "has 3 columns, but other of shape (4, 5) has 4 rows": lambda a: a(2, 3) @ a(4, 5),
    "matmul: both operands need a dimension": lambda a: a() @ a(3),
    "linear: bias of shape (3,) does not broadcast": lambda a: dnn.linear(a(2, 3), a(4, 3), a(3)),
    "remainder: the shapes (2,) and (3,) cannot be broadcast": lambda a: a(2) % a(3),
    "clamp: at least one of min and max": lambda a: dnn.clamp(a(2)),
    "gelu: approximate must be one of": lambda a: dnn.gelu(a(2), "erf"),
    "pow: integers cannot be raised to the negative power": lambda a: a(2, dtype="int32") ** -1,
    "sum: dim must be between -2 and 1, not 2": lambda a: a(2, 3).sum(2),
    "mean: dim names a dimension twice": lambda a: a(2, 3).mean((1, -1)),
    "amax: an axis to reduce has no elements": lambda a: a(0, 3).amax(0),
    "has 6 elements, which do not make shape (4, -1)": lambda a: a(2, 3).reshape(4, -1),
    "more than 8 dimensions": lambda a: a(*[1] * 8).unsqueeze(0),
    "permute: dims must name each dimension": lambda a: a(2, 3).permute(0),
    "cat: the shapes may differ only in dimension 0": lambda a: dnn.cat([a(2, 3), a(2, 4)]),
    "cannot be broadcast to (4, 3)": lambda a: a(2, 3).expand(4, 3),
    "split: the sizes (1, 1) do not divide up the 3": lambda a: a(3).split([1, 1]),
    "channels_last needs 3 or 4 or 5 dimensions": lambda a: a(2, 3).contiguous("channels_last"),
}
TYPE_ERRORS = {
    "conv1d: input is float16 but weight is float32": lambda a: dnn.conv1d(a(1, 5, dtype="float16"), a(1, 1, 3)),
    "conv2d: with float32 operands, bias must be float32": lambda a: conv(a, bias=a(6, dtype="float64")),
    "conv2d: stride takes integers": lambda a: conv(a, stride=1.5),
    "conv2d: alpha must be a number": lambda a: conv(a, alpha=a(1)),
    "conv2d: out_dtype: The dtype complex64": lambda a: conv(a, out_dtype="complex64"),
    "must be floating-point or int8, not int32": lambda a: a(2, dtype="int32") @ a(2, dtype="int32"),
    "linear: weight must be an array, not None": lambda a: dnn.linear(a(2), None),
    "add: other must be an array or a number, not 'one'": lambda a: dnn.add(a(2), "one"),
    "unsupported operand": lambda a: a(2) + None,
    "where: condition must be boolean": lambda a: dnn.where(a(2), 1, 0),
    "& takes booleans, not int32": lambda a: a(2, dtype="int32") & True,
    "sub: booleans cannot be subtracted": lambda a: a(2, dtype="bool") - a(2, dtype="bool"),
    "gelu: input must be of a floating-point dtype": lambda a: dnn.gelu(a(2, dtype="int8")),
    "mean: input or dtype must be floating-point": lambda a: a(2, dtype="int8").mean(),
    "arrays or lists of integers can index an array, not float": lambda a: a(3)[0.5],
}
INDEX_ERRORS = {
    "3 is out of range for dimension 1": lambda a: a(2, 3)[0, 3],
    "2 indices are too many": lambda a: a(3)[0, 0],
    "only one ellipsis": lambda a: a(3)[..., ...],
}
KINDS = {ValueError: VALUE_ERRORS, TypeError: TYPE_ERRORS, IndexError: INDEX_ERRORS}


@pytest.mark.parametrize(("kind", "message"), [(kind, message) for kind, calls in KINDS.items() for message in calls])
def test_message(kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        KINDS[kind][message](Arrays())
