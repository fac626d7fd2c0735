"""Our functions within autograd, torch.func, torch.compile and torch.export, with no wrapper."""

import io
import subprocess
import sys

import numpy as np
import pytest

import cudnn_cy as dnn

torch = pytest.importorskip("torch")
F = torch.nn.functional
BACKENDS = ["eager", "aot_eager", "inductor"]


@pytest.fixture
def make(bench, monkeypatch):
    """Gives random tensors that require grad."""
    bench.run_our_calls(monkeypatch)
    return lambda *shapes: [torch.randn(x, dtype=torch.float64, device=bench.device).requires_grad_() for x in shapes]


def block(f, x, w, b, gain=2.0):
    return f.max_pool2d(f.silu(f.conv2d(x, w, b, padding=1)) * gain, 2)


fused_block = dnn.fuse(lambda *xs, **kw: block(dnn, *xs, **kw))
SHAPES = (2, 3, 6, 6), (4, 3, 3, 3), (4,)


def assert_same(ours, theirs, leaves):
    torch.testing.assert_close(ours, theirs)
    dy = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, dy) for y in (ours, theirs)))


def test_eager_and_fused_calls_have_gradients(make):
    xs = make(*SHAPES)
    assert_same(block(dnn, *xs), block(F, *xs), xs)
    for gain in (0.5, 3.0):
        assert_same(fused_block(*xs, gain=gain), block(F, *xs, gain), xs)


def test_a_second_derivative(make):
    assert torch.autograd.gradgradcheck(dnn.fuse(lambda x, w: dnn.tanh(x @ w) * 2), make((2, 3), (3, 2)))


def test_in_place_and_out(make):
    (x,) = make((5,))
    y = x * 2
    assert dnn.silu(y, inplace=True) is y
    assert_same(y, F.silu(x * 2), [x])
    with pytest.raises(ValueError, match="out= would be cut off"):
        dnn.exp(x, out=torch.empty_like(x.detach()))


class Net(torch.nn.Module):
    def __init__(self, w, b):
        super().__init__()
        self.w, self.b, self.gain = torch.nn.Parameter(w), torch.nn.Parameter(b), 2
        self.register_buffer("total", torch.zeros_like(b))

    def plain(self, x):
        return (x @ self.w.T + self.b).tanh() * self.gain

    @dnn.fuse
    def fused(self, x):
        dnn.add(self.total, 1, out=self.total)
        return {"y": self.plain(x), "name": "net"}

    def forward(self, x):
        return self.fused(x)["y"] + 1


@pytest.mark.parametrize("backend", [None, *BACKENDS[1:]])
def test_a_fused_method_follows_its_module(make, backend):
    x, w, b = make((3, 4), (5, 4), (5,))
    for net in (Net(w, b), Net(w * 2, b)):
        run = torch.compile(net, backend=backend, fullgraph=True) if backend else net
        for gain in (2, 2, 3):
            net.gain = gain
            assert_same(run(x), net.plain(x) + 1, [x, net.w, net.b])
            with torch.no_grad():
                net.w.add_(1)
        assert net.total.tolist() == [3] * 5


