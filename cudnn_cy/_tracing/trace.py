"""A trace: the graph that a function builds, with the arrays that it takes, closes over and overwrites.

Graphs have no mutation. Writing to a tensor rebinds it to a new value, and a tensor that stands for a caller's array
is stored there when the program ends.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from cudnn_cy._compiler.policy import Policy
from cudnn_cy._core import dtypes, inspection, pickling, stand_ins
from cudnn_cy._ir import leaves
from cudnn_cy._ir.graph import Program, Shape, Value, made_since
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._ir.views import RESHAPE, VIEWS
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.dispatch import Ref
from cudnn_cy._tracing.recording import Recording
from cudnn_cy._tracing.signature import ACTIVE_TRACE, Identity, Symbol

MAX_OPERATIONS = 100_000
_UNROLLED = "A Python loop is unrolled when it is traced: fuse its body, and loop outside."


class Traced(Symbol):
    """A value of a trace, or a constant, which belongs to none."""

    __slots__ = ("_base", "_read_at", "_slot", "_stale", "_version", "_written_at", "value")

    def __init__(self, value: Value, trace: Trace | None) -> None:
        self.value = value
        self.trace = trace
        self._slot: int | None = None  # the input that it stands for
        self._base: Traced | None = None  # what it is a view of
        self._version = 0  # counts the writes; in a view, those that its base had had when it was taken
        self._stale = False  # a view of it was written
        self._read_at = -math.inf
        self._written_at = math.inf

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> str:
        return dtypes.Name(self.value.dtype)

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def __repr__(self) -> str:
        kind = ", constant" if self.trace is None else ""
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype!r}{kind})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.trace is not None:
            raise TypeError("A traced tensor cannot be pickled or copied. Pickle its Graph without it, or a Plan.")
        return pickling.reduced("constant", array=pickling.held(self.value.node.params["data"].array))

    def _no_elements(self, use: str) -> NoReturn:
        if self.trace is None:
            raise TypeError(f"A constant cannot be used {use}: it serves only as the operand of an operation.")
        if self.value.weak:
            raise TypeError(
                f"A float argument cannot be used {use} while the function is traced: its value is known only when "
                "the graph runs. Use cudnn_cy.where, or close over the number."
            )
        raise TypeError(
            f"A traced tensor cannot be used {use}: it has no elements until the graph runs. Use cudnn_cy's "
            "operations on it, such as cudnn_cy.where in place of an `if`."
        )

    def __bool__(self) -> bool:
        self._no_elements("in an `if`, or as a bool")

    def __float__(self) -> float:
        self._no_elements("as a Python float")

    def __int__(self) -> int:
        self._no_elements("as a Python int")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        self._no_elements("as a NumPy array")


_tensor_class = Traced


def set_tensor_class(cls: type[Traced]) -> None:
    """Names the subclass that users see, which has the operators and so belongs to a higher floor."""
    global _tensor_class
    _tensor_class = cls


def new_tensor(value: Value, trace: Trace | None) -> Traced:
    return _tensor_class(value, trace)


@pickling.rebuilds("constant")
def _rebuilt_constant(description: pickling.Plain) -> Traced:
    return new_tensor(leaves.constant(pickling.array_of(description["array"])), None)


class Trace:
    def __init__(self, name: str) -> None:
        self.name = name
        self.finished = False
        self.inputs: list[Value] = []
        self.scalars: list[Value] = []
        self.floats: list[float] = []  # the values of `scalars` in the call that is being traced
        self.guards: dict[int, None] = {}
        self.conditions: list[Callable[[], bool]] = []  # on what the function read besides its arguments
        self.snapshotted: set[int] = set()  # the ids of the arrays that the function made constants of
        self.has_numpy_scalars = False  # among the operands; the function may have read them from an array
        self.has_tensors = False  # of PyTorch among the arguments; its autocast then applies
        self._had_autograd = _is_autograd_on()
        self.untracked: dict[Value, Value | None] = {}  # see Recording
        self.tracks: dict[int, bool] = {}  # see Recording
        self.effects: list[Value] = []
        self.any_layout: list[Traced] = []
        self.restrictions: list[dict[str, Any]] = []  # options that were set inside the function
        self.operands: dict[Value, Traced] = {}  # of the operation that is being applied
        self.clock = 0  # orders the reads and writes
        self._operation_count = 0
        self._tensors: list[Traced] = []  # one for each input
        self._closed: dict[int, tuple[object, Traced]] = {}
        self._constants: dict[int, tuple[Traced, Traced]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = ACTIVE_TRACE.set(self)
        try:
            yield
        finally:
            ACTIVE_TRACE.reset(token)

    @property
    def closed_arrays(self) -> list[Any]:
        return [array for array, _ in self._closed.values()]

    @property
    def is_untracked(self) -> bool:
        """Whether the function is in a torch.no_grad() block of its own."""
        return self._had_autograd and not _is_autograd_on()

    def begin_operation(self) -> None:
        self.clock += 1
        self._operation_count += 1
        if self._operation_count > MAX_OPERATIONS:
            raise ValueError(f"{self.name}: a graph holds at most {MAX_OPERATIONS:,} operations. {_UNROLLED}")

    def input(self, shape: Shape, dtype: str, name: str) -> Traced:
        tensor = new_tensor(leaves.input_array(shape, dtype, name), self)
        tensor._slot = len(self.inputs)
        self.inputs.append(tensor.value)
        self._tensors.append(tensor)
        return tensor

    def argument(self, leaf: Any, name: str) -> Any:
        """What the function sees of an argument of the outermost call."""
        if isinstance(leaf, Identity):
            return leaf.target
        if isinstance(leaf, Traced):
            return leaf
        if inspection.is_array(leaf):
            self.has_tensors |= isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))
            return self._array(leaf, name)
        leaf = plain_number(leaf)
        if isinstance(leaf, float):
            self.scalars.append(leaves.input_scalar(name))
            self.floats.append(leaf)
            return new_tensor(self.scalars[-1], self)
        return leaf

    def lift(self, leaf: Any) -> Any:
        """An array or constant that the function met, as a tensor of this trace. Anything else is returned as it is."""
        if isinstance(leaf, Traced):
            if leaf.trace is None:
                return self._constants.setdefault(id(leaf), (leaf, new_tensor(leaf.value, self)))[1]
            if leaf.trace is not self:
                raise ValueError(_misplaced(leaf.trace))
            return leaf
        if isinstance(leaf, Identity):
            return leaf.target
        if inspection.is_array(leaf):
            if id(leaf) not in self._closed:
                self._closed[id(leaf)] = leaf, self._array(leaf, f"closed-over array {len(self._closed)}")
            return self._closed[id(leaf)][1]
        self.has_numpy_scalars |= isinstance(leaf, np.generic)
        return plain_number(leaf)

    def _array(self, array: object, name: str) -> Traced:
        if stand_in := stand_ins.of(array):
            return self.input(stand_in.shape, stand_in.dtype, name)
        try:
            view = inspection.describe(array)
        except TypeError as error:
            raise TypeError(f"{self.name}: {name}: {error}") from None
        return self.input(view["shape"], view["dtype"], name)

    def read(self, tensor: Traced) -> Value:
        base = tensor._base
        if tensor._stale or (base is not None and (base._stale or base._version != tensor._version)):
            raise ValueError(
                f"{self.name}: a tensor is used after memory that it shares was written through another tensor (one is "
                "a reshape, slice or other view of the other). A graph does not carry such a write over; take the view "
                "after the write, or compute a new tensor instead of writing in place."
            )
        (tensor if base is None else base)._read_at = self.clock
        return tensor.value

    def write(self, tensor: Traced, value: Value, what: str, is_untracked: bool = False) -> None:
        if value.weak:
            value = cast(value, tensor.value.dtype)
        if value.shape != tensor.shape:
            raise ValueError(f"{what} has the shape {tensor.shape}, but the result has {value.shape}.")
        if value.dtype != tensor.dtype:
            raise TypeError(f"{what} has the dtype {tensor.dtype}, but the result has {value.dtype}.")
        base = tensor._base
        owner = tensor if base is None else base
        if any(owner is local for _, local in self._constants.values()):
            raise ValueError(f"{what} is a constant, which cannot be written to.")
        if base is not None:
            if base._slot is not None:
                raise ValueError(
                    f"{what} is a view of {self.inputs[base._slot].node.params['name']}, and a graph cannot write "
                    "through a view. Take the view outside the function, and pass it in."
                )
            base._stale, tensor._base = True, None
        if is_untracked or self.is_untracked:
            value = RESHAPE(value, shape=value.shape)
            self.untracked[value] = tensor.value
        tensor.value = value
        tensor._version += 1
        tensor._written_at = min(tensor._written_at, self.clock)

    def view(self, value: Value) -> Traced:
        """The tensor of a result that may be a view of an operand, and then remembers that."""
        tensor = new_tensor(value, self)
        while value not in self.operands and value.op in VIEWS:
            value = value.node.inputs[0]
        if value in self.operands and not value.weak:
            operand = self.operands[value]
            tensor._base = operand if operand._base is None else operand._base
            tensor._version = tensor._base._version
        return tensor

    def keep_effects(self, values: Iterable[Value], since: int) -> None:
        self.effects.extend(node.output for node in made_since(values, since) if node.op.effect)

    def store_results(self, results: Any, out: Any, name: str) -> Any:
        """Writes `results` to the tensors of `out`, and gives what the call returns: `out`, where that is not None."""
        self.clock += 1
        writes = []
        for result, target in nests.pairs(results, out, f"{name}: out"):
            result, target = self.lift(result), self.lift(target)
            if target is not None and (not isinstance(target, Traced) or target.value.weak):
                kind = "float" if isinstance(target, Traced) else type(target).__name__
                raise TypeError(f"{name}: out must be an array, not {kind}.")
            if target is not None and not isinstance(result, Traced):
                raise TypeError(f"{name}: out was given for a result that is no array, but {result!r}.")
            if isinstance(result, Traced):  # taken first, since it may be among the targets
                result = new_tensor(self.read(result), self) if target is not None else result
            writes.append((result, target))
        for result, target in writes:
            if target is not None:
                self.write(target, result.value, f"{name}: out")
        returned = iter([result if target is None else target for result, target in writes])
        return nests.map_leaves(lambda _: next(returned), results)

    def record(self, results: Any, policy: Policy) -> Recording:
        self.clock += 1
        results = nests.map_leaves(self.lift, results)
        outputs: dict[int, tuple[int, Value]] = {}

        def refer(leaf: Any) -> Any:
            if isinstance(leaf, Passed):
                if leaf.value.weak:
                    return Ref(self.scalars.index(leaf.value), True)
                return Ref(self.inputs.index(leaf.value))
            if not isinstance(leaf, Traced):
                return leaf
            if leaf._slot is not None and leaf._version:
                return Ref(leaf._slot)
            return Ref(len(self.inputs) + outputs.setdefault(id(leaf), (len(outputs), self.read(leaf)))[0])

        result = nests.map_leaves(refer, results)
        program = Program(
            inputs=tuple(self.inputs),
            outputs=tuple(value for _, value in outputs.values()),
            scalars=tuple(self.scalars),
            stores=tuple((slot, tensor.value) for slot, tensor in enumerate(self._tensors) if tensor._version),
            effects=tuple(dict.fromkeys(self.effects)),
            any_layout=frozenset(outputs[id(tensor)][0] for tensor in self.any_layout),
        )
        return Recording(
            name=self.name,
            program=program,
            policy=_restricted(policy, self.restrictions),
            result=result,
            closed=tuple(self.closed_arrays),
            guards=tuple(self.guards),
            device=self._device(),
            read_at=tuple(tensor._read_at for tensor in self._tensors),
            written_at=tuple(tensor._written_at for tensor in self._tensors),
            conditions=tuple(self.conditions),
            untracked=self.untracked,
            tracks=self.tracks,
        )

    def is_intact_input(self, value: Value) -> bool:
        """Whether the caller's array, or float, still holds `value` after the call."""
        return value in self.scalars or any(tensor.value is value and not tensor._version for tensor in self._tensors)

    def finish(self) -> None:
        """Lets go of the arrays now: a trace and its tensors refer to each other, and would wait for the collector."""
        self.finished = True
        self._closed, self._constants, self._tensors, self.any_layout = {}, {}, [], []

    def _device(self) -> int | None:
        arrays = [constant.value.node.params["data"].array for constant, _ in self._constants.values()]
        devices = sorted({array.device for array in arrays if not isinstance(array, np.ndarray)})
        if len(devices) > 1:
            raise ValueError(f"{self.name}: its constants are on different GPUs, {devices}.")
        return devices[0] if devices else None


