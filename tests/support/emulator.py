"""Runs a plan on the CPU from what cuDNN and the driver would be told: descriptors, addresses and kernel source.

Unlike the Machine it never looks at the nodes of a call, so it checks how they were described. It knows convolution,
matmul, pointwise work, reductions, copies and fills, and takes each of cuDNN's modes at its word.
"""

import ctypes
import functools
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import interpreter, running

from cudnn_cy._compiler import link, pipeline, rewrite, scalars
from cudnn_cy._compiler.descriptions import _DATA_TYPES
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import dtypes, host
from cudnn_cy._ir.graph import Program
from cudnn_cy._ir.linear import Geometry
from cudnn_cy._runtime import steps
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.signature import SETTINGS

EMULATED = [pytest.mark.planning, pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")]

_DTYPES = {name: dtype for dtype, name in _DATA_TYPES.items() if dtype != "bool"}
_NAMES = {"mod": "fmod", "neq": "ne", "swish": "silu", "gelu_approx_tanh": "gelu_tanh"}
_NAMES |= {"max": "maximum", "min": "minimum"}
_REDUCTIONS = {"ADD": "sum", "AVG": "mean", "MUL": "prod", "MAX": "amax", "MIN": "amin", "AMAX": "abs_max"}
_PRODUCTS = {
    "OperationConvolutionForward": ("conv", "x", "w", "y"),
    "OperationConvolutionBackwardData": ("conv_backward_data", "dy", "w", "dx"),
    "OperationConvolutionBackwardFilter": ("conv_backward_filter", "x", "dy", "dw"),
    "OperationMatmul": ("matmul", "adesc", "bdesc", "cdesc"),
}
_UNARY = "sqrt exp log sin cos tan erf erfc tanh expm1 log1p fabs ceil floor"
_CUDA_ON_THE_HOST = f"""
#define __device__
#define __global__
{"".join(f"template <class T> T {f}(T x) {{ return __builtin_{f}(x); }}" for f in _UNARY.split())}
{"".join(f"template <class T> T {f}(T x, T y) {{ return __builtin_{f}(x, y); }}" for f in ("atan2", "fmod", "pow"))}
extern "C" {{ float fminf(float, float), fabsf(float), rintf(float), ldexpf(float, int); int ilogbf(float); }}
#define max(x, y) ((x) > (y) ? (x) : (y))
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __int_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#define __double2ll_rn(x) (x >= 0x1p63 ? ~0ULL >> 1 : x < -0x1p63 ? 1ULL << 63 : __builtin_llrint(x))
constexpr struct {{ unsigned x; }} blockIdx{{0}}, threadIdx{{0}}, blockDim{{1}}, gridDim{{1}};
"""
_ASSEMBLY = {
    'asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits))': "y = __builtin_bit_cast(_Float16, x.bits)",
    'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"((float)x))': "y = __builtin_bit_cast(Half, (_Float16)(float)x)",
}


@functools.cache
def host_kernel(source):
    """The generic kernel as a function of the CPU, which takes the bytes of its argument."""
    for assembly, plain in _ASSEMBLY.items():
        source = source.replace(assembly, plain)
    source = _CUDA_ON_THE_HOST + source + 'extern "C" void run(const Arguments* p) { main_(*p); }'
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["gcc", "-xc++", "-std=c++17", "-w", "-fwrapv", "-shared", "-fPIC", "-o", library, "-"]
        command += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as the GPU would
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library).run


def allocate(size):
    """Bytes at a multiple of 256, which read as NaN or -1 until they are written."""
    memory = np.full(size + 256, 0xFF, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size]


def numbers(storage, dtype):
    return host.convert(storage, dtype, interpreter.carrier(dtype).name).copy()


def _rounded(values, dtype):
    return host.convert(interpreter.saturated(values, dtype) if "int" in dtype else np.asarray(values), None, dtype)


def _mode(name, *xs):
    name = name.lower().removeprefix("cmp_").removesuffix("_fwd").replace("_bwd", "_backward")
    return interpreter.MODES[_NAMES.get(name, name)](*xs)


