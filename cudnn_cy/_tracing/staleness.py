"""Keeps a trace from freezing what may change: Python state is guarded, and another library's results are refused."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import pickle
import random
import re
import sys
import types
import weakref
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from cudnn_cy._core import inspection, stand_ins
from cudnn_cy._core.array import ArrayBase
from cudnn_cy._tracing import cupy_access, nests
from cudnn_cy._tracing.aliases import overlap
from cudnn_cy._tracing.bytecode import Sign
from cudnn_cy._tracing.guards import Guard, Guards, Kind
from cudnn_cy._tracing.packages import code_of, is_installed
from cudnn_cy._tracing.reach import Reach
from cudnn_cy._tracing.runs import Runs
from cudnn_cy._tracing.torch_origins import Origins, storage_of
from cudnn_cy._tracing.trace import Trace, Traced

ALWAYS_GUARDED = 1 << 20  # bytes of a NumPy array
MANY_TRACES = 100  # for one cause, after which the logger warns
_CHUNK = 1 << 15  # elements that a checksum copies at a time
# Names in code that may take numbers out of an array.
_HOST_READS = {"float", "int", "bool", "item", "tolist", "math", "range", "round", "sorted", "str"}
# Those by which an array of floats may give integers.
_TO_INTEGERS = re.compile(r"arg(max|min|sort|partition|where)|\w*nonzero|searchsorted|digitize|astype|u?int[\dp]+")
_GENERATORS = {"default_rng", "RandomState", "Generator"}
_GRAD_MODES = {"no_grad", "enable_grad", "set_grad_enabled", "inference_mode"}
_REMEDY = "Compute it with cudnn_cy's functions, pass it as an argument, or make it a cudnn_cy.constant if it is fixed."
# The NumPy arrays that a traced body has changed, by their ids. Its next write may leave them equal, and so not show.
_written: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Before:
    """What a function can reach, each thing as it was before the code that names it ran."""

    def __init__(self, name: str, roots: Sequence[object], stack: contextlib.ExitStack) -> None:
        self.name, self.stack = name, stack
        self.codes: dict[int, types.CodeType] = {}  # those that have run, by their ids
        if code := code_of(roots[0]):  # which is sure to run
            self.codes[id(code)] = code
        self.reach = Reach(roots, self.codes)
        self.states: dict[int, tuple[Any, object]] = {}  # by id, each random generator with its state
        self.foreign: set[int] = set()  # the ids of those that an installed package has led to
        self.contents: dict[int, Guard] = {}  # of the writable NumPy arrays
        self.readable: list[Any] = []  # the arrays that it could compute from unseen
        self.packages: set[str] = set()  # of those
        self._count = 0
        self._note()
        if self.reach.waiting or self.reach.changing(None, False):  # the hook nearly doubles the time of tracing
            stack.enter_context(Runs(self.codes, self._start))

    def _start(self, code: int) -> None:
        if self.reach.follow(code):
            known = set(self.states)
            self._note()
            self.foreign |= self.states.keys() - known if is_installed(self.codes[code]) else set()

    @property
    def ran(self) -> Container[int] | None:
        """None if the hook was not needed, or was silent, as it is inside a debugger's own."""
        return self.codes if len(self.codes) > 1 else None

    def drawn(self) -> set[int]:
        """The ids of the generators that have advanced."""
        return {key for key, (generator, state) in self.states.items() if _state_of(generator) != state}

    def _note(self) -> None:
        new, self._count = self.reach.arrays[self._count :], len(self.reach.arrays)
        self.states |= {id(x): (x, _state_of(x)) for x in _generators(self.reach) if id(x) not in self.states}
        self.contents |= {id(x): guard_of(x) for x in new if _is_writable(x)}
        self.readable += (readable := [x for x in new if _is_host_readable(x)])
        if "cupy" in (packages := set(map(_package, readable))) - self.packages:
            self.stack.enter_context(cupy_access.refused(self.name, self.readable))
        self.packages |= packages