@pytest.mark.parametrize("backend", [*BACKENDS, "cudnn_cy"])
def test_fullgraph(bench, make, backend):
    def function(f, fused, x, w, b, gain):
        return f.log_softmax(fused(x.cos(), w, b, gain=gain).flatten(1), 1) + f.gelu(x).sum()

    def ours(*xs):
        return function(dnn, fused_block, *xs)

    keywords = {"fullgraph": True} | ({} if backend == "cudnn_cy" else {"backend": backend})
    compiled = (bench.compile if backend == "cudnn_cy" else torch.compile)(ours, **keywords)
    for batch, gain in ((2, 2.0), (3, 0.5)):
        xs = make((batch, 3, 6, 6), *SHAPES[1:])
        assert_same(compiled(*xs, gain), function(F, lambda *xs, **kw: block(F, *xs, **kw), *xs, gain), xs)
    assert not bench.messages


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_function_follows_what_it_closes_over(make, backend):
    x, w, b = make((3, 4), (5, 4), (5,))
    net = Net(w, b)
    fused = dnn.fuse(lambda x: {"y": net.plain(x), "count": dnn.add(net.total, 1, out=net.total).sum()})
    compiled = torch.compile(fused, backend=backend, fullgraph=True)
    for step, gain in enumerate((2, 2, 3, 3)):
        net.gain, net.b = gain, torch.nn.Parameter(b * 2) if step == 3 else net.b
        result = compiled(x)
        assert_same(result["y"], net.plain(x), [x, net.w, net.b])
        assert result["count"].item() == net.total.sum().item() == 5 * (step + 1)


def test_after_a_graph_break_our_own_code_is_not_traced(make):
    (x,) = make((1, 1, 4, 8))

    def function(x):
        return dnn.scaled_dot_product_attention(x, x, x, score_mod=lambda s, *_: s * 2).sin()

    assert_same(torch.compile(function, backend="aot_eager")(x), F.scaled_dot_product_attention(x * 2, x, x).sin(), [x])


class FusedForward(Net):
    forward = dnn.fuse(Net.plain)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_module_whose_forward_is_fused(make, fullgraph):
    x, w, b = make((3, 4), (5, 4), (5,))
    net = FusedForward(w, b)
    assert_same(torch.compile(net, backend="aot_eager", fullgraph=fullgraph)(x), net.plain(x), [x, net.w])


def test_named_results(make):
    (x,) = make((3, 5))
    compiled = torch.compile(
        lambda x: dnn.topk(x, 2).values + dnn.max(x, 0)[0][:2], backend="aot_eager", fullgraph=True
    )
    assert_same(compiled(x), x.topk(2).values + x.amax(0)[:2], [x])


def test_two_functions_at_one_call_site(make):
    (x,) = make((4,))
    compiled = torch.compile(lambda f, x: f(x) * 2, backend="aot_eager", fullgraph=True)
    for ours, theirs in ((dnn.sin, torch.sin), (dnn.cos, torch.cos), (dnn.fuse(lambda x: x * x), torch.square)):
        assert_same(compiled(ours, x), theirs(x) * 2, [x])


def test_a_numpy_array_that_is_closed_over_stays_live(make):
    (x,), table = make((4,)), np.ones(4)
    scaled = dnn.fuse(lambda x: x * table + np.arange(4.0))
    compiled = torch.compile(lambda x: scaled(x) + 1, backend="aot_eager", fullgraph=True)
    for value in (1, 3):
        table[:] = value
        assert_same(compiled(x), x * value + torch.arange(1, 5, device=x.device), [x])


class Exported(Net):
    def forward(self, x):
        return dnn.softmax(super().forward(x), 1)


@pytest.mark.parametrize("strict", [False, True])
def test_export(make, strict):
    x, w, b, other = make((3, 4), (5, 4), (5,), (3, 4))
    net, file = Exported(w, b), io.BytesIO()
    torch.export.save(torch.export.export(net, (x,), strict=strict), file)
    loaded = dnn.interop.torch.load_exported(io.BytesIO(file.getvalue())).module()
    assert_same(loaded(other), (net.plain(other) + 1).softmax(1), [other])
    assert loaded.total.tolist() == [1] * 5


@pytest.mark.gpu
def test_an_exported_program_runs_in_another_process(on_gpu, tmp_path):
    net = Exported(torch.eye(2, device="cuda"), torch.zeros(2, device="cuda"))
    torch.export.save(torch.export.export(net, (torch.ones(1, 2, device="cuda"),)), tmp_path / "net.pt2")
    code = "import sys, torch, cudnn_cy as dnn; net = dnn.interop.torch.load_exported(sys.argv[1]).module();"
    code += "print(net(torch.ones(1, 2, device='cuda')).tolist())"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "net.pt2"], text=True) == "[[0.5, 0.5]]\n"


