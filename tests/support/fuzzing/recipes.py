"""A call's arguments as plain data, which can be damaged and printed before anything is made from it."""

import ctypes
import enum
import functools
import math
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
from support.fuzzing.backend_fuzz import execution_plan
from support.fuzzing.misfits import REFUSALS

from cudnn_cy import bindings as b
from cudnn_cy import empty

MOST_BYTES = 32 << 20  # a descriptor may call for more, and then meets an array that is too small
MOST_ASKED = 160 << 20  # a small recurrent network asks for tens of megabytes
AMPLE = 1 << 16
INTEGERS = [0, -1, 1, 3, 4099, 30011, 2**16 + 1, 2**30, 2**31 - 1]
REALS = [0.0, 1.0, -1.0, 1e30, math.nan]


@dataclass(frozen=True)
class Made:
    """An object of the class `cls`, after each of `steps`: the name of a function, and its other arguments."""

    cls: str
    steps: tuple = ()
    given: tuple = ()  # to the constructor
    closed: bool = False

    def __repr__(self):
        steps = "".join(f".{name}({', '.join(map(show, arguments.values()))})" for name, arguments in self.steps)
        return f"{self.cls}({', '.join(map(show, self.given))}){steps}{'.close()' * self.closed}"


@dataclass(frozen=True)
class Memory:
    """A GPU array: `of` zero bytes, or as many as the argument of that name says; or the integers `holding`."""

    of: str | int = AMPLE
    holding: tuple = ()
    most: int = MOST_ASKED
    offset: int = 0

    def __repr__(self):
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Memory, name)]
        return f"Memory({', '.join(changed)})"


@dataclass(frozen=True)
class Asked:
    """A size that `function` gives for the call's own arguments: those of the same names, or as `renamed` says."""

    function: str
    index: int | None = None
    renamed: dict = field(default_factory=dict)
    share: float = 1

    def __repr__(self):
        return f"{self.share} * {self.function}"


@dataclass(frozen=True)
class Provided:
    """What only the process that makes the call can have: "handle", "plan" or "graph"."""

    what: str
    given: tuple = ()

    def __repr__(self):
        return f"{self.what}{self.given or ''}"


HANDLE = Provided("handle")


@functools.cache
def cuda():
    return ctypes.CDLL("libcuda.so.1")


def made(cls, *steps, given=()):
    """Each step is a function's name, followed by its arguments after the first."""
    return Made(cls, tuple((name, dict(enumerate(arguments))) for name, *arguments in steps), given)


def show(value):
    if isinstance(value, list):
        return f"[{', '.join(map(show, value))}]"
    return value.name if isinstance(value, enum.Enum) else repr(value)


def damages(value):
    """Each thing that `value` could wrongly be, with a word for the kind of mistake."""
    if isinstance(value, Made):
        yield from _damaged_object(value)
    elif isinstance(value, Memory):
        yield from [("none", None), ("short", replace(value, most=4)), ("odd address", replace(value, offset=1))]
    elif isinstance(value, Asked):
        yield from [("size", replace(value, share=share)) for share in (0, 0.01, 0.5, 2)]
    elif isinstance(value, enum.Enum):
        yield from [("enum", member) for member in type(value) if member != value]
    elif isinstance(value, int | float):
        yield from [("number", other) for other in (REALS if isinstance(value, float) else INTEGERS) if other != value]
    elif isinstance(value, list) and value:
        yield from [("length", other) for other in ([], value[:-1], value[2:], [*value, value[-1]], value + value)]
        for index, item in enumerate(value):
            for kind, other in damages(item):
                yield kind, [*value[:index], other, *value[index + 1 :]]


def _damaged_object(value):
    yield from [("none", None), ("closed", replace(value, closed=True))]
    if value.steps:
        yield "unset", replace(value, steps=())
    for kind, given in damages(list(value.given)):
        if kind != "length":
            yield kind, replace(value, given=tuple(given))
    for index, (name, arguments) in enumerate(value.steps):
        before, after = value.steps[:index], value.steps[index + 1 :]
        if len(value.steps) > 1:
            yield from [("half set", replace(value, steps=steps)) for steps in (before + after, before, after)]
        for key, argument in arguments.items():
            if not (name.endswith("_attribute") and isinstance(argument, enum.Enum) and key == 0):
                for kind, other in damages(argument):
                    yield (
                        f"{index}.{key} {kind}",
                        replace(value, steps=(*before, (name, {**arguments, key: other}), *after)),
                    )
        if name == "set_tensor_nd_descriptor_ex":
            _, data_type, shape = arguments.values()
            packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            for strides in ([1] * len(shape), packed[::-1], [999 * s for s in packed], [-s for s in packed]):
                yield "strides", made(value.cls, ("set_tensor_nd_descriptor", data_type, shape, strides))


