"""Rewrites that give the same result for less work, as tables of a primitive and a rule."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_cy._compiler import primitives
from cudnn_cy._compiler.passes import attention, patches, products, quantized
from cudnn_cy._compiler.passes.sweep import Rule, Sweep, Table, parts_of
from cudnn_cy._ir import affine, leaves, linear, promotion, views
from cudnn_cy._ir.graph import Node, Primitive, Value, next_serial
from cudnn_cy._ir.pointwise import POINTWISE, cast
from cudnn_cy._ir.reduction import REDUCE

MOST_PIECES = 8


def empty(node: Node, sweep: Sweep) -> Sequence[Value] | None:
    """A result with no elements needs no operands."""
    if node.output.size or any(y.size for y in node.outputs) or node.op in (*leaves.LEAVES, views.BROADCAST):
        return None
    return [views.full(y.shape, 0, y.dtype) for y in node.outputs]


def identity(node: Node, sweep: Sweep) -> Value | None:
    """x * 1, x / 1 and x - 0."""
    if node.name in ("mul", "div", "sub"):
        neutral, y = 0 if node.name == "sub" else 1, node.output
        for x, other in [node.inputs, node.inputs[::-1]] if node.name == "mul" else [node.inputs]:
            if leaves.literal_value(other) == neutral and (x.shape, x.dtype, x.weak) == (y.shape, y.dtype, y.weak):
                return x
    return None


def reshape_of_reshape(node: Node, sweep: Sweep) -> Value | None:
    (x,) = node.inputs
    if x.op is views.RESHAPE:
        return views.reshape(x.node.inputs[0], node.output.shape)
    return x if x.shape == node.output.shape else None


def permute_of_permute(node: Node, sweep: Sweep) -> Value | None:
    inner = node.inputs[0].node
    if inner.op is not views.PERMUTE:
        return None
    return views.permute(inner.inputs[0], [inner.params["order"][axis] for axis in node.params["order"]])


def _viewed_product(node: Node, view: Primitive, sweep: Sweep) -> Value | None:
    """An operand that is a view of a product. None if another is a product as it is: the two would take turns."""
    if any(products.follows_product(x, sweep) for x in node.inputs):
        return None
    viewed = (x for x in node.inputs if x.op is view and sweep.once(x))
    return next((x for x in viewed if products.follows_product(x.node.inputs[0], sweep)), None)


def before_reshape(node: Node, sweep: Sweep) -> Value | None:
    """f(reshape(x)) becomes reshape(f(x)), so that f can be the epilogue of the product x."""
    reshaped = _viewed_product(node, views.RESHAPE, sweep)
    if not reshaped or any((x.ndim or x is reshaped) and x.shape != node.output.shape for x in node.inputs):
        return None
    (source,) = reshaped.node.inputs
    operands = [source if x is reshaped else views.reshape(x, source.shape) if x.ndim else x for x in node.inputs]
    return views.reshape(POINTWISE(*operands, **node.params), node.output.shape)


def before_permute(node: Node, sweep: Sweep) -> Value | None:
    """Likewise for a permutation, whose inverse goes to the other operands."""
    if not (x := _viewed_product(node, views.PERMUTE, sweep)):
        return None
    order = x.node.params["order"]
    back = sorted(range(x.ndim), key=order.__getitem__)
    operands = [x.node.inputs[0] if y is x else views.permute(y, back) if y.ndim else y for y in node.inputs]
    return views.permute(POINTWISE(*operands, **node.params), order)


def variance_in_one_pass(node: Node, sweep: Sweep) -> Value | None:
    """The sum or mean of (x - mean(x)) ** 2, where nothing is rounded to a half type."""
    (square,), axes = node.inputs, node.params["axes"]
    if node.name not in ("sum", "mean") or square.node.name != "mul" or len(set(square.node.inputs)) > 1:
        return None
    deviation = square.node.inputs[0]
    if deviation.node.name != "sub" or (mean := deviation.node.inputs[1]).op is not REDUCE:
        return None
    x = deviation.node.inputs[0]
    is_own_mean = (mean.node.name, mean.node.inputs, mean.node.params["axes"]) == ("mean", (x,), axes)
    if not is_own_mean or mean.dtype != promotion.accumulator(x.dtype):
        return None
    _, squares = primitives.MOMENTS.apply(x, axes=axes)
    squares.node.origin = node.origin or "var"
    return cast(squares / (x.size // squares.size) if node.name == "mean" else squares, node.output.dtype)


def _piece(part: Value, axis: int) -> tuple[Value, tuple[int, int, int]]:
    """The array that `part` is a run of along `axis`, and the run's size, start and step."""
    size, x, step = part.shape[axis], part, 1
    if x.op is views.BROADCAST and x.node.inputs[0].shape == views.with_axis(x.shape, axis, 1):
        x, step = x.node.inputs[0], 0
    if x.op is views.SLICE:
        source, starts, steps = x.node.inputs[0], x.node.params["starts"], x.node.params["steps"]
        is_whole = views.with_axis(source.shape, axis, 0) == views.with_axis(x.shape, axis, 0)
        if is_whole and set(views.with_axis(steps, axis, 1)) == {1}:
            return source, (size, starts[axis], steps[axis] * step)
    return x, (size, 0, step)


def cat_of_one_array(node: Node, sweep: Sweep) -> Value | None:
    """It needs one load in place of one for each part."""
    sources, pieces = zip(*(_piece(part, node.params["axis"]) for part in node.inputs), strict=True)
    if len(set(sources)) > 1 or len(pieces) > MOST_PIECES:
        return None
    return primitives.PIECES(sources[0], axis=node.params["axis"], pieces=pieces)


def _unless_refused(rule: Rule) -> Rule:
    """The node stays as it is if a library has refused a step that would replace it."""

    def optional(node: Node, sweep: Sweep) -> Sequence[Value] | Value | None:
        since = next_serial()
        made = rule(node, sweep)
        return None if any(map(sweep.context.refusal, parts_of(made, since))) else made

    return optional


_IDENTITIES: Table = [
    (None, empty),
    ([POINTWISE], identity),
    ([views.RESHAPE], reshape_of_reshape),
    ([views.PERMUTE], permute_of_permute),
]
# Applied until none fits, before the decompositions.
EARLY: Table = [
    *_IDENTITIES,
    ([views.DETACH], lambda node, sweep: node.inputs[0]),
    ([views.SLICE], patches.slice_of_patched),
    ([POINTWISE], patches.assemble),
    ([POINTWISE], before_reshape),
    ([POINTWISE], before_permute),
    ([affine.AFFINE], products.fold_affine),
    ([POINTWISE], products.fold_scale),
    ([linear.MATMUL], quantized.into_product),
    ([linear.MATMUL], products.stack_shared),
    ([linear.CONV_DATA], products.without_idle_taps),
    ([linear.CONV_FILTER], products.even_padding),
    ([linear.CONV, linear.CONV_FILTER], products.patches_as_pixels),
]
# Applied once, after them. The decompositions never see a step that these make, so each must heed its refusal.
LATE: Table = [
    *_IDENTITIES,
    ([linear.MATMUL, POINTWISE], products.merge_siblings),
    (linear.CONVOLUTIONS, _unless_refused(products.round_groups)),
    (linear.CONVOLUTIONS, _unless_refused(products.round_channels)),
    ([REDUCE], variance_in_one_pass),
    ([views.CAT], cat_of_one_array),
    (primitives.ATTENTIONS, attention.around_masks),
]
