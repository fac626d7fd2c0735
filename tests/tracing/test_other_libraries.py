"""Another library's work in a fused function happens only once, so what would go stale is refused."""

import operator
import random

import numpy as np
import pytest
from support.traces import LARGE, X, counted

import cudnn_cy as dnn

RNG = np.random.default_rng()


def trace(function):
    return dnn.fuse(function)._record((X,), {})


@pytest.mark.parametrize(
    "function",
    [
        lambda x, draw=random.random: x * draw(),
        lambda x: x + RNG.standard_normal(4),
        lambda x: x + np.random.default_rng().random(4),
        lambda x: x * random.random(),
    ],
)
def test_what_would_go_stale_is_refused(function):
    with pytest.raises(ValueError, match=r"pass it as an argument, or make it a cudnn_cy\.constant"):
        dnn.fuse(function)(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * LARGE[:4] + np.arange(4),
        lambda x: x * LARGE[4:8],
        lambda x: x + dnn.constant(RNG.standard_normal(4)),
    ],
)
def test_ranges_views_and_constants_are_not(function):
    call = counted(function)
    assert [call(), call()] == [1, 1]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def buffer(request):
    return pytest.importorskip("torch").ones(4, device=request.param)


@pytest.mark.parametrize(
    "make",
    [
        lambda torch, w: w * 2,
        lambda torch, w: w.half(),
        lambda torch, w: torch.randn(4, device=w.device),
        lambda torch, w: torch.zeros(4, device=w.device).add_(w),
        lambda torch, w: float(w[0]),
        lambda torch, w: torch.equal(w, w),
        lambda torch, w: w.clamp_(1).ndim,
        lambda torch, w: torch.mul(w, 2, out=torch.empty_like(w)),
        lambda torch, w: torch.nn.init.normal_(torch.empty_like(w)),
        lambda torch, w: float(torch.distributions.Beta(0.4, 0.4).sample()),
    ],
)
def test_so_is_what_pytorch_computes(buffer, make):
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="stale"):
        dnn.fuse(lambda x: x * make(torch, buffer))(X)


@pytest.mark.gpu
def test_its_views_are_live_and_its_ranges_fine():
    torch = pytest.importorskip("torch")
    w = torch.ones(2, 4, device="cuda")
    fused = dnn.fuse(lambda x: x * w.T[:, 0].detach() + torch.arange(4.0).to(w) * 2 * w.new_ones(4))
    for value in (1, 3):
        assert fused(w[1].clone().fill_(1)).tolist() == [value + 2 * n for n in range(4)]
        w.fill_(3)


@pytest.mark.gpu
def test_a_module_s_mode_and_cupy_s_arithmetic():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")

    class Module(torch.nn.Module):
        @dnn.fuse
        def forward(self, x):
            return x * (2 if self.training else 5)

    module, w, own = torch.nn.Sequential(Module()), cupy.ones(4, "f"), dnn.asarray(X)
    assert [each(X)[0] for each in (module, module)] + [module.eval()(X)[0]] == [2, 2, 5]
    assert dnn.fuse(lambda x: x * w[::-1])(X).tolist() == [1] * 4
    reads = lambda x: x * float(w[0]), lambda x: x if w[0] > 0 else -x, lambda x: x * own.tolist()[0]
    for function in (lambda x: x * (w * 2), *reads):
        with pytest.raises(ValueError, match="stale"):
            dnn.fuse(function)(X)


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


def test_its_update_by_a_number_runs_at_every_call(tensor):
    torch = pytest.importorskip("torch")

    class Counting(torch.nn.Module):
        @dnn.fuse
        def forward(self, x):
            self.count += 1
            torch.ops.aten.mul_.Tensor(self.decay, 0.5)
            return x * self.count + self.decay

    module = Counting()
    module.register_buffer("count", torch.tensor(0, device=tensor.device))
    module.register_buffer("decay", torch.ones(4, device=tensor.device))
    for step in (1, 2, 3):
        assert module(tensor).tolist() == [step + 0.5**step] * 4 and module.count == step
    gradient = dnn.grad(lambda x: module(x).sum())
    assert [gradient(tensor).tolist() for _ in range(2)] == [[4] * 4, [5] * 4]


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
