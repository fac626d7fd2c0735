"""Checks each fused or runtime-compiled step of cuDNN once, against its unfused route on scratch data.

A step that disagrees, or fails to launch, loses its engine. The verdict is kept on disk with the engine's plan.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler import errata, link, planning, primitives
from cudnn_cy._compiler.caching import disk
from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.checking import comparison, sequences
from cudnn_cy._compiler.context import Context, Refused, Strategy
from cudnn_cy._compiler.cudnn import descriptions, faults
from cudnn_cy._compiler.cudnn.calls import BackendCall
from cudnn_cy._compiler.cudnn.faults.attention import HIDDEN, HUGE_MASK
from cudnn_cy._compiler.cudnn.faults.record import experiment
from cudnn_cy._compiler.kernels.repair import RepairCall
from cudnn_cy._compiler.places import Buffer, Place, rounded
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._core import dtypes, host
from cudnn_cy._core.shapes import reach_back
from cudnn_cy._ir import attention, leaves, linear, modifiers, views
from cudnn_cy._ir.graph import Node, Program, Value
from cudnn_cy._runtime import exhaustion, steps
from cudnn_cy._runtime.building import Allocation, Workshop
from cudnn_cy._runtime.executable import Executable

SCALAR = 0.75  # stands for each float of the call
PERIODS = (8191, 8179, 8171, 8167, 8161, 8147)  # of the data: primes, so that no axis repeats
_POSITIONS = ("int32", "int64")
_SLOT = 16  # bytes for one figure


class Data(NamedTuple):
    """Random numbers with magnitudes from 0.5 to 1.5, times `scale`, plus `shift`."""

    scale: float = 1.0
    shift: float = 0.0
    is_signed: bool = True
    exact: bytes = b""  # to be repeated instead
    nan_step: int = 0  # the distance between NaNs, if any


def pending(calls: Sequence[Call], context: Context) -> list[Trial]:
    """A trial for each step that needs a verdict. Its own calls are to be built with the plan's."""
    backend = {call.choice: call for call in calls if isinstance(call, BackendCall)} if experiment.checks else {}
    untrusted = [call for choice, call in backend.items() if choice.built is None or choice.trusted is not choice.built]
    leaky = {call.product for call in calls if isinstance(call, RepairCall) and call.leaks.source}
    return [Trial(call, context, call in leaky) for call in untrusted if _is_suspect(call, context)]


def _is_suspect(call: BackendCall, context: Context) -> bool:
    """A lone convolution is, too, if one like it has a faulty engine elsewhere: its number may be another here."""
    if call.nodes[0].op is attention.KEPT:  # nothing else knows that mask
        return False
    elsewhere = (each for each in faults.errata(every=True) if each.engines and each not in context.errata)
    is_shown = (each.dtypes or "conv" not in each.operations for each in elsewhere if errata.matches(each, call.nodes))
    return len(call.nodes) > 1 or call.is_compiled or any(is_shown)


