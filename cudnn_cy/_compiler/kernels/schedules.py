"""How the loops of a kernel are spread over the GPU's threads.

| Schedule | For | Neighbouring threads take |
| elementwise | no reduction | neighbouring elements of the result |
| transpose | an operand whose fastest axis is not the result's | a tile, which turns in shared memory |
| rows | a reduction along the fastest axis | parts of one row |
| columns | any other reduction | neighbouring results |

A reduction with too few results to fill the GPU is split: one kernel reduces parts, and a second combines them.
Only the fields that Schedule marks as compiled in reach the source, so one compiled kernel serves a class of sizes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from cudnn_cy._compiler.kernels import index as ix
from cudnn_cy._compiler.kernels import loops
from cudnn_cy._compiler.kernels.index import Loop
from cudnn_cy._compiler.kernels.lanes import Counters, Lanes
from cudnn_cy._compiler.kernels.loops import Access, Expression, Kernel, Store, field_type, steps_of
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Kind, new_place
from cudnn_cy._core import dtypes

THREADS = 256
MOST_ROW_THREADS = 512
BUSY_THREADS = 768  # of each multiprocessor: enough to keep the memory busy, and few enough to run all at once
MOST_LANES = 8
MOST_STATEMENTS = 512  # of all lanes and items of a thread: a longer body is bound by arithmetic, and slow to compile
CACHE_LINE, SECTOR = 128, 32  # bytes
SHORTEST_TILE_SIDE = 16  # a shorter axis wastes most of a tile, and its gaps stay within a cache line
TILE_BYTES = 40 << 10  # of shared memory
LARGE = 1 << 22  # elements from which half the vector width is worth a class of its own
LONG_ROW, LONG_COLUMN = 1 << 15, 1 << 9  # beyond these, one block takes longer than a second launch
# The results of each accumulator of prelude.cuh that has more than its `value`, in the order in which it adds them.
FIELDS: dict[str, tuple[str, ...]] = {"Moments": ("count", "value", "squares")}
FIELDS |= dict.fromkeys(("Argmax", "Argmin"), ("value", "position"))
FIELDS |= dict.fromkeys(("Powers", "RoughPowers"), ("value", "total"))


@dataclass(frozen=True)
class Schedule:
    # Compiled in:
    kind: Literal["elementwise", "transpose", "rows", "columns"]
    lanes: Lanes
    items: int  # how many vectors a thread loads before it uses any
    # Arguments of the launch:
    threads: tuple[int, int]
    groups: int  # blocks, for each part
    parts: int = 1
    # Compiled in, for one kind each:
    part: Loop | None = None  # of a split reduction
    is_resident: bool = False  # a row stays in registers from one pass to the next
    turned: Sequence[Expression] = ()  # the loads that go through a tile
    turned_lanes: Lanes | None = None
    side: int = 0  # of a tile

    @property
    def blocks(self) -> int:
        return self.groups * self.parts


def fastest_loop(access: Access) -> Loop | None:
    slopes = access.address.slopes()
    return min(slopes, key=lambda loop: (max(slopes[loop], 1), -loop.size), default=None)


def is_along_rows(access: Access, reduced: Collection[Loop]) -> bool:
    """Not if each result takes only a few neighbouring bytes at a time, and then jumps."""
    if (fastest := fastest_loop(access)) is None or fastest not in reduced:
        return fastest is None
    slopes = access.address.slopes()
    nearest = min((slope for loop, slope in slopes.items() if loop not in reduced), default=math.inf)
    return not (nearest * access.itemsize < SECTOR and steps_of(reduced) >= 16 * nearest)


def is_split(access: Access, kept: Iterable[Loop], reduced: Collection[Loop], multiprocessors: int) -> bool:
    """For a reduction that mostly reads `access`."""
    results, length = steps_of(kept), steps_of(reduced)
    if is_along_rows(access, reduced):
        return results < multiprocessors and length > LONG_ROW
    return results * access.itemsize < 1.5 * multiprocessors * CACHE_LINE and length > LONG_COLUMN


def schedule(kernel: Kernel, multiprocessors: int, split: bool = False) -> list[tuple[Kernel, Schedule]]:
    """The launches that compute `kernel`."""
    if any(store.condition for store in kernel.stores):  # neighbouring threads' atomics share one transaction
        return [(kernel, _elementwise(kernel, 1 if kernel.stores[0].adds else MOST_LANES))]
    if not kernel.reduced:
        return [(kernel, _transpose(kernel) or _elementwise(kernel))]
    split = split and bool(kernel.reductions)
    made = _reduction(kernel, multiprocessors, MOST_LANES, split)
    return _in_parts(kernel, made, multiprocessors) if split else [(kernel, made)]


def _ordered(group: Sequence[Loop], access: Access) -> list[Loop]:
    """From the slowest to the fastest in memory."""
    slopes = access.address.slopes()
    return sorted(group, key=lambda loop: -slopes.get(loop, math.inf))


def _lanes(kernel: Kernel, counters: Counters, counter: Loop, accesses: Sequence[Access], most: int) -> Lanes:
    """The widest vectors that at least half of the accesses can use."""
    width = min(most, FULL_ALIGNMENT // max((access.itemsize for access in accesses), default=FULL_ALIGNMENT))
    while width > 1 and width * len(kernel.expressions) > 2 * MOST_STATEMENTS:
        width //= 2
    is_large = steps_of([*kernel.kept, *kernel.reduced]) >= LARGE
    for candidate in (width, width // 2) if is_large else (width,):
        lanes = Lanes(counters, counter, candidate)
        if candidate > 1 and counter.size % candidate == 0 and 2 * sum(map(lanes.is_vector, accesses)) >= len(accesses):
            return lanes
    return Lanes(counters, counter, 1)


def _items(kernel: Kernel, lanes: Lanes, most: int) -> int:
    while most > 1 and most * lanes.width * len(kernel.expressions) > MOST_STATEMENTS * (1 + bool(kernel.reduced)):
        most //= 2
    return most


def _moving(kernel: Kernel) -> list[Access]:
    """The accesses that move a new element in every step."""
    return [*(load.detail for load in kernel.streamed), *(s.access for s in kernel.stores if kernel.is_per_element(s))]


def _elementwise(kernel: Kernel, most_lanes: int = MOST_LANES) -> Schedule:
    counters = Counters([], _ordered(kernel.kept, kernel.model))
    lanes = _lanes(kernel, counters, counters.counters[1], _moving(kernel), most_lanes)
    widest = max(access.itemsize for access in _moving(kernel))
    items = _items(kernel, lanes, min(MOST_LANES // lanes.width, FULL_ALIGNMENT // (widest * lanes.width)))
    if kernel.stores[0].condition and not kernel.streamed and lanes.counter.size >= LARGE:
        items = _items(kernel, lanes, 8)  # it fills some rows, so most threads only find that they have nothing to do
    return Schedule(
        "elementwise", lanes, items, (THREADS, 1), -(-lanes.counter.size // (THREADS * items * lanes.width))
    )


def _run(access: Access, excluded: Collection[Loop | None]) -> list[Loop]:
    """The loops along which `access` is contiguous, from the slowest to the fastest."""
    found: list[Loop] = []
    by_stride = {stride: atom for atom, stride in access.address.terms.items() if isinstance(atom, Loop)}
    while (loop := by_stride.get(steps_of(found))) and loop not in excluded:
        found.insert(0, loop)
    return found


def _loose_run(load: Expression) -> list[Loop]:
    """The fastest loop of a load that is flipped, strided, padded or looked up, if it stays within a few sectors."""
    loop = fastest_loop(load.detail)
    is_near = loop and load.detail.address.slopes()[loop] * load.detail.itemsize <= SECTOR // 4
    return [loop] if loop and is_near and not load.level else []


def turned_loads(loads: Iterable[Expression], store: Access) -> tuple[list[Expression], list[Loop], list[Loop]]:
    """The loads that need a tile, and the loops along which they and `store` are contiguous."""
    fastest = fastest_loop(store)
    crossing = [x for x in loads if fastest in x.detail.address.loops() and fastest_loop(x.detail) is not fastest]
    for load in crossing:
        down = _run(load.detail, [fastest]) or _loose_run(load)
        across = _run(store, down)
        if min(steps_of(down), steps_of(across)) >= SHORTEST_TILE_SIDE:
            return [x for x in crossing if fastest_loop(x.detail) is down[-1]], down, across
    return [], [], []


def _transpose(kernel: Kernel) -> Schedule | None:
    store = kernel.model
    turned, down, across = turned_loads(kernel.loads, store)
    if not turned:
        return None
    widest = max(access.itemsize for access in (store, *(load.detail for load in turned)))
    side = 64 if widest <= 2 else 32
    turned = turned[: TILE_BYTES // (side * (side + 4) * widest)]
    counters = Counters(_ordered([loop for loop in kernel.kept if loop not in down + across], store), across, down)
    others, columns, rows = counters.counters
    straight = [access for access in _moving(kernel) if all(access is not load.detail for load in turned)]
    most = side * side // THREADS
    lanes = _lanes(kernel, counters, columns, straight, min(most, MOST_LANES))
    turned_lanes = _lanes(kernel, counters, rows, [load.detail for load in turned], min(most, MOST_LANES))
    tiles = others.size * -(-columns.size // side) * -(-rows.size // side)
    items = _items(kernel, lanes, min(most, MOST_LANES) // lanes.width)
    return Schedule("transpose", lanes, items, (THREADS, 1), tiles, turned=turned, turned_lanes=turned_lanes, side=side)


def power_of_two(least: float) -> int:
    return 1 << (max(math.ceil(least), 1) - 1).bit_length()


def _reduction(kernel: Kernel, multiprocessors: int, most_lanes: int, split: bool) -> Schedule:
    access = kernel.model
    counters = Counters(_ordered(kernel.kept, access), _ordered(kernel.reduced, access))
    kept, reduced = counters.counters
    is_rows = is_along_rows(access, kernel.reduced)
    lanes = _lanes(kernel, counters, reduced if is_rows else kept, _moving(kernel) or [access], most_lanes)
    items = _items(kernel, lanes, 8 if lanes.width == 1 else 4 if len(kernel.streamed) <= 2 else 2)
    filling = multiprocessors * BUSY_THREADS
    if is_rows:
        results, length = kept.size, reduced.size // lanes.width
        passes = max(store.expression.level + kernel.is_per_element(store) for store in kernel.stores)
        is_resident = passes > 1 and length <= MOST_ROW_THREADS * items
        most = MOST_ROW_THREADS if passes > 1 or (results * THREADS < filling and not split) else THREADS
        along = min(
            power_of_two(max(length / items, min(length, max(4 * (lanes.width > 1), filling / 2 / results)))), most
        )
        beside = max(THREADS // 2 // along, 1)
        threads = along, beside
    else:
        results, length, is_resident = kept.size // lanes.width, reduced.size, False
        line = min(CACHE_LINE // (lanes.width * access.itemsize), 32 if most_lanes > 1 else 8)
        along = min(power_of_two(min(filling / results, length / 2)), THREADS // min(line, results))
        beside = -(-results // max(round(results * along / THREADS), -(-results // THREADS)))
        along = min(THREADS // beside, length) if along > 1 else 1
        threads = beside, along
    groups = -(-results // beside)
    parts = max(min(filling // (groups * along * beside), length // (along * items)), 2) if split else 1
    return Schedule("rows" if is_rows else "columns", lanes, items, threads, groups, parts, is_resident=is_resident)


def _in_parts(kernel: Kernel, made: Schedule, multiprocessors: int) -> list[tuple[Kernel, Schedule]]:
    """The first kernel stores each part's accumulators, and the second reduces those."""
    kept = _ordered(kernel.kept, kernel.model)
    part, results = Loop(made.parts), steps_of(kept)
    strides = [steps_of(kept[axis:]) for axis in range(len(kept) + 1)]
    address = ix.weighted(map(ix.of, [part, *kept]), strides)
    kind: Kind = "constant" if kernel.stores[0].access.place.buffer.constant else "temporary"
    first, combined = [store for store in kernel.stores if kernel.is_per_element(store)], {}
    for reduction in kernel.reductions:
        name, loads = reduction.detail[0], []
        for field in FIELDS.get(name, ("value",)):
            dtype = field_type(reduction, field)
            access = Access(new_place(kind, (made.parts, results), dtype), address)
            first.append(Store(access, Expression("field", dtype, [reduction], field)))
            loads.append(Expression("load", dtype, (), access))
        combined[reduction] = Expression("reduce", reduction.dtype, loads, (name, frozenset([part])))
    stores = loops.substituted([store for store in kernel.stores if not kernel.is_per_element(store)], combined)
    second = Kernel(kept, [part], stores, first[-1].access)
    return [
        (Kernel(kernel.kept, kernel.reduced, first, kernel.model), dataclasses.replace(made, part=part)),
        (second, _reduction(second, multiprocessors, 1, split=False)),
    ]


def shared_bytes(kernel: Kernel, made: Schedule) -> int:
    """What the threads of a block need to combine one reduction."""
    slots = THREADS * made.lanes.width if made.kind == "columns" else MOST_ROW_THREADS // 32
    fields = ([field_type(each, f) for f in FIELDS.get(each.detail[0], ("value",))] for each in kernel.reductions)
    return slots * max([4, *(max(map(dtypes.itemsize, types)) * len(types) for types in fields)])
