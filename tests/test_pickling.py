import collections
import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from support import reference
from support.compatibility import stored
from support.compatibility.stored import IMAGE, graph_of, input_of, interpreted, values
from support.project import ROOT, run_python
from support.running import Array, check

import cudnn_cy as dnn
from cudnn_cy import layers
from cudnn_cy._compiler import primitives as compiler_primitives
from cudnn_cy._core import driver
from cudnn_cy._ir.graph import PRIMITIVES, Primitive

SAMPLES = sorted((ROOT / "tests/data").glob("format-*.pickle"))
X = values(0, *IMAGE)
Pair = collections.namedtuple("Pair", "first second")


class Public(pickle.Unpickler):
    def find_class(self, module, name):
        assert not any(part.startswith("_") for part in f"{module}.{name}".split(".")), f"{module}.{name} is private"
        assert module.partition(".")[0] in ("cudnn_cy", "collections", __name__.partition(".")[0])
        return super().find_class(module, name)


def load(content):
    return Public(io.BytesIO(content)).load()


def again(thing):
    return load(pickle.dumps(thing))


def sample(path, name):
    contents, expected = load(path.read_bytes())
    return load(contents[name]), [np.frombuffer(y, "<f4").reshape(shape) for shape, y in expected.get(name, ())]


def on_the_gpu(graph, x):
    results = graph.compile()(dnn.asarray(x))
    return [y.numpy() for y in (results if isinstance(results, tuple) else [results])]


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    return interpreted if request.param == "interpreter" else on_the_gpu


def assert_same(actual, expected, tolerance=1e-5):
    check([Array(np.asarray(y, np.float64), "float32") for y in actual], expected, "float32", tolerance=tolerance)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_the_committed_samples_compute_what_they_did(path, run):
    graph, expected = sample(path, "graph")
    assert_same(run(graph, X), expected, 3e-3)  # its attention is in half
    net, expected = sample(path, "pipeline")
    assert_same(run(graph_of(net, X), X), expected)
    assert net[0] is net[2]._children["0"]
    for layer, expected in zip(*sample(path, "layers"), strict=True):
        assert_same(run(graph_of(layer, input_of(layer)), input_of(layer)), [expected])


def test_the_samples_hold_every_primitive_and_layer():
    """A new one needs a new sample. The compiler alone makes some, and a scalar is in the plan."""
    primitives, classes = {"scalar"}, {"Layer"}
    primitives |= {op.name for op in vars(compiler_primitives).values() if isinstance(op, Primitive)}
    for path in SAMPLES:
        for name in ("graph", "random graph"):
            (description,) = sample(path, name)[0].__reduce__()[1]
            primitives |= {node[0] for node in description["recording"]["program"]["nodes"]}
        classes |= {type(layer).__name__ for layer in sample(path, "layers")[0]}
    ours = {name for name, op in PRIMITIVES.items() if op.shape_rule.__module__.startswith("cudnn_cy")}
    assert (ours - primitives, set(layers.__all__) - classes) == (set(), set())


def assert_computes_the_block(plan):
    bias = values(5, 8, 1, 1)
    y = reference.conv(X.astype(np.float64), values(1, 8, 8, 3, 3).astype(np.float64)) + bias
    y = np.where(y > 0, y, y / 4)
    for scale, total in ((2.0, 3), (0.5, 4.5)):
        result = plan(X, {"bias": (bias,)}, slope=0.25, scale=scale, mode="kept")
        assert_same([result["y"], result["others"][0]], [y * (scale + 1), y * total])
        assert result["others"][1] == "kept"
    with pytest.raises(ValueError, match=r"slope is 0\.5"):
        plan(X, {"bias": (bias,)}, 0.5, scale=2.0, mode="kept")


@pytest.mark.planning
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_the_committed_plans_load(path):
    plan, new = sample(path, "plan")[0], stored.plan(target=None if driver.device_count() else "h100")
    assert (plan.inputs, plan.outputs, plan.steps) == (new.inputs, new.outputs, new.steps)
    assert sample(path, "random graph")[0].compile(target="h100").steps