def size_of(thing):
    """The bytes of memory that a size or a descriptor calls for."""
    try:
        if isinstance(thing, b.TensorDescriptor):
            return b.get_tensor_size_in_bytes(thing)
        if isinstance(thing, b.FilterDescriptor):
            return b.get_filter_size_in_bytes(thing)
        if isinstance(thing, b.RNNDataDescriptor):
            data = b.get_rnn_data_descriptor(thing)
            return 8 * data.max_seq_length * len(data.seq_length_array) * data.vector_size
        if isinstance(thing, b.SeqDataDescriptor):
            return 8 * math.prod(b.get_seq_data_descriptor(thing).dim_a)
    except REFUSALS:
        return AMPLE
    return thing if isinstance(thing, int) else AMPLE


class Kitchen:
    """Makes one call's arguments, and keeps all that it made alive."""

    def __init__(self, handle, signatures, note):
        self.handle, self.signatures, self.note = handle, signatures, note
        self.arguments, self.kept = {"handle": handle}, []

    def cook(self, recipes):
        """Sizes are asked for when the descriptors are there, and memory comes last."""
        for name in sorted(recipes, key=lambda name: {Asked: 1, Memory: 2}.get(type(recipes[name]), 0)):
            self.arguments[name] = self.make(recipes[name])
        return {name: self.arguments[name] for name in recipes}

    def make(self, recipe):
        if isinstance(recipe, list):
            return [self.make(item) for item in recipe]
        maker = {Made: self.object, Memory: self.memory, Asked: self.size, Provided: self.provided}.get(type(recipe))
        self.kept.append(maker(recipe) if maker else recipe)
        return self.kept[-1]

    def object(self, recipe):
        result = getattr(b, recipe.cls)(*recipe.given)
        for name, arguments in recipe.steps:
            values = [self.make(argument) for argument in arguments.values()]
            self.note(name)
            if name == "make_fused_ops_plan":
                b.make_fused_ops_plan(self.handle, result, *values)
            else:
                getattr(b, name)(result, *values)
        if recipe.closed:
            result.close()
        return result

    def memory(self, recipe):
        content = np.array(recipe.holding, np.int32).view(np.uint8)
        measure = self.arguments.get(recipe.of, recipe.of)
        size = min(
            content.size or size_of(measure), recipe.most, MOST_ASKED if isinstance(measure, int) else MOST_BYTES
        )
        if size <= 0:
            return None
        whole = empty(recipe.offset + size, "uint8")
        start, length = ctypes.c_void_p(whole.ptr + recipe.offset), ctypes.c_size_t(size)
        if content.size:
            assert cuda().cuMemcpyHtoD_v2(start, content.tobytes(), length) == 0
        else:
            assert cuda().cuMemsetD8_v2(start, 0, length) == 0
        if not recipe.offset:
            return whole
        interface = {"shape": (size,), "typestr": "|u1", "data": (whole.ptr + recipe.offset, False), "version": 3}
        return SimpleNamespace(__cuda_array_interface__=interface, base=whole)

    def size(self, recipe):
        names = [recipe.renamed.get(name, name) for name in self.signatures[recipe.function]]
        self.note(recipe.function)
        try:
            answer = getattr(b, recipe.function)(*[self.arguments.get(name, name) for name in names])
        except REFUSALS:
            return AMPLE
        return min(int(recipe.share * (answer if recipe.index is None else answer[recipe.index])), MOST_ASKED)

    def provided(self, recipe):
        if recipe.what == "graph":
            graph = ctypes.c_void_p()
            assert cuda().cuGraphCreate(ctypes.byref(graph), 0) == 0
            return graph.value
        if recipe.what == "plan":
            return execution_plan(self.handle, *recipe.given)
        return self.handle