@dataclasses.dataclass(frozen=True)
class Passed:
    """Among the results of a trace, an input that is handed back as it came, without a copy."""

    value: Value


def plain_number(leaf: Any) -> Any:
    """NumPy's scalars as Python's."""
    if isinstance(leaf, float | np.floating):
        return float(leaf)
    return leaf.item() if isinstance(leaf, np.integer | np.bool_) else leaf


def _is_autograd_on() -> bool:
    return bool(getattr(sys.modules.get("torch"), "is_grad_enabled", bool)())


def active_trace() -> Trace | None:
    trace: Trace | None = ACTIVE_TRACE.get()
    return None if trace is None or trace.finished else trace


def trace_of(arguments: Any) -> Trace:
    """The active trace, or else that of the tensors among `arguments`, which is a Graph's."""
    trace = active_trace()
    if trace is None:
        trace = next(leaf.trace for leaf in nests.leaves(arguments) if isinstance(leaf, Traced) and leaf.trace)
        if trace.finished or not isinstance(trace, OpenTrace):
            raise ValueError(_misplaced(trace))
    return trace


class OpenTrace(Trace):
    """A trace that is found through its tensors, since no function is running."""

    def resume(self, recording: Recording, closed_slots: tuple[int, ...]) -> None:
        """Makes a new trace the one that `recording` was taken from."""
        program = recording.program
        self.inputs, self.effects = list(program.inputs), list(program.effects)
        stored = dict(program.stores)
        for slot, value in enumerate(program.inputs):
            tensor = new_tensor(stored.get(slot, value), self)
            tensor._slot, tensor._version = slot, int(slot in stored)
            tensor._read_at, tensor._written_at = recording.read_at[slot], recording.written_at[slot]
            self._tensors.append(tensor)
        for slot, array in zip(closed_slots, recording.closed, strict=True):
            self._closed[id(array)] = array, self._tensors[slot]
        for node in program.nodes():
            if node.op is leaves.CONSTANT:
                self.lift(new_tensor(node.output, None))
        self.clock = int(max(filter(math.isfinite, (0, *recording.read_at, *recording.written_at))))


