"""torch.compile(backend="cudnn_cy") behaves as eager PyTorch does. Most tests run both with a GPU and without."""

import copy
import math
import tomllib
from importlib.metadata import EntryPoint

import pytest
from support.project import ROOT

import cudnn_cy as dnn

torch = pytest.importorskip("torch")

from support.peers import torch_backend  # noqa: E402
from support.peers.torch_backend import Lambda, assert_close, assert_like_eager, network, randn, step  # noqa: E402
from torch._functorch.aot_autograd import make_boxed_func  # noqa: E402

from cudnn_cy.interop.torch import _backend, _constants, _partition, _segment, _translation, _wholes  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def test_the_entry_point_names_the_backend():
    group = "torch_dynamo_backends"
    (item,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group].items()
    assert item[0] == "cudnn_cy"
    assert EntryPoint(*item, group).load() is _backend.backend


def test_training_updates_the_buffers_at_every_size(bench):
    batches = [(randn(size, 3, 8, 8),) for size in (2, 3, 5)]
    assert_like_eager(bench, network(), *batches)


def test_eval_mode_has_gradients(bench):
    assert_like_eager(bench, network().eval(), (randn(2, 3, 8, 8),))


@pytest.mark.planning
def test_the_plans_of_a_training_step_are_right(on_cpu):
    on_cpu.evaluate = torch_backend.executed
    assert_like_eager(on_cpu, network(), (randn(2, 3, 8, 8),))
    assert [graph._name for graph, _ in on_cpu.calls] == ["forward_0", "backward_0"]


