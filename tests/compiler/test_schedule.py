"""Partitions, layouts and memory, as the real cuDNN plans them for an H100."""

import gc
import json
from importlib.resources import files

import numpy as np
import pytest
from support.machine import Machine
from support.project import run_python
from support.random_graphs import RandomGraph
from support.running import trace

import cudnn_cy as dnn
from cudnn_cy._compiler import cache
from cudnn_cy._compiler.engines import Choice
from cudnn_cy._compiler.pipeline import Overlap
from cudnn_cy._ir import leaves, linear, views
from cudnn_cy._ir.graph import Program

pytestmark = pytest.mark.planning

LAYOUTS = ["contiguous", "channels_last"]


def image(layout="channels_last", dtype="float16", shape=(4, 32, 14, 14)):
    return dnn.Spec(shape, dtype, layout=layout)


def weights(layout="channels_last", dtype="float16"):
    return image(layout, dtype, (32, 32, 3, 3))


def plan(function, *specs, **options):
    return dnn.fuse(function).compile(*specs, target="h100", **options)


def operations(planned):
    return [step.operations for step in planned.steps]


@pytest.mark.parametrize("seed", range(1000, 1120))
def test_the_calls_compute_the_graph_in_the_planned_memory(seed):
    graph = RandomGraph(seed)
    given, outputs = trace(graph.function, graph.inputs)
    results = Machine(Program(tuple(given), tuple(outputs)), [x.values for x in graph.inputs]).run()
    for result, expected in zip(results, graph.expected, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6, err_msg=str(graph))


def stored(function, overlaps=(), shape=(4, 4)):
    """Runs x, y = function(x, y) in place. Gives them, what they were, and the machine."""
    x, y = given = tuple(leaves.input_array(shape, "float16") for _ in range(2))
    arrays = list(np.random.default_rng(0).standard_normal((2, *shape)))
    before = [array.copy() for array in arrays]
    stores = tuple((slot, value) for slot, value in enumerate(function(x, y)) if value is not None)
    machine = Machine(Program(given, (), stores=stores), arrays, overlaps)
    machine.run()
    return arrays, before, machine


def test_a_store_is_made_in_place_only_where_that_is_safe():
    (x, _), (a, b), machine = stored(lambda x, y: (x + y, None))
    assert np.allclose(x, a + b)
    assert len(machine.linker.calls) == 1
    (x, _), (a, b), machine = stored(lambda x, y: (linear.matmul(x, y), None))
    assert np.allclose(x, a @ b)
    assert [call.operations for call in machine.linker.calls] == [("matmul",), ("copy",)]
    (x, _), (a, _), machine = stored(lambda x, y: (linear.matmul(y, y), None), [Overlap(0, 1, True)])
    assert np.allclose(x, a @ a)
    assert len(machine.linker.calls) == 2


def test_every_read_sees_the_inputs_as_they_were():
    (x, y), (a, b), _ = stored(lambda x, y: (views.transpose(y), x))
    assert np.array_equal(x, b.T)
    assert np.array_equal(y, a)
    (x, y), (a, b), _ = stored(lambda x, y: (y * 2, linear.matmul(x, y * 2)))
    assert np.allclose(y, a @ (b * 2))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_order_that_people_write_reaches_a_precompiled_engine(layout):
    def block(x, w, bias, skip):
        return dnn.relu(dnn.conv2d(x, w, bias, padding=1) + skip)

    [step] = plan(block, image(layout), weights(layout), dnn.Spec((32,), "float16"), image(layout)).steps
    assert step.engine_kind == "specialized precompiled"


@pytest.mark.since("9.14", bindings=False)
def test_every_kind_of_engine_is_reached():
    def kind(function):
        [step] = plan(function, image(), weights()).steps
        return step.engine_kind

    assert kind(lambda x, w: dnn.conv2d(x, w)) == "precompiled single"
    assert kind(lambda x, w: dnn.relu(dnn.conv2d(x, w))) == "specialized precompiled"
    assert kind(lambda x, w: dnn.gelu(dnn.conv2d(x, w))) == "generic fusion"
    assert kind(lambda x, w: dnn.conv2d(x, w, out_dtype="float32")) in ("specialized runtime", "generic fusion")


def test_a_refused_graph_is_split_and_the_plan_says_why():
    def network(x, w, bias):
        return dnn.conv2d(dnn.gelu(dnn.conv2d(x, w, bias)), w)

    planned = plan(network, image("contiguous"), weights("contiguous"), dnn.Spec((32,), "float16"))
    assert operations(planned) == [("conv", "add"), ("gelu",), ("conv",)]
    assert "cuDNN has no engine for conv + add + gelu" in planned.explain()
    assert "conv is not fused with gelu" in planned.explain()


def test_a_deep_network_changes_layout_only_at_its_ends():
    def network(x, w):
        for _ in range(6):
            x = dnn.relu(dnn.conv2d(x, w, padding=1))
        return x

    planned = plan(network, image("contiguous"), weights("contiguous"))
    assert operations(planned) == [("copy",), ("copy",), *[("conv", "relu")] * 6, ("copy",)]
    activation, filters = 2 * 4 * 32 * 14 * 14, 2 * 32 * 32 * 3 * 3
    assert planned.memory <= 3 * activation + filters + max(step.workspace for step in planned.steps)


def test_views_are_free():
    assert operations(plan(lambda x: dnn.exp(x.permute(0, 2, 3, 1).reshape(-1, 32)[8:]), image())) == [("exp",)]


