"""What cuDNN, the driver and the generic kernel are told to do gives the graph's numbers."""

import numpy as np
import pytest
from support.emulator import EMULATED, Emulator, numbers
from support.exact_graphs import ExactGraph
from support.running import array

from cudnn_cy._compiler.schedule import Strategy

pytestmark = EMULATED

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def check(seed, dynamic=False):
    graph = ExactGraph(seed)
    strategy = Strategy(channels_last=True, padded_channels=True) if seed % 2 else None
    emulator = Emulator(graph.program, graph.arrays, graph.memory, graph.floats, graph.overlaps, strategy, dynamic)
    results = emulator.run() + [numbers(graph.arrays[slot], y.dtype) for slot, y in graph.program.stores]
    for value, result in zip(graph.program.results, results, strict=True):
        expected, message = graph.known[value], f"of node {value.node.serial} in\n{graph}"
        if value not in graph.inexact:
            np.testing.assert_array_equal(result, expected, err_msg=message)
        elif value.dtype in TOLERANCES:
            limit = TOLERANCES[value.dtype] * np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(result, array(expected, value.dtype).values, 0, limit, err_msg=message)
    return emulator


@pytest.mark.parametrize("seed", range(100))
def test_random_programs(seed):
    check(seed)


@pytest.mark.parametrize("seed", range(100, 130))
def test_random_programs_for_varying_sizes(seed):
    check(seed, dynamic=True)
