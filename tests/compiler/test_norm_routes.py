"""How many passes over memory normalization takes."""

import numpy as np
import pytest
from support.running import array, check, interpret, normal, plan

import cudnn_cy as dnn


def operands(layout="channels_last", dtype="float16"):
    rng = np.random.default_rng(0)
    images = [normal(rng, (8, 16, 16, 16), dtype, layout) for _ in range(3)]
    return [*images, *(array(rng.uniform(0.5, 2, 16), "float32") for _ in range(4))]


def training_step(tail):
    def step(x, z, dy, w, b, mean, variance):
        def forward(x, z, w, b):
            return tail(dnn.batch_norm(x, mean, variance, w, b, True), z, mean)

        y, pullback = dnn.vjp(forward, x, z, w, b)
        return y, *pullback(dy)

    return step


def passes(function, *arrays):
    """How often an array of the images' size is read or written."""
    steps = plan(function, *arrays).steps
    return sum("[8,16,16,16]" in each or "[8,4,4,256]" in each for step in steps for each in step.inputs + step.outputs)


TAILS = [lambda y, z, mean: y, lambda y, z, mean: dnn.relu(y), lambda y, z, mean: dnn.relu(y + z)]


@pytest.mark.planning
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("tail", "most"), list(zip(TAILS, (9, 11, 13), strict=True)))
def test_batch_norm_reads_its_input_twice_each_way(tail, most, layout):
    assert passes(training_step(tail), *operands(layout)) <= most


@pytest.mark.planning
def test_the_running_statistics_move_in_the_kernel_that_finds_the_batch_s():
    x, _, _, *parameters = operands()
    steps = plan(lambda x, w, b, mean, variance: dnn.batch_norm(x, mean, variance, w, b, True), x, *parameters).steps
    [moving] = (step for step in steps if any(name.startswith(("mean", "variance")) for name in step.outputs))
    assert (len(steps), moving) == (3, steps[1])


@pytest.mark.planning
@pytest.mark.parametrize(("layout", "expected"), [("contiguous", 2), ("channels_last", 3)])
def test_group_norm_keeps_the_layout(layout, expected):
    x, _, _, w, b, _, _ = operands(layout)
    assert passes(lambda x, w, b: dnn.silu(dnn.group_norm(x, 4, w, b)), x, w, b) == expected


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("tail", [*TAILS, lambda y, z, mean: dnn.relu(y + z * mean.reshape(16, 1, 1)) + y])
def test_fusion_keeps_the_results(run, tail, layout):
    def function(*xs):
        return [*training_step(tail)(*xs), *xs[-2:]]

    arrays = operands(layout, "float32")
    check(run(function, *arrays), [y.values for y in interpret(function, *arrays)], "float32")