def update(old_value: Value, new_value: Value) -> None:
    """Overwrites the argument that the running operation received as `old_value`, unseen by PyTorch's autograd."""
    trace = active_trace()
    if trace is None or old_value not in trace.operands or old_value.weak:
        raise TypeError("Only an array that was passed to the operation can be updated.")
    trace.write(trace.operands[old_value], new_value, f"{trace.name}: an array that is updated", is_untracked=True)


def _misplaced(trace: Trace) -> str:
    if trace.finished:
        return f"A tensor that was traced in {trace.name} is used after that trace ended. Return it from the function."
    return f"A tensor of {trace.name} is used in another graph, fused function or thread. Pass it as an argument."


def _restricted(policy: Policy, restrictions: list[dict[str, Any]]) -> Policy:
    """A graph has one policy, so what a part of it forbids holds for all, and what only a part permits for none."""
    for options in restrictions:
        limits = [limit for limit in (policy.workspace_limit, options.get("workspace_limit")) if limit is not None]
        policy = dataclasses.replace(
            policy,
            allow_tf32=policy.allow_tf32 and options.get("allow_tf32", True),
            deterministic=policy.deterministic or options.get("deterministic", False),
            autotune=policy.autotune or options.get("autotune", False),
            verify=policy.verify or options.get("verify", False),
            dynamic=policy.dynamic or options.get("dynamic", False),
            workspace_limit=min(limits, default=None),
            engine=options.get("engine") if policy.engine is None else policy.engine,
        )
    return policy
