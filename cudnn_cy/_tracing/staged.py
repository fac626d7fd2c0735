"""A traced call as a pure function of arrays and floats, which another framework can run and differentiate."""

from __future__ import annotations

import base64
import dataclasses
import functools
import io
import math
import operator
import pickle
import uuid
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from cudnn_cy._compiler.compile import Compiled
from cudnn_cy._compiler.planning import Layout
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import dtypes, inspection, pickling
from cudnn_cy._core.array import ArrayBase
from cudnn_cy._ir import portable
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Node, Program, Value, ancestors, next_serial, substitute
from cudnn_cy._ir.leaves import INPUT, input_array, literal
from cudnn_cy._ir.pooling import POOL
from cudnn_cy._ir.scattering import SURROGATE
from cudnn_cy._ir.views import DETACH
from cudnn_cy._tracing.dispatch import Dispatcher, Ref
from cudnn_cy._tracing.recording import Offset, Recording
from cudnn_cy._tracing.trace import Traced, new_tensor, trace_of
from cudnn_cy._tracing.vjp import residuals_of

MOST_INLINE_BYTES = 64 << 10  # of a constant in `text`; a larger one is only named, and known in this process alone
Indices = tuple[int, ...]
_large: dict[str, Any] = {}


class Staged(Dispatcher):
    """Call it with the arrays and then the floats. It gives a list of new arrays, and writes to nothing."""

    def __init__(self, name: str, program: Program, policy: Policy, device: int | None = None) -> None:
        self._name, self._ignores_options = name, True
        self.program, self.policy, self.device = program, policy, device
        self._forwards: dict[Indices, tuple[Staged, Indices]] = {}
        self._pullbacks: dict[tuple[Indices, ...], Staged] = {}

    @staticmethod
    def of(recording: Recording) -> Staged:
        """What the call writes comes after its outputs."""
        if recording.staged is None:
            program = recording.program
            outputs = *program.outputs, *(value for _, value in program.stores)
            if recording.untracked:
                unseen = [
                    DETACH(y, shape=y.shape) if slot in recording.written_untracked else y for slot, y in program.stores
                ]
                outputs = _as_pytorch_tracks((*program.outputs, *unseen), recording.untracked)
            pure = dataclasses.replace(program, outputs=outputs, stores=())
            recording.staged = Staged(recording.name, pure, recording.policy, recording.device)
        staged: Staged = recording.staged
        return staged

    @functools.cached_property
    def is_random(self) -> bool:
        return any(node.op.effect for node in ancestors(self.program.outputs))

    @functools.cached_property
    def read_inputs(self) -> set[int]:
        read = {node.output for node in ancestors(self.program.outputs)}
        return {slot for slot, x in enumerate(self.program.inputs) if x in read}

    @functools.cached_property
    def sources(self) -> list[int]:
        """For each output, a bit for each input that its gradient reaches."""
        bits = {x: 1 << i for i, x in enumerate(self.program.inputs) if dtypes.is_floating(x.dtype)}
        for node in ancestors(self.program.outputs):
            if node.inputs and node.op is not DETACH:
                joined = functools.reduce(operator.or_, (bits.get(x, 0) for x in node.inputs))
                bits |= {y: joined for y in node.outputs if dtypes.is_floating(y.dtype)}
        return [bits.get(y, 0) for y in self.program.outputs]

    def with_residuals(self, varying: Indices) -> tuple[Staged, Indices]:
        """The same with further outputs, and which of its inputs and outputs the gradients of `varying` inputs read."""
        if varying not in self._forwards:
            program, since = self.program, next_serial()
            seeds = [input_array(y.shape, y.dtype) for y in program.outputs]
            gradients = backward(program.outputs, seeds, [program.inputs[i] for i in varying])
            needed = [value for value in residuals_of(gradients, since) if not value.weak]
            # PyTorch lets a result of pooling be overwritten before the backward pass, so that is kept apart.
            known = {*program.inputs, *(y for y in program.outputs if y.op is not POOL)}
            outputs = *program.outputs, *(value for value in needed if value not in known)
            free = program.any_layout | frozenset(range(len(program.outputs), len(outputs)))
            places = {y: i for i, y in enumerate(outputs, len(program.inputs))}
            places |= {x: i for i, x in enumerate(program.inputs)}
            made = self._like(self._name, dataclasses.replace(program, outputs=outputs, any_layout=free))
            self._forwards[varying] = made, tuple(places[value] for value in needed)
        return self._forwards[varying]

    def pullback(self, saved: Indices, seeded: Indices, varying: Indices) -> Staged:
        """From the `saved` inputs and outputs, and cotangents of the `seeded` outputs, to the inputs' gradients."""
        if (key := (saved, seeded, varying)) not in self._pullbacks:
            program = self.program
            values, outputs = (*program.inputs, *program.outputs), [program.outputs[i] for i in seeded]
            seeds = [input_array(y.shape, y.dtype, "a cotangent") for y in outputs]
            given = [input_array(values[i].shape, values[i].dtype, "a saved array") for i in saved]
            gradients = backward(outputs, seeds, [program.inputs[i] for i in varying])
            gradients = substitute(gradients, {values[i]: new for i, new in zip(saved, given, strict=True)})
            inputs = *given, *seeds
            if any(x.op.effect or (x.op is INPUT and x.output not in inputs) for x in ancestors(gradients)):
                raise RuntimeError(
                    f"{self._name}: this higher derivative needs an array that the call did not keep. Take it with "
                    "cudnn_cy.vjp inside the function."
                )
            made = Program(inputs, tuple(gradients), program.scalars)
            self._pullbacks[key] = self._like(f"the gradient of {self._name}", made)
        return self._pullbacks[key]

    def _like(self, name: str, program: Program) -> Staged:
        return Staged(name, program, self.policy, self.device)

    @functools.cached_property
    def text(self) -> str:
        """All that it computes, for `restored`. There every output has the layout that PyTorch would give it."""
        usual, stream = vars(Policy()), io.BytesIO()
        options = {name: value for name, value in vars(self.policy).items() if value is not usual[name]}
        program = portable.describe(dataclasses.replace(self.program, any_layout=frozenset()))
        _Writer(stream, protocol=5).dump({"format": pickling.FORMAT, "options": options, "program": program})
        return f"{self._name}:{base64.b64encode(zlib.compress(stream.getvalue())).decode()}"

    def recording(self) -> Recording:
        count, total = len(self.program.inputs), len(self.program.inputs) + len(self.program.outputs)
        result, times = [*map(Ref, range(count, total))], ((0.0,) * count, (math.inf,) * count)
        return Recording(self._name, self.program, self.policy, result, (), (), self.device, *times)

    def inlined(self, tensors: Sequence[Traced], floats: Sequence[float]) -> list[Traced]:
        """Its outputs as a part of the active trace. Each use draws random numbers of its own."""
        trace, program = trace_of(()), self.program
        trace.restrictions.append(vars(self.policy))
        values = *map(trace.read, tensors), *(literal(float(x)) for x in floats[: len(program.scalars)])
        mapping = dict(zip((*program.inputs, *program.scalars), values, strict=True))
        draws = [node for node in ancestors(program.outputs) if node.op.effect]
        mapping |= {node.output: node.op(**node.params) for node in draws}
        return [new_tensor(y, trace) for y in substitute(program.outputs, mapping)]

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        raise TypeError(f"{self._name}: another framework's transformation cannot be part of a fused function.")

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
        for value, array in zip(self.program.inputs, args[: len(args) - len(self.program.scalars)], strict=True):
            view = inspection.describe(array)
            if (view["shape"], view["dtype"]) != (value.shape, value.dtype):
                raise ValueError(f"{self._name}: it was traced for {value!r}, not for {view['dtype']}{view['shape']}.")
        return self.recording()

    def _compile(
        self, recording: Recording, layouts: Sequence[Layout], device: int, row_major: bool, offsets: Sequence[Offset]
    ) -> Compiled:
        return recording.compile(recording.layouts(layouts), Target.local(device), row_major)


