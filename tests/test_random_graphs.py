"""Any valid graph runs, and agrees with float64."""

import pytest
from support.calls.searching import seeds
from support.graphs.epilogues import Epilogue
from support.graphs.random_graphs import ProductGraph, RandomGraph
from support.running import execute, interpret, mismatch, plan

SEEDS = seeds(300)


def assert_agrees(graph, results):
    failures = []
    for index, actual, expected in zip(graph.outputs, results, graph.expected, strict=True):
        size = max(abs(expected).max(), 1)
        if text := mismatch(actual, expected, graph.dtype, tolerance=graph.tolerance / 2, floor=size):
            failures.append(f"v{index}: {text}")
    assert not failures, "\n".join([str(graph), *failures])


def test_the_graphs_vary():
    graphs = [RandomGraph(seed) for seed in range(300)]  # the counts below are of these
    assert {value.ndim for graph in graphs for value in graph.values} == set(range(9))
    assert {len(graph.steps) - len(graph.inputs) for graph in graphs} == set(range(2, 13))
    assert {graph.dtype for graph in graphs} == {"float16", "bfloat16", "float32", "float64"}
    assert sum(len(graph.outputs) > 1 for graph in graphs) > 100
    for word in ("conv1d", "conv2d", "conv3d", "conv_transpose", "matmul", "linear", "sum", "cat", "index", "where"):
        assert sum(word in str(graph) for graph in graphs) >= 15, word


@pytest.mark.parametrize("seed", SEEDS)
def test_traces_to_the_same_mathematics(seed):
    graph = RandomGraph(seed)
    assert_agrees(graph, interpret(graph.function, *graph.inputs))


@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_float64(run, seed):
    graph = RandomGraph(seed)
    assert_agrees(graph, run(graph.function, *graph.inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(50))
def test_pointwise_work_after_a_product(seed):
    graph = ProductGraph(seed)
    assert_agrees(graph, execute(graph.function, *graph.inputs))


@pytest.mark.planning
@pytest.mark.parametrize("seed", seeds(40))
def test_a_long_epilogue_is_traced_and_planned(seed):
    graph = Epilogue(seed)
    assert plan(graph.function, *graph.inputs).steps
    assert not graph.wrong(interpret(graph.function, *graph.inputs)), graph


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(80))
def test_a_long_epilogue_is_exact(seed):
    graph = Epilogue(seed)
    assert not graph.wrong(execute(graph.function, *graph.inputs)), graph
