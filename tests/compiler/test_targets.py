"""Plans for the GPUs that are only described."""

import math

import pytest
from support.graphs import workload
from support.project import run_python
from support.running import Array, interpret, on_the_cpu

import cudnn_cy as dnn
from cudnn_cy._core import dtypes, nvrtc
from cudnn_cy._numerics import comparing
from cudnn_cy._numerics.graphs import RandomGraph

pytestmark = pytest.mark.planning
TARGETS = pytest.mark.parametrize("target", ["a100", "b200"])


@TARGETS
@pytest.mark.parametrize("seed", range(100, 130))
def test_a_random_graph_is_right_as_planned(target, seed):
    graph = RandomGraph(seed, may_be_large=False)
    arrays = [Array(x, graph.dtype) for x in comparing.drawn(graph.operands, graph.has_integers)]

    def function(*xs):
        return graph.function(dnn, *xs)

    actual, expected = on_the_cpu(function, *arrays, target=target), interpret(function, *arrays)
    assert not comparing.judged(graph, [y.values for y in actual], [y.values for y in expected]), graph


@TARGETS
def test_planned_memory_stays_near_that_of_the_arrays(target):
    for graph in filter(lambda graph: graph.is_large, map(RandomGraph, range(400))):
        specs = [
            dnn.Spec(x.shape, x.dtype, layout="channels_last" if x.channels_last else "contiguous")
            for x in graph.operands
        ]
        plan = dnn.fuse(lambda *xs, graph=graph: graph.function(dnn, *xs)).compile(*specs, target=target)
        own = sum(math.prod(x.shape) * dtypes.itemsize(x.dtype) for x in (*specs, *plan.outputs))
        assert plan.memory <= 8 * own + (384 << 20), graph


@TARGETS
@pytest.mark.since("9.14", bindings=False)
def test_the_usual_steps_are_fused(target):
    for function, arrays in workload.programs().items():
        if function in (workload.block, workload.attention):
            assert len(dnn.fuse(function).compile(*(x.spec() for x in arrays), target=target).steps) == 1


@TARGETS
@pytest.mark.since("9.14", bindings=False)
@pytest.mark.parametrize(("queries", "dropout"), [(8192, 0.1), (1, 0.0)])
def test_so_is_attention_with_dropout_or_one_query(target, queries, dropout):
    def function(q, k):
        y, pullback = dnn.vjp(lambda q, k: dnn.scaled_dot_product_attention(q, k, k, dropout_p=dropout), q, k)
        return pullback(y) if dropout else y

    plan = dnn.fuse(function).compile(*(dnn.Spec((8, 32, n, 128), "bfloat16") for n in (queries, 8192)), target=target)
    assert sum(step.title.startswith("attention") and step.kind == "backend" for step in plan.steps) == 1 + bool(
        dropout
    )
    assert plan.memory < 6 << 30


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert b".target sm_" in nvrtc.compile_cubin('extern "C" __global__ void f() {}', (19, 0))


def test_compiling_without_a_gpu_points_to_targets():
    script = """
        import cudnn_cy as dnn
        try:
            dnn.fuse(dnn.relu).compile(dnn.Spec((4,), "float32"))
        except dnn.NoDeviceError as error:
            print(error)
    """
    assert 'target="h100"' in run_python(script, CUDA_VISIBLE_DEVICES="")