def _as_pytorch_tracks(values: Sequence[Value], untracked: Mapping[Value, Value | None]) -> tuple[Value, ...]:
    """The same values, with the gradients that `Recording.untracked` describes."""
    new: dict[Value, Value] = {}
    for node in ancestors([*values, *filter(None, untracked.values())]):
        inputs = tuple(new[x] for x in node.inputs)
        # No gradient goes behind a DETACH, so it keeps its operand, and a stored value skips the surrogate below.
        copy = Node(node.op, inputs, node.params) if inputs and node.op is not DETACH else node
        new.update(zip(node.outputs, copy.outputs, strict=True))
        if (y := node.outputs[0]) in untracked:
            new[y] = DETACH(y, shape=y.shape)
            if (old := untracked[y]) and dtypes.is_floating(old.dtype):
                new[y] = SURROGATE(new[y], new[old])
    return tuple(new[y] for y in values)


@functools.lru_cache(maxsize=1024)
def restored(text: str) -> Staged:
    name, _, content = text.rpartition(":")
    description = _Reader(io.BytesIO(zlib.decompress(base64.b64decode(content)))).load()
    pickling.check_format(description["format"], "exported call")
    return Staged(name, portable.restore(description["program"]), Policy(**description["options"]))


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, ArrayBase):
            return None
        if math.prod(value.shape) * dtypes.itemsize(value.dtype) <= MOST_INLINE_BYTES:
            return pickling.elements(value)
        name = next((name for name, known in _large.items() if known is value), uuid.uuid4().hex)
        _large[name] = value
        return name


class _Reader(pickle.Unpickler):
    """The text may come from a file, so it can name no code."""

    def persistent_load(self, found: Any) -> Any:
        if isinstance(found, str) and found not in _large:
            raise ValueError(
                "The call holds a large constant of another process. Make that an argument, and export it."
            )
        return _large[found] if isinstance(found, str) else found

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"A traced call cannot hold a {module}.{name}.")
