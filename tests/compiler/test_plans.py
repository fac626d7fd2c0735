"""Partitions, layouts and memory, as the real cuDNN plans them for an H100."""

import gc
import json
from importlib.resources import files

import numpy as np
import pytest
from support.cpu.executor import Executor, allocate, layout_of
from support.project import run_python

import cudnn_cy as dnn
from cudnn_cy._compiler.caching import process as cache
from cudnn_cy._compiler.cudnn.engines import Choice
from cudnn_cy._compiler.link import Linker
from cudnn_cy._compiler.planning import Layout, Overlap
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


def stored(function, overlaps=(), shape=(4, 4)):
    """Runs x, y = function(x, y) in place. Gives them, what they were, and the steps."""
    x, y = given = tuple(leaves.input_array(shape, "float64") for _ in range(2))
    memory = [allocate(8 * x.size) for _ in range(1 if overlaps else 2)]
    arrays = [block.view(np.float64).reshape(shape) for block in (memory[0], memory[-1])]
    for array, values in zip(arrays, np.random.default_rng(0).standard_normal((2, *shape)), strict=True):
        array[...] = values
    before = [array.copy() for array in arrays]
    stores = tuple((slot, value) for slot, value in enumerate(function(x, y)) if value is not None)
    executor = Executor(Program(given, (), stores=stores), list(map(layout_of, arrays)), overlaps=overlaps)
    executor.run(arrays, memory)
    return arrays, before, [call.operations for call in executor.calls]


def test_a_store_is_made_in_place_only_where_that_is_safe():
    (x, y), (a, b), steps = stored(lambda x, y: (x + y, x * y))
    assert np.allclose([x, y], [a + b, a * b])
    assert steps == [("add", "mul")]
    (x, _), (a, b), steps = stored(lambda x, y: (linear.matmul(x, y), None))
    assert np.allclose(x, a @ b)
    assert steps == [("matmul",), ("copy",)]
    (x, _), (a, _), steps = stored(lambda x, y: (linear.matmul(y, y), None), [Overlap(0, 1, True)])
    assert np.allclose(x, a @ a)
    assert len(steps) == 2
    (x, _), (a, _), steps = stored(lambda x, y: (x + views.transpose(x), None))
    assert np.allclose(x, a + a.T)
    assert steps == [("add",), ("copy",)]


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
    def kind(function, dtype="float16"):
        operands = (dnn.Spec(x.shape, dtype, layout="channels_last") for x in (image(), weights()))
        [step] = plan(function, *operands).steps
        return step.engine_kind

    assert kind(lambda x, w: dnn.conv2d(x, w)) == "precompiled single"
    assert kind(lambda x, w: dnn.relu(dnn.conv2d(x, w))) == "specialized precompiled"
    assert kind(lambda x, w: dnn.conv2d(x, w, out_dtype="float32") * 2, "int8") == "generic fusion"
    assert kind(lambda x, w: dnn.linear(x.permute(0, 2, 3, 1), w[:, :, 0, 0])) == "fixed function"
    assert kind(lambda x, w: x * x) == "generated elementwise kernel"


def test_the_plan_says_why_a_step_is_not_fused():
    def network(x, w, bias):
        return dnn.conv2d(dnn.gelu(dnn.conv2d(x, w, bias)), w)

    planned = plan(network, image("contiguous"), weights("contiguous"), dnn.Spec((32,), "float16"))
    assert operations(planned) == [("conv",), ("add", "gelu"), ("conv",)]
    assert "gelu is not fused with conv: a kernel of its own is faster" in planned.explain()
    passes = planned.explain("passes")
    titles = [line for line in passes.splitlines() if line.endswith(":") and not line.startswith(" ")]
    assert titles == ["traced:", "rewrite:", "decompose:", "rewrite again:", "layout:", "partition:", "steps:"]
    assert "float16[4,32,12,12] strides (4608, 144, 12, 1) = gelu(" in passes


