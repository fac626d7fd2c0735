"""Calls every wrapper that needs no handle with plausible, empty, unset, extreme and mistyped arguments."""

import ast
import contextlib
import functools
import typing
from pathlib import Path

from support.calls.drawing import drawn
from support.fuzzing.misfits import MISFITS, REFUSALS
from support.fuzzing.survival import report

from cudnn_cy import NoDeviceError
from cudnn_cy import bindings as b

EXTREMES = [0, -1, 7, 9, 65536, 2**30, 2**31 - 1, -(2**31)]
FUSED_VALUES = [f"descriptors.{name}Descriptor | None" for name in ("Tensor", "Filter", "Convolution", "Activation")]
FUSED_VALUES += ["enums.FusedOpsPointerPlaceHolder", "enums.BatchNormMode", "float", "int"]

STUBS = {
    node.name: node
    for path in sorted(Path(b.__file__).parents[1].glob("*/*.pyi"))
    if path.parent.name in ("bindings", "_wrapping")
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_")
}
SIGNATURES = {
    name: {p.arg: ast.unparse(p.annotation) for p in node.args.args}
    for name, node in STUBS.items()
    if isinstance(node, ast.FunctionDef)
}
FUZZED = [
    name
    for name, signature in SIGNATURES.items()
    if not {"descriptors.Handle", "descriptors.BackendDescriptor"} & set(signature.values())
]


@functools.cache
def setters_of(name):
    return [f for f in FUZZED if "set_" in f and f"descriptors.{name}" in [*SIGNATURES[f].values()][:1]]


class Arguments:
    def __init__(self, rng, note):
        self.rng, self.note = rng, note
        self.wildness = self.rng.choice([0, 0.05, 0.2, 0.6])
        self.rank = self.rng.choice([3, 4, 4, 4, 5, 8])

    def is_wild(self):
        return self.rng.random() > 1 - self.wildness

    def of(self, function, **given):
        arguments = {
            name: given[name] if name in given else self.value(annotation, function)
            for name, annotation in SIGNATURES[function].items()
        }
        if arguments and not given and self.rng.random() > 0.75:
            arguments[self.rng.choice(list(arguments))] = self.rng.choice(MISFITS)
        return arguments

    def value(self, annotation, function):
        rng, name = self.rng, annotation.removesuffix(" | None").rpartition(".")[2]
        if annotation.endswith("| None") and rng.random() < 0.3:
            return None
        if annotation.startswith("descriptors.Descriptor |") or annotation.endswith("| float"):
            return self.value(rng.choice(FUSED_VALUES), function)
        if annotation.startswith("Sequence"):
            length = self.rank - 2 * ("convolution" in function or "pooling" in function)
            length = rng.choice([0, 1, 2, 7, 9, 40]) if self.is_wild() else length
            if "SeqDataAxis" in annotation and not self.is_wild():
                return rng.sample(list(b.SeqDataAxis), 4)
            return [self.value(annotation[9:-1], function) for _ in range(length)]
        if annotation.startswith("enums."):
            members = list(getattr(b, name))
            return rng.choice(members if self.is_wild() else members[:3])
        if name == "Handle":  # there is no GPU to make one for
            return b.TensorDescriptor()
        if name == "BackendDescriptor":
            return b.backend.Tensor()
        if name == "_Callback":
            return lambda *message: None
        if name in STUBS:
            return self.descriptor(name)
        if annotation.startswith("structs."):
            cls = getattr(b, name)
            return cls(*[self.field(hint) for hint in typing.get_type_hints(cls).values()])
        if name == "float":
            return rng.choice([0.0, -1.0, 1e30, float("inf"), float("nan")]) if self.is_wild() else 1.0
        if name == "DevicePointer":
            return None if self.is_wild() else 4096  # never followed: the fuzzer runs with no GPU visible
        if name == "Stream":
            return None
        return rng.choice(EXTREMES) if self.is_wild() else rng.choice([1, 1, 2, 4, 4, 32])

    def field(self, hint):
        if not isinstance(hint, type):
            return self.value("DevicePointer", "")
        return self.value(f"enums.{hint.__name__}" if hasattr(b, hint.__name__) else hint.__name__, "")

    def descriptor(self, name):
        """Unset, set, or left as a refused setter left it."""
        cls = getattr(b, name)
        made = cls(self.rng.choice(list(b.FusedOps))) if "FusedOps" in name else cls()
        setters = setters_of(name)
        for _ in range(0 if self.is_wild() or not setters else 3):
            setter = self.rng.choice(setters)
            with contextlib.suppress(*REFUSALS):
                arguments = self.of(setter, **{next(iter(SIGNATURES[setter])): made})
                self.note(f"{setter}({list(arguments.values())[1:]})")
                getattr(b, setter)(**arguments)
        return made


def call(function, rng, note):
    """Whether the call was accepted."""
    try:
        arguments = Arguments(rng, note).of(function)
        note(f"{function}({arguments})")
        repr((getattr(b, function)(**arguments), arguments))
    except (*REFUSALS, NoDeviceError):
        return False
    finally:
        if function == "set_callback":
            b.set_callback(0, lambda *message: None)
    return True


def search(function, note):
    return sum(drawn(lambda rng: call(function, rng, note), 8, copies=12))


def fuzz():
    """Prints how many calls each function accepted."""
    report([functools.partial(search, function) for function in FUZZED])