def test_sizes_are_computed(bench):
    def function(x):
        y = F.interpolate(F.max_pool2d(x, 3, 2), size=(x.shape[2] + 1, x.shape[3] // 2), mode="bilinear")
        return y.flatten(2) / x.shape[2] ** 0.5 + torch.arange(y.shape[2] * y.shape[3], device=x.device), y.shape[2]

    # PyTorch computes the root of a size in a tensor on the CPU.
    on_the_host = "aten.scalar_tensor.default prims.convert_element_type.default aten.pow.Tensor_Tensor aten.div.Tensor"
    fallbacks, batches = on_the_host.split() * (bench.device == "cuda"), [(randn(2, 3, 8, 10),), (randn(4, 3, 9, 14),)]
    assert_like_eager(bench, Lambda(function), *batches, fallbacks=fallbacks, dynamic=True)


def test_what_the_table_lacks_runs_between_our_graphs(bench):
    def function(layers, x):
        y = torch.lgamma(layers[0](x).permute(0, 2, 3, 1).exp())
        return layers[1](y.permute(0, 3, 1, 2).tanh()).sin() + x

    model = Lambda(function, nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3, 1))
    x = randn(2, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    assert_like_eager(bench, model, (x,), fallbacks=["aten.lgamma.default", "aten.digamma.default"])
    assert "it is not in the table" in bench.messages[0]


def test_arguments_and_dtypes_that_ours_lack_fall_back(bench):
    def function(x, n):
        return (n & 5) + 1, (torch.complex(x, x) * 2).abs() + 1, x[x > 0].sum()

    x, n = randn(6).to(bench.device), torch.arange(6, device=bench.device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(bench.compile(function, fullgraph=True)(x, n), function(x, n))
    log = "\n".join(bench.messages)
    assert "aten.bitwise_and.Scalar runs in PyTorch: & takes booleans" in log and "complex" in log, log


def test_a_graph_without_a_gpu_runs_in_pytorch(on_gpu):
    model, x = network(), randn(2, 3, 8, 8)
    twin = copy.deepcopy(model)
    assert_close(step(model, on_gpu.compile(model), [x]), step(twin, twin, [x]), floor=1)
    assert "it has no tensor on a GPU" in on_gpu.messages[0]


def test_a_graph_that_the_compiler_refuses_runs_in_pytorch(on_cpu, monkeypatch):
    def refuse(*args):
        raise dnn.NotSupportedError("no engine")

    monkeypatch.setattr(_segment, "Graph", lambda *parts: refuse)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten()).double()
    assert_like_eager(on_cpu, model, *[(randn(2, 3, 4, 4),)] * 2, fallbacks=["forward_0", "backward_0"])
    assert len(on_cpu.messages) == 2 and "no engine" in on_cpu.messages[0]


def test_strides_and_aliases_are_those_of_pytorch(bench):
    def function(x, w):
        y = F.conv2d(x, w)
        return y, y[:, 1:], y.contiguous(), y.mean((2, 3), True), (x.mT + 1).mT, x[0], x.clone(), y.sum().expand(3)

    x = randn(2, 4, 5, 6).to(bench.device).contiguous(memory_format=torch.channels_last)
    w = randn(8, 4, 3, 3).to(bench.device)
    ours, theirs = bench.compile(function)(x, w), function(x, w)
    assert_close(ours, theirs)
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert all(size == 1 or s == t for size, s, t in zip(a.shape, a.stride(), b.stride(), strict=True)), index
    assert ours[1].data_ptr() == ours[0][:, 1:].data_ptr() and ours[5].data_ptr() == x.data_ptr() != ours[6].data_ptr()
    assert not bench.messages


def test_inputs_are_overwritten(bench):
    def function(a, b, cache, position):
        old = a.clone()
        a.copy_(b)
        b.copy_(old * 2)
        cache[:, position] = a[:2, None]
        cache[0].mul_(3)
        return torch.lgamma(old.abs()) + cache.sum(), a

    ours = [x.to(bench.device) for x in (randn(4), randn(4), randn(2, 5), torch.tensor([3]))]
    theirs, compiled = copy.deepcopy(ours), bench.compile(function)
    for _ in range(2):
        results = compiled(*ours)
        assert_close((results, ours), (function(*theirs), theirs))
    assert results[1] is ours[0]
    assert [text.split()[0] for text in bench.messages] == ["aten.lgamma.default"]


def test_inputs_that_overlap_are_overwritten(bench):
    def function(a, b):
        a.add_(1)
        return a * b

    ours = randn(6).to(bench.device)
    theirs = ours.clone()
    assert_close((bench.compile(function)(ours[:4], ours[2:]), ours), (function(theirs[:4], theirs[2:]), theirs))


def test_a_graph_may_have_no_tensor_for_an_input(bench):
    def function():
        return torch.arange(4, device=bench.device) * 2

    assert bench.compile(function)().tolist() == [0, 2, 4, 6]
    assert not bench.messages


def test_numbers_on_the_host_join_the_graph(bench):
    model = Lambda(lambda x: torch.where(x > 0, x * torch.tensor(3.0, dtype=x.dtype), torch.tensor(-2.0)))
    assert_like_eager(bench, model, (randn(4, 3),))
    assert all(x.ndim for _, args in bench.calls for x in args)


def with_tables(x):
    """They are made on the host. The truncation depends on the last bit of the logarithm."""
    distances = (torch.arange(x.shape[0])[:, None] - torch.arange(64)).abs() + 1
    buckets = (torch.log(distances / 8) / math.log(16) * 8).long().clamp(0, x.shape[1] - 1)
    signs = torch.tensor([1.0, -1.0, 2.0]).to(x)
    return x.gather(1, buckets.to(x.device)).sin(), x[:, torch.arange(3) * 2] * signs, signs


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_tables_on_the_host_become_constants(on_cpu, monkeypatch, needs_gradient):
    """PyTorch's device without data stands for the GPU."""
    partitions, x = [], torch.empty(5, 7, device="meta", requires_grad=needs_gradient)
    monkeypatch.setattr(_backend, "DEVICE_TYPE", "meta")

    def only_divide(self, kind, module, examples):
        if kind == "inference":
            _constants.move_constants(module.graph, "meta")
        partitions.append(_partition.partition(module.graph, "meta"))
        module.recompile()
        return make_boxed_func(module.forward)

    monkeypatch.setattr(_backend._Compiler, "compile", only_divide)
    results = on_cpu.compile(with_tables)(x)
    if needs_gradient:
        sum(y.sum() for y in results).backward()
    assert [parts.fallbacks for parts in partitions] == [{}] * (1 + needs_gradient)


def test_a_table_is_uploaded_once_for_all_its_readers(on_cpu, monkeypatch):
    def function(x):
        table = torch.arange(3)
        return x[:, table].sin()[table]

    def only_move(self, kind, module, examples):
        _constants.move_constants(module.graph, "meta")
        uploads.extend(module.buffers())
        return make_boxed_func(module.forward)

    uploads = []
    monkeypatch.setattr(_backend._Compiler, "compile", only_move)
    on_cpu.compile(function)(torch.empty(5, 7, device="meta"))
    assert [x.shape for x in uploads] == [(3,)]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_tables_from_the_host_are_those_of_eager(on_gpu, mode):
    compiled = assert_like_eager(on_gpu, Lambda(with_tables), *[(randn(5, 7),) for _ in range(3)], mode=mode)
    x = randn(5, 7).cuda()
    with torch.no_grad():
        for _ in range(3):
            results = compiled(x)
            assert_close(results, with_tables(x))
            results[2].zero_()
    assert not on_gpu.messages


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of PyTorch for CUDA")
def test_a_cuda_graph_has_no_fallback():
    """Fake tensors make PyTorch trace what it would on a GPU."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.image = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.GroupNorm(2, 16))
            self.text = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16), nn.RMSNorm(16))

        def forward(self, x):
            y = self.text(self.image(x).flatten(2).mT)
            return (torch.where(y > 0, y * torch.full((), 2.0).sqrt(), torch.full((), 3.0)),)

    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda"):
        model, x = Model(), torch.empty(2, 8, 10, 10)
    export = torch._functorch.aot_autograd.aot_export_module
    with _wholes.kept_whole("cuda"), torch.no_grad():
        module, _ = export(model, (x,), trace_joint=False, decompositions=_translation.decompositions())
    _constants.move_constants(module.graph, "cuda")
    parts = _partition.partition(module.graph, "cuda")
    assert parts.fallbacks == {}
    assert set(parts.ours.values()) == {0, 1}  # the convolution may use TF32, and the matmuls may not


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_are_read_live(bench, mode):
    model, x = network().to(bench.device).eval(), randn(2, 3, 8, 8).to(bench.device)
    compiled = bench.compile(model)
    for _ in range(2):
        with mode():
            assert_close(compiled(x), model(x))
        model[0].weight.data.mul_(2)
    assert not bench.messages


def test_autocast(bench):
    model = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, activation="gelu", batch_first=True)
    wrapped = Lambda(lambda layers, x: layers[0](x), model).float()
    wrapped.function = torch.autocast(bench.device, torch.bfloat16)(wrapped.function)
    assert_like_eager(bench, wrapped, (randn(2, 16, 32).float(),), tolerance=0.05)


def test_autocast_reaches_into_whole_operators(bench):
    @torch.autocast(bench.device, torch.bfloat16)
    def function(x):
        y = x @ x
        labels = torch.zeros(2, 8, 8, dtype=torch.int64, device=x.device)
        return F.cross_entropy(y, labels), F.interpolate(y, scale_factor=2.0), F.adaptive_avg_pool3d(y[None], 2)

    assert_like_eager(bench, Lambda(function), (randn(2, 4, 8, 8).float(),), tolerance=0.05)


@pytest.mark.planning
def test_attention_is_one_step_each_way(on_cpu):
    model = Lambda(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    inputs = [randn(2, heads, 64, 32).half() for heads in (4, 2, 2)]
    assert_like_eager(on_cpu, model, inputs, tolerance=0.01)
    steps = [[each.operations for each in plan.steps if each.kind != "generic"] for plan in on_cpu.plans()]
    assert steps == [[("attention",)], [("attention_backward",)]]


RANDOM = {
    "dropout": (lambda x: F.dropout(x, 0.5), torch.float64),
    "attention": (lambda x: F.scaled_dot_product_attention(x.detach() * 0, x.detach(), x, None, 0.5), torch.float32),
    "half": (lambda x: F.scaled_dot_product_attention(x.detach() * 0, x.detach(), x, None, 0.5), torch.float16),
}


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", RANDOM)
def test_the_gradient_has_the_mask_of_its_forward_pass(bench, name, recomputes):
    """Each function is linear in x for one mask, so the gradient tells the result."""
    function, dtype = RANDOM[name]

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)

    compiled = bench.compile(checkpointed if recomputes else function)
    x = torch.eye(32, dtype=dtype, device=bench.device).repeat(2, 2, 1, 1).requires_grad_()
    y, dy = compiled(x), torch.randn_like(x)
    (dx,) = torch.autograd.grad(y, x, dy)
    assert_close(
        (dx * x).sum(-1) if name == "dropout" else dx, (y * dy).sum(-1) if name == "dropout" else y.mT @ dy, 0.01
    )
    assert 0.2 < (y != 0).sum() / (x.count_nonzero() if name == "dropout" else x.numel()) < 0.8
    assert not torch.equal(compiled(x), y)
    assert recomputes or not bench.messages, bench.messages


def test_whole_operators_have_second_derivatives(bench):
    def energy(y):
        found = [F.layer_norm(y, (4,), y[0, 0]), F.group_norm(y, 1), F.max_pool1d(y, 2), F.interpolate(y, 8)]
        found += [F.scaled_dot_product_attention(y, y, y), F.cross_entropy(y, y.argmin(1))]
        return sum(each.sin().sum() for each in found)

    @torch.compiler.allow_in_graph
    def forces(x, w):
        return torch.autograd.grad(energy(x @ w), x, create_graph=True)[0]

    inputs = [randn(*shape).to(bench.device) for shape in ((2, 3, 4), (4, 4))]
    model = Lambda(lambda x, w: forces(x, w).square())
    assert_close(step(model, bench.compile(model, fullgraph=True), inputs), step(model, model, inputs), 1e-7)


@pytest.mark.parametrize("wrap", [lambda function: function, torch.compiler.allow_in_graph], ids=["traced", "opaque"])
def test_forward_mode_differentiation(bench, wrap):
    forward_ad = torch.autograd.forward_ad

    @wrap
    def tangent(x, dx):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(F.max_pool2d(F.layer_norm(forward_ad.make_dual(x, dx), (4,)), 2)).tangent

    x, dx = (randn(2, 4, 4).to(bench.device) for _ in range(2))
    assert_close(bench.compile(lambda *xs: tangent(*xs), fullgraph=True)(x, dx), tangent(x, dx))


def test_checkpointing(bench):
    def function(layers, x):
        return torch.utils.checkpoint.checkpoint(layers[0], x, use_reentrant=False).sum(1)

    block = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    assert_like_eager(bench, Lambda(function, block), (randn(2, 5, 8),))


def test_distributed_data_parallel(bench, tmp_path):
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(384, 384), nn.LayerNorm(384)) for _ in range(3)))
    model = Lambda(lambda layers, x: layers[0](x), blocks)
    twin, x = copy.deepcopy(model.to(bench.device)), randn(4, 384).to(bench.device)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        compiled = bench.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
        for _ in range(2):
            assert_close(step(model, compiled, [x]), step(twin, twin, [x]))
    finally:
        torch.distributed.destroy_process_group()
    assert not bench.messages
    assert bench.device == "cuda" or len(bench.calls) > 4  # each step has several graphs in each direction


def test_each_product_follows_its_switch_for_tf32(on_cpu, monkeypatch):
    model, x = network().float().eval(), randn(2, 3, 8, 8).float()
    compiled = on_cpu.compile(model)
    with torch.no_grad():
        compiled(x)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        compiled(x)
    options = [(graph._options["allow_tf32"], graph._options["deterministic"]) for graph, _ in on_cpu.calls]
    assert options[:2] == [(True, False), (False, False)] and set(options[2:]) == {(False, True)}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mode": "fast"}, "has no mode 'fast'"),
        ({"options": {"frozen": True}}, "there is no option 'frozen'.*freeze"),
        ({"options": {"freeze": 1}}, "freeze must be bool"),
    ],
)
def test_bad_settings_are_named(on_cpu, keywords, message):
    with pytest.raises(Exception, match=message):
        on_cpu.compile(lambda x: x + 1, **keywords)(randn(2))


def test_pytorch_is_left_as_it_was(on_cpu):
    before = [dict(_wholes.operator_of(name).py_kernels) for name in _wholes.NAMES]
    on_cpu.compile(lambda x: F.layer_norm(x, (2,)))(randn(2))
    assert before == [dict(_wholes.operator_of(name).py_kernels) for name in _wholes.NAMES]
    assert len(on_cpu.calls) == 1


def test_reduce_overhead_needs_a_gpu(on_cpu):
    model, x = network(), randn(2, 3, 8, 8)
    twin = copy.deepcopy(model)
    assert_close(step(model, on_cpu.compile(model, mode="reduce-overhead"), [x]), step(twin, twin, [x]), floor=1)
    assert on_cpu.messages == ["The forward graph runs without a CUDA graph: its tensors are on ['cpu']."]


def recorded_graphs():
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    return [node for nodes in manager.roots.values() for node in nodes]


@pytest.mark.gpu
def test_reduce_overhead_trains(on_gpu):
    model = network().cuda()
    twin, compiled = copy.deepcopy(model), on_gpu.compile(model, mode="reduce-overhead")
    for _ in range(4):
        x = randn(2, 3, 8, 8).cuda()
        torch.compiler.cudagraph_mark_step_begin()
        for ours, theirs in zip(step(model, compiled, [x]), step(twin, twin, [x]), strict=True):
            assert_close(ours, theirs, floor=1)
        for each in (model, twin):
            each[0].weight.data.mul_(1.5)
    assert not on_gpu.messages and recorded_graphs(), on_gpu.messages


@pytest.mark.gpu
@pytest.mark.parametrize("freeze", [False, True])
def test_cuda_graphs_serve_inference_at_each_size(on_gpu, freeze):
    model = network().cuda().eval()
    compiled = on_gpu.compile(model, options={"cudagraphs": True, "freeze": freeze}, dynamic=False)
    with torch.no_grad():
        for size in (2, 2, 2, 3, 3, 3, 2):
            x = randn(size, 3, 8, 8).cuda()
            assert_close(compiled(x), model(x))
    assert not on_gpu.messages and recorded_graphs(), on_gpu.messages


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_random_numbers_follow_the_seed(on_gpu, mode):
    compiled, x = on_gpu.compile(lambda x: F.dropout(x, 0.5), mode=mode), torch.ones(256, device="cuda")
    draws = []
    for seed in (0, 0, 0, 1, 0):
        torch.manual_seed(seed)
        draws.append(compiled(x).tolist())
    assert draws[0] == draws[1] == draws[2] == draws[4] != draws[3]


@pytest.mark.gpu
def test_whole_operators_run_alone_in_a_refused_graph(on_gpu, monkeypatch):
    def refuse(*args):
        raise dnn.NotSupportedError("no engine")

    monkeypatch.setattr(_segment, "Graph", lambda *parts: refuse)
    model = nn.Sequential(nn.GroupNorm(1, 3), nn.MaxPool2d(2), nn.Flatten()).double()
    assert_like_eager(on_gpu, model, (randn(2, 3, 4, 4),), fallbacks=["forward_0", "backward_0"])