def _pointwise(operation, *xs):
    settings = operation.get("pw_descriptor")
    mode = settings.get("mode").name
    xs = [x.astype(_DTYPES[settings.get("math_prec").name]) for x in xs]
    xs = [x * (operation.get(f"alpha{index}") or 1) for index, x in enumerate(xs, 1)]
    if mode in ("IDENTITY", "BINARY_SELECT"):
        return np.where(xs[2], *xs[:2]) if xs[1:] else xs[0]
    if slope := settings.get("relu_lower_clip_slope"):
        return np.maximum(xs[0], xs[0] * slope)
    factors = [settings.get(name) for name in ("elu_alpha", "softplus_beta") if settings.get(name) is not None]
    return _mode(mode, *(x.astype(np.float64) for x in xs), *factors)


def _product(operation, name, a, b, shape):
    if name == "matmul":
        return a.astype(np.float64) @ b
    window = operation.get("conv_desc").get
    sizes = map(window, ("filter_strides", "pre_paddings", "post_paddings", "dilations"))
    x, w = (operation.get(n) or operation.get(f"d{n}") for n in "xw")
    groups = x.get("dimensions")[1] // w.get("dimensions")[1]
    params = {"geometry": Geometry(*sizes, groups, window("conv_mode").name == "CONVOLUTION"), "dtype": None}
    assert operation.get("beta") == 0
    return operation.get("alpha") * interpreter.RULES[name](a, b, **params, **({"shape": shape} if "_" in name else {}))