def test_torch_func(make):
    x, w, b = (each.detach() for each in make((5, 1, 3, 6, 6), *SHAPES[1:]))
    grad, vmap = torch.func.grad, torch.func.vmap
    transformations = [
        lambda loss: grad(loss, (1, 2))(x[0], w, b),
        lambda loss: vmap(loss, (0, None, None))(x, w, b),
        lambda loss: vmap(grad(loss, 1), (1, None, None))(x.transpose(0, 1), w, b),
        lambda loss: grad(lambda w: vmap(loss, (0, None, None))(x, w, b).square().sum())(w),
        lambda loss: grad(lambda w: loss(x[0], w, b) * loss(x[1], x[2, 0, :, :3, :3].expand_as(w), b))(w),
        lambda loss: grad(lambda b: grad(loss, 1)(x[0], w, b).square().sum())(b),
    ]
    for each in transformations:
        torch.testing.assert_close(each(lambda *xs: fused_block(*xs).sum()), each(lambda *xs: block(F, *xs).sum()))


def test_vmap_takes_an_empty_batch(make):
    x, w = make((0, 3), (2, 3))
    assert_same(*(torch.vmap(f.linear, (0, None))(x, w) for f in (dnn, F)), [x, w])


def test_a_vectorized_jacobian_names_its_alternative(make):
    (x,) = make((3,))
    with pytest.raises(ValueError, match=r"vectorize=True.*torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(dnn.tanh, x, vectorize=True)
    torch.testing.assert_close(torch.func.jacrev(dnn.tanh)(x), torch.func.jacrev(torch.tanh)(x))


@pytest.mark.gpu
def test_random_numbers_in_transformations(on_gpu):
    x = torch.ones(4, 256, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="randomness='different'"):
        torch.vmap(dnn.dropout)(x)
    first, second, *_ = torch.vmap(dnn.dropout, randomness="different")(x)
    assert not torch.equal(first, second)
    first, second = torch.compile(lambda x: (dnn.dropout(x), dnn.dropout(x)), backend="aot_eager", fullgraph=True)(x)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


AUTOCAST = {
    "linear": lambda f, x: f.linear(x, x, x[0]),
    "conv1d": lambda f, x: f.conv1d(x[None], x[:, :, None]),
    "attention": lambda f, x: f.scaled_dot_product_attention(*[x[None, None]] * 3, x),
    "a chain": lambda f, x: f.relu(f.linear(f.layer_norm(x @ x, (8,)), x)),
    "softmax": lambda f, x: f.softmax(x @ x, 1),
    "sum": lambda f, x: (x @ x).sum(),
    "mean": lambda f, x: (x @ x).mean(),
    "exp": lambda f, x: (x @ x).exp(),
    "square": lambda f, x: (x @ x).square(),
    "a power": lambda f, x: (x @ x) ** 2,
    "logsumexp": lambda f, x: (x @ x).logsumexp(1),
    "normalize": lambda f, x: f.normalize(x @ x),
    "rms_norm": lambda f, x: f.rms_norm(x @ x, (8,)),
    "interpolate": lambda f, x: f.interpolate((x @ x)[None, None], scale_factor=2, mode="bilinear"),
    "mse_loss": lambda f, x: f.mse_loss(x @ x, x @ x.T),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", AUTOCAST)
def test_autocast(on_gpu, name):
    x, fused = torch.rand(8, 8, device="cuda", requires_grad=True), dnn.fuse(lambda x: AUTOCAST[name](dnn, x))
    for dtype, enabled in ((torch.bfloat16, True), (torch.float16, True), (torch.float16, False)):
        with torch.autocast("cuda", dtype, enabled):
            ours, theirs, plain = fused(x), AUTOCAST[name](F, x), fused(x.detach())
        assert plain.dtype == theirs.dtype
        torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0.05)
        assert torch.autograd.grad(ours.sum(), x)[0].dtype == torch.float32


def test_detach_and_no_grad_stop_a_gradient(make):
    x, w = make((3,), (3,))

    def function(f, x):
        with torch.no_grad():
            fixed, view = f.tanh(x), w[:]
        return x * fixed * view + x * f.detach(x) + w * f.zeros_like(x) + w.detach()

    fused = dnn.fuse(lambda x: function(dnn, x))
    for run in (fused, torch.compile(fused, backend="aot_eager", fullgraph=True)):
        assert_same(run(x), function(torch, x), [x, w])
    assert_same(x * dnn.detach(x), x * x.detach(), [x])
    assert not dnn.zeros_like(x).requires_grad


def test_an_input_of_an_unused_result_has_no_gradient(make):
    x, w = make((3,), (3,))
    dnn.fuse(lambda x, w: (x * 2, w * 2))(x, w)[0].sum().backward()
    assert w.grad is None


def test_a_view_follows_the_memory_of_its_parameter(make):
    x, w, b = make((3, 4), (5, 4), (5,))
    net = Net(w, b)
    fused = dnn.fuse(net.plain)
    for _ in range(2):
        assert_same(fused(x), net.plain(x), [x, net.w])
        torch.nn.utils.vector_to_parameters(torch.randn(30).to(x)[5:], net.parameters())


@pytest.mark.gpu
def test_a_plan_with_a_closed_over_tensor_between_its_inputs(on_gpu):
    a, w, b = (torch.randn(3, device="cuda", requires_grad=True) for _ in range(3))
    graph = dnn.Graph()
    first = graph.input("a", (3,), "float32") * w
    graph.output(first + graph.input("b", (3,), "float32"))
    plan = graph.compile()
    for run in (plan, torch.compile(plan, backend="aot_eager", fullgraph=True)):
        assert_same(run(a, b), a * w + b, [a, w, b])


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.function, self.layer = dnn.gelu, dnn.Pipeline(dnn.layers.Tanh(), dnn.sin)
        self.fused = dnn.fuse(lambda x: x * torch.arange(3.0, device=self.device) * (2 if x.dtype == "float64" else 5))

    def forward(self, x):
        return self.fused(self.layer(self.function(x)))


def test_a_module_that_holds_our_functions_and_layers(make):
    (x,), holder = make((3,)), Holder()
    holder.device, expected = x.device, F.gelu(x).tanh().sin() * torch.arange(3.0).to(x) * 2
    assert_same(torch.compile(holder, backend="aot_eager", fullgraph=True)(x), expected, [x])


def test_fusing_inside_compiled_code(make):
    (x,) = make((3,))
    assert_same(
        torch.compile(lambda x: dnn.grad(lambda x: x.sin().sum())(x * 2) + 1, backend="aot_eager")(x),
        (x * 2).cos() + 1,
        [x],
    )


def test_an_accumulator_joins_autograd_and_statistics_do_not(make):
    x, w = make((4, 3), (3,))
    total, mean, variance = (torch.ones_like(w.detach()) for _ in range(3))

    @dnn.fuse
    def step(total, x):
        total += dnn.batch_norm(x, mean, variance, w, training=True)[0]

    step(total, x)
    assert_same(total, 1 + F.batch_norm(x, None, None, w, training=True)[0], [x, w])
    assert not mean.requires_grad
    torch.testing.assert_close(mean, 0.9 + 0.1 * x.detach().mean(0))


def test_what_the_gradient_needs_is_safe_from_later_writes(make):
    (x,) = make((1, 2, 4, 4))
    assert_same(dnn.max_pool2d(x, 2).relu_(), F.max_pool2d(x, 2).relu_(), [x])
    layer = dnn.layers.Linear(np.eye(4))
    y = layer(x)
    layer.load_state_dict({"weight": 5 * np.eye(4)})
    assert_same(y, x * 1, [x])


def test_a_write_under_no_grad_keeps_the_tensor_s_gradient(make):
    def function(x, w):
        y = x * 2
        with torch.no_grad():
            w *= 0.5
            y += w
        return y * x * w

    x, w = make((3,), (3,))
    twin = w.detach().clone().requires_grad_()
    ours, theirs = dnn.fuse(function)(x, w), function(x, twin)
    torch.testing.assert_close([ours, w], [theirs, twin])
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), [x, w]), torch.autograd.grad(theirs.sum(), [x, twin]))


