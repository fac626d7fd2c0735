"""Faults of products with an epilogue, and of the engines that compile at run time."""

from __future__ import annotations

import math
from collections.abc import Set
from typing import NamedTuple

from cudnn_cy import bindings as b
from cudnn_cy._compiler.cudnn.descriptions import Description, Operations
from cudnn_cy._compiler.cudnn.faults.record import Fault, Operand, Reproducer
from cudnn_cy._ir.graph import Node


class Offer(NamedTuple):
    """An engine that cuDNN offers for a graph."""

    graph: Operations
    notes: Set[b.BackendNumericalNote]
    is_compiled: bool  # at run time
    needs_compiling: bool  # the epilogue is none of the precompiled patterns

    @property
    def geometry(self) -> Description | None:
        """Of a convolution, if the engine compiles at run time."""
        found: Description | None = self.graph[0].get("conv_desc")
        return found if self.is_compiled else None

    @property
    def is_transposed(self) -> bool:
        return self.graph[0].kind.endswith("BackwardData")

    @property
    def has_tensor_cores(self) -> bool:
        return b.BackendNumericalNote.TENSOR_CORE in self.notes


def _has_channels_last(tensor: Description) -> bool:
    """The stride of a last axis of size 1 counts too: for one pixel, the engines take it for that of the batch."""
    strides = tensor.get("strides")
    return bool(strides[1] == 1 and strides[-1] == tensor.get("dimensions")[1])


def _reads_an_image(graph: Operations) -> bool:
    """Whether the epilogue has an operand in memory that differs from pixel to pixel."""
    known = set(graph[0].tensors.values())
    for operation in graph[1:]:
        known.add(operation.get("ydesc") or operation.get("dxdesc"))
        for tensor in set(operation.tensors.values()) - known:
            batch, _, *image = tensor.get("dimensions")
            if max(batch, *image) > 1:
                return True
    return False


def _is_irregular_transpose(node: Node) -> bool:
    """It has an odd count of channels on one side, or a stride together with a dilation."""
    if node.name != "conv_backward_data":
        return False
    geometry, (filters, channels, *_) = node.params["geometry"], node.inputs[1].shape
    return bool(filters % 2 or channels % 2 or 1 not in (max(geometry.stride), max(geometry.dilation)))


def _is_odd_broadcast(product: Node, shape: tuple[int, ...]) -> bool:
    """Anything but a number, a whole array, or a vector along the channels, rows or columns."""
    y = product.output
    varying = [axis - y.ndim for axis, size in enumerate(shape) if size != 1]
    return shape != y.shape and varying not in ([[], [-2], [-1]] if product.name == "matmul" else [[], [1 - y.ndim]])


_IMAGE, _FILTERS, _BIAS = Operand((2, 16, 8, 8)), Operand((16, 16, 3, 3), scale=0.1), Operand((16,))
_MATRICES = [Operand((64, 64)), Operand((64, 64), scale=0.125)]
_BYTES = [Operand((2, 16, 5, 5), "float8_e4m3fn"), Operand((16, 16, 3, 3), "float8_e4m3fn")]
_PRECOMPILED, _APART = "takes a precompiled engine", "leaves that work to a generated kernel"

# The conditions of these take an Offer, and the engine is passed over.

