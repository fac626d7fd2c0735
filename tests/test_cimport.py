"""Builds examples/cimport as a third party would, and uses it."""

import importlib.util
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import reference
from support.fuzzing.operands import asarray
from support.tolerance import assert_close

import cudnn_cy
from cudnn_cy import bindings as b

ROOT = Path(__file__).parents[1]
PACKAGE_PARENT = str(Path(cudnn_cy.__file__).parents[1])

BESIDE_THE_HEADER = '''
from cudnn_cy.bindings.capi cimport check_status, cudnnDataType_t, cudnnGetTensorNdDescriptor
from cudnn_cy.bindings.descriptors cimport TensorDescriptor

cdef extern from "cudnn.h":
    """
    static int is_half(int type) { return (cudnnDataType_t)type == CUDNN_DATA_HALF; }
    """
    bint is_half(int type)

def holds_halves(TensorDescriptor desc):
    cdef cudnnDataType_t data_type
    cdef int rank
    cdef int dimensions[8]
    cdef int strides[8]
    check_status(cudnnGetTensorNdDescriptor(desc.handle, 8, &data_type, &rank, dimensions, strides))
    return is_half(data_type)
'''


def python(*arguments, cwd, **environment):
    # Unoptimized, since the compiler takes most of these tests' time.
    environment = os.environ | {"CFLAGS": "-O0"} | environment
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def load(name, folder):
    (path,) = folder.glob(f"{name}.*.so")
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cimport")
    shutil.copytree(ROOT / "examples" / "cimport", folder / "source", ignore=shutil.ignore_patterns("build", "*.c"))
    offline = ("--no-build-isolation", "--no-index", "--no-deps")
    python("-m", "pip", "install", *offline, "--target", "site", "./source", cwd=folder)
    return load("nogil_convolution", folder / "site")


def test_descriptors_give_the_output_shape(example):
    assert example.Convolution((2, 3, 9, 8), (4, 3, 3, 2), padding=1, stride=2).output_shape == (2, 4, 5, 5)


def test_a_status_becomes_the_packages_exception(example):
    with pytest.raises(b.BadParamError) as caught:
        example.Convolution((2, 3, 9, 8), (4, 3, 3, 2), stride=0)
    assert "stride" in caught.value.detail.lower()


@pytest.mark.gpu
def test_threads_convolve_with_a_handle_each(example):
    def convolve(seed):
        generator = np.random.default_rng(seed)
        host = [generator.standard_normal(shape, np.float32) for shape in ((2, 3, 9, 8), (4, 3, 3, 2))]
        convolution = example.Convolution(host[0].shape, host[1].shape, padding=1, stride=2)
        x, w, y = map(asarray, (*host, np.full(convolution.output_shape, np.nan, np.float32)))
        with b.Handle() as handle:
            convolution(handle, x.ptr, w.ptr, y.ptr)
            return y.numpy(), reference.conv(*host, stride=2, padding=1)

    with ThreadPoolExecutor(4) as pool:
        for actual, expected in pool.map(convolve, range(4)):
            assert_close(actual, expected)


@pytest.mark.gpu
def test_a_plan_runs_on_raw_pointers(example):
    start, shift = np.random.default_rng(0).standard_normal((2, 4, 8, 16), np.float32)
    x, scratch, closed = map(cudnn_cy.asarray, (start, start, shift))
    plan = cudnn_cy.fuse(lambda x, rate: cudnn_cy.tanh(x * rate + closed)).compile(x, 1.0)
    example.iterate(plan, x, scratch, 0.5, 3)
    expected = start.astype(np.float64)
    for _ in range(6):
        expected = np.tanh(expected * 0.5 + shift)
    np.testing.assert_allclose(x.numpy(), expected, atol=1e-4)
    assert example.thread_handle().ptr == example.thread_handle().ptr != 0

    with pytest.raises(ValueError, match="takes 2 addresses and 0 floats, not 2 and 1"):
        example.iterate(cudnn_cy.fuse(lambda x: x + x).compile(x), x, scratch, 0.5, 1)


@pytest.mark.planning
def test_only_a_plan_that_can_run_is_bound(example):
    plan = cudnn_cy.fuse(lambda x: x + x).compile(cudnn_cy.Spec(8, "float32"), target="h100")
    with pytest.raises(cudnn_cy.NoDeviceError, match="inspected but not run"):
        example.iterate(plan, None, None, 0.5, 1)
    with pytest.raises(TypeError, match="expected a Plan"):
        example.iterate(len, None, None, 0.5, 1)


def test_a_consumer_may_include_cudnn_h_as_well(tmp_path):
    headers = [Path(folder, "include") for folder in pytest.importorskip("nvidia.cudnn").__path__]
    # Only CUDA's part of the shim: beside Python.h, the C library's headers have to be the real ones.
    for name in ("cuda_runtime_api.h", "library_types.h"):
        shutil.copy(ROOT / "generator" / "shim" / name, tmp_path)
    (tmp_path / "beside.pyx").write_text(BESIDE_THE_HEADER)
    build = f"""
from Cython.Build import cythonize
from setuptools import Extension, setup
extension = Extension("beside", ["beside.pyx"], include_dirs={[".", *map(str, headers)]})
setup(ext_modules=cythonize([extension], include_path=[{PACKAGE_PARENT!r}], language_level=3))
"""
    python("-c", build, "build_ext", "--inplace", cwd=tmp_path)
    beside, desc = load("beside", tmp_path), b.TensorDescriptor()

    desc.set_4d(b.TensorFormat.NCHW, b.DataType.HALF, 1, 2, 3, 4)
    assert beside.holds_halves(desc)
    desc.set_4d(b.TensorFormat.NCHW, b.DataType.FLOAT, 1, 2, 3, 4)
    assert not beside.holds_halves(desc)
