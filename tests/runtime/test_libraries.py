"""One program on every library's arrays."""

import subprocess
import sys

import numpy as np
import pytest
from support import reference

import cudnn_cy as dnn

pytestmark = pytest.mark.gpu


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def library(name):
    """How to make its array, how to read a result, and the type of a result."""
    if name == "numpy":
        return np.array, np.asarray, np.ndarray
    if name in ("own", "dlpack"):
        make = dnn.asarray if name == "own" else lambda a: OnlyDLPack(dnn.asarray(a))
        return make, np.asarray, dnn.DeviceArray
    module = pytest.importorskip(name)
    if name == "torch":
        return lambda a: module.from_numpy(a).cuda(), lambda t: t.cpu().numpy(), module.Tensor
    if name == "cupy":
        return module.asarray, module.asnumpy, module.ndarray
    if name == "jax":
        return module.numpy.asarray, np.asarray, module.Array
    return module.to_device, np.asarray, dnn.DeviceArray


def random(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@dnn.fuse
def block(x, w, scale):
    y = dnn.conv2d(x, w, padding=1)
    return {"y": dnn.relu(y * scale), "more": (y + 1, 7)}


@pytest.mark.parametrize("name", ["numpy", "own", "dlpack", "torch", "cupy", "jax", "numba.cuda"])
def test_one_program_gives_the_same_numbers(name):
    make, read, kind = library(name)
    x, w = random((2, 8, 6, 5), (8, 8, 3, 3))
    expected = reference.conv(x, w, padding=1)
    for scale in (0.5, -2.0):
        result = block(make(x), make(w), scale)
        assert isinstance(result["y"], kind)
        close(read(result["y"]), np.maximum(expected * scale, 0))
        close(read(result["more"][0]), expected + 1)
        assert result["more"][1] == 7
    assert read(dnn.relu(make(x[:0]))).shape == (0, 8, 6, 5)


@pytest.mark.parametrize("name", ["numpy", "own", "torch", "cupy", "jax"])
def test_vjp(name):
    make, read, kind = library(name)
    x, w, dy = random((4, 8), (8, 16), (4, 16))
    calls = []

    def function(x, weights, scale, power):
        calls.append(power)
        return dnn.sin(dnn.tanh(x @ weights["w"])) * scale

    for scale in (2.0, 3.0):
        y, pullback = dnn.vjp(function, make(x), {"w": make(w)}, scale, 1)
        dx, dweights, dscale, dpower = pullback(make(dy))
        t = np.tanh(x.astype(np.float64) @ w)
        inner = dy * scale * np.cos(t) * (1 - t * t)
        assert isinstance(dx, kind) and dscale is None and dpower is None
        for actual, expected in ((y, np.sin(t) * scale), (dx, inner @ w.T), (dweights["w"], x.T @ inner)):
            np.testing.assert_allclose(read(actual), expected, atol=2e-3, rtol=2e-3)
    assert calls == [1]


@pytest.mark.parametrize("name", ["numpy", "own", "torch", "cupy"])
def test_a_pullback_outlasts_writes_to_what_it_reads(name):
    make, read, kind = library(name)
    x, w = random((4, 8), (4, 8))
    argument, closed = make(x.copy()), make(w.copy())
    y, pullback = dnn.vjp(lambda x: dnn.exp(dnn.sin(x) * closed), argument)
    for each in (argument, closed, y):
        each *= 3
    (dx,) = pullback(1.0)
    assert isinstance(dx, kind)
    np.testing.assert_allclose(read(dx), np.exp(np.sin(x) * w) * w * np.cos(x), atol=1e-4, rtol=1e-4)


def test_numpy_alone_imports_no_framework():
    program = """
import sys, numpy as np, cudnn_cy as dnn
assert dnn.relu(np.array([-1, 2], "float32")).tolist() == [0, 2]
assert not {"torch", "cupy", "jax", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_results_keep_the_layout():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    x = torch.randn(2, 8, 5, 3, device="cuda").to(memory_format=torch.channels_last)
    assert dnn.relu(x).stride() == x.stride()
    assert torch.equal(dnn.relu(x), x.relu())
    y = dnn.relu(cupy.from_dlpack(x))
    assert y.strides == tuple(4 * stride for stride in x.stride())
    close(y.get(), x.relu().cpu().numpy())


def test_gradients_are_not_cut_off_silently():
    torch = pytest.importorskip("torch")
    x = torch.randn(8, device="cuda", requires_grad=True)
    closure = dnn.fuse(lambda y: x + y)
    with torch.no_grad():
        assert torch.equal(dnn.relu(x), x.relu())
        assert torch.equal(closure(x), x + x)
    for call in (lambda: dnn.relu(x), lambda: closure(x.detach())):
        assert call().requires_grad
    with pytest.raises(ValueError, match="other is a Tensor on the CPU"):
        dnn.add(x.detach(), torch.ones(8))


def test_jax_arrays_are_not_written():
    x = pytest.importorskip("jax").numpy.ones(4)
    with pytest.raises(ValueError, match="read-only"):
        dnn.relu(x, out=x)


def test_a_side_stream_needs_no_synchronization():
    torch = pytest.importorskip("torch")
    x = torch.zeros(1 << 16, device="cuda")
    dnn.add(x, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(3)
        assert (dnn.add(x, 1.0) * 2 == 8).all()


def test_libraries_on_different_streams_are_ordered():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    a, b = cupy.ones(1 << 16, "float32"), torch.zeros(1 << 16, device="cuda")
    dnn.add(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(50_000_000)
        b.fill_(3)
        total = dnn.add(a, b)
        b.fill_(100)
        assert (total.get() == 4).all()


def test_the_stream_option_is_ordered_both_ways():
    torch = pytest.importorskip("torch")
    x, side = torch.zeros(1 << 16, device="cuda"), torch.cuda.Stream()
    dnn.add(x, 1.0)
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
    x.fill_(3)
    with dnn.options(stream=side):
        y = dnn.add(x, 1.0)
    x.fill_(100)
    assert (y == 4).all()


def test_a_first_call_under_the_callers_capture_outlives_the_caches():
    torch = pytest.importorskip("torch")
    from cudnn_cy._tracing import signature_tables

    x, w = (torch.from_numpy(a).cuda() for a in random((2, 8, 7, 7), (8, 8, 3, 3)))
    function = dnn.fuse(lambda x, w: dnn.conv2d(dnn.relu(dnn.conv2d(x, w)), w))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(x, w)
    del function
    signature_tables.clear()
    x.mul_(0.1)
    graph.replay()
    hx, hw = x.cpu().numpy(), w.cpu().numpy()
    close(y.cpu().numpy(), reference.conv(np.maximum(reference.conv(hx, hw), 0), hw))


def test_threads_share_a_plan():
    torch = pytest.importorskip("torch")
    from concurrent.futures import ThreadPoolExecutor

    (w,) = random((8, 8, 3, 3))
    weight = torch.from_numpy(w).cuda()
    plan = dnn.fuse(lambda x: dnn.conv2d(dnn.conv2d(x, weight), weight)).compile(dnn.Spec((2, 8, 7, 7), "float32"))

    def work(seed):
        host = np.random.default_rng(seed).standard_normal((2, 8, 7, 7), np.float32) / 8
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.from_numpy(host).cuda()
            results = torch.stack([plan(x) for _ in range(200)]).cpu().numpy()
        close(results, np.broadcast_to(reference.conv(reference.conv(host, w), w), results.shape))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
