"""The host time of calls so small that the GPU keeps up."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import harness
import torch
from backend_execute import SHAPES, tiny_convolution
from comparison import Row, check, normal
from torch.nn import functional

import cudnn_cy as dnn
from cudnn_cy import bindings as b

Loop = Callable[[int], object]


def from_c(arrays: list[Any], engine: int | str | None) -> Loop:
    """On the engine that we use, so that the difference is our own time."""
    handle = b.Handle()
    plan = tiny_convolution(handle, engine)
    workspace = dnn.empty(plan.workspace_size, "uint8")
    library, name, kind = ctypes.CDLL("libcudnn.so.9"), b.BackendAttributeName, b.BackendAttributeType
    verbs = ("CreateDescriptor", "SetAttribute", "Finalize", "Execute", "DestroyDescriptor")
    functions = [ctypes.cast(library[f"cudnnBackend{verb}"], ctypes.c_void_p).value or 0 for verb in verbs]
    attributes = name.VARIANT_PACK_UNIQUE_IDS, name.VARIANT_PACK_DATA_POINTERS, name.VARIANT_PACK_WORKSPACE
    names = [b.backend.VariantPack.kind, *attributes, kind.INT64, kind.VOID_PTR]
    repeat = harness.load_c("execute_from_c").repeat_with_new_packs

    def words(values: Any) -> Any:
        return (ctypes.c_long * len(values))(*values)

    def loop(calls: int) -> None:
        owners = map(ctypes.c_void_p, (handle.ptr, plan.ptr))
        operands = ctypes.c_long(len(arrays)), words(SHAPES), words([array.data_ptr() for array in arrays])
        if status := repeat(words(functions), words(names), *owners, *operands, ctypes.c_void_p(workspace.ptr), calls):
            raise SystemExit(f"The call from C failed with {b.Status(status).name}.")

    return loop


def into(plan: dnn.Plan, x: Any, w: Any, y: Any) -> Loop:
    def loop(calls: int) -> None:
        for _ in range(calls):
            plan(x, w, out=y)

    return loop


def calling(function: Callable[..., Any], *arguments: Any) -> Loop:
    def loop(calls: int) -> None:
        for _ in range(calls):
            function(*arguments)

    return loop


def rows() -> Iterator[Row]:
    x, w, y = (normal(*shape, channels_last=True) for shape in SHAPES.values())
    bias = normal(w.shape[0])
    weights, offsets = dnn.constant(w), dnn.constant(bias)
    plan = dnn.fuse(lambda x, w: dnn.conv2d(x, w)).compile(x, w)
    fused = dnn.fuse(lambda x: dnn.relu(dnn.conv2d(x, weights, offsets)))

    def unfused(x: Any) -> Any:
        return functional.relu(functional.conv2d(x, w, bias))

    writing = {
        "C": from_c([x, w, y], plan.steps[0].engine),
        "PyTorch": into(plan, x, w, y),
        "CuPy": into(plan, *map(cupy.from_dlpack, (x, w, y))),
    }
    for name, loop in writing.items():
        y.zero_()
        loop(1)
        check(name, y, functional.conv2d(x, w))
    check("eager", dnn.conv2d(x, w), functional.conv2d(x, w))
    check("fused", fused(x), unfused(x))
    allocating = {"eager": calling(dnn.conv2d, x, w), "their eager": calling(functional.conv2d, x, w)}
    allocating |= {"fused": calling(fused, x), "unfused": calling(unfused, x)}
    with torch.no_grad():
        times = harness.host_times(writing | allocating, rounds=80)
    for library in ("PyTorch", "CuPy"):
        yield Row(f"Host: `plan(x, w, out=y)`, {library} arrays", times[library], "C", times["C"])
    yield Row("Host: eager `conv2d`", times["eager"], "PyTorch", times["their eager"])
    yield Row("Host: fused conv + bias + ReLU", times["fused"], "PyTorch", times["unfused"])