@contextlib.contextmanager
def watching(trace: Trace, roots: Sequence[object]) -> Iterator[None]:
    """Around the function's run. It adds to the trace's conditions, or raises ValueError."""
    with contextlib.ExitStack() as stack:
        start, origins = _Before(trace.name, roots, stack), Origins(trace)
        with origins.tracking():
            yield
    before, after, contents = start.reach, Reach(roots, start.codes), start.contents
    lifted, readable = {id(x) for x in trace.closed_arrays}, start.readable + origins.lent
    temporaries = _temporaries(trace, after)
    own = [x for x in temporaries if _library(x) not in ("torch", "jax")]
    new = [x for x in trace.closed_arrays if id(x) not in before.objects]
    own += (x for x in new if id(x) in after.objects and id(x) not in after.memoized and _is_host_readable(x))
    made = [x for x in own if not any(overlap(x, other) for other in readable)]
    makes_constants = not trace.snapshotted <= before.objects.keys()
    if start.drawn() - start.foreign and (made or not makes_constants):
        raise ValueError(f"{trace.name}: it draws a random number on the host, which would never change. {_REMEDY}")
    stale = [x for x in made if _may_be_stale(x, after.words.names, readable)]
    stale += (x for x in temporaries if _library(x) == "torch" and origins.is_unseen(x))
    if stale := stale or [x for x in new if _library(x) == "torch" and origins.is_stale(x)]:
        raise ValueError(
            f"{trace.name}: it uses a {type(stale[0]).__name__} that another library computes while the function is "
            f"traced. That happens only once, so later calls would use a stale value. {_REMEDY}"
        )
    # An operand may change at every call, and a large array is slow to read. They need a sign of work on the host.
    computes = bool(made or origins.has_numpy or trace.has_numpy_scalars or _HOST_READS & after.words.names)
    computes |= Sign.DECIDES in after.words.signs
    guards = after.ledger.read_guards() + _of_torch(trace, after)
    if origins.is_fixed or "torch" in after.libraries:
        guards.append(Guard(Kind.RESULT, sys.modules["torch"].get_default_dtype, None, "PyTorch's default dtype"))
    if any(_library(x) == "jax" for x in new):
        guards.append(Guard(Kind.ATTRIBUTE, sys.modules["jax"].config, "jax_enable_x64", "JAX's default dtypes"))
    arrays = [x for x in after.arrays if isinstance(x, np.ndarray) and id(x) not in trace.snapshotted]
    written = {id(x): x for x in arrays if id(x) in contents and not contents[id(x)].holds()}
    _written.update(written)
    if cause := "a NumPy array, which it writes," if written else _single_use(start, after, makes_constants):
        guards = [Guard(Kind.RESULT, object, None, cause)]  # no new object is the former one
        if next(_repeats(trace.name, cause)) == MANY_TRACES:
            logging.getLogger("cudnn_cy").warning("%s is traced at every call: %s may differ", trace.name, cause)
    computes |= any(id(x) in _written for x in arrays)
    for x in arrays:
        if computes or _may_give_index(x, after) or (x.nbytes <= ALWAYS_GUARDED and id(x) not in lifted):
            guards.append(contents.get(id(x)) or guard_of(x))
    if guards:
        trace.conditions.append(Guards(trace.name, guards))


@functools.lru_cache(maxsize=256)
def _repeats(name: str, cause: str) -> Iterator[int]:
    return itertools.count(1)


def guard_of(array: Any) -> Guard:
    return Guard(Kind.RESULT, lambda: _checksum(array), None, "a NumPy array")


def _checksum(array: Any) -> int:
    if array.size <= _CHUNK:
        return hash(array.tobytes())
    chunks: Any = np.nditer(array, ("external_loop", "buffered", "refs_ok"), buffersize=_CHUNK)
    return hash(tuple(hash(chunk.tobytes()) for chunk in chunks))


def _of_torch(trace: Trace, reach: Reach) -> list[Guard]:
    """A tensor can be given other memory, and a view that the function took depends on the grad mode."""
    if not hasattr(torch := sys.modules.get("torch"), "Tensor"):
        return []
    assert torch is not None
    lifted = {id(x): x for x in trace.closed_arrays if isinstance(x, torch.Tensor)}
    views = [x for key, x in lifted.items() if key not in reach.objects]
    trace.tracks = {id(x): x.grad_fn is not None for x in views if x._base is not None}
    viewed = set(map(storage_of, views))

    def placement(x: Any) -> Guard:
        return Guard(Kind.RESULT, lambda: (storage_of(x), x.storage_offset(), *x.shape, x.dtype), None, "a tensor")

    tensors = [x for x in reach.arrays if isinstance(x, torch.Tensor) and storage_of(x)]
    bases = [x for x in tensors if storage_of(x) in viewed]
    guards = [placement(x) for x in tensors if id(x) not in lifted or storage_of(x) in viewed]
    guards += (Guard(Kind.ATTRIBUTE, x, "requires_grad", "requires_grad") for x in bases)
    if _GRAD_MODES & (reach.words.attributes | reach.called) or any(x.requires_grad for x in bases):
        guards.append(Guard(Kind.RESULT, torch.is_grad_enabled, None, "PyTorch's grad mode"))
    return guards


