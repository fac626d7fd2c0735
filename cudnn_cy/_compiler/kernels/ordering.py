"""The launches of a sort, a running sum and a search. Their operands and results are dense and row-major."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence

from cudnn_cy._compiler.kernels import handwritten
from cudnn_cy._compiler.kernels.calls import Job, KernelCall, text_of
from cudnn_cy._compiler.kernels.schedules import THREADS, power_of_two
from cudnn_cy._compiler.kernels.statements import TYPES
from cudnn_cy._compiler.places import Place, new_place
from cudnn_cy._core import dtypes
from cudnn_cy._ir.graph import Node
from cudnn_cy._ir.promotion import accumulator

TILE = 2048  # entries that a block sorts in shared memory
ITEMS = 8  # for each thread of a merge or a scan
SCAN_BLOCKS = 4  # for each multiprocessor; with fewer, the lines of a scan are cut into parts
MOST_UNCUT_ROUNDS = 4  # these take less time than two more launches
_SEARCH = """const long long at = (long long)block * THREADS + threadIdx.x;
if (at >= p.count) return;
const long long* const row = (const long long*)data[0] + at / p.each * p.length;
const long long sought = ((const long long*)data[1])[at];
long long low = 0, high = p.length - 1;
while (low < high) {
    const long long middle = (low + high) / 2;
    if (row[middle] > sought) high = middle;
    else low = middle + 1;
}
((long long*)data[2])[at] = low;"""


def _call(
    node: Node,
    schedule: str,
    body: str,
    arrays: tuple[Sequence[Place | None], Sequence[Place | None]],
    definitions: Mapping[str, object],
    numbers: Mapping[str, int],
    blocks: int,
    threads: int = THREADS,
) -> KernelCall:
    """`arrays` are those that it reads, and those that it writes."""
    text = handwritten.defined(definitions) + body
    job = Job([*arrays[0], *arrays[1]], struct.pack(f"{len(numbers)}q", *numbers.values()), blocks)
    writes = [place for place in arrays[1] if place]
    return handwritten.call(node, schedule, text, job, threads, writes, f"long long {', '.join(numbers)};")


def sort(node: Node, x: Place, result: Place) -> list[KernelCall]:
    """Tiles are sorted, and then merged in pairs. If each keeps only a few, those are sorted as a row instead."""
    length, count = x.shape[-1], result.shape[-1]
    rows, is_long = x.size // length, dtypes.itemsize(x.dtype) == 8
    words = 2 if is_long or length >= 2**32 else 1
    calls: list[KernelCall] = []

    def add(source: Place, runs: int, kept: int, kind: Mapping[str, object], blocks: int, **numbers: int) -> Place:
        """A pass that leaves `runs` runs of `kept` entries in each row."""
        made = result if runs == 1 else new_place(result.buffer.kind, (rows, runs, kept, words), "int64")
        definitions = {"WORDS": words, "IS_LAST": int(runs == 1), **kind}
        numbers |= {"rows": rows, "kept": kept, "runs": source.shape[1] if kind["IS_MERGE"] else runs}
        threads = THREADS if kind["IS_MERGE"] else TILE // 2
        calls.append(
            _call(node, "sort", text_of("sort.cuh"), ([source], [made]), definitions, numbers, blocks, threads)
        )
        return made

    kind: dict[str, object] = {"IS_MERGE": 0, "IS_FIRST": 1, "IS_REAL": int(dtypes.is_floating(x.dtype))}
    kind |= {"STORED": TYPES[x.dtype], "KEY": "unsigned long long" if is_long else "unsigned"}
    while True:
        width = min(power_of_two(length), TILE)
        runs, kept = -(-length // width), min(count, width)
        network = {"shift": width.bit_length() - 1, "reach": power_of_two(kept)}
        blocks = -(-rows * runs * width // TILE)
        x = add(x, runs, kept, kind, blocks, length=length, descending=node.params["descending"], **network)
        if runs == 1 or 4 * kept > TILE:
            break
        length, kind = runs * kept, {"IS_MERGE": 0, "IS_FIRST": 0}
    while runs > 1:
        runs, length, kept = -(-runs // 2), kept, min(2 * kept, count)
        blocks = -(-rows * runs * -(-kept // ITEMS) // THREADS)
        x = add(x, runs, kept, {"IS_MERGE": 1, "ITEMS": ITEMS}, blocks, length=length)
    return calls


def scan(node: Node, x: Place, heads: Place | None, result: Place, multiprocessors: int) -> list[KernelCall]:
    """With `multiprocessors` of 0, no line is cut into parts."""
    axis = node.params["axis"]
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    lines, step = x.size // length, min(power_of_two(inner), 32)
    along = min(power_of_two(-(-length // ITEMS)), THREADS // step)
    groups, tiles = -(-lines * along // THREADS), -(-length // (along * ITEMS))
    parts = max(min(SCAN_BLOCKS * multiprocessors // groups, tiles), 1) if tiles > MOST_UNCUT_ROUNDS else 1
    rounds = -(-tiles // parts)
    parts, wide = -(-tiles // rounds), accumulator(result.dtype)
    numbers = {"length": length, "inner": inner, "lines": lines, "step": step, "along": along}
    numbers |= {"parts": parts, "rounds": rounds}

    def one_pass(before: Place | None, y: Place, has_heads: Place | None) -> KernelCall:
        definitions = {"STORED": TYPES[x.dtype], "SUM": TYPES[wide], "RESULT": TYPES[y.dtype]}
        definitions |= {"IS_TOTAL": str(int(y is not result)), "ITEMS": str(ITEMS)}
        arrays = [x, heads, before], [y, has_heads]
        return _call(node, "scan", text_of("scan.cuh"), arrays, definitions, numbers, groups * parts)

    if parts == 1:
        return [one_pass(None, result, None)]
    shape, kind = (*x.shape[:axis], parts, *x.shape[axis + 1 :]), result.buffer.kind
    totals, before = new_place(kind, shape, wide), new_place(kind, shape, wide)
    has_heads = new_place(kind, shape, "bool") if heads else None
    return [
        one_pass(None, totals, has_heads),
        *scan(node, totals, has_heads, before, 0),
        one_pass(before, result, None),
    ]


def search(node: Node, rows: Place, sought: Place, result: Place) -> KernelCall:
    numbers = {"length": rows.shape[-1], "each": sought.shape[-1], "count": sought.size}
    return _call(node, "search", _SEARCH, ([rows, sought], [result]), {}, numbers, -(-sought.size // THREADS))