class Emulator:
    """`arrays` are views, in their storage types, on the bytes in `memory`. Stores change them."""

    def __init__(self, program, arrays, memory, floats=(), overlaps=(), strategy=None, dynamic=False):
        program, derive = scalars.hoist_scalars(program)
        program = rewrite.simplify(program)
        layouts = [
            pipeline.Layout(tuple(s // x.itemsize for s in x.strides), int(np.gcd(x.ctypes.data, 16))) for x in arrays
        ]
        self.scheduled = pipeline.schedule_program(
            program, layouts, Policy(dynamic=dynamic), Target.resolve("h100"), overlaps, strategy=strategy
        )
        self.linker = link.Linker(program, self.scheduled.calls, self.scheduled.homes)
        self.memory = list(memory)
        floats = [*floats, *(derive(floats) if derive else ())]
        self.bases = {steps.BASE_ABSOLUTE: 0, steps.BASE_ARENA: self._new(self.linker.arena)}
        self.bases[steps.BASE_SCALARS] = self._new(b"".join(struct.pack("df4x", x, x) for x in floats))
        addresses = [x.ctypes.data for x in arrays] + [self._new(y.buffer.size) for y in self.scheduled.outputs]
        self.bases.update(enumerate(addresses, steps.BASE_FIRST_ARRAY))
        for buffer in {place.buffer for call in self.scheduled.calls for place in call.reads + call.writes}:
            if buffer.kind == "constant":
                self.linker.addresses[buffer] = self._new(buffer.size if buffer.data is None else buffer.data.tobytes())

    def run(self):
        """The outputs, as numbers."""
        for call in self.linker.setup + self.linker.calls:
            with np.errstate(all="ignore"):
                getattr(self, f"_{call.kind}")(call)
            if call.workspace and not call.is_setup:
                self._view(call.workspace, "uint8", [call.scratch.size], [1])[...] = 0xFF
        return [numbers(self._view(y, y.dtype, y.shape, y.strides), y.dtype) for y in self.scheduled.outputs]

    def _new(self, content):
        self.memory.append(allocate(content if isinstance(content, int) else len(content)))
        if isinstance(content, bytes):
            self.memory[-1][:] = np.frombuffer(content, np.uint8)
        return self.memory[-1].ctypes.data

    def _address(self, place):
        base, offset = self.linker.locate(place)
        return self.bases[base] + offset

    def _view(self, place, dtype, shape, strides):
        """Of `place` it takes the address alone. NumPy checks the bounds."""
        if 0 in shape:
            return np.empty(shape, host.storage_dtype(dtype))
        address = self._address(place)
        [block] = [x for x in self.memory + self.linker.keep if 0 <= address - x.ctypes.data < x.nbytes]
        strides = [stride * dtypes.itemsize(dtype) for stride in strides]
        return np.ndarray(shape, host.storage_dtype(dtype), block, address - block.ctypes.data, strides)

    def _backend(self, call):
        views, known = {}, {}
        for operation in call.choice.graph:
            tensors = operation.tensors
            product, *names = _PRODUCTS.get(operation.kind) or (None, *list(tensors)[1:], next(iter(tensors)))
            *operands, result = (tensors[name] for name in names)
            for tensor in (x for x in tensors.values() if not x.get("is_virtual")):
                place, dtype = call.bound[tensor.get("unique_id")], _DTYPES[tensor.get("data_type").name]
                assert place.buffer.on_host == bool(tensor.get("is_by_value"))
                assert place.buffer.on_host or self._address(place) % tensor.get("byte_alignment") == 0
                views[tensor] = self._view(place, dtype, tensor.get("dimensions"), tensor.get("strides"))
                known.setdefault(tensor, numbers(views[tensor], dtype))
            xs, shape = [known[x] for x in operands], result.get("dimensions")
            y = _product(operation, product, *xs, shape) if product else _pointwise(operation, *xs)
            assert y.shape == shape
            dtype = _DTYPES[result.get("data_type").name]
            known[result] = numbers(_rounded(y, dtype), dtype)
            if not result.get("is_virtual"):
                views[result][...] = _rounded(y, dtype)
        first = call.choice.graph[0]
        factors = [first.get(name) for name in _PRODUCTS.get(first.kind, ())[1:3]]
        written = [x for x in views if call.bound[x.get("unique_id")].buffer in {y.buffer for y in call.writes}]
        for y, x in ((y, x) for y in written for x in views if x is not y):
            is_same = views[x].__array_interface__ == views[y].__array_interface__ and x not in factors
            assert is_same or not np.shares_memory(views[x], views[y]), "a step overwrites what it still reads"

    def _fixed(self, call):
        def described(index, descriptor):
            dtype, shape, strides = call.descriptors[descriptor].get_nd()
            return self._view(call.operands[index], _DTYPES[dtype.name], shape, strides)

        def read(index, descriptor):
            return numbers(described(index, descriptor), dtype)

        name, dtype = call.step.__name__, call.writes[0].dtype
        assert call.is_double == (dtype == "float64") or not call.descriptors
        if name == "Memcpy":
            y, x = (self._view(place, "uint8", call.integers, [1]) for place in call.operands)
            assert not np.shares_memory(x, y)
            y[...] = x
        elif name == "Memset":
            width, word, count = call.integers
            bits = {1: "int8", 2: "int16", 4: "int32"}[width]
            self._view(call.operands[0], bits, [count], [1]).view(f"u{width}")[...] = word
        elif name == "Set":
            number = self._view(call.operands[1], "float64" if call.is_double else "float32", (), ())
            described(0, 0)[...] = _rounded(number, dtype)
        elif name in ("Transform", "Spread"):
            assert name == "Spread" or described(0, 0).shape == described(1, 1).shape
            described(0, 0)[...] = described(1, 1)
        elif name == "Reduce":
            x, y, mode = read(0, 0), described(1, 1), call.descriptors[2].get()[0].name
            axes = tuple(axis for axis, size in enumerate(y.shape) if size == 1)
            y[...] = _rounded(interpreter.RULES["reduce"](x, _REDUCTIONS.get(mode, mode.lower()), axes, dtype), dtype)
        else:
            assert name in ("Binary", "Activation")
            xs = [read(index, 0) for index in range(1, len(call.operands))]
            described(0, 0)[...] = _rounded(_mode(call.descriptors[1].get()[0].name, *xs), dtype)

    def _generic(self, call):
        words = []
        for place in call.operands:
            view = self._view(place, place.dtype, place.shape, place.strides)
            words.append(view.flat[0].tobytes() if place.buffer.on_host else struct.pack("P", view.ctypes.data))
        host_kernel(call.source)(b"".join(words) + call.constants)


def emulate(function, *arrays):
    """As `running.interpret`, but each value has the digits of its own dtype."""
    inputs, results = running.trace(function, arrays)
    stored = [_rounded(x.values, x.dtype) for x in arrays]
    memory = [allocate(x.nbytes) for x in stored]
    views = [block.view(x.dtype).reshape(x.shape) for block, x in zip(memory, stored, strict=True)]
    for view, x in zip(views, stored, strict=True):
        view[...] = x
    program = Program(tuple(inputs), tuple(nests.leaves(results)))
    outputs = iter(Emulator(program, views, memory, dynamic=SETTINGS.get().policy.dynamic).run())
    return nests.map_leaves(lambda y: running.Array(next(outputs), y.dtype), results)