def _may_give_index(array: Any, reach: Reach) -> bool:
    """Of a NumPy array. Its scalars serve as indices without a call of `int`."""
    if Sign.SLICES not in reach.words.signs:
        return False
    names = reach.words.attributes | reach.called
    return array.dtype.kind in "biu" or Sign.COMPARES in reach.words.signs or any(map(_TO_INTEGERS.fullmatch, names))


def _may_be_stale(array: Any, names: set[str], readable: Sequence[Any]) -> bool:
    """Of a new array. What comes from NumPy's is guarded, but not what comes from a GPU or a new generator."""
    has_sources = not all(isinstance(x, np.ndarray) for x in readable)
    if isinstance(array, np.ndarray):
        return bool(_GENERATORS & names or (has_sources and names & {"get", "asnumpy", "copy_to_host"}))
    return has_sources or "random" in names


def _single_use(before: _Before, after: Reach, makes_constants: bool) -> str | None:
    """What the function reads that no guard can hold still, if anything. It is then traced at each call."""
    for guard in before.reach.ledger.read_guards():
        if not guard.holds() and not (_is_scratch(guard.expected) and _is_scratch(guard.read())):
            return f"{guard.label}, which it writes,"
    if after.waiting and before.ran is None:
        return "what a function may have read unseen"
    if before.foreign and before.drawn() and not makes_constants:
        return "a random number that a package draws"
    if "__subclasses__" in after.words.attributes:
        return "the subclasses of a class"
    names, packages = after.words.names, before.packages
    if after.has_iterator or after.words.globals & {"open", "input"}:
        return "a file or an iterator"
    if after.words.globals & {"eval", "exec"}:
        return "what it evaluates from text"
    if "cupy" in packages and after.has_cupy_kernel:
        return "a CuPy array, which a kernel of CuPy's may write,"
    if packages - {"numpy", "cupy"} and (Sign.DECIDES in after.words.signs or names & {*_HOST_READS, "copy_to_host"}):
        return "an array that it may read on the host"
    return after.changing(before.ran, makes_constants)


def _is_scratch(value: object) -> bool:
    """Tensors of a trace cannot be read in a later one."""
    return all(isinstance(leaf, Traced) and leaf.trace is not None for leaf in nests.leaves(value))


def _library(array: object) -> str:
    stand_in = stand_ins.of(array)
    return stand_in.framework if stand_in else str(inspection.describe(array)["library"])


def _is_host_readable(array: Any) -> bool:
    """Whether a function could compute from it unseen. JAX's never change, and we see ours and PyTorch's being read."""
    roots = {kind.__module__.partition(".")[0] for kind in type(array).__mro__}
    return not isinstance(array, ArrayBase) and roots.isdisjoint(("torch", "jax", "jaxlib"))


def _package(array: object) -> str:
    roots = [kind.__module__.partition(".")[0] for kind in type(array).__mro__]
    return next((each for each in roots if each in ("numpy", "cupy")), roots[0])


def _is_writable(array: Any) -> bool:
    return isinstance(array, np.ndarray) and not array.__array_interface__["data"][1]  # `flags` may warn


def _temporaries(trace: Trace, reach: Reach) -> list[Any]:
    """The closed-over arrays that nothing but the trace holds."""
    arrays = [x for x in trace.closed_arrays if id(x) not in reach.objects]
    stand_in = [object()]  # held once, as the trace holds each array
    arrays += stand_in
    *counts, baseline = map(sys.getrefcount, arrays)
    return [x for x, count in zip(arrays, counts, strict=False) if count <= baseline]


def _generators(reach: Reach) -> list[Any]:
    found = [*reach.objects.values(), *[np.random] * ("random" in reach.words.attributes)]
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return [x for x in found if type(x) in kinds or x is random or x is np.random]


def _state_of(generator: Any) -> object:
    if type(generator) is np.random.Generator:
        return repr(generator.bit_generator.state)
    is_numpy_s = type(generator) is np.random.RandomState or generator is np.random
    return pickle.dumps(generator.get_state()) if is_numpy_s else generator.getstate()