LOOSE_MATCH = Fault(
    "loose match",
    "precompiled engines match an epilogue loosely: one takes a leaky ReLU for a ReLU",
    "gives them only a scale, a skip, a bias and a ReLU",
    Reproducer(lambda f, x, w: f.leaky_relu(x @ w, 0.25), _MATRICES),
    condition=lambda offer: offer.needs_compiling and not offer.is_compiled,
)
FATAL_SELECTION = Fault(
    "fatal selection",
    "the engine for a product with a vector ends the process while it writes a selection into its kernel",
    "takes the engine for matrices",
    Reproducer(lambda f, x, w: f.clamp(f.linear(x, w), -1, 1), [Operand((1, 64)), Operand((32, 64), scale=0.125)]),
    condition=lambda offer: (
        offer.is_compiled
        and offer.graph[0].kind == "OperationMatmul"
        and not offer.has_tensor_cores
        and any(operation.get("tdesc") for operation in offer.graph)
    ),
    source="9.29, without a GPU",
    is_switchable=False,
)
UNFLIPPED_FILTER = Fault(
    "unflipped filter",
    'runtime engines ignore mode="convolution" in fp8',
    _PRECOMPILED,
    Reproducer(lambda f, x, w: f.abs(f.conv2d(x, w, mode="convolution")), _BYTES),
    condition=lambda offer: offer.geometry and offer.geometry.get("conv_mode") == b.ConvolutionMode.CONVOLUTION,
)
UNEVEN_TRANSPOSED_PADDING = Fault(
    "uneven padding of a transposed convolution",
    "a runtime engine for transposed convolutions of one channel ignores uneven padding",
    _PRECOMPILED,
    Reproducer(
        lambda f, x, w: f.conv_transpose2d(x, w, padding=((1, 0), (1, 0))),
        [Operand((3, 1, 4, 4)), Operand((1, 1, 3, 3))],
    ),
    condition=lambda offer: (
        offer.geometry
        and offer.is_transposed
        and offer.geometry.get("pre_paddings") != offer.geometry.get("post_paddings")
    ),
)
CHANNELS_FIRST = Fault(
    "channels first",
    "runtime engines accept some operands with the channels first, and read them as channels last",
    _PRECOMPILED,
    Reproducer(
        lambda f, x, w: f.sigmoid(f.conv2d(x, w)),
        [Operand((2, 8, 3, 3), channels_last=False), Operand((16, 8, 3, 3), channels_last=False, scale=0.2)],
    ),
    condition=lambda offer: (
        offer.geometry
        and (len(offer.graph) > 1 or offer.has_tensor_cores)
        and not all(map(_has_channels_last, offer.graph[0].tensors.values()))
    ),
)
PIXEL_OFF = Fault(
    "one pixel off",
    "the runtime engine without tensor cores reads an operand of the epilogue one pixel off",
    "gives it no transposed convolution, and no operand but numbers and those per channel",
    Reproducer(
        lambda f, x, w, y: f.conv2d(x, w, padding=1) * y,
        [Operand(shape, "float32") for shape in ((2, 16, 5, 4), (8, 16, 3, 3), (2, 8, 5, 4))],
    ),
    condition=lambda offer: (
        offer.geometry
        and len(offer.graph) > 1
        and not offer.has_tensor_cores
        and (offer.is_transposed or _reads_an_image(offer.graph))
    ),
)
OF_ENGINES = (LOOSE_MATCH, FATAL_SELECTION, UNFLIPPED_FILTER, UNEVEN_TRANSPOSED_PADDING, CHANNELS_FIRST, PIXEL_OFF)

# The conditions of these take a product's node, and it gets no compiled epilogue.

HANGING_GRADIENT = Fault(
    "hanging gradient",
    "an engine can hang if pointwise work follows the gradient of a filter",
    _APART,
    Reproducer(lambda f, x, dy: f.conv_backward_filter(x, (16, 16, 3, 3), dy, padding=1) * 0.5, [_IMAGE, _IMAGE]),
    condition=lambda node: node.name == "conv_backward_filter",
    is_switchable=False,
)
IRREGULAR_TRANSPOSE = Fault(
    "irregular transposed convolution",
    "the only engine that fuses after a transposed convolution of odd channels, or of a stride with a dilation, "
    "misreads its operands",
    _APART,
    Reproducer(
        lambda f, x, w, y: f.conv_transpose2d(x, w, padding=1) * 0.5 + y,
        [Operand(shape) for shape in ((2, 3, 4, 4), (3, 6, 3, 3), (2, 6, 4, 4))],
    ),
    condition=_is_irregular_transpose,
)
GROUPED_EPILOGUE = Fault(
    "epilogue of a grouped convolution",
    "an operand after a grouped convolution can be misread",
    _APART,
    Reproducer(
        lambda f, x, w, y: f.conv2d(x, w, padding=1, groups=2) * y, [_IMAGE, Operand((16, 8, 3, 3), scale=0.1), _IMAGE]
    ),
    condition=lambda node: node.name != "matmul" and node.params["geometry"].groups > 1,
)
OF_PRODUCTS = (HANGING_GRADIENT, IRREGULAR_TRANSPOSE, GROUPED_EPILOGUE)

