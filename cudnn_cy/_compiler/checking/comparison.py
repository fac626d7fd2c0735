"""The program that compares a step's results with those of its unfused route, and the limits for the difference."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from cudnn_cy._compiler.cudnn.faults.attention import ABSORBING, HUGE_MASK
from cudnn_cy._compiler.passes import costs
from cudnn_cy._compiler.primitives import EXPERT_MATMUL
from cudnn_cy._core import dtypes
from cudnn_cy._ir import attention, linear, modifiers, views
from cudnn_cy._ir.attention import Operands, Settings
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.reduction import reduce

FIGURES = 4  # for each result: the largest error and element, and the sums of their squares
MOST_POSITIONS = 1024  # of attention's queries or keys, that are compared
# The largest error, as a share of the largest element. A quarter of it is allowed in the root mean square.
_LIMITS = {"float64": 2.0**-40, "float32": 2.0**-15, "float16": 2.0**-8, "bfloat16": 2.0**-5, "int32": 2.0**-15}
Pairs = list[tuple[Value, Value]]  # what the step gave, and what it should have


def pairs_of(nodes: Sequence[Node], known: Mapping[Value, Value]) -> Pairs:
    """`known` has what stands for each operand of the step, and for each of its results."""
    if nodes[0].op in (attention.ATTENTION, attention.ATTENTION_BACKWARD):
        return _of_attention(nodes[0], known)
    if (first := nodes[0]).op is EXPERT_MATMUL:
        return [(known[first.output], first.op(*(known[x] for x in first.inputs), **first.params))]
    new = {x: known[x] for node in nodes for x in node.inputs if x in known}
    for node in nodes:
        operands = [new[x] for x in node.inputs]
        is_wider = node is nodes[0] and (len(nodes) == 1 or dtypes.itemsize(operands[0].dtype) == 1)
        new[node.output] = _widened(node, operands) if is_wider else node.op(*operands, **node.params)
    return [(known[nodes[-1].output], new[nodes[-1].output])]


def _widened(product: Node, operands: Sequence[Value]) -> Value:
    """A lone step needs other engines than its own, and so does one of 8 bits, which has no precompiled ones."""
    is_double = product.op is linear.CONV_FILTER or dtypes.itemsize(operands[0].dtype) > 2
    wide = "float64" if is_double else "float32"
    y = product.op(*(cast(x, wide) for x in operands), **{**product.params, "dtype": wide})
    return cast(y, product.output.dtype)


def _of_attention(node: Node, known: Mapping[Value, Value]) -> Pairs:
    """Of the last sample's last group of heads: the last queries, and the gradients of the first keys."""
    settings, given, found = node.params["settings"], [known[x] for x in node.inputs], [*map(known.get, node.outputs)]
    if settings.has_scales:
        given, settings = attention.without_scales(given, settings)
    if settings.longest:
        for number, side in enumerate(attention.sides_of(node.op)):
            found[number] = attention.padded_like(Operands.of(given, settings), known[node.outputs[number]], side)
        given, settings = attention.unpacked(given, settings)
    x, is_forward = Operands.of(given, settings), node.op is attention.ATTENTION
    (batch, heads, queries, keys), keep = x.scores_shape, None
    if x.draw is not None:
        if math.prod(x.scores_shape) > attention.MOST_KEPT:
            return []
        keep = attention.KEPT(x.draw, shape=x.scores_shape, dropout=settings.dropout) * (1 / (1 - settings.dropout))
    if x.bias and not is_forward and not HUGE_MASK.applies():
        given[-1] = _shared(x, settings, *given[-2:])
    x, others = x._replace(draw=None), [keep, *([] if is_forward else given[-3:]), *found]
    for axis, (whole, size) in enumerate([(batch, 1), (heads, x.group)]):
        others = [each and attention.share(each, axis, whole - size, size, whole) for each in others]
        x, settings = attention.part(x, settings, axis, whole - size, size)
    start, count = max(queries - MOST_POSITIONS, 0), min(keys, MOST_POSITIONS)

    def last(values: Sequence[Value | None]) -> list[Value | None]:
        return [each and attention.share(each, 2, start, queries - start, queries) for each in values]

    by_query = attention.part(x, settings, 2, start, queries - start)
    if is_forward:
        keep, *actual = last(others)
        expected = [attention.composed(*by_query, keep), attention.log_sum_exp(*by_query)]
        defined = attention.defined(*by_query, node.op)
        if actual[1] and settings.modifier:  # it may hide a whole row, whose log-sum-exp is then not read
            defined[1] = pointwise("logical_and", defined[0] or True, pointwise("ne", actual[1], -math.inf))
    else:
        (keep, *saved), (dq, dk, dv, *dscores) = others[:4], others[4:]
        of_queries = attention.gradients_by_statistics(*by_query, *last(others[:4]))
        by_key = attention.part(x, settings, 3, 0, count)
        of_keys = attention.gradients_by_statistics(*by_key, keep and views.narrow(keep, 3, 0, count), *saved)
        actual = [*last([dq]), *(each and views.narrow(each, 2, 0, count) for each in (dk, dv)), *last(dscores)]
        expected = [of_queries[0], *of_keys[1:3], *of_queries[3:]]
        defined = attention.defined(*by_query, node.op)
        defined[1:3] = attention.defined(*by_key, node.op)[1:3]
    triples = zip(defined, actual, expected, strict=False)
    return [(attention.only(at, y), attention.only(at, wanted)) for at, y, wanted in triples if y]