class Trial:
    def __init__(self, call: BackendCall, context: Context, may_leak: bool) -> None:
        self.call, self.context, self.may_leak = call, context, may_leak
        self.arrays = {value: place for value, place in call.values.items() if not place.buffer.on_host}

    @property
    def calls(self) -> list[Call]:
        """What has to be compiled for it."""
        choice = self.call.choice
        is_known = choice.candidate is None or disk.load(choice.verdict_key(choice.candidate)) is not None
        return [] if is_known else [*self.call.copies, *(self._comparison[1].calls if self._comparison else ())]

    def passes(self, workshop: Workshop) -> bool:
        """If not, the choice of engines or the context knows, and the next plan goes another way."""
        choice, built = self.call.choice, self.call.built
        assert built is not None
        key, title = choice.verdict_key(built.candidate), " + ".join(self.call.operations)
        if (stored := disk.load(key)) is not None:
            fault = stored.decode()
        else:
            try:
                if not link.build_all(self.calls, self.context.target):
                    return False
                fault = self._run(workshop) or ""
            except MemoryError:
                self.context.refuse(self.call.nodes, Refused("the GPU was too full to check that step"))
                return False
            label = (
                f"{descriptions.summary(choice.graph)}: engine {built.candidate.index} {'fails' if fault else 'passes'}"
            )
            disk.store(key, "verdict", label, fault.encode())
        if fault:
            reason = f"engine {built.candidate.index} failed its check: {fault}"
            logging.getLogger("cudnn_cy").info("%s of %s: %s", title, list(self.call.nodes[0].inputs), reason)
            choice.reject(built, reason)
        else:
            choice.trusted = built
        return not fault

    @functools.cached_property
    def _comparison(self) -> tuple[Program, planning.Planned, list[int]] | None:
        """Its program and plan, and the size of each result that it compares. None if the step is the only route."""
        known = {value: leaves.input_array(value.shape, value.dtype) for value in self.arrays}
        inputs = tuple(known.values())
        for value, place in self.call.values.items():
            if place.buffer.on_host:
                number = place.buffer.data if place.buffer.kind == "literal" else SCALAR
                known[value] = views.full(value.shape, number, value.dtype)
        pairs = comparison.pairs_of(self.call.nodes, known)
        figures = [figure for pair in pairs for figure in comparison.figures_of(*pair)]
        program = Program(inputs, (*figures, *comparison.statistics_for(self.call.nodes[0], known)))
        layouts = [planning.Layout(place.strides, place.alignment) for place in self.arrays.values()]
        policy = Policy(allow_tf32=self.context.policy.allow_tf32 and len(self.call.nodes) > 1)
        # An engine that is faulty elsewhere may be so here, and two faulty routes could agree.
        avoided = [*self.context.errata, *(each for each in faults.errata(every=True) if each.engines)]
        context = dataclasses.replace(
            self.context, policy=policy, strategy=Strategy(), errata=avoided, is_reference=True, refusals={}, detours={}
        )
        try:
            return program, planning.plan(planning.Request(program, layouts), context), [y.size for y, _ in pairs]
        except b.NotSupportedError:
            return None

    def _rounds(self) -> Iterator[dict[Value, Data]]:
        """The operands that are not plain random numbers: for ordinary results, and then for extreme ones."""
        first, result = self.call.nodes[0], self.call.nodes[-1].output
        if first.op is primitives.EXPERT_MATMUL:
            yield from _expert_rounds(first)
            return
        if first.op not in primitives.PRODUCTS:
            yield from self._attention_rounds(first)
            yield from _hidden_rows(first)
            return
        (x, w), depth = first.inputs, comparison.depth_of(first)
        usual = {w: Data(max(depth**-0.5, 2.0**-6 if dtypes.itemsize(w.dtype) == 1 else 2.0**-12))}
        yield usual
        if result.dtype.startswith("float8"):
            yield {w: Data(128)}
        is_everywhere = first.op.name == "matmul" or (first.op.name == "conv" and _covers_its_input(first))
        has_nan = dtypes.itemsize(x.dtype) > 1 and dtypes.itemsize(result.dtype) > 1
        if has_nan and first.op in linear.CONVOLUTIONS and not self.may_leak:
            yield usual | {x: Data(nan_step=4 * depth + 1)}  # a NaN must stay within its windows
        if has_nan and is_everywhere:
            yield {x: Data(shift=math.nan)}
            if "gelu" in self.call.operations:  # exact sums near -2.5, where the tanh approximation is 3% off
                unit = 2.0 ** -int(math.log2(depth))
                yield {x: Data(0, -round(20 / depth / unit) / 8), w: Data(0, unit)}
            if set(self.call.operations[1:]) <= {"add"}:
                yield {x: Data(shift=-math.inf), w: Data(is_signed=False)}

    def _attention_rounds(self, node: Node) -> Iterator[dict[Value, Data]]:
        """The gradient gets a log-sum-exp of the right size, for ordinary scores and for very negative ones."""
        x = attention.Operands.of(node.inputs, node.params["settings"])
        if node.op is attention.ATTENTION:  # the scales keep an average of many values within the range of fp8
            scales = Data(is_signed=False), Data(min(x.scores_shape[3] ** 0.5, 128), is_signed=False)
            yield dict(zip(x.scales, scales, strict=False))
            return
        (q, k), statistics, scale = node.inputs[:2], node.inputs[-2], abs(node.params["settings"].scale)
        unit, total = min(1, (scale * q.shape[3] ** 0.5 or 1) ** -0.5), math.log(x.scores_shape[3])
        # A slope that multiplies the distance of two positions must leave the scores near that log-sum-exp.
        slopes = {each: Data(2 / max(x.scores_shape[2:])) for each in x.extras if each.shape[2:] == (1, 1)}
        has_positions = modifiers.reads_positions(node.params["settings"].modifier)
        yield {q: Data(unit), k: Data(unit), statistics: Data(0.25, total), **(slopes if has_positions else {})}
        buffers = {self.arrays[x].buffer for x in (q, k) if x in self.arrays}
        if len(buffers) == 2 and 2.0**-10 < scale < 2 and not node.params["settings"].modifier:
            far = (100 / scale / q.shape[3]) ** 0.5
            yield {q: Data(far / 50, far), k: Data(far / 50, -far), statistics: Data(0.25, total - 100)}

    def _run(self, workshop: Workshop) -> str | None:
        if self._comparison is None:
            return None
        (program, planned, sizes), target, rounds = self._comparison, self.context.target, list(self._rounds())
        assert target.device is not None
        node, calls, linker = self.call.nodes[0], [*self.call.copies, self.call], link.Linker(program, planned)
        count = comparison.FIGURES * len(sizes)
        width, statistics = _SLOT * count, [4 * y.size for y in program.outputs[count:]]  # in bytes
        places = [
            *self.arrays.values(),
            *(x for call in calls for x in (*call.reads, *call.writes, call.workspace) if x),
        ]
        scratch = _Scratch(places, rounded(linker.arena) + width * len(rounds) + sum(statistics), workshop)
        step = Executable(target.device, [call.link(scratch.locate, target) for call in calls], 0, 0, 1)
        compare = linker.executable(target, workshop, 0, None, arena=scratch.spare)
        figures, addresses = scratch.spare + rounded(linker.arena), [*map(scratch.address, self.arrays.values())]
        try:
            for number, special in enumerate(rounds):
                scratch.fill(
                    {self.arrays[x].buffer: data for x, data in special.items() if x in self.arrays}, self.call.writes
                )
                scratch.write(sequences.contents(node, self.arrays))
                start, end = figures + number * width, figures + len(rounds) * width
                arrays = [*addresses, *range(start, start + width, _SLOT), *[end] * len(statistics)]
                for size in statistics:  # the comparison makes them, so it runs before the step too
                    compare.run(arrays, (), workshop.stream)
                    made = sequences.last_statistics(self.arrays[node.inputs[-2]], workshop.download(end, size))
                    scratch.write([made, *sequences.contents(node, self.arrays)])
                try:
                    step.run([], [SCALAR], workshop.stream)
                except b.CudnnError as error:
                    exhaustion.check(error, target.device)
                    return f"it does not launch: {error}"
                compare.run(arrays, (), workshop.stream)
            found = np.frombuffer(workshop.download(figures, width * len(rounds)), np.float32)[:: _SLOT // 4]
        finally:
            workshop.finish()  # before the scratch memory goes
        limit = comparison.limit_of(self.call.nodes, self.context.policy.allow_tf32)
        rows = zip(found.reshape(-1, comparison.FIGURES).tolist(), sizes * len(rounds), strict=True)
        fault = next(filter(None, (comparison.disagreement(row, size, limit) for row, size in rows)), None)
        return fault and f"beside the unfused route, {fault}"


def _hidden_rows(node: Node) -> Iterator[dict[Value, Data]]:
    """A finite mask hides every key, with the most extreme number that can reach the step."""
    settings = node.params["settings"]
    x = attention.Operands.of(node.inputs, settings)
    if x.bias is None or x.bias.dtype == "float16" or settings.modifier or x.sinks:
        return
    if node.op is attention.ATTENTION:
        yield {x.bias: Data(0, HIDDEN if HUGE_MASK.applies() else -1.5 * 2.0**127)}
    else:  # the mask absorbs the log-sum-exp too
        yield dict.fromkeys((x.bias, node.inputs[-2]), Data(0, HIDDEN if HUGE_MASK.applies() else -(2.0**100)))


def _expert_rounds(node: Node) -> Iterator[dict[Value, Data]]:
    """Groups are uneven, then partly empty, and then all empty but one."""
    (x, weights, last), rng = node.inputs, np.random.default_rng(0)
    rows, groups = x.shape[0], last.size
    for cuts in (rng.integers(0, rows + 1, groups), rng.choice([0, rows // 3, rows], groups), np.full(groups, rows)):
        starts = np.array([0, *np.sort(cuts[1:])], np.int32)
        yield {weights: Data(max(x.shape[1] ** -0.5, 2.0**-12)), last: Data(exact=starts.tobytes())}


def _covers_its_input(convolution: Node) -> bool:
    """Whether every window holds an element of the input. Engines differ in what they make of the padding."""
    geometry, kernel = convolution.params["geometry"], convolution.inputs[1].shape[2:]
    sides = zip(geometry.before, geometry.after, kernel, geometry.dilation, strict=True)
    return all(max(before, after) < (size if dilation == 1 else 1) for before, after, size, dilation in sides)


class _Scratch:
    """One allocation that stands in for every buffer of a step, with the alignments that those have."""

    def __init__(self, places: Sequence[Place], spare: int, workshop: Workshop) -> None:
        self.workshop = workshop
        spans: dict[Buffer, tuple[int, int, str]] = {}
        for place in (place for place in places if not place.buffer.on_host):
            itemsize = dtypes.itemsize(place.dtype)
            low = place.byte_offset - reach_back(place.shape, place.strides) * itemsize
            high = low + (place.buffer.size if place.dtype == "uint8" and not place.shape else place.span * itemsize)
            start, end, _ = spans.get(place.buffer, (low, high, ""))
            spans[place.buffer] = min(start, low), max(end, high), place.dtype
        self._memory = Allocation(sum(rounded(end - start + 512) for start, end, _ in spans.values()) + spare)
        self.spare, self._origins, self._regions = self._memory.ptr, {}, {}
        for buffer, (start, end, dtype) in spans.items():
            origin = self._origins[buffer] = self.spare - start // 256 * 256 + buffer.alignment % 16
            self._regions[buffer] = origin + start, end - start, dtype
            self.spare += rounded(end - start + 512)
        self._numbers: list[np.ndarray[tuple[int], np.dtype[np.generic]]] = []

    def address(self, place: Place) -> int:
        return self._origins[place.buffer] + place.byte_offset

    def locate(self, place: Place | None) -> tuple[int, int]:
        if place is None or not place.buffer.on_host:
            return steps.BASE_ABSOLUTE, self.address(place) if place else 0
        if place.buffer.kind == "scalar":
            return link.locate_scalar(0, place.dtype)
        self._numbers.append(link.literal_storage(place))
        return steps.BASE_ABSOLUTE, self._numbers[-1].ctypes.data

    def write(self, contents: Iterable[tuple[Place, bytes]]) -> None:
        for place, content in contents:
            self.workshop.upload(self.address(place), content)

    def fill(self, special: dict[Buffer, Data], written: Sequence[Place]) -> None:
        """Results start as bytes that are NaN in a float, so that an element that is left out shows."""
        results = {place.buffer for place in written}
        for number, (buffer, (address, size, dtype)) in enumerate(self._regions.items()):
            if exact := special.get(buffer, Data()).exact:
                self.workshop.tile(address, size, exact)
            elif dtype in _POSITIONS and isinstance(buffer.data, np.ndarray) and buffer.size == size < 1 << 20:
                self.workshop.upload(address, buffer.data.tobytes())  # lengths and offsets cannot be made up
            elif buffer in results:
                self.workshop.tile(address, size, b"\xff" * (1 << 16))
            elif dtype != "uint8":
                self.workshop.tile(address, size, _pattern(number, dtype, special.get(buffer, Data())))


@functools.lru_cache(maxsize=64)
def _pattern(number: int, dtype: str, data: Data) -> bytes:
    rng = np.random.default_rng(number)
    values = rng.uniform(0.5, 1.5, PERIODS[number % len(PERIODS)])
    values *= rng.choice((-1, 1), values.size) if data.is_signed and dtype != "int64" else 1
    values = values * data.scale + data.shift if dtypes.is_floating(dtype) else np.rint(2 * values)
    if data.nan_step:
        values[:: data.nan_step] = np.nan
    return host.to_storage(values, dtype)[0].tobytes()