# These change how an epilogue is described.

ODD_BROADCAST = Fault(
    "odd broadcast",
    "runtime engines misread most broadcasts that they accept, some from misaligned addresses",
    "fuses only numbers, whole arrays, and vectors along the channels, rows or columns",
    Reproducer(lambda f, x, w, y: f.conv2d(x, w, padding=1) * y, [_IMAGE, _FILTERS, Operand((1, 16, 8, 1))]),
    condition=_is_odd_broadcast,
    is_switchable=False,
)
DROPPED_NAN = Fault(
    "dropped NaN",
    "the modes MAX and MIN drop a NaN",
    "composes them of a comparison and a selection",
    Reproducer(lambda f, x, w: f.clamp(f.conv2d(x, w), max=1), [_IMAGE._replace(value=math.nan), _FILTERS]),
)
STEEP_LEAKY_RELU = Fault(
    "steep leaky ReLU",
    "the leaky ReLU is max(x, slope * x), which is wrong for a slope above 1",
    "composes it of a comparison and a selection",
    Reproducer(lambda f, x, w: f.leaky_relu(f.conv2d(x, w), 3.0), [_IMAGE, _FILTERS]),
)
UNSATURATED_FLOAT8 = Fault(
    "unsaturated fp8",
    "casts to fp8 do not saturate",
    "limits the value first",
    Reproducer(lambda f, x, w: f.cast(f.conv2d(x, w) * 512, "float8_e4m3fn"), _BYTES),
)
DROPPED_CAST = Fault(
    "dropped cast",
    "a cast that reads the product, or converts nothing, can give zeros or NaN",
    "multiplies by one instead",
    Reproducer(lambda f, x, w: f.sigmoid(f.cast(f.cast(x @ w, "bfloat16") * 2, "float32")), _MATRICES, 2e-2),
    condition=lambda reads_product, converts: reads_product or not converts,
)
SINGLE_PIXELS = Fault(
    "single pixels",
    "after a convolution of single pixels, as in squeeze-and-excitation, runtime engines write only the first sample",
    "gives the axes of size 1 the strides of channels last",
    Reproducer(
        lambda f, w, dy: f.sigmoid(f.conv_backward_data((3, 32, 1, 1), w, dy)),
        [Operand((8, 32, 1, 1), channels_last=False), Operand((3, 8, 1, 1), channels_last=False)],
    ),
    condition=lambda node: all(max(x.shape[2:]) == 1 for x in (*node.inputs, node.output)),
)
FAILED_LAUNCH = Fault(
    "failed launch",
    "the matmul engines accept more than 65535 matrices, or a million columns, and then fail to launch",
    "runs such a product on cuBLASLt",
    Reproducer(lambda f, x, w: f.sigmoid(x @ w), [Operand((70_000, 8, 8), channels_last=False)] * 2),
    condition=lambda matrices, columns: matrices > 65535 or columns > 16 * 65535,
)
TWO_ROLES = Fault(
    "two roles",
    "an engine loses an operand if one tensor has two roles, such as input and skip",
    "describes that memory once for each role",
    Reproducer(lambda f, x, w, bias: f.relu(f.conv2d(x, w, bias, padding=1) + x), [_IMAGE, _FILTERS, _BIAS]),
    is_switchable=False,
)
TWO_RESULTS = Fault(
    "two results",
    "a product with two results can fail to launch, leave one unwritten, or end the process in the heuristics",
    "fuses only a chain with one result",
    Reproducer(
        lambda f, x, w, bias: [y := f.conv2d(x, w, bias, padding=1), f.relu(y)],
        [Operand(shape, "float32") for shape in ((4, 64, 28, 28), (128, 64, 3, 3), (128,))],
    ),
    is_switchable=False,
)