def test_a_deep_network_changes_layout_only_at_its_ends():
    def network(x, w):
        for _ in range(6):
            x = dnn.relu(dnn.conv2d(x, w, padding=1))
        return x

    planned = plan(network, image("contiguous"), weights("contiguous"))
    assert operations(planned) == [("copy",), ("copy",), *[("conv", "relu")] * 5, ("conv",), ("relu",)]
    activation, filters = 2 * 4 * 32 * 14 * 14, 2 * 32 * 32 * 3 * 3
    assert planned.memory <= 3 * activation + filters + max(step.workspace for step in planned.steps)


def test_views_are_free():
    assert operations(plan(lambda x: dnn.exp(x.permute(0, 2, 3, 1).reshape(-1, 32)[8:]), image())) == [("exp",)]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: dnn.pad(dnn.cat([x, x * 2], 1), (1, 2, 3, 0), "reflect").relu(),
        lambda x: dnn.interpolate(x + 1, scale_factor=2.0, mode="bilinear") * 2,
        lambda x: dnn.max_pool2d(dnn.relu(x), 3, 2, 1),
        lambda x: (x * x).mean((2, 3)).sqrt(),
        lambda x: dnn.softmax(x * 0.5, 1) + x,
        lambda x: dnn.layer_norm((x + x.flip(0)).permute(0, 2, 3, 1), 32).tanh(),
        lambda x: [x * factor for factor in range(2, 14)],
    ],
)
def test_memory_bound_work_is_one_kernel(function, dtype):
    planned = plan(function, image(dtype=dtype))
    assert ([step.kind for step in planned.steps], planned.memory) == (["generic"], 0)


def test_cross_entropy_keeps_nothing_of_the_size_of_the_scores():
    def both(scores, labels):
        loss, pullback = dnn.vjp(lambda scores: dnn.cross_entropy(scores, labels), scores)
        return loss, pullback(1.0)

    assert plan(both, dnn.Spec((512, 32000), "bfloat16"), dnn.Spec((512,), "int64")).memory < 512 * 64


def test_an_optimizer_updates_its_arrays_in_place_in_few_launches():
    def step(parameters, gradients, velocities, rate):
        for p, g, v in zip(parameters, gradients, velocities, strict=True):
            dnn.add(v * 0.9, g, out=v)
            dnn.sub(p, v * rate, out=p)

    specs = [dnn.Spec((n, 8 * n), "float32") for n in range(2, 102)]
    planned = plan(step, specs, specs, specs, 0.1)
    assert len(planned.steps) <= 4
    assert planned.memory == 0


def test_independent_steps_need_not_wait_for_each_other():
    x, w, v = (leaves.input_array((64, 64), "float16") for _ in range(3))
    program = Program((x, w, v), (linear.matmul(linear.matmul(x, w), linear.matmul(x, v)),))
    executor = Executor(program, [Layout((64, 1))] * 3)
    assert Linker(program, executor.planned).waits() == [[], [], [1, 0]]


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


@pytest.mark.parametrize("link", [lambda x: dnn.sigmoid(x) + 1, lambda x: (x.float() + 1).half(), lambda x: -x.mT])
def test_a_long_chain_needs_no_recursion(link):
    def chain(x):
        for _ in range(3000):
            x = link(x)
        return x

    steps = operations(plan(chain, image()))
    assert sum(map(len, steps)) >= 3000
    assert len(steps) < 100


def test_each_engine_is_offered_once_and_only_the_chosen_one_is_kept():
    def configurations():
        gc.collect()
        return sum(isinstance(each, dnn.bindings.backend.EngineConfig) for each in gc.get_objects())

    cache.clear()
    before = configurations()
    plan(dnn.conv2d, image(), weights())
    assert configurations() == before + 1
    [choice] = (entry for entry, _ in cache._entries.values() if isinstance(entry, Choice))
    modes = dnn.bindings.BackendHeurMode
    offered = [choice.candidate, *iter(choice._next, None)]
    assert [each.identity for each in offered] == [each.identity for each in choice._search((modes.A, modes.FALLBACK))]
    cache.clear()


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3 * cache.USUAL_BYTES)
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