def test_the_generic_kernel_is_the_last_resort():
    def kinds(function, dtype):
        return [step.kind for step in plan(function, image(dtype=dtype)).steps]

    assert kinds(lambda x: x * x, "float32") == ["backend"]
    assert kinds(lambda x: x * x, "float64") == ["fixed"]
    assert kinds(dnn.erf, "float64") == ["generic"]
    assert kinds(lambda x: x.sum(), "float16") == ["fixed"]


@pytest.mark.since("9.2")
def test_options_narrow_the_engines():
    specs = image(dtype="float32"), weights(dtype="float32")
    [exact], [fast] = (plan(dnn.conv2d, *specs, allow_tf32=flag).steps for flag in (False, True))
    assert exact.engine != fast.engine
    assert plan(dnn.conv2d, image("contiguous"), weights("contiguous")).steps[0].workspace > 0
    assert plan(dnn.conv2d, image("contiguous"), weights("contiguous"), workspace_limit=0).steps[0].workspace == 0
    assert plan(dnn.conv2d, *specs, engine=0).steps[0].engine == 0
    [step] = plan(dnn.conv2d, *specs, engine=dnn.bindings.ConvolutionFwdAlgo.IMPLICIT_GEMM).steps
    assert (step.kind, step.engine) == ("fixed", "cudnnConvolutionForward IMPLICIT_GEMM")


def test_what_nothing_can_run_names_the_operation_the_type_and_the_reason():
    with pytest.raises(dnn.NotSupportedError, match=r"conv of float16\[4,32,14,14\].*engine 9999 refuses it: \S"):
        plan(dnn.conv2d, image(), weights(), engine=9999)


def test_a_saved_description_is_a_target(tmp_path):
    description = json.loads(files("cudnn_cy").joinpath("_compiler/targets/h100.json").read_text())
    (tmp_path / "gpu.json").write_text(json.dumps(description | {"deviceName": "Borrowed"}))
    assert "on Borrowed" in dnn.fuse(dnn.conv2d).compile(image(), weights(), target=tmp_path / "gpu.json").explain()
    for bad in ("h99", "{}"):
        with pytest.raises(ValueError, match="target"):
            dnn.fuse(dnn.relu).compile(image(), target=bad)


@pytest.mark.gpu
def test_this_gpu_can_be_described():
    planned = dnn.fuse(dnn.conv2d).compile(image(), weights(), target=dnn.describe_gpu())
    assert planned.steps[0].engine == dnn.fuse(dnn.conv2d).compile(image(), weights()).steps[0].engine


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(5000):
            x = dnn.sigmoid(x) + 1
        return x

    assert sum(map(len, operations(plan(chain, image())))) == 10000


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: [x * factor for factor in range(2, 14)], 12),
        (lambda x: sum(x * factor for factor in range(2, 14)), 24),
        (lambda x: [dnn.exp(x) * factor for factor in range(2, 20)], 19),
    ],
    ids=["results", "terms", "readers"],
)
def test_a_wide_graph_is_split_before_cudnn_takes_exponential_time(function, count):
    planned = plan(function, image())
    assert [step.kind for step in planned.steps] == ["backend"] * 2
    assert sum(map(len, operations(planned))) == count
    assert "so many parallel branches" in planned.explain()


def test_each_engine_is_offered_once_and_only_the_chosen_one_is_kept():
    def configurations():
        gc.collect()
        return sum(isinstance(each, dnn.bindings.backend.EngineConfig) for each in gc.get_objects())

    cache.clear()
    before = configurations()
    plan(dnn.conv2d, image(), weights())
    assert configurations() == before + 1
    [choice] = (entry for entry in cache._entries.values() if isinstance(entry, Choice))
    modes = dnn.bindings.BackendHeurMode
    offered = [choice.candidate, *iter(choice._next, None)]
    assert [each.identity for each in offered] == [each.identity for each in choice._search((modes.A, modes.FALLBACK))]
    cache.clear()


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 3)
    for batch in range(1, 7):
        plan(dnn.conv2d, image(shape=(batch, 32, 5, 5)), weights())
    assert cache.size() == 3


def test_a_linear_layer_needs_no_compiling():
    specs = [dnn.Spec(shape, "float16") for shape in ((4, 10, 64), (32, 64), (32,))]
    [step] = plan(lambda x, w, bias: dnn.relu(dnn.linear(x, w, bias)), *specs).steps
    assert (step.operations, step.engine_kind) == (("matmul", "add", "relu"), "specialized precompiled")


def test_a_result_is_computed_as_soon_as_its_operands_are():
    def network(x, w):
        gradients = []
        for _ in range(8):
            x = dnn.conv2d(x, w, padding=1)
            gradients.append(dnn.conv_backward_filter(x, w.shape, x, padding=1))
        return gradients

    assert operations(plan(network, image(), weights())) == [("conv",), ("conv_backward_filter",)] * 8


@pytest.mark.since("9.8")
def test_a_plan_says_when_it_was_made_without_a_driver():
    code = """
        import cudnn_cy as dnn
        from cudnn_cy._core import driver
        plan = dnn.fuse(dnn.relu).compile(dnn.Spec((8, 8), "float16"), target="h100")
        print(driver.is_loadable(), "without a CUDA driver" in plan.explain())
    """
    assert run_python(code) == "True False"
    assert run_python(code, LD_LIBRARY_PATH="") in ("False True", "True False")  # a system's driver cannot be hidden
