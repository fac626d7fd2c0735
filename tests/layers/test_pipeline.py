"""Pipelines: their structure, their state, and that no change to them goes unnoticed."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from support import running
from support.project import run_python

import cudnn_cy as dnn
from cudnn_cy import layers

gpu = pytest.mark.gpu
SPEC = dnn.Spec((2, 8, 6, 6), "float32")
X = np.random.default_rng(1).standard_normal(SPEC.shape).astype(np.float32)


def network(seed=0):
    rng = np.random.default_rng(seed)
    w = rng.standard_normal((8, 8, 1, 1)).astype(np.float32)
    return dnn.Pipeline(layers.Conv2d(w), layers.BatchNorm(*rng.uniform(0.5, 1.5, (4, 8)).astype("f")), layers.ReLU())


def state_of(net):
    return {name: np.asarray(array).astype(np.float64) for name, array in net.state_dict().items()}


def reference(net, x=X):
    state = state_of(net)
    y = np.einsum("nchw,kc->nhwk", x, state["0.weight"][:, :, 0, 0])
    mean, var = (
        (y.mean((0, 1, 2)), y.var((0, 1, 2))) if net[1].training else (state["1.running_mean"], state["1.running_var"])
    )
    y = (y - mean) / np.sqrt(var + net[1].eps) * state["1.weight"] + state["1.bias"]
    return np.maximum(y, 0).transpose(0, 3, 1, 2)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-4, atol=1e-4)


def assert_same_state(a, b):
    np.testing.assert_equal(state_of(a), state_of(b))


def test_layers_are_found_by_position_and_by_name():
    inner = network()
    net = dnn.Pipeline(inner, {"act": dnn.tanh}, layers.Flatten(), head=layers.Linear(np.ones((3, 288), "f")))
    assert [name for name, _ in net.named_layers()] == ["", "0", "0.0", "0.1", "0.2", "act", "2", "head"]
    assert net[0] is net["0"] is inner and net.head is net[-1] and len(net) == 4
    assert list(net[2:]) == [net[2], net.head]
    assert [name for name, _ in net.named_parameters()] == ["0.0.weight", "0.1.weight", "0.1.bias", "head.weight"]
    assert not any(layer.training for _, layer in net.eval().named_layers())
    assert "(0): Conv2d(weight=(8, 8, 1, 1), stride=1" in repr(net)


def test_deleting_is_a_change():
    net = dnn.Pipeline(body=network(), head=layers.Flatten()).eval()
    net.note = "a setting"
    for owner, name in ((net, "head"), (net.body[1], "num_batches_tracked"), (net, "note")):
        before = net._survey().key
        delattr(owner, name)
        assert not hasattr(owner, name) and net._survey().key != before
    assert len(net) == 1 and len(net.state_dict()) == 5


def test_a_layer_that_is_used_twice_has_its_parameters_once():
    linear = layers.Linear(np.eye(2))
    net = dnn.Pipeline(linear, linear)
    assert len(net.parameters()) == 1 and list(net.state_dict()) == ["0.weight", "1.weight"]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: dnn.Pipeline(3), TypeError, "a layer or a function, not int"),
        (lambda: dnn.Pipeline(layers.ReLU), TypeError, "the class ReLU"),
        (lambda: dnn.Pipeline({"a.b": dnn.relu}), ValueError, "no dot"),
        (lambda: dnn.Pipeline(train=dnn.relu), ValueError, "'train' is taken"),
        (lambda: dnn.Pipeline({"a": dnn.relu}, a=dnn.relu), ValueError, "'a' is taken"),
        (lambda: network()[3], IndexError, "no layer 3"),
        (lambda: network()["fc"], KeyError, "no layer 'fc'"),
        (lambda: network().train("no"), TypeError, "True or False"),
        (lambda: network().to("int8"), TypeError, "floating-point"),
        (lambda: (net := network()).__setitem__(0, dnn.Pipeline(net)), ValueError, "within itself"),
        (lambda: layers.Conv2d(3, 64, 3), TypeError, "as an array"),
        (lambda: layers.Conv2d(np.ones((2, 2, 3))), ValueError, "4 dimensions"),
        (lambda: layers.Conv1d(np.ones((2, 2, 3)), padding_mode="wrap"), ValueError, "padding_mode"),
        (lambda: layers.Linear(np.ones((2, 3)), np.ones(3)), ValueError, "bias has the shape"),
        (lambda: layers.BatchNorm(64), ValueError, "both running_mean and running_var"),
        (lambda: layers.BatchNorm(np.ones(2), np.ones(3)), ValueError, "running_var has the shape"),
        (lambda: layers.BatchNorm(momentum=None), dnn.NotSupportedError, "momentum=None"),
        (lambda: layers.LayerNorm(np.ones(3)), TypeError, "normalized_shape"),
        (lambda: layers.Dropout(1.5), ValueError, "between 0 and 1"),
        (lambda: layers.Residual(), ValueError, "at least one"),
        (lambda: layers.Residual(lambda x: x[:, :1]).compile(SPEC, target="h100"), ValueError, "but its shortcut"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda state: state.pop("1.bias"), ValueError, r"missing keys \['1.bias'\]"),
        (lambda state: state.update(extra=np.ones(1)), ValueError, r"unexpected keys \['extra'\]"),
        (lambda state: state.update({"1.running_var": np.ones(9)}), ValueError, r"1.running_var has the shape \(9,\)"),
        (lambda state: state.update({"1.running_var": "ones"}), TypeError, "1.running_var must be an array"),
    ],
)
def test_a_bad_state_dict_changes_nothing(spoil, error, message):
    net, state = network(), network(1).state_dict()
    spoil(state)
    with pytest.raises(error, match=message):
        net.load_state_dict(state)
    assert_same_state(net, network())


def test_loading_writes_to_the_arrays_that_others_hold():
    net, other = network(), network(1)
    held, state = net[0].weight, other.state_dict()
    del state["1.num_batches_tracked"]
    net.load_state_dict(state)
    assert_same_state(net, other)
    assert_close(held, state_of(other)["0.weight"])
    assert net.load_state_dict({"x": held}, strict=False) == (list(state), ["x"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_arrays_of_its_own(duplicate):
    net = network().eval()
    twin = duplicate(net)
    net.load_state_dict(network(1).state_dict())
    assert_same_state(twin, network())
    assert not twin[1].training


@pytest.mark.planning
def test_batch_norm_is_folded_in_eval_mode():
    net = network().eval()
    assert [step.operations for step in net.compile(SPEC, target="h100").steps] == [("conv", "add", "relu")]
    summary = net.summary(SPEC, target="h100")
    assert summary.count("(2, 8, 6, 6) float32") == 4 and "80 parameters; eval mode; 1 step;" in summary


def test_importing_the_bridges_imports_no_framework():
    code = "import sys, cudnn_cy as dnn; dnn.interop, dnn.layers.ReLU, dnn.Pipeline; print('torch' in sys.modules)"
    assert run_python(code) == "False"


def through_cupy(net):
    pytest.importorskip("cupy").asarray(net[0].weight)[0] = 3


def in_place(net):
    net[0].weight *= 2


def in_a_graph(net):
    dnn.fuse(lambda: in_place(net))()


def train_once(net):
    net.train()(X + 3)
    net.eval()


CHANGES = {
    "load_state_dict": lambda net: net.load_state_dict(network(1).state_dict()),
    "load into a child": lambda net: net[1].load_state_dict(network(1)[1].state_dict()),
    "assignment": lambda net: setattr(net[1], "bias", np.zeros(8, "f")),
    "in place": in_place,
    "in a graph": in_a_graph,
    "out": lambda net: dnn.neg(net.parameters()[1], out=net.parameters()[1]),
    "another library": through_cupy,
    "running statistics": train_once,
    "a setting": lambda net: setattr(net[1], "eps", 0.5),
    "a layer": lambda net: net.__setitem__(0, network(1)[0].eval()),
    "the mode": lambda net: net.train(),
    "the mode of a child": lambda net: net[1].train(),
}
CALLERS = {
    "alone": lambda net: net,
    "in a fused function": lambda net: dnn.fuse(lambda x: net(x)),
    "closed over by a layer": lambda net: dnn.Pipeline(lambda x: net(x)).eval(),
}


@gpu
@pytest.mark.parametrize("caller", CALLERS)
def test_changes_are_noticed(caller):
    for name, change in CHANGES.items():
        net, x = network().eval(), dnn.asarray(X)
        call, before = CALLERS[caller](net), reference(net)
        assert_close(call(x), before)
        change(net)
        assert not np.allclose(reference(net), before), name
        np.testing.assert_allclose(call(x).numpy(), reference(net), rtol=1e-4, atol=1e-4, err_msg=name)


@gpu
def test_a_fused_function_follows_a_parameter_that_is_replaced():
    linear = layers.Linear(np.ones((2, 2)))
    for double in (dnn.fuse(lambda: linear.weight * 2), dnn.fuse(lambda: linear.parameters()[0] * 2)):
        for value in (3.0, 4.0):
            linear.weight = np.full((2, 2), value)
            assert_close(double(), 2 * value)


@gpu
@pytest.mark.parametrize("training", [True, False])
def test_the_first_call_may_be_captured(training):
    torch = pytest.importorskip("torch")
    net, x, graph = network().train(training), torch.tensor(X, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = net(x)
    x += 1
    graph.replay()
    assert_close(y.cpu(), reference(net, X + 1))


@gpu
def test_an_exported_parameter_may_be_written_at_any_time():
    cupy = pytest.importorskip("cupy")
    net = network().eval()
    net(X)
    for export in (cupy.asarray, cupy.from_dlpack):
        weight = export(net[0].weight)
        for row in range(3):
            weight[row] += 1
            assert_close(net(X), reference(net))
        weight[4] += 1
        del weight
        assert_close(net(X), reference(net))


@gpu
def test_a_cuda_graph_may_write_a_parameter_at_any_time():
    torch = pytest.importorskip("torch")
    net, step, graph = network().eval(), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dnn.add(step, net[1].bias, out=net[1].bias)
    for _ in range(2):
        net(X)
        graph.replay()
        torch.cuda.synchronize()
        assert_close(net(X), reference(net))


@gpu
def test_a_parameter_may_be_written_through_its_address():
    cupy = pytest.importorskip("cupy")
    net = network().eval()
    address = net[1].bias.ptr
    net(X)
    cupy.cuda.runtime.memset(address, 0, 32)
    assert not state_of(net)["1.bias"].any()
    assert_close(net(X), reference(net))


@pytest.mark.planning
def test_a_frozen_layer_folds_inside_any_graph_and_cannot_change():
    net = network()
    frozen = pickle.loads(pickle.dumps(net.freeze()))
    steps = dnn.fuse(lambda x: frozen(x)).compile(SPEC, target="h100").steps
    assert [step.operations for step in steps] == [("conv", "add", "relu")]
    assert (net.training, frozen.training, dnn.Pipeline(frozen).train()[0].training) == (True, False, False)
    for change in (CHANGES["load_state_dict"], CHANGES["assignment"], CHANGES["the mode"], lambda net: net.to("half")):
        with pytest.raises(ValueError, match="frozen"):
            change(frozen)
    net.load_state_dict(network(1).state_dict())
    assert_same_state(frozen, network())


@pytest.mark.planning
def test_a_frozen_layer_has_no_way_to_the_original():
    class Indirect(layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner, self.dropout = layers.Linear(np.eye(4, dtype="f")), layers.Dropout(0.5)
            self.order, self.call = [self.inner, self.dropout], self.through

        def through(self, x):
            return self.order[1](self.order[0](x))

        def forward(self, x):
            return self.call(x)

    net = Indirect()
    frozen = net.freeze()
    assert [step.operations for step in frozen.compile(dnn.Spec((2, 4), "float32"), target="h100").steps] == [
        ("matmul",)
    ]
    with pytest.raises(ValueError, match="frozen"):
        frozen.inner.bias = np.ones(4, "f")
    net.call = lambda x: net.inner(x)
    with pytest.raises(ValueError, match="through a closure"):
        net.freeze()


@gpu
def test_a_frozen_layer_keeps_its_values():
    net = network().eval()
    frozen, before = net.freeze(), reference(net)
    in_place(net)
    assert_close(frozen(X), before)
    assert_close(frozen.vjp(X)[1](1.0)[0], network().eval().vjp(X)[1](1.0)[0])
    with pytest.raises((TypeError, ValueError), match="constant"):
        in_place(frozen)


@gpu
def test_it_is_traced_once_for_each_shape_and_mode():
    traced = []

    class Probe(layers.Layer):
        def forward(self, x):
            traced.append((x.shape[0], self.training, net[0].weight.value.node.constant))
            return x

    net = dnn.Pipeline(*network(), Probe())
    for x in (X, X, X[:1], X):
        net.train()(x)
    for x in (X, X):
        assert_close(net.eval()(x), reference(net))
    net.train()(X)
    assert traced == [(2, True, False), (1, True, False), (2, False, False)]
    assert state_of(net)["1.num_batches_tracked"] == 5


@gpu
@pytest.mark.parametrize("training", [True, False])
def test_results_are_of_the_callers_library(training):
    cupy = pytest.importorskip("cupy")
    net = network().train(training)
    for x in (X, dnn.asarray(X), cupy.asarray(X)):
        assert type(net(x)) is type(x)
    for out in (np.empty_like(X), dnn.empty(X.shape, "float32")):
        assert net(X, out=out) is out
        assert_close(out, reference(net))


@gpu
def test_a_plan_keeps_the_snapshots_of_eval_mode_and_updates_in_training_mode():
    net = network().eval()
    held, before = net[0].weight, reference(net)
    plan = net.compile(X)
    held *= 2
    assert len(plan.steps) == 1
    assert_close(plan(X), before)
    plan = net.train().compile(X)
    net.eval()(X)
    plan(X + 3)
    assert_close(net(X), reference(net))
    assert state_of(net)["1.num_batches_tracked"] == 1


@gpu
def test_gradients_of_a_shared_layer_add_up_and_see_updates():
    rng = np.random.default_rng(0)
    w, x, dy = rng.standard_normal((3, 4, 4))
    linear = layers.Linear(w)
    net = dnn.Pipeline(linear, linear)
    for differentiate in (lambda: net.vjp(x)[1](dy), dnn.fuse(lambda: net.vjp(x)[1](dy))):
        for _ in range(2):
            dx, gradients = differentiate()
            assert_close(dx, dy @ w @ w)
            assert_close(gradients["0.weight"], dy.T @ x @ w.T + (dy @ w).T @ x)
            linear.weight *= 2
            w = w * 2
    assert_close(dnn.vjp(net.eval(), x)[1](dy)[0], dy @ w @ w)


@gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_residual_may_be_one_convolution(dtype, layout):
    x = running.normal(np.random.default_rng(0), (4, 16, 8, 8), dtype, layout)
    w = running.normal(np.random.default_rng(1), (16, 16, 1, 1), dtype, layout)
    expected = np.maximum(np.einsum("nchw,kc->nkhw", x.values, w.values[:, :, 0, 0]) + x.values, 0)
    x, w = x.on_gpu(), w.on_gpu()
    residual = layers.Residual(layers.Conv2d(w), activation=dnn.relu)
    passed_twice = dnn.fuse(lambda x, skip: dnn.relu(dnn.conv2d(x, w) + skip))
    for y in (passed_twice(x, x), residual(x), residual.eval()(x)):
        running.check(running.fetch(y), expected, dtype)


@gpu
def test_dropout_follows_the_mode():
    net, x = dnn.Pipeline(layers.Dropout(0.5)), np.ones(4096, np.float32)
    first, second = net(x), net(x)
    assert set(first) == {0, 2} and (first != second).any()
    assert (net.eval()(x) == 1).all()


@gpu
def test_the_caches_do_not_keep_a_pipeline_alive():
    net = network()
    net(X), net.eval()(X), net.vjp(X)
    references = weakref.ref(net), weakref.ref(net[0].weight)
    del net
    gc.collect()
    assert [reference() for reference in references] == [None, None]
