"""Another library's writes and reads in a fused function would happen only once, so they are refused."""

import operator

import numpy as np
import pytest

import cudnn_cy as dnn


def trace(function):
    return dnn.fuse(function)._record((np.ones(4, "float32"),), {})


@pytest.mark.parametrize(
    "write",
    [
        lambda torch, w: torch.optim.SGD([w], 1.0, foreach=True).step(),
        lambda torch, w: torch._foreach_lerp_([torch.ones(4), w], [torch.zeros(4)] * 2, 0.5),
        lambda torch, w: torch.ops.aten.add_.Tensor(w, torch.ones(4)),
        lambda torch, w: torch.nn.functional.hardtanh(w, 0, 0.5, inplace=True),
        lambda torch, w: torch.nn.init.constant_(w, 3),
        lambda torch, w: setattr(w, "data", torch.zeros(4)),
        lambda torch, w: torch.nn.functional.batch_norm(torch.zeros(2, 4), w, torch.ones(4), training=True),
    ],
)
def test_pytorch_writes_nothing(write):
    torch = pytest.importorskip("torch")
    w = torch.ones(4)
    w.grad = torch.ones(4)
    with pytest.raises(ValueError, match="writes to a tensor"):
        trace(lambda x: [write(torch, w), -x][1])
    assert w.tolist() == [1] * 4


@pytest.mark.parametrize("read", [lambda w: float(f"{w[0]:.3f}"), lambda w: complex(w[0]).real, np.from_dlpack])
def test_pytorch_reads_no_element(read):
    w = pytest.importorskip("torch").ones(4)
    with pytest.raises(ValueError, match="reads a tensor's elements"):
        trace(lambda x: x * read(w))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tensor(request, monkeypatch):
    torch = pytest.importorskip("torch")
    from support.peers.torch_backend import Bench

    Bench(request.param, monkeypatch).run_our_calls(monkeypatch)
    return torch.ones(4, device=request.param, requires_grad=True)


def test_what_torchscript_computes_is_refused(tensor):
    torch, w = pytest.importorskip("torch"), tensor.detach().clone()
    twice = torch.jit.trace(lambda x: x * 2, w)
    with pytest.raises(ValueError, match="stale"):
        dnn.fuse(lambda x: x * twice(w))(tensor)


def test_the_default_dtype_is_followed(tensor):
    torch, device = pytest.importorskip("torch"), tensor.device
    fused = dnn.fuse(lambda x: x * torch.full((4,), 0.5, device=device))
    assert fused(tensor).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert fused(tensor).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.gpu
def test_cupy_may_view_a_tensor_but_not_compute_from_it():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    w, x = torch.ones(4, device="cuda"), cupy.ones(4, "float32")
    fused = dnn.fuse(lambda x: x * cupy.asarray(w))
    assert [fused(x)[0].item(), w.add_(1).ndim, fused(x)[0].item()] == [1, 1, 2]
    for take in (cupy.asarray, cupy.from_dlpack):
        with pytest.raises(ValueError, match="stale"):
            dnn.fuse(lambda x, take=take: x * (take(w) * 2))(x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "write", [lambda w: operator.iadd(w, 1), lambda w: operator.setitem(w[1:], 0, 5), lambda w: w.fill(2)]
)
def test_cupy_s_methods_write_nothing(write):
    cupy = pytest.importorskip("cupy")
    w = cupy.ones(4, "float32")
    with pytest.raises(ValueError, match="writes to an array"):
        trace(lambda x: [write(w), x * w][1])
    assert w.tolist() == [1] * 4
    write(w)
    assert w.tolist() != [1] * 4


@pytest.mark.gpu
def test_cupy_s_kernels_run_at_every_call():
    cupy = pytest.importorskip("cupy")
    w, x = cupy.zeros(4, "float32"), cupy.ones(4, "float32")
    fused = dnn.fuse(lambda x: [cupy.add(w, 1, out=w), x * w][1])
    assert [fused(x)[0].item() for _ in range(3)] == [1, 2, 3]
