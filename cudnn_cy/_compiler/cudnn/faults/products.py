"""Faults of the precompiled engines for convolutions and matmuls."""

from __future__ import annotations

import math
from typing import Any

from cudnn_cy._compiler.cudnn.faults.record import Fault, Operand, Reproducer
from cudnn_cy._ir.graph import Node

_HOPPER: dict[str, Any] = {"cudnn": "9.19", "gpus": ("9.0",)}  # an engine's number holds only where it was seen
_IMAGE, _FILTERS, _BIAS = Operand((2, 16, 8, 8)), Operand((16, 16, 3, 3), scale=0.1), Operand((16,))
_PASSED_OVER = "takes the next engine"
_REPAIRED = "computes the results that are NaN anew"


def _filter_gradient(dtype: str, size: int, groups: int, tolerance: float, channels_last: bool = True) -> Reproducer:
    shape, how = (16, 16 // groups, size, size), {"padding": size // 2, "groups": groups}
    operands = [Operand((64, 16, 32, 32), dtype, channels_last)] * 2
    return Reproducer(lambda f, x, dy: f.conv_backward_filter(x, shape, dy, **how), operands, tolerance)


def _spoiled(f: Any, x: Any) -> Any:
    """With a NaN for about one element in a thousand."""
    return f.where(x > 3.1, math.nan, x)


def _is_depthwise(convolution: Node) -> bool:
    """Of a convolution or its data gradient. Their engines add no zeros, unless they run on tensor cores."""
    return convolution.inputs[1].shape[:2] == (convolution.params["geometry"].groups, 1)


def _may_miss(node: Node) -> bool:
    """Whether some tap of a data gradient meets no element of the cotangent, at some pixel."""
    shape, filters = node.output.shape, node.inputs[1].shape
    axes = zip(shape[2:], node.params["geometry"].reached(shape, filters), strict=True)
    return any(len(positions) < size for size, taps in axes for positions in taps)


LOST_INFINITY = Fault(
    "lost infinity",
    "it turns -inf into 0",
    _PASSED_OVER,
    Reproducer(
        lambda f, x, w: f.conv2d(x, w), [Operand((2, 4, 8, 8), value=-math.inf), Operand((16, 4, 3, 3), value=1)]
    ),
    **_HOPPER,
    erratum={"operations": "conv", "unless": ["add", "relu"], "engines": 47, "dtypes": ["float16", "float32"]},
)
# A convolution with a bias numbers its engines apart from a lone one, and a linear layer may run as one.
LOST_INFINITY_WITH_BIAS = Fault(
    "lost infinity with a bias",
    "with no activation it turns -inf into 0",
    _PASSED_OVER,
    Reproducer(
        lambda f, x, w, bias: f.conv2d(x, w, bias),
        [Operand((2, 4, 8, 8), value=-math.inf), Operand((16, 4, 3, 3), value=1), _BIAS],
    ),
    **_HOPPER,
    erratum={"operations": ["conv", "matmul"], "beside": "add", "unless": "relu", "engines": 32, "dtypes": "float16"},
)
LOST_NAN = Fault(
    "lost NaN",
    "it turns NaN into the activation's lower limit",
    _PASSED_OVER,
    Reproducer(
        lambda f, x, w, bias: f.relu(f.conv2d(x, w, bias)),
        [Operand((2, 64, 8, 8), value=math.nan), Operand((16, 64, 1, 1)), _BIAS],
    ),
    **_HOPPER,
    erratum={"operations": ["conv", "matmul"], "beside": ["add", "relu"], "engines": 14},
)
LOST_NAN_OF_FEW_CHANNELS = Fault(
    "lost NaN of few channels",
    "its ReLU turns NaN into 0",
    _PASSED_OVER,
    Reproducer(lambda f, x, w: f.relu(f.conv2d(x, w)), [Operand((2, 4, 8, 2), value=math.nan), Operand((40, 4, 1, 1))]),
    **_HOPPER,
    erratum={"operations": "conv", "beside": "relu", "engines": 39, "dtypes": ["float16", "bfloat16"]},
)
MIXED_GROUPS = Fault(
    "mixed groups",
    "groups may share a tile of the tensor cores, so a NaN in one reaches the others",
    _REPAIRED,
    Reproducer(
        lambda f, x, w: f.conv2d(_spoiled(f, x), w, padding=1, groups=16),
        [Operand((4, 64, 14, 14)), Operand((64, 4, 3, 3), scale=0.2)],
    ),
    # Few depthwise convolutions get tensor cores, mostly dilated ones. Only their engine shows it.
    condition=lambda node, has_tensor_cores=False: (
        node.params["geometry"].groups > 1 and (has_tensor_cores or not _is_depthwise(node))
    ),
)
ZERO_TAPS = Fault(
    "zero taps",
    "for a data gradient with a stride it pads the filters with zeros, so a NaN reaches further than its window",
    _REPAIRED,
    Reproducer(
        lambda f, w, dy: f.conv_backward_data((4, 4, 28, 28), w, _spoiled(f, dy), 2),
        [Operand((8, 4, 7, 7), scale=0.1), Operand((4, 8, 11, 11))],
    ),
    condition=lambda node: node.name != "conv" and max(node.params["geometry"].stride) > 1 and not _is_depthwise(node),
)
MISSED_TAPS = Fault(
    "missed taps",
    "a data gradient multiplies a weight by zero where its tap meets no element, so a NaN spoils its whole channel",
    _REPAIRED,
    Reproducer(
        lambda f, x, w: f.conv_transpose2d(x, _spoiled(f, w)), [Operand((2, 32, 6, 6)), Operand((32, 16, 3, 3))]
    ),
    condition=lambda node: node.name == "conv_backward_data" and node.inputs[1].dtype != "int8" and _may_miss(node),
    source="pytorch/pytorch#165744",
)
ZERO_COTANGENTS = Fault(
    "zero cotangents",
    "the runtime engines for a filter's gradient pad the cotangent with zeros, so a NaN in the input reaches more taps",
    _REPAIRED,
    Reproducer(
        lambda f, x, dy: f.conv_backward_filter(_spoiled(f, x), (96, 1, 7, 7), dy, groups=96),
        [Operand((2, 96, 14, 14)), Operand((2, 96, 8, 8))],
    ),
    condition=lambda call: call.operations == ("conv_backward_filter",) and call.is_compiled,
)
SPREADING_TILES = Fault(
    "spreading tiles",
    "it spreads a NaN over a tile of results, and may turn it into an infinity",
    _PASSED_OVER,
    Reproducer(
        lambda f, x, w: f.conv2d(_spoiled(f, x), w),
        [Operand((1, 24, 17, 17), channels_last=False), Operand((24, 24, 3, 3), channels_last=False, scale=0.1)],
    ),
    **_HOPPER,
    erratum={"operations": "conv", "unless": ["add", "relu"], "engines": 6},
)
SPREADING_GRADIENT_TILES = Fault(
    "spreading tiles of a data gradient",
    "it spreads a NaN over a tile of results, or loses an infinity",
    _PASSED_OVER,
    Reproducer(
        lambda f, w, dy: f.conv_backward_data((4, 24, 17, 17), w, _spoiled(f, dy)),
        [Operand(shape, "float32", channels_last=False) for shape in ((16, 24, 5, 5), (4, 16, 13, 13))],
    ),
    **_HOPPER,
    erratum={"operations": "conv_backward_data", "engines": 7},
)
APPROXIMATE_GELU = Fault(
    "approximate GELU",
    "it computes GELU's tanh approximation in its place, through cuBLASLt",
    _PASSED_OVER,
    Reproducer(lambda f, x, w: f.gelu(x @ w), [Operand((64, 64), value=-3), Operand((64, 64), value=1 / 64)], 2e-3),
    **_HOPPER,
    erratum={"operations": "matmul", "beside": "gelu", "engines": 0},
)
ROUGH_WINOGRAD = Fault(
    "rough Winograd",
    "its Winograd tiles lose digits, up to 2e-3 of the largest element, with no note that says so",
    _PASSED_OVER,
    _filter_gradient("float32", 5, 1, 2e-5, channels_last=False),
    **_HOPPER,
    erratum={"operations": "conv_backward_filter", "engines": 17},
)
FLOAT16_SUMS = Fault(
    "float16 sums",
    "it rounds partial sums to float16",
    _PASSED_OVER,
    _filter_gradient("float16", 3, 16, 1e-3),
    **_HOPPER,
    erratum={"operations": "conv_backward_filter", "engines": 61, "dtypes": "float16"},
)
BFLOAT16_SUMS = Fault(
    "bfloat16 sums",
    "it rounds partial sums to bfloat16",
    _PASSED_OVER,
    _filter_gradient("bfloat16", 3, 16, 5e-3),
    **_HOPPER,
    erratum={"operations": "conv_backward_filter", "engines": 47, "dtypes": "bfloat16"},
)
LARGE_VOLUMES = Fault(
    "large volumes",
    "cuDNN 9.8 to 9.14 get 3-D convolutions of 2 GiB or more wrong in half types",
    "runs them in float32",
    # Far smaller than the fault needs: tests/test_releases.py has the full size.
    Reproducer(lambda f, x, w: f.conv3d(x, w), [Operand((1, 16, 4, 9, 9)), Operand((16, 16, 1, 3, 3), scale=0.1)]),
    cudnn="9.8..9.14",
    erratum={
        "operations": ["conv", "conv_backward_data", "conv_backward_filter"],
        "dtypes": ["float16", "bfloat16"],
        "shapes": "*, *, *, *, *",
        "elements": "1073741824..",
    },
    source="pytorch/pytorch#163539; 9.14 on an H100",
)
UNSTEADY = Fault(
    "unsteady results",
    "it is reported to vary from run to run, with no note that says so",
    _PASSED_OVER,
    Reproducer(lambda f, x, w: f.conv2d(x, w), [_IMAGE, _FILTERS]),
    cudnn="9.23",
    gpus=("8.6",),
    erratum={"operations": "conv", "engines": 5},
    source="pytorch/pytorch#188318",
)
# The fault is in cuBLAS before 13.6.1, which any release of cuDNN may load. The reports name no release.
STRAY_ACCESS = Fault(
    "stray access",
    "it is reported to access memory out of bounds, through cuBLASLt",
    _PASSED_OVER,
    Reproducer(lambda f, x, w: f.conv2d(x, w), [_IMAGE, Operand((16, 16, 1, 1), scale=0.25)]),
    gpus=("12.0",),
    erratum={"operations": "conv", "engines": [58, 63]},
    source="pytorch/pytorch#190112",
    is_switchable=False,
)
SILENT_TF32 = Fault(
    "silent TF32",
    "the matmul engine that calls cuBLASLt rounds float32 to TF32, with no note that says so",
    "gives exact float32 to no matmul engine",
    Reproducer(lambda f, x, w: f.relu(x @ w), [Operand((64, 64), "float32")] * 2),
    condition=lambda graph: any(operation.kind == "OperationMatmul" for operation in graph),
)
UNEVEN_FILTER_PADDING = Fault(
    "uneven padding of a filter's gradient",
    "two engines ignore uneven padding in a filter's gradient, and read beyond their operands",
    "pads the input first",
    Reproducer(
        lambda f, x, dy: f.conv_backward_filter(x, (3, 3, 3, 3), dy, 1, ((1, 1), (1, 0)), (2, 1)),
        [Operand((1, 3, 3, 5), "float32"), Operand((1, 3, 1, 4), "float32")],
    ),
    condition=lambda geometry: geometry.before != geometry.after,
    is_switchable=False,
)
WIDER_GRADIENT = Fault(
    "wider gradient",
    "unless the channels are last, the engines for a gradient get a wider result wrong",
    "changes the layout first",
    Reproducer(
        lambda f, x, w, dy: [
            f.conv_backward_data(x.shape, w, dy, padding=1, out_dtype="float32"),
            f.conv_backward_filter(x, w.shape, dy, padding=1, out_dtype="float32"),
        ],
        [Operand(shape, channels_last=False) for shape in ((3, 8, 9, 9), (16, 8, 3, 3), (3, 16, 9, 9))],
    ),
    condition=lambda node, order: node.name != "conv" and node.output.dtype != node.inputs[0].dtype and order[-1] != 1,
)