@pytest.mark.gpu
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_plan_that_was_made_without_a_gpu_runs_where_there_is_one(path):
    assert_computes_the_block(sample(path, "plan")[0])


def test_a_layer_from_before_format_1_is_refused():
    state = layers.GELU().__getstate__()
    del state[".format"]
    with pytest.raises(ValueError, match="GELU was pickled before format 1"):
        layers.GELU().__setstate__(state)


@pytest.mark.gpu
def test_workers_rebuild_on_their_gpu():
    plan, net, graph = stored.plan(), stored.pipeline(), graph_of(stored.pipeline(), X)
    bias = {"bias": (values(5, 8, 1, 1),)}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = [pool.submit(net, X), pool.submit(net.compile(X), X), pool.submit(again(graph).compile(), X)]
        by_plan = pool.submit(plan, X, bias, 0.25, scale=2.0, mode="kept").result()
        assert_same([result.result() for result in results], interpreted(graph, X) * 3)
    assert_same([by_plan["y"]], [plan(X, bias, 0.25, scale=2.0, mode="kept")["y"]])
    assert_computes_the_block(again(stored.plan()))


@pytest.mark.gpu
def test_a_machine_without_a_gpu_can_load_a_pipeline_but_not_this_gpus_plan(tmp_path):
    (tmp_path / "net").write_bytes(pickle.dumps(stored.pipeline()))
    (tmp_path / "plan").write_bytes(pickle.dumps(stored.plan()))
    code = """
        import pickle, cudnn_cy as dnn
        print(type(pickle.load(open("net", "rb")).head.weight).__name__)
        try:
            pickle.load(open("plan", "rb"))
        except dnn.NoDeviceError:
            print("refused")
    """
    assert run_python(code, tmp_path, CUDA_VISIBLE_DEVICES="").split() == ["ndarray", "refused"]


@pytest.mark.gpu
def test_what_shared_an_array_still_does():
    net = dnn.Pipeline(layers.BatchNorm(*np.ones((4, 8), np.float32)))
    net, plan, parameters = again((net, net.compile(X), net.parameters()))
    plan(dnn.asarray(X))
    assert net[0].num_batches_tracked.item() == 1
    assert parameters[0] is net[0].weight


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16", "float8_e5m2", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4, 5)])
def test_an_array_keeps_its_values_and_layout(shape, dtype):
    host = np.asarray(np.random.default_rng(0).integers(0, 4, shape))
    x = dnn.asarray(host.transpose(0, 3, 1, 2) if len(shape) == 4 else host, dtype)
    y = again(x)
    assert (y.shape, y.dtype, y.tolist()) == (x.shape, x.dtype, x.tolist())
    assert y.strides == x.strides or not y.size


@pytest.mark.gpu
def test_a_closed_over_array_of_another_library_goes_by_value():
    torch = pytest.importorskip("torch")
    w = torch.arange(12.0, device="cuda")[::2]
    plan = again(dnn.fuse(lambda x: x * w).compile(dnn.asarray(X)))
    assert_same([plan(dnn.asarray(X))], [X * np.arange(0, 12, 2.0)])


def test_a_graph_can_be_built_further_and_keeps_its_writes():
    graph, total = dnn.Graph(), np.zeros(IMAGE, np.float32)
    x = graph.input("x", IMAGE, "float32", layout="channels_last")
    graph.output(dnn.fuse(dnn.exp, deterministic=True)(x))
    dnn.add(total, x, out=total)
    x *= 2
    for twin in (again(graph), copy.deepcopy(graph)):
        twin.output(-twin.input("y", IMAGE, "float32"))
        assert_same(interpreted(twin, X, X + 1), [np.exp(X.astype(np.float64)), -(X + 1)])
        recording = twin._trace.record((), dnn._compiler.policy.Policy())
        assert (recording.written, recording.policy.deterministic) == ((0, 1), True)
    assert "1 outputs" in repr(graph)


def test_a_deep_graph_needs_no_recursion():
    graph = dnn.Graph()
    x = graph.input("x", (), "float64")
    for _ in range(10_000):
        x = x + 1
    graph.output(x)
    assert interpreted(again(graph), np.float64(0.5)) == [10_000.5]


