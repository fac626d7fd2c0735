"""The step after a convolution that multiplies by zeros which are not the caller's, and so may spread a NaN.

It probes a fraction of the results. Where it finds one that is not finite, it computes each NaN nearby anew, from its
own group and window alone. An infinity has met no such zero.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.epilogues import Leaks
from cudnn_cy._compiler.kernels import handwritten
from cudnn_cy._compiler.kernels.calls import Job, KernelCall, text_of
from cudnn_cy._compiler.kernels.schedules import power_of_two
from cudnn_cy._compiler.kernels.statements import TYPES
from cudnn_cy._compiler.places import Place
from cudnn_cy._ir import linear, promotion
from cudnn_cy._ir.graph import Node, Shape

THREADS, FILTER_THREADS = 1024, 256
Fields = dict[str, Shape]  # of the kernel's arguments


@dataclass(eq=False, kw_only=True)
class RepairCall(KernelCall):
    product: Call
    leaks: Leaks

    @property
    def operations(self) -> tuple[str, ...]:
        return ("repair",)


def call(product: Call, places: Sequence[Place], leaks: Leaks, multiprocessors: int) -> RepairCall:
    """`places` are those of the convolution's two operands and its result."""
    (node,), written = product.nodes, places[2]
    is_filter = node.op is linear.CONV_FILTER
    source, filters, result = (places[0], written, places[1]) if is_filter else places
    if node.params["geometry"].flip:
        kernel = filters.shape[2:]
        filters = filters.slice((0, 0, *(n - 1 for n in kernel)), filters.shape, (1, 1, *[-1] * len(kernel)))
    counts, offsets = _fields(node, source, filters, result)
    if is_filter:
        share = min(-(-written.size // (4 * multiprocessors)), FILTER_THREADS)
        counts["share"] = (share,)
        name, schedule, threads, blocks = "repair_filters.cuh", "rows", FILTER_THREADS, -(-written.size // share)
    else:
        counts |= _bands(counts, leaks.source, multiprocessors) | _spots(node, leaks)
        name, schedule, threads, blocks = "repair.cuh", "probe", THREADS, result.shape[0] * counts["bands"][0]
    count, code = ("unsigned", "I") if max(x.size for x in places) < 2**30 else ("unsigned long long", "Q")
    numbers = b"".join(
        struct.pack(f"{len(values)}{letter}", *values)
        for fields, letter in ((offsets, "q"), (counts, code))
        for values in fields.values()
    )
    types = {"Count": count, "Operand": TYPES[source.dtype], "Result": TYPES[written.dtype]}
    types["Real"] = TYPES[promotion.accumulator(written.dtype)]
    body = handwritten.defined({"IS_FORWARD": int(node.op is linear.CONV)}) + handwritten.aliased(types) + text_of(name)
    job = Job([source, filters, result], numbers + bytes(-len(numbers) % 8), blocks)
    declared = _declared("long long", offsets) + _declared(count, counts)
    plain = handwritten.call(node, schedule, body, job, threads, [written], declared)
    plain.reads, plain.nodes = list(places), ()
    plain.reasons.append(f"{node.name} multiplies by zeros, which could carry a NaN to other results")
    return RepairCall(**vars(plain), product=product, leaks=leaks)


def _bands(counts: Fields, is_probed: bool, multiprocessors: int) -> Fields:
    """About one block for each multiprocessor. Its `lanes` threads share out the probes of a row."""
    (batch,), (groups,), (length, *others), (step, *steps) = (counts[x] for x in ("batch", "groups", "size", "step"))
    band = min(step * -(-batch * -(-length // step) // multiprocessors), length)
    probes = tuple(-(-(n - 1) // each) + 1 for n, each in zip(others, steps, strict=True))
    lanes = min(power_of_two(groups * probes[0] * probes[1]), THREADS)
    return {
        "band": (band,),
        "bands": (-(-length // band),),
        "probes": probes if is_probed else (0, 0),
        "lanes": (lanes,),
    }


def _spots(node: Node, leaks: Leaks) -> Fields:
    """A grid of a data gradient's pixels, of which each tap reaches one. So a weight that is not finite shows there."""
    shape, grids = node.output.shape, [(0, 0, 1)] * 3
    if leaks.weights:
        reached = node.params["geometry"].reached(shape, node.inputs[1].shape)
        grids[: len(reached)] = [_covering(reached[axis]) for axis in _axes(shape)]
    spots = tuple(leaks.weights * (-(-(last - first) // gap) + 1) for first, last, gap in grids)
    return dict(zip(("first_spot", "last_spot", "gap"), zip(*grids, strict=True), strict=True), spots=spots)


def _covering(taps: Sequence[range]) -> tuple[int, int, int]:
    """The first and last position of such a grid along one axis, and its gap. A tap that reaches none has no weight."""
    reached = list(filter(None, taps)) or [range(1)]
    last, stride = max(each[0] for each in reached), reached[0].step
    first = max(min(last - stride + 1, *(each[-1] for each in reached)), 0)
    return first, last, min(map(len, reached)) if stride == 1 else 1


def _axes(result: Shape) -> list[int]:
    """The kernel's order of the spatial axes."""
    return sorted(range(len(result) - 2), key=lambda axis: -result[2 + axis])


def _fields(node: Node, source: Place, filters: Place, result: Place) -> tuple[Fields, Fields]:
    """The unsigned and the signed ones. There are three spatial axes, and the result's longest is the first.

    A filter's gradient has those of its forward convolution.
    """
    geometry, is_forward = node.params["geometry"], node.op is not linear.CONV_DATA
    axes = _axes(result.shape)

    def spatial(values: Sequence[int], other: int = 1) -> Shape:
        return *(values[axis] for axis in axes), *[other] * (3 - len(axes))

    wide = filters.shape[1], filters.shape[0] // geometry.groups
    each, *own = node.params.get("packing") or (1, *wide)
    way = 1 if is_forward else -1
    windows = zip(filters.shape[2:], geometry.stride, geometry.dilation, strict=True)
    # How many results in a row read one element of the source, at least. An engine may spoil others beside those of a
    # data gradient with a stride, so there each is probed.
    steps = [1 if d > 1 or (s > 1 and not is_forward) else max(k // s, 1) for k, s, d in windows]
    counts: Fields = {"size": spatial(result.shape[2:]), "kernel": spatial(filters.shape[2:]), "step": spatial(steps)}
    counts |= {"batch": result.shape[:1], "groups": (geometry.groups * each,), "each": (each,)}
    for kind, widths in (("own", own), ("wide", wide)):
        counts |= {f"{kind}_{side}": (n,) for side, n in zip(("sources", "results"), widths[::way], strict=True)}
    offsets: Fields = {
        "source": source.strides[:2] + spatial(source.strides[2:], 0),
        "result": result.strides[:2] + spatial(result.strides[2:], 0),
        "filters": filters.strides[:2][::way] + spatial(filters.strides[2:], 0),
        "pack": (wide[1] * filters.strides[0],),
        "extent": spatial(source.shape[2:]),
        "stride": spatial(geometry.stride),
        "dilation": spatial(geometry.dilation),
        "before": spatial(geometry.before, 0),
    }
    return counts, offsets


def _declared(kind: str, fields: Fields) -> str:
    return "".join(f"{kind} {name}{f'[{len(values)}]' * (len(values) > 1)}; " for name, values in fields.items())