def _shared(x: Operands, settings: Settings, statistics: Value, dy: Value) -> Value:
    """The cotangent for each key. A log-sum-exp that a mask absorbs has lost how many keys share the weight."""
    seen = attention.only(attention.seen_by(x, settings), views.full((1, 1, 1, x.scores_shape[3]), 1, "float32"))
    ties = where(pointwise("ge", pointwise("abs", statistics), ABSORBING), reduce("sum", seen, [3]), 1)
    return cast(cast(dy, "float32") / pointwise("maximum", ties, 1), dy.dtype)


def statistics_for(node: Node, known: Mapping[Value, Value]) -> list[Value]:
    """For a gradient whose scores may grow with the positions, a log-sum-exp that keeps the compared weights finite.

    It is of the last sample's last group of heads. Other steps need none.
    """
    if node.op is not attention.ATTENTION_BACKWARD or not modifiers.reads_positions(node.params["settings"].modifier):
        return []
    settings = node.params["settings"]
    x = Operands.of([known[x] for x in node.inputs], settings)
    batch, heads, queries, keys = x.scores_shape
    for axis, (whole, size) in enumerate([(batch, 1), (heads, x.group)]):
        x, settings = attention.part(x, settings, axis, whole - size, size)
    start = max(queries - MOST_POSITIONS, 0)
    parts = [attention.part(x, settings, 2, start, queries - start)]
    if start:
        parts.insert(0, attention.part(*attention.part(x, settings, 3, 0, min(keys, MOST_POSITIONS)), 2, 0, start))
    return [views.arrange(views.cat([attention.log_sum_exp(*each) for each in parts], 2), range(4))]


def figures_of(actual: Value, expected: Value) -> list[Value]:
    """Elements that are finite in neither count as equal."""
    found, wanted = cast(actual, "float32"), cast(expected, "float32")
    is_finite = pointwise("lt", pointwise("abs", wanted), math.inf)
    error = where(is_finite, found - wanted, where(pointwise("lt", pointwise("abs", found), math.inf), math.inf, 0))
    if actual.dtype == "int8":  # a tie may round either way
        error = pointwise("relu", pointwise("abs", error) - 1)
    wanted, axes = where(is_finite, wanted, 0), range(actual.ndim)
    return [
        *(reduce("abs_max", x, axes) for x in (error, wanted)),
        *(reduce("sum", x * x, axes) for x in (error, wanted)),
    ]


def depth_of(product: Node) -> int:
    """The terms in an element's sum, on average. A stride can leave most elements of a gradient with none."""
    return max(costs.multiplications(product) // product.output.size, 1)


def limit_of(nodes: Sequence[Node], allow_tf32: bool) -> float:
    first = nodes[0]
    if first.op in (attention.ATTENTION, attention.ATTENTION_BACKWARD):
        return 4 * _LIMITS.get(first.output.dtype, 2.0**-4)
    if first.op is EXPERT_MATMUL:
        return _LIMITS[first.output.dtype]
    depth, dtype = depth_of(first), first.inputs[0].dtype
    # Tensor cores sum products of fp8 and of TF32 to about the digits of float16.
    is_rough = dtype.startswith("float8") or (dtype == "float32" and allow_tf32)
    own = _LIMITS["float16"] if is_rough else math.sqrt(depth) * 2.0**-22
    return max(own, *(_LIMITS.get(node.output.dtype, 0.25) for node in nodes))


def disagreement(figures: Sequence[float], size: int, limit: float) -> str | None:
    error, largest, squared_errors, squares = figures
    if size < 64:  # all of so few may be small by cancellation
        largest, squares = max(largest, 1), max(squares, size)
    if error <= limit * largest and squared_errors <= (limit / 4) ** 2 * squares:
        return None
    if not math.isfinite(error):
        return "one is finite where the other is not"
    return f"they differ by up to {error:.2g} among values of up to {largest:.2g}"
