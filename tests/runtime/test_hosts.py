"""What a call owes the library that its arrays are from, and the thread that makes it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.peers.on_torch import torch

import cudnn_cy as dnn

pytestmark = pytest.mark.gpu
BUSY = 'extern "C" __global__ void busy() { const long long start = clock64(); while (clock64() - start < 300000000); }'


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def ones(**keywords):
    return torch().ones(4, device="cuda", **keywords)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_autograd_notices_a_write(is_replayed):
    x, saved, other = ones(requires_grad=True), ones(), ones()
    write = (
        dnn.fuse(dnn.neg).compile(other).capture(other, out=saved) if is_replayed else lambda: dnn.neg(other, out=saved)
    )
    y = (x * saved).sum()
    write()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    with torch().inference_mode():
        assert dnn.neg(other, out=ones()).tolist() == [-1] * 4


@pytest.mark.filterwarnings("ignore")
def test_a_transformation_that_would_not_see_the_call_is_refused():
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    def function(x):
        return dnn.mul(x, 3) + x

    with pytest.raises(ValueError, match=r"torch\.jit\.trace"):
        torch().jit.trace(function, ones())
    assert make_fx(function)(ones())(ones() * 2).tolist() == [8] * 4
    with forward_ad.dual_level():
        assert function(ones()).tolist() == [4] * 4
        with pytest.raises(ValueError, match="forward-mode"):
            function(forward_ad.make_dual(ones(), ones()))


def test_a_written_buffer_stays_out_of_autograd_s_graph():
    from cudnn_cy.interop.torch import autograd

    @autograd
    def accumulate(x, total):
        total += x
        return x * 2, total

    x, total = ones(requires_grad=True), ones()
    for _ in range(2):
        sum(accumulate(x, total)).sum().backward()
    assert (total.tolist(), total.requires_grad, x.grad.tolist()) == ([3] * 4, False, [6] * 4)


def test_negated_and_sparse_cotangents():
    from cudnn_cy.interop.torch import autograd

    x = ones(requires_grad=True)
    for cotangent in (ones()._neg_view(), (-ones()).to_sparse()):
        assert torch().autograd.grad(autograd(lambda x: x * 2)(x), x, cotangent)[0].tolist() == [-2] * 4


def test_a_slice_of_a_tensor_with_no_memory():
    from torch._subclasses import FakeTensorMode

    freed = torch().ones(1 << 20, device="cuda")
    parts = [freed[4:], freed[1 << 19 :], FakeTensorMode().from_tensor(freed)[4:]]
    freed.untyped_storage().resize_(0)
    for part in parts:
        with pytest.raises(TypeError, match=r"no memory|cannot be used"):
            dnn.relu(part)


def test_jax_may_donate_an_input_afterwards():
    jax = pytest.importorskip("jax")
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    for size in (4, 1 << 26) * 3:
        x = jax.numpy.ones(size)
        dnn.relu(x).block_until_ready()
        assert step(x)[-1] == 2


def test_a_result_of_the_per_thread_stream_in_another_thread():
    cupy = pytest.importorskip("cupy")
    x = dnn.asarray(np.ones(4, np.float32))
    x *= 1
    with dnn.options(stream=cupy.cuda.Stream.ptds), cupy.cuda.Stream.ptds:
        cupy.RawKernel(BUSY, "busy")((1,), (1,), ())
        x *= 42
    assert in_a_thread(x.tolist) == [42] * 4


def test_memory_that_cupy_reads_on_a_side_stream_is_not_reused():
    cupy = pytest.importorskip("cupy")
    x, side = dnn.asarray(np.ones(1 << 16, np.float32)), cupy.cuda.Stream(non_blocking=True)
    y, copy = x * 1, cupy.zeros(1 << 16, "f")
    dnn.mul(x, 7)
    cupy.copyto(copy, copy + 0)
    cupy.cuda.Device().synchronize()
    with side:
        lent = cupy.asarray(y)
        cupy.RawKernel(BUSY, "busy")((1,), (1,), ())
        cupy.copyto(copy, lent)
    del y, lent
    others = [dnn.mul(x, 7) for _ in range(3)]
    side.synchronize()
    assert (float(copy.max()), others[0].tolist()[0]) == (1, 7)


def test_a_thread_without_a_context_is_left_without_one():
    x = dnn.asarray(np.ones(4, np.float32))

    def context_afterwards():
        assert (x + 1).tolist() == [2] * 4
        context = ctypes.c_void_p()
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    assert in_a_thread(context_afterwards) is None


def test_managed_memory_through_dlpack():
    cupy = pytest.importorskip("cupy")
    x = cupy.ndarray((4,), "f", cupy.cuda.malloc_managed(16))
    x[:] = 3

    class Plain:
        __dlpack__, __dlpack_device__ = staticmethod(x.__dlpack__), staticmethod(x.__dlpack_device__)

    assert (dnn.neg(Plain()).tolist(), dnn.asarray(Plain()).device) == ([-3] * 4, x.device.id)
