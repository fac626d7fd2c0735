"""The model that chooses between routes. It counts bytes, instructions and launches, so every process chooses alike.

The figures are an H100's. Only their ratios matter, and those differ little between GPUs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.matrices import Product
from cudnn_cy._compiler.places import Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import linear, promotion
from cudnn_cy._ir.graph import Node, Shape, Value

INSTRUCTIONS_PER_BYTE = 9.5  # what the GPU can execute while its memory moves one byte
LOAD = 2.0  # in instructions for each element, as are the following
_FUNCTIONS = dict.fromkeys(("exp", "sigmoid", "silu", "gelu_tanh", "rsqrt", "reciprocal", "sqrt", "div"), 7.0)
_FUNCTIONS |= dict.fromkeys(("gelu", "tanh", "erf", "log", "elu"), 16.0)
_FUNCTIONS |= dict.fromkeys(("softplus", "pow", "sin", "cos", "tan", "atan2", "fmod"), 40.0)
_FUNCTIONS |= {"random_bits": 16.0, "cast": 0.5}
SPARE = 12.0  # what a kernel that is bound by memory does on the side for nothing

MOST_MERGED_BYTES = 64 << 20  # the plan keeps the merged weights beside the originals
HOST_BOUND_PRODUCTS = 1 << 22  # up to this many multiplications, any kernel ends before the host has queued the next
MOST_ROWS_FOR_EACH_EXPERT = 2  # on average; up to this, each row reads its expert's matrix by itself
MOST_REDUCED_ROWS = 2  # of a product with quantized weights that is a generated reduction
FAST_GROUPS = (4, 8, 16, 32, 64, 128)  # channels; the first is slow for the gradient of a filter


def nbytes(value: Value) -> int:
    return value.size * dtypes.itemsize(value.dtype)


def instructions(node: Node) -> float:
    return _FUNCTIONS.get(node.name, 1.0)


def is_worth_storing(value: Value, work: float, evaluations: float, read_bytes: int, readers: float) -> bool:
    """Whether to write `value` once, instead of computing it wherever it is read.

    Each element costs `work` instructions more than a load, and is needed `evaluations` times. Each of `readers`
    kernels would read `read_bytes` to compute it.
    """
    if evaluations > 8:  # it is small beside its readers, so only their arithmetic counts
        return work > SPARE
    traffic = 2 * dtypes.itemsize(value.dtype) * INSTRUCTIONS_PER_BYTE
    return (evaluations - 1) * work > traffic or (readers > 1 and (readers - 1) * read_bytes >= readers * nbytes(value))


def is_worth_clearing_in_place(value: Value) -> bool:
    """Zeroing some rows needs a launch of its own, where selecting them may join a kernel but reads them all."""
    return nbytes(value) >= 8 << 20


def is_worth_merging(weights: Sequence[Value]) -> bool:
    """One wide product saves launches, and leaves fewer of the GPU's multiprocessors idle at its end."""
    return sum(map(nbytes, weights)) <= MOST_MERGED_BYTES


def is_worth_gathering_patches(node: Node, filters: Shape, context: Context) -> bool:
    """With few channels, a convolution's kernels use a fraction of the tensor cores.

    Copying its windows is far cheaper if they do not overlap, or are small: 40 against 108 µs for a 3x3 stem.
    """
    geometry, dtype, taps = node.params["geometry"], node.inputs[0].dtype, math.prod(filters[2:])
    if context.policy.engine is not None or dtypes.itemsize(dtype) == 1 or filters[1] % 8 == 0 or taps == 1:
        return False
    if taps >= 16 and math.prod(geometry.stride) >= taps:
        return True
    is_small = dtype in promotion.HALVES and filters[1] * taps <= min(64, 2 * filters[0])
    return is_small and multiplications(node) > 16 * HOST_BOUND_PRODUCTS


def packed_groups(node: Node, inputs: int, outputs: int, context: Context) -> tuple[int, int, int] | None:
    """How many groups of these many channels to pack into one, and its channels. None if they are fast already.

    In half types cuDNN runs groups of the widths in FAST_GROUPS at the memory's speed, and others 3 to 10 times slower.
    """
    groups, width = node.params["geometry"].groups, max(inputs, outputs)
    is_free = node.inputs[0].dtype in promotion.HALVES and context.policy.engine is None and node.output.ndim < 5
    if not is_free or groups == 1 or inputs == 1 or multiplications(node) <= HOST_BOUND_PRODUCTS:
        return None
    fast = FAST_GROUPS[node.op is linear.CONV_FILTER :]
    if (
        (inputs == outputs and width in fast)
        or width > FAST_GROUPS[-1]
        or (min(inputs, outputs) >= 64 and inputs % 64 == outputs % 64 == 0)
    ):
        return None
    if groups * width <= FAST_GROUPS[-1]:
        return groups, *(groups * n + -groups * n % 8 for n in (inputs, outputs))
    wide = next(n for n in FAST_GROUPS if n >= max(width, 32))
    return wide // width, wide, wide


