"""What the libraries and the generated kernels are told to do gives the graph's numbers."""

import numpy as np
import pytest
from support.calls.searching import seeds
from support.cpu.executor import Executor, layout_of
from support.cpu.libraries import numbers
from support.graphs.exact_graphs import ExactGraph
from support.running import array

from cudnn_cy._compiler.context import Strategy

pytestmark = pytest.mark.planning

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


@pytest.mark.parametrize("seed", seeds(130))
def test_random_programs(seed):
    graph = ExactGraph(seed)
    strategy = [None, Strategy(channels_last=True, padded_channels=True), Strategy(compiled_epilogues=True)][seed % 3]
    executor = Executor(graph.program, list(map(layout_of, graph.arrays)), overlaps=graph.overlaps, strategy=strategy)
    results = executor.run(graph.arrays, graph.memory, graph.floats)
    results += [numbers(graph.arrays[slot], y.dtype) for slot, y in graph.program.stores]
    for value, result in zip(graph.program.results, results, strict=True):
        expected, message = graph.known[value], f"of node {value.node.serial} in\n{graph}"
        if value not in graph.inexact:
            np.testing.assert_array_equal(result, expected, err_msg=message)
        elif value.dtype in TOLERANCES:
            limit = TOLERANCES[value.dtype] * np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(result, array(expected, value.dtype).values, 0, limit, err_msg=message)