@dnn.fuse
def decorated(x):
    return x + 1


class Scaled(layers.Layer):
    def __init__(self):
        super().__init__()
        self.register_parameter("weight", X)
        self.factor = 3

    def forward(self, x):
        return x * self.weight * self.factor


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, again])
def test_the_format_number_displaces_no_attribute(duplicate):
    layer = Scaled()
    layer._format = layer.format = "nhwc"
    assert vars(duplicate(layer)).keys() == vars(layer).keys()
    assert duplicate(layer)._format == "nhwc"


def test_functions_go_by_their_public_names():
    functions = [getattr(dnn, name) for name in dnn.__all__ if not name.endswith("Error")]
    assert all(again(function) is function for function in functions)


def test_the_callers_own_functions_and_classes_are_left_to_pickle():
    assert again(decorated) is decorated
    net = again(dnn.Pipeline(Scaled(), dnn.fuse(decorated, deterministic=True)))
    assert_same(interpreted(graph_of(net, X), X), [X.astype(np.float64) ** 2 * 3 + 1])
    assert net[1].function._options == {"deterministic": True}


@pytest.mark.parametrize("module", ["pickle", "cloudpickle"])
def test_a_scripts_fused_function_reaches_a_worker(module, tmp_path):
    pytest.importorskip(module)
    script = "import pickle, cudnn_cy as dnn\n@dnn.fuse(deterministic=True)\ndef block(x): return x.sum(0)\n"
    send = f"import {module} as p; p.dump(dnn.Pipeline(block), open('sent', 'wb'))\n"
    send += "print(p.loads(p.dumps(block)) is block)"
    assert run_python(script + send, tmp_path) == str(module == "pickle")
    receive = """
net = pickle.load(open("sent", "rb"))
print(net(dnn.Graph().input("x", (2, 3), "float32")).shape, net[0].function._options)"""
    start = script if module == "pickle" else "import pickle, cudnn_cy as dnn"
    assert run_python(start + receive, tmp_path) == "(3,) {'deterministic': True}"


@pytest.mark.planning
def test_a_shallow_copy_keeps_the_arrays():
    plan, net = stored.plan(target="h100"), stored.pipeline()
    assert copy.copy(plan) is plan
    assert copy.copy(net.head).weight is net.head.weight


@pytest.mark.planning
def test_a_plan_keeps_the_nesting_of_its_arguments_and_results():
    def function(pair, *rest, window=None):
        return Pair(pair.first[window], [len(rest), None])

    plan = dnn.fuse(function).compile(Pair(X, 2), X, window=slice(0, 1), target="h100")
    twin = pickle.loads(pickle.dumps(plan))
    assert twin.__reduce__()[1][0] | {"target": None} == plan.__reduce__()[1][0] | {"target": None}
    assert type(twin._recording.result) is Pair


@pytest.mark.planning
def test_arrays_whose_copies_would_not_share_a_write_are_refused():
    whole = np.zeros(8, np.float32)
    part = whole[2:]
    plan = dnn.fuse(lambda x: (dnn.neg(part), dnn.add(whole, x, out=whole))).compile(whole.copy(), target="h100")
    with pytest.raises(ValueError, match="may share memory"):
        pickle.dumps(plan)


def test_what_cannot_be_read_says_why():
    graph = dnn.Graph()
    graph.output(dnn.relu(x := graph.input("x", (4,), "float32")))
    (description,) = graph.__reduce__()[1]
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        dnn.rebuild(description | {"format": 2})
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        layers.ReLU().__setstate__(layers.ReLU().__getstate__() | {".format": 2})
    with pytest.raises(ValueError, match="damaged"):
        dnn.rebuild(description | {"recording": {}})
    nodes = description["recording"]["program"]["nodes"]
    nodes[-1] = (*nodes[-1][:3], [((5,), "float32")])
    with pytest.raises(ValueError, match="should give"):
        dnn.rebuild(description)
    nodes[-1] = ("newer", *nodes[-1][1:])
    with pytest.raises(ValueError, match="'newer', which this release lacks"):
        dnn.rebuild(description)
    with pytest.raises(TypeError, match="Pickle its Graph"):
        pickle.dumps(x)