def test_what_compiled_code_writes_is_read(make):
    x, w, b, other = make((3, 4), (5, 4), (5,), (5, 4))
    net, table, gain = FusedForward(w, b), {"gain": 1}, 1
    closure = dnn.fuse(lambda x: x * table["gain"] * gain)

    def swapping(x, w):
        return torch.func.functional_call(net, {"w": w}, (x,))

    def setting(x, w):
        net.gain = 7
        return net(x)

    def in_a_dict(x, w):
        table["gain"] = w.sum()
        return closure(x)

    def in_a_cell(x, w):
        nonlocal gain
        gain = 3
        return closure(x)

    for function in (swapping, setting, in_a_dict, in_a_cell):
        table["gain"] = 1
        ours = torch.compile(function, backend="aot_eager")(x, other)
        assert_same(ours, function(x, other), [x, other][: 1 + (function in (swapping, in_a_dict))])


def test_a_write_under_no_grad_keeps_the_gradient_of_an_infinity(make):
    @dnn.fuse
    def clamped(x):
        y = x * 2
        with torch.no_grad():
            y[...] = dnn.where(y > 9, 9, y)
        return y * 3

    (x,) = make((3,))
    x.data[0] = torch.inf
    assert torch.autograd.grad(clamped(x).sum(), x)[0].tolist() == [6, 6, 6]