def multiplications(node: Node) -> int:
    a, b = node.inputs
    if node.op is linear.MATMUL:
        return node.output.size * a.shape[-1]
    filters, result = {linear.CONV: (b, node.output), linear.CONV_DATA: (b, a)}.get(node.op, (node.output, b))
    return result.size * math.prod(filters.shape[1:])


def is_worth_padding(node: Node, filters: Shape) -> bool:
    return multiplications(node) > (HOST_BOUND_PRODUCTS if math.prod(filters[2:]) > 1 else 1 << 28)


def is_worth_aligning(node: Node, operand: Value) -> bool:
    """Whether to copy a matrix whose rows are misaligned, which halves the speed of the tensor cores or worse."""
    uses = multiplications(node) // operand.size
    is_large = multiplications(node) > 16 * HOST_BOUND_PRODUCTS
    return operand.dtype in promotion.HALVES and (operand.node.constant or (is_large and uses >= 128))


def is_worth_padding_matrices(node: Node) -> bool:
    """Padding the result costs its epilogue and a pass over it, which only a deep product repays."""
    a = node.inputs[0]
    return a.dtype in promotion.HALVES and a.shape[-1] >= 128 and multiplications(node) > 64 * HOST_BOUND_PRODUCTS


def is_better_transposed(node: Node, operand: Value, pads_result: bool) -> bool:
    """Than padded. A constant is transposed only once, and a padded result must be cut back."""
    return operand.node.constant or (pads_result and 4 * node.output.size > operand.size)


def is_worth_an_expert_step(a: Value, weights: Value) -> bool:
    """cuDNN compiles that step for each size, which a few rows or a small product do not repay."""
    groups, _, columns = weights.shape
    if a.shape[0] >= 512 * groups and nbytes(weights) <= 256 << 20:  # tiles copy the weights, but multiply faster
        return False
    return a.shape[0] > MOST_ROWS_FOR_EACH_EXPERT * groups and a.size * columns > HOST_BOUND_PRODUCTS


def is_faster_as_matmul(node: Node) -> bool:
    """For a convolution of one pixel. A launch through cuBLASLt takes the host a quarter longer than cuDNN's."""
    return multiplications(node) > HOST_BOUND_PRODUCTS or max(node.inputs[0].shape[2:]) == 1


def is_faster_fused(node: Node) -> bool:
    """Only with an epilogue does cuDNN take its kernel for four channels: 107 against 208 µs for a 7x7 stem."""
    return node.op is linear.CONV and node.inputs[0].shape[1] == 4 and node.inputs[0].dtype in promotion.HALVES


def is_worth_unpaging(scores: Shape, key_heads: int) -> bool:
    """Whether to copy a paged cache for Hopper's own attention kernel, which is twice as fast with many queries."""
    _, heads, queries, keys = scores
    return queries * heads >= 2048 * key_heads and keys <= 4 * queries


def is_faster_with_relu(node: Node, product: Product, context: Context) -> bool:
    """Whether cuDNN's convolution with a ReLU beats cuBLASLt and a kernel. cuBLASLt's own ReLU may turn NaN into 0."""
    (_, rows, depth), columns, dtype = product.a.shape, product.y.shape[2], product.a.dtype
    is_fast = dtype in promotion.HALVES or (dtype == "float32" and context.policy.allow_tf32)
    is_wide = node.op is linear.CONV or (rows >= 512 and columns >= 64) or multiplications(node) <= HOST_BOUND_PRODUCTS
    return is_fast and is_wide and depth % 8 == columns % 8 == 0


def most_selected(cat: Node, place: Place) -> int:
    """How many parts of a cat its reader should tell apart. The producers of more write into it.

    Short runs that begin within a sector of memory would each be a partial write.
    """
    axis = cat.params["axis"]
    runs = [x.shape[axis] * place.strides[axis] * dtypes.itemsize(x.dtype) for x in cat.inputs]
    return 16 if max(runs) < 256 and any(run % 32 for run in runs) else 4


def is_faster_generated(node: Node, filters: Shape, context: Context) -> bool:
    """Whether a convolution is a depthwise one for which cuDNN has no kernel near the memory's speed."""
    groups, dtype = node.params["geometry"].groups, node.inputs[0].dtype
    if filters[1] != 1 or groups == 1 or dtypes.itemsize(dtype) == 1 or context.policy.engine is not None:
        return False
    return len(filters) == 5 or (len(filters) == 3 and filters[2] <= 8)
