"""Our calls as XLA's custom calls, with their gradients."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cudnn_cy._compiler import places
from cudnn_cy._compiler.planning import Layout
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import driver
from cudnn_cy._ir.graph import Value, substitute
from cudnn_cy._ir.leaves import input_array
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._runtime.executable import Executable
from cudnn_cy._tracing.recording import Recording
from cudnn_cy._tracing.staged import Indices, Staged
from cudnn_cy.interop.jax import _handler

TARGET = "cudnn_cy"
jax.ffi.register_ffi_target(TARGET, _handler.capsule(), platform="CUDA")


def take_part(recording: Recording, arrays: Sequence[Any], floats: Sequence[float]) -> list[Any]:
    """The inputs of the call, and then its outputs."""
    for slot in recording.written:
        raise ValueError(
            f"{recording.name}: {recording.input_name(slot)} is written to, which JAX's transformations cannot follow. "
            "Write to a clone inside a fused function, and return that."
        )
    staged = Staged.of(recording)
    if staged.is_random:
        raise ValueError(
            f"{recording.name}: it draws random numbers, and JAX may repeat or merge a call that has no key. Draw them "
            "with jax.random, and pass them in."
        )

    def forward(*primals: Any) -> tuple[Any, _Saved]:
        varying, inputs = tuple(i for i, x in enumerate(primals) if x.perturbed), [x.value for x in primals]
        extended, saved = staged.with_residuals(varying)
        outputs = _alike(launch(extended, inputs, floats), inputs)
        known = [*inputs, *outputs]
        return outputs[: len(staged.program.outputs)], _Saved([known[i] for i in saved], varying)

    def backward(kept: _Saved, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        extended, saved = staged.with_residuals(kept.varying)
        seeded = tuple(i for i, dy in enumerate(cotangents) if _is_given(dy))
        operands = [*kept.arrays, *(cotangents[i] for i in seeded)]
        gradients = _alike(launch(extended.pullback(saved, seeded, kept.varying), operands, floats), operands)
        found = dict(zip(kept.varying, gradients, strict=True))
        return tuple(found.get(i) for i in range(len(staged.program.inputs)))

    call = jax.custom_vjp(lambda *inputs: _alike(launch(staged, inputs, floats), inputs))
    call.defvjp(forward, backward, symbolic_zeros=True)
    operands = list(map(_of_jax, arrays))
    return [*arrays, *call(*_alike(operands, operands))]


def _alike(arrays: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """In shard_map, `arrays` as varying over each mesh axis that one of `others` does. JAX sums their gradients."""
    axes = frozenset().union(*map(_varying_axes, others))
    return [jax.lax.pcast(x, tuple(new), to="varying") if (new := axes - _varying_axes(x)) else x for x in arrays]


def _varying_axes(array: Any) -> frozenset[str]:
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)  # before 0.10


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["varying"])
@dataclasses.dataclass
class _Saved:
    arrays: list[Any]
    varying: Indices


def _is_given(cotangent: Any) -> bool:
    return not isinstance(cotangent, jax.custom_derivatives.SymbolicZero) and cotangent.dtype != jax.dtypes.float0


def _of_jax(array: Any) -> Any:
    return jax.numpy.asarray(array) if isinstance(array, jax.Array | np.ndarray) else jax.numpy.from_dlpack(array)


def _dtype(value: Value) -> Any:
    """Unless JAX has 64 bits switched on, it is the type of 32."""
    return jax.dtypes.canonicalize_dtype(jax.numpy.dtype(value.dtype))


def launch(staged: Staged, inputs: Sequence[Any], floats: Sequence[float]) -> list[Any]:
    """XLA also allocates the temporaries, as one more result."""
    types = [jax.ShapeDtypeStruct(y.shape, _dtype(y)) for y in staged.program.outputs]
    token, executable = _registered(staged, tuple(map(_dtype, (*staged.program.inputs, *staged.program.outputs))))
    numbers = np.array([*floats, *(executable.derive(tuple(floats)) if executable.derive else ()), 0], np.float64)
    arena = jax.ShapeDtypeStruct((-(-executable.arena_size // 256), 256), np.uint8)
    call = jax.ffi.ffi_call(TARGET, [*types, arena], vmap_method="sequential")
    return list(call(*inputs, numbers=numbers, token=np.int64(token)))[:-1]


def in_types(staged: Staged, dtypes: Sequence[Any]) -> Recording:
    """With its inputs and then its outputs in these."""
    program, names = staged.program, [str(dtype) for dtype in dtypes]
    inputs = tuple(input_array(x.shape, name) for x, name in zip(program.inputs, names, strict=False))
    mapping = {old: cast(new, old.dtype) for old, new in zip(program.inputs, inputs, strict=True)}
    outputs = tuple(map(cast, substitute(program.outputs, mapping), names[len(inputs) :]))
    program = dataclasses.replace(program, inputs=inputs, outputs=outputs, effects=(), any_layout=frozenset())
    return dataclasses.replace(staged.recording(), program=program)


def _registered(staged: Staged, dtypes: tuple[Any, ...]) -> tuple[int, Executable]:
    """The token names the computation, so it means the same in XLA's caches and in every process."""
    token = int.from_bytes(hashlib.sha256(f"{staged.text} {dtypes}".encode()).digest()[:7])
    if (found := _handler.find(token)) is None:
        recording = in_types(staged, dtypes)
        layouts = [Layout(places.dense_strides(x.shape)) for x in recording.program.inputs]

        def compiled(device: int) -> Any:
            return recording.compile(layouts, Target.local(device), row_major=True).executable

        found = _handler.register(token, compiled, driver.current_device() if staged.device is None else staged.device)
    return token, found
