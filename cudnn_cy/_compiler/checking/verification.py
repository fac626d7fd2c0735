"""`verify=True`: runs a plan step by step on memory of its own, and compares each step with an unfused run.

Both get the operands that the steps before have made of the caller's arrays, so errors do not add up, and a
disagreement is one engine's.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler import places
from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.checking import unfused
from cudnn_cy._compiler.checking.unfused import Array
from cudnn_cy._compiler.errata import Erratum
from cudnn_cy._compiler.kernels.repair import RepairCall
from cudnn_cy._compiler.link import Linker
from cudnn_cy._compiler.passes.scalars import Derive
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._compiler.planning import Planned
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import driver, dtypes, host, loader
from cudnn_cy._core.errors import VerificationError
from cudnn_cy._core.shapes import reach_back
from cudnn_cy._ir import recurrent, sampling
from cudnn_cy._ir.graph import Program, Value
from cudnn_cy._runtime.building import Allocation, Workshop
from cudnn_cy._runtime.executable import Executable

Compile = Callable[[Program, Target, Sequence[Erratum]], Executable]
# Composed of other steps, these would take too long or too much memory. Their reference is the same call in float64.
_NOT_COMPOSED = (recurrent.RECURRENT, recurrent.RECURRENT_BACKWARD, sampling.SAMPLE_BACKWARD)


class Verifier:
    def __init__(
        self,
        program: Program,
        planned: Planned,
        derive: Derive | None,
        policy: Policy,
        target: Target,
        compile: Compile,
    ) -> None:
        self.program, self.derive, self.policy, self.target, self.compile = program, derive, policy, target, compile
        # The others deliver the results to the caller's arrays, or scatter into them.
        self.calls = [
            call for call in planned.calls if all(p.buffer.kind not in ("input", "output") for p in call.writes)
        ]
        self.has_passed = False
        self._lock = threading.Lock()

    def check(self, name: str, addresses: Sequence[int], floats: Sequence[float], stream: int) -> None:
        """Raises VerificationError. It reads the inputs once `stream` has made them, and writes none of them."""
        assert self.target.device is not None
        with self._lock, Workshop(self.target.device) as workshop:
            if self.has_passed:
                return
            driver.synchronize(stream)
            floats = [*floats, *(self.derive(floats) if self.derive else ())]
            run = _Run(self, workshop, addresses, floats)
            last_use = {place.buffer: call for call in self.calls for place in _places(call)}
            repairs = {call.product: call for call in self.calls if isinstance(call, RepairCall)}
            for call in self.calls:
                run.step(call)
                if repair := repairs.get(call):  # a second run of it changes nothing
                    run.step(repair)
                is_checked = call.kind != "generic" and call.nodes[0].op not in unfused.UNCHECKED
                if is_checked and (fault := run.fault(call)):
                    raise _error(name, call, self.target, fault)
                run.free([place.buffer for place in _places(call) if last_use[place.buffer] is call])
            self.has_passed, self.calls = True, []


def _places(call: Call) -> list[Place]:
    return [*call.reads, *call.writes, *call.values.values(), *filter(None, [call.workspace])]


class _Run:
    """Each buffer has memory of its own, so that a step's operands are still there after it."""

    def __init__(self, of: Verifier, workshop: Workshop, inputs: Sequence[int], floats: Sequence[float]) -> None:
        self.of, self.workshop, self.inputs, self.floats = of, workshop, inputs, floats
        self.linker = Linker(of.program, Planned([], {}, [], [], []))
        self.memory: dict[Buffer, Allocation] = {}
        self.rng = np.random.default_rng(0)

    def step(self, call: Call) -> None:
        for buffer in {place.buffer for place in _places(call)} - self.linker.addresses.keys():
            if buffer.kind in ("temporary", "constant"):
                self.linker.addresses[buffer] = self._allocated(buffer)
        assert self.of.target.device is not None
        steps = [call.link(self.linker.locate, self.of.target)]
        executable = Executable(self.of.target.device, steps, 0, len(self.inputs), len(self.floats))
        executable.run(self.inputs, self.floats, self.workshop.stream)
        self.workshop.finish()

    def _allocated(self, buffer: Buffer) -> int:
        if hasattr(buffer.data, "ptr"):
            self.workshop.wait_for(buffer.data)
            return int(buffer.data.ptr)
        block = self.memory[buffer] = Allocation(buffer.size)
        if buffer.data is None:
            self.workshop.tile(block.ptr, buffer.size, bytes(1 << 16))
        else:
            self.workshop.upload(block.ptr, buffer.data.tobytes())
        return block.ptr

    def free(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self.memory.pop(buffer, None)

    def fault(self, call: Call) -> str | None:
        made = {value for node in call.nodes for value in node.outputs}
        written = {place.buffer for place in call.writes}
        operands = [value for value in call.values if value not in made]
        results = [value for value, place in call.values.items() if value in made and place.buffer in written]
        program, results = unfused.reference(call.nodes, operands, results)
        executable = self._compiled(call, program)
        tolerance = unfused.Tolerance(call.nodes, self.of.policy.allow_tf32)
        arrays = [self._read(call.values[value], tolerance.is_double) for value in operands]
        noise = [
            tolerance.precision * self.rng.uniform(-1, 1, value.shape) if _may_move(call, value) else None
            for value in operands
        ]

        def moved_by(sign: int) -> list[Array]:
            moved = [x if shift is None else x * (1 + sign * shift) for x, shift in zip(arrays, noise, strict=True)]
            return self._evaluate(program, executable, [*moved, np.array(sign * tolerance.rounding)])

        for value, expected, *moved in zip(results, moved_by(0), moved_by(1), moved_by(-1), strict=True):
            if fault := tolerance.fault(self._read(call.values[value]), expected, moved, value.dtype):
                return f"in its result {value!r}, {fault}"
        return None

    def _compiled(self, call: Call, program: Program) -> Executable:
        """By another route than the step's, where there is one."""
        node = call.nodes[0]
        shares_engine = call.kind == "fixed" or node.inputs[0].dtype == "float64"
        if shares_engine and node.op not in _NOT_COMPOSED and call.engine is not None:
            avoided = Erratum("it is being verified", call.operations, engines=[call.engine])
            try:
                return self.of.compile(program, self.of.target, [avoided])
            except b.NotSupportedError:
                pass
        return self.of.compile(program, self.of.target, [])

    def _evaluate(self, program: Program, executable: Executable, arrays: Sequence[Array]) -> list[Array]:
        sources = [Allocation(value.size * dtypes.itemsize(value.dtype)) for value in program.inputs]
        for block, array, value in zip(sources, arrays, program.inputs, strict=True):
            self.workshop.upload(block.ptr, np.asarray(array, value.dtype).tobytes())
        outputs = [places.new_place("output", value.shape, value.dtype) for value in program.outputs]
        targets = [Allocation(place.buffer.size) for place in outputs]
        executable.run([block.ptr for block in (*sources, *targets)], (), self.workshop.stream)
        return [self._download(block.ptr, place) for block, place in zip(targets, outputs, strict=True)]

    def _read(self, place: Place, is_double: bool = True) -> Array:
        """With floats as float64. A number is rounded as the step gets it."""
        buffer = place.buffer
        if buffer.on_host:
            number = buffer.data if buffer.kind == "literal" else self.floats[buffer.index]
            with np.errstate(over="ignore"):
                return np.full(place.shape, np.float32(number) if type(number) is float and not is_double else number)
        address = self.inputs[buffer.index] if buffer.kind == "input" else self.linker.addresses[buffer]
        return self._download(address, place)

    def _download(self, address: int, place: Place) -> Array:
        storage = host.storage_dtype(place.dtype)
        strides = [stride * storage.itemsize for stride in place.strides]
        if place.size:
            below = reach_back(place.shape, strides)
            content = self.workshop.download(address + place.byte_offset - below, place.span * storage.itemsize)
            array: Array = np.ndarray(place.shape, storage, content, below, strides)
        else:
            array = np.empty(place.shape, storage)
        return host.convert(array, place.dtype, "float64") if dtypes.is_floating(place.dtype) else array


def _may_move(call: Call, operand: Value) -> bool:
    return dtypes.is_floating(operand.dtype) and not call.values[operand].buffer.on_host


def _error(name: str, call: Call, target: Target, fault: str) -> VerificationError:
    release, (major, minor) = loader.load().version_text, target.capability
    node = call.nodes[0]
    engine = f"engine {call.engine}" if call.kind == "backend" else call.engine
    conditions = f"engines=[{call.engine!r}], cudnn={release!r}, gpus=['{major}.{minor}']"
    return VerificationError(
        f"{name}: {engine} ({call.engine_kind}) of cuDNN {release} on {target.name} disagrees with an unfused run of "
        f"{' + '.join(call.operations)} on {', '.join(map(repr, node.inputs))}: {fault}. No array was written. To "
        f"avoid that engine, call cudnn_cy.errata.add('it failed verification', {node.name!r}, {conditions}).",
        call.engine,
        call.operations,
    )
