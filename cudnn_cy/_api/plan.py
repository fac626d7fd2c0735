"""A graph that is compiled for one signature."""

from __future__ import annotations

import dataclasses
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from cudnn_cy._api import binders
from cudnn_cy._api.operand import Operand
from cudnn_cy._api.spec import Spec
from cudnn_cy._compiler.compile import Compiled
from cudnn_cy._compiler.planning import Layout
from cudnn_cy._compiler.report import Step
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import driver, inspection, pickling, stand_ins
from cudnn_cy._core.errors import NoDeviceError
from cudnn_cy._ir.leaves import input_array
from cudnn_cy._tracing import nests, portable
from cudnn_cy._tracing.dispatch import Dispatcher, Ref, Replay
from cudnn_cy._tracing.dynamo import SeenByDynamo
from cudnn_cy._tracing.functions import Arguments, Keywords
from cudnn_cy._tracing.recording import Offset, Recording
from cudnn_cy._tracing.trace import Traced, plain_number


@dataclasses.dataclass(frozen=True)
class _Given:
    """An array or a float of a call, and its place among those."""

    index: int
    value: Any


class Plan(Dispatcher, SeenByDynamo):
    """A compiled graph, made by `Graph.compile` or by the `compile` of a fused function.

    Call it with arrays of the shapes, dtypes and layouts that it was compiled for, from any library. `out=` takes
    arrays, of any strides, to store the results to. Any number of threads may call it at once.
    """

    __module__ = "cudnn_cy"

    def __init__(
        self,
        recording: Recording,
        arguments: Mapping[str, Any],
        bind: binders.Binder,
        operands: Mapping[int, Operand],
        floats: Sequence[float],
        target: Any,
    ) -> None:
        """`arguments` has a Ref for each array and float; `operands` describes those arrays, by their input."""
        self._name = recording.name
        self._ignores_options = True
        self._arguments, self._bind, self._floats = arguments, bind, tuple(floats)
        self._passed = tuple(operands)
        self._closed_slots = tuple(slot for slot in range(len(recording.program.inputs)) if slot not in operands)
        known = {**operands, **dict(zip(self._closed_slots, map(Operand.of, recording.closed), strict=True))}
        self._operands = [known[slot] for slot in range(len(known))]
        placed = [operand for operand in self._operands if operand.device >= 0]
        devices = sorted({each for each in (recording.device, *(o.device for o in placed)) if each is not None})
        if len(devices) > 1:
            raise ValueError(f"{self._name}: the arrays are on different GPUs, {devices}.")
        self._target = Target.local(devices[0]) if target is None and devices else Target.resolve(target)
        self._recording = dataclasses.replace(recording, device=self._target.device, conditions=())
        self._layouts = tuple(Layout(operand.spec.strides, operand.alignment) for operand in self._operands)
        self._compiled = self._recording.compile(
            self._layouts, self._target, bool(placed) and placed[0].library == "jax"
        )
        if self._target.device is None:
            self._refusal = (
                f"{self._name}: this plan is for the target {self._target.name}, and can be inspected but not run. "
                "Compile it without target= on a machine that has a GPU."
            )

    @property
    def steps(self) -> tuple[Step, ...]:
        """Its launches, in order."""
        return self._compiled.steps

    @property
    def memory(self) -> int:
        """The bytes of temporaries and workspace that a call takes from the pool."""
        return self._compiled.memory

    @property
    def inputs(self) -> dict[str, Spec]:
        """The arrays that it is called with, by name."""
        return {self._recording.input_name(slot): self._operands[slot].spec for slot in self._passed}

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """The new arrays that it returns."""
        pairs = zip(self._recording.program.outputs, self._compiled.output_strides, strict=True)
        return tuple(Spec(value.shape, value.dtype, strides=strides) for value, strides in pairs)

    def explain(self, format: str = "text") -> str:
        """What was fused, by which engine, and why the rest was not, as "text", "json", Graphviz "dot" or "svg".

        "passes" gives the program after each of the compiler's passes.
        """
        if format == "passes":
            return self._compiled.passes()
        if format not in ("text", "json", "dot", "svg"):
            raise ValueError(f"explain: format must be 'text', 'json', 'dot', 'svg' or 'passes', not {format!r}.")
        return str(getattr(self._compiled.report, format)())

    def to_dot(self) -> str:
        """The steps in Graphviz's DOT language."""
        return self._compiled.report.dot()

    def capture(self, /, *args: Any, **kwargs: Any) -> Replay:
        """Records one call as a CUDA graph, without running it.

        Calling the result queues the graph on the current stream and returns the outputs, which are the same arrays
        each time. It reads what the inputs hold then, and keeps them alive. Floats keep the values given here.
        """
        return self._capture(args, kwargs)

    def _traced_parts(self) -> list[object]:
        return list(self._recording.closed)

    def __repr__(self) -> str:
        count = len(self.steps)
        return f"<Plan of {self._name} for {self._target.name}: {count} step{'s' * (count != 1)}>"

    def __copy__(self) -> Plan:
        return self  # a description would cut it off from the arrays that it closes over

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(
            "plan",
            recording=portable.describe(self._recording, self._closed_slots),
            arguments=portable.describe_nest(dict(self._arguments)),
            parameters=self._bind.describe(),
            operands={slot: self._operands[slot].describe() for slot in self._passed},
            floats=self._floats,
            target=self._target.description or None,
        )

    def _repr_svg_(self) -> str:
        return self._compiled.report.svg()

    def _raw(self) -> tuple[Any, list[tuple[int | None, int]], list[tuple[int, float]], object]:
        """For cython_api: the executable; for each of its arrays the address, if that is not the caller's to give, and
        the alignment; the floats that must keep their values; and what to keep alive."""
        if self._refusal is not None:
            raise NoDeviceError(self._refusal)
        if self._compiled.verifier is not None and not self._compiled.verifier.has_passed:
            raise ValueError("bind_plan: the plan was compiled with verify=True. Call it once from Python first.")
        addresses, owners = {}, []
        for slot, array in zip(self._closed_slots, self._recording.closed, strict=True):
            self._check_array(slot, array)
            view = inspection.describe(array)
            if view["device"] != self._target.device or view["ptr"] % self._operands[slot].alignment:
                raise ValueError(f"bind_plan: {self._recording.input_name(slot)} is on the host, or has moved.")
            addresses[slot] = view["ptr"]
            owners.append(view["owner"])
        operands = [*self._operands, *map(Operand, self.outputs)]
        sources = [(addresses.get(i), 0 if 0 in each.spec.shape else each.alignment) for i, each in enumerate(operands)]
        guards = [(index, self._floats[index]) for index in self._recording.guards]
        return self._compiled.executable, sources, guards, (self, owners)

    def _inline(self, args: Arguments, kwargs: Keywords) -> NoReturn:
        raise TypeError(f"{self._name}: a Plan cannot be part of another graph. Call the function that it was made of.")

    def _record(self, args: Arguments, kwargs: Keywords) -> Recording:
        arrays: list[object] = []
        floats: list[float] = []

        def number(leaf: Any) -> Any:
            leaf = plain_number(leaf)
            found: list[Any] | None = (
                floats if isinstance(leaf, float) else arrays if inspection.is_array(leaf) else None
            )
            if found is None:
                return leaf
            found.append(leaf)
            return _Given(len(found) - 1, leaf)

        args, kwargs = nests.map_leaves(number, (args, kwargs))
        out = None if "out" in self._arguments else kwargs.pop("out", None)
        given = self._bind(args, kwargs)
        if given.keys() != self._arguments.keys():
            raise TypeError(f"{self._name}: the plan takes the arguments {list(self._arguments)}, not {list(given)}.")
        places: dict[tuple[bool, int], int] = {}
        for name, pattern in self._arguments.items():
            self._match(pattern, given[name], name, places)
        for number_closed, (slot, array) in enumerate(zip(self._closed_slots, self._recording.closed, strict=True)):
            self._check_array(slot, array, any_layout=True)
            places[False, slot] = len(arrays) + number_closed
        program = self._recording.program
        recording, out_places = self._storing_to(out)
        order = (
            (*(places[False, slot] for slot in range(len(program.inputs))), *out_places),
            tuple(places[True, index] for index in range(len(program.scalars))),
        )
        recording.guards = tuple(places[True, index] for index in recording.guards)
        recording.order = None if all(each == tuple(range(len(each))) for each in order) else order
        return recording

    def _match(self, pattern: Any, given: Any, name: str, places: dict[tuple[bool, int], int]) -> None:
        """Checks an argument against what the plan was compiled with, and notes where its arrays and floats are."""
        if isinstance(pattern, Ref):
            if not isinstance(given, _Given) or isinstance(given.value, float) != pattern.is_scalar:
                kind = "a float" if pattern.is_scalar else "an array"
                raise TypeError(f"{self._name}: {name} must be {kind}, not {_shown(given)}.")
            places[pattern.is_scalar, pattern.index] = given.index
            if not pattern.is_scalar:
                self._check_array(pattern.index, given.value)
            elif pattern.index in self._recording.guards and not _same_bits(given.value, self._floats[pattern.index]):
                raise self._differs(name, given.value, self._floats[pattern.index])
        elif isinstance(pattern, tuple | list) and isinstance(given, tuple | list) and len(given) == len(pattern):
            for index, (expected, item) in enumerate(zip(pattern, given, strict=True)):
                self._match(expected, item, f"{name}[{index}]", places)
        elif isinstance(pattern, dict) and isinstance(given, dict) and given.keys() == pattern.keys():
            for key in pattern:
                self._match(pattern[key], given[key], f"{name}[{key!r}]", places)
        elif given is not pattern and (
            type(given) is not type(pattern) or isinstance(given, Traced) or given != pattern
        ):
            raise self._differs(name, given, pattern)

    def _differs(self, name: str, given: Any, expected: Any) -> ValueError:
        return ValueError(f"{self._name}: {name} is {_shown(given)}, but the plan was compiled for {_shown(expected)}.")

    def _check_array(self, slot: int, array: object, any_layout: bool = False) -> None:
        spec, expected = _spec_of(array), self._operands[slot].spec
        for what in ("shape", "dtype") if any_layout or stand_ins.of(array) else ("shape", "dtype", "strides"):
            if getattr(spec, what) != getattr(expected, what):
                raise ValueError(
                    f"{self._name}: {self._recording.input_name(slot)} differs in its "
                    f"{what.replace('strides', 'layout')}: it is {spec}, but the plan was compiled for {expected}."
                )

    def _storing_to(self, out: Any) -> tuple[Recording, list[int]]:
        """The recording with a further input, and a store, for each array of `out`; and their places in the call."""
        base, program = self._recording, self._recording.program
        values = dict(program.stores) | dict(enumerate(program.outputs, len(program.inputs)))
        pairs = nests.pairs(base.result, out, f"{self._name}: out")
        count = len(program.inputs) + sum(target is not None for _, target in pairs)
        inputs, stores, places, leaves = list(program.inputs), list(program.stores), [], []
        outputs: dict[int, int] = {}
        for leaf, target in pairs:
            if target is not None:
                if not isinstance(target, _Given) or isinstance(target.value, float) or not isinstance(leaf, Ref):
                    raise TypeError(f"{self._name}: out must be an array for an array result, not {_shown(target)}.")
                spec, value = _spec_of(target.value), values[leaf.index]
                if spec.shape != value.shape:
                    raise ValueError(f"{self._name}: out has the shape {spec.shape}, but the result has {value.shape}.")
                if spec.dtype != value.dtype:
                    raise TypeError(f"{self._name}: out has the dtype {spec.dtype}, but the result has {value.dtype}.")
                leaf = Ref(len(inputs))
                stores.append((len(inputs), value))
                inputs.append(input_array(value.shape, value.dtype, "out"))
                places.append(target.index)
            elif isinstance(leaf, Ref) and leaf.index >= len(program.inputs):
                leaf = Ref(count + outputs.setdefault(leaf.index, len(outputs)))
            leaves.append(leaf)
        if not places:
            return dataclasses.replace(base), places
        remaining = iter(leaves)
        return dataclasses.replace(
            base,
            program=dataclasses.replace(
                program, inputs=tuple(inputs), outputs=tuple(values[index] for index in outputs), stores=tuple(stores)
            ),
            result=nests.map_leaves(lambda _: next(remaining), base.result),
            read_at=base.read_at + (-math.inf,) * len(places),
            written_at=base.written_at + (math.inf,) * len(places),
        ), places

    def _compile(
        self, recording: Recording, layouts: Sequence[Layout], device: int, row_major: bool, offsets: Sequence[Offset]
    ) -> Compiled:
        layouts = recording.layouts(layouts)
        if (
            recording.program is self._recording.program
            and all(
                layout.strides == own.strides and layout.alignment >= own.alignment
                for layout, own in zip(layouts, self._layouts, strict=True)
            )
            and not (row_major and any(spec.layout != "contiguous" for spec in self.outputs))
            and not recording.overlaps(offsets)
        ):
            return self._compiled
        return recording.compile(layouts, self._target, row_major, offsets)


@pickling.rebuilds("plan")
def _rebuilt(description: pickling.Plain) -> Plan:
    """For this process's GPU. Only without one does a plan keep the target that it was made for."""
    return Plan(
        portable.restore(description["recording"]),
        portable.restore_nest(description["arguments"]),
        binders.restore(description["parameters"]),
        {slot: Operand.restore(operand) for slot, operand in description["operands"].items()},
        description["floats"],
        None if driver.device_count() else description["target"],
    )


def _spec_of(array: object) -> Spec:
    stand_in = stand_ins.of(array)
    return Spec(stand_in.shape, stand_in.dtype) if stand_in else Operand.of(array).spec


def _same_bits(a: float, b: float) -> bool:
    return struct.pack("d", a) == struct.pack("d", b)


def _shown(nest: Any) -> str:
    def leaf_text(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return "a float" if leaf.is_scalar else "an array"
        if isinstance(leaf, _Given):
            return repr(leaf.value) if isinstance(leaf.value, float) else "an array"
        return repr(leaf)

    if isinstance(nest, dict):
        return f"a dict with {list(nest)}"
    return f"({', '.join(map(_shown, nest))})" if isinstance(nest, tuple | list) else str(leaf_text(nest))