class Settings:
    pass


def test_a_new_attribute_and_a_numpy_array_that_compiled_code_writes_are_read(make):
    (x,), holder, gains = make((3,)), Settings(), np.ones(3)
    by_name, by_array = dnn.fuse(lambda x: x * getattr(holder, "gain", 1)), dnn.fuse(lambda x: x * gains)

    def setting(x):
        holder.gain = 5
        return by_name(x)

    def writing(x):
        gains[:] = gains + 1
        return by_array(x)

    torch.testing.assert_close(torch.compile(setting, backend="aot_eager")(x), 5 * x)
    torch.testing.assert_close(torch.compile(writing, backend="aot_eager")(x), 2 * x)


def test_a_write_to_another_object_breaks_no_graph(make):
    x, w, b = make((3, 4), (5, 4), (5,))
    net, holder = FusedForward(w, b), Settings()

    def function(x):
        holder.w = x.sum()
        return net(x)

    torch.testing.assert_close(torch.compile(function, backend="aot_eager", fullgraph=True)(x), net(x))


class Moody(torch.nn.Module):
    @dnn.fuse
    def forward(self, x):
        return x * (2 if self.training else 3)


def test_switching_modes_compiles_each_once(make):
    (x,), net = make((3,)), Moody()
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    for is_training in [True, False] * 6:
        net.train(is_training)
        assert_same(compiled(x), x * (2 if is_training else 3), [x])


def test_a_written_tensor_may_not_be_read_through_another(make):
    @dnn.fuse
    def function(a, b):
        a += 1
        return b * 2

    y = make((6,))[0] * 1
    for a, b in ((y, y), (y[:4], y[2:]), (y[2:], y[:4]), (y[2:3], y)):
        with pytest.raises(ValueError, match="a and b share memory"):
            function(a, b)
    torch.testing.assert_close(function(y[:3], y[3:]), y[3:] * 2)
