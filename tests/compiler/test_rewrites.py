"""Each rewrite keeps the mathematics, by the NumPy interpreter, and does what it is for."""

import numpy as np
import pytest
from support import interpreter
from support.graphs.random_graphs import RandomGraph
from support.running import trace

from cudnn_cy._compiler import places
from cudnn_cy._compiler.context import Context, Strategy
from cudnn_cy._compiler.passes import rewrites, scalars, sweep
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._ir import affine, leaves, linear, views
from cudnn_cy._ir.graph import Primitive, Program
from cudnn_cy._ir.pointwise import pointwise

SAME = linear.Geometry((1, 1), (1, 1), (1, 1), (1, 1))
RNG = np.random.default_rng(0)
NOISE = Primitive("noise", lambda x: [(x.shape, x.dtype)], effect=True)


def inputs(*shapes, dtype="float32"):
    return tuple(leaves.input_array(shape, dtype) for shape in shapes)


def names(program, constant=False):
    return [node.name for node in program.nodes() if node.op not in leaves.LEAVES and node.constant == constant]


def simplified(program):
    context = Context(Policy(), Target("a GPU", (9, 0), None), Strategy(), [])
    known = {value: places.new_place("input", value.shape, value.dtype) for value in program.inputs}
    return sweep.exhaustively(sweep.merge_repeats(program), rewrites.EARLY, context, known)


def checked(before, after, arrays=None):
    arrays = arrays or [RNG.standard_normal(value.shape) for value in before.inputs]
    bindings = dict(zip(before.inputs, arrays, strict=True))
    for old, new in zip(*(interpreter.evaluate(p.outputs, bindings) for p in (before, after)), strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-10, atol=1e-10)
    assert [(v.shape, v.dtype) for v in after.outputs] == [(v.shape, v.dtype) for v in before.outputs]
    return after


def test_on_random_graphs():
    for seed in range(300):
        graph = RandomGraph(seed)
        given, outputs = trace(graph.function, graph.inputs)
        program = Program(tuple(given), tuple(outputs))
        checked(program, simplified(scalars.hoist_scalars(program)[0]), [x.values for x in graph.inputs])


def test_repeated_dead_and_idle_work_is_dropped():
    (x,) = given = inputs((3, 4))
    pointwise("exp", x)
    twice = views.permute(views.permute(x, (1, 0)), (1, 0))
    program = Program(given, (pointwise("sin", x) * 1 + pointwise("sin", x) / 1.0 + twice,))
    assert names(checked(program, simplified(program))) == ["sin", "add", "add"]


def test_numbers_that_only_compare_equal_are_not_merged():
    (x,) = given = inputs((3,))
    program = Program(given, (1 / (x * 0.0), 1 / (x * -0.0)))
    assert names(checked(program, simplified(program))) == ["mul", "div", "mul", "div"]


def test_effects_are_neither_merged_nor_dropped():
    (x,) = given = inputs((3,))
    program = Program(given, (NOISE(x) + NOISE(x),), effects=(NOISE(x),))
    assert names(simplified(program)).count("noise") == 3


def test_pointwise_work_moves_before_a_reshape():
    a, w = given = inputs((6, 4), (4, 5))
    program = Program(given, (pointwise("relu", views.reshape(linear.matmul(a, w), (2, 3, 5)) * 2),))
    assert names(checked(program, simplified(program))) == ["matmul", "mul", "relu", "reshape"]


@pytest.mark.parametrize("constant_weights", [True, False])
def test_a_constant_scale_goes_into_constant_weights(constant_weights):
    x, w = given = inputs((2, 3, 4, 4), (5, 3, 3, 3))
    bias, scale, shift = (leaves.constant(RNG.standard_normal((1, 5, 1, 1), np.float32)) for _ in range(3))
    w = leaves.constant(RNG.standard_normal(w.shape, np.float32)) if constant_weights else w
    y = linear.conv(x, w, SAME) + bias
    after = simplified(Program(given, (affine.AFFINE(y, scale, shift),)))
    checked(Program(given, (y * scale + shift,)), after)
    assert names(after) == (["conv", "add"] if constant_weights else ["conv", "add", "affine"])


def test_and_before_a_permutation():
    a, w, skip = given = inputs((6, 4), (4, 5), (5, 6))
    program = Program(given, (skip + views.transpose(linear.matmul(a, w)),))
    assert names(checked(program, simplified(program))) == ["matmul", "permute", "add", "permute"]


@pytest.mark.parametrize("view", [views.transpose, lambda y: views.reshape(y, (5, 6))])
def test_of_two_products_neither_is_moved_back_and_forth(view):
    a, w, c = given = inputs((6, 4), (4, 5), (4, 6))
    program = Program(given, (view(linear.matmul(a, w)) + linear.matmul(views.transpose(w), c),))
    assert names(checked(program, simplified(program)))[-1] == "add"


def test_arithmetic_on_numbers_stays_on_the_host():
    (x,), rate = inputs((3,)), leaves.input_scalar()
    program = Program((x,), (x * (1 - rate * pointwise("sqrt", 4.0)),), scalars=(rate,))
    after, derive = scalars.hoist_scalars(program)
    assert names(after) == ["mul"]
    floats = dict(zip(after.scalars, [0.125, *derive([0.125])], strict=True))
    assert interpreter.evaluate(after.outputs, {x: np.ones(3), **floats})[0].tolist() == [0.75] * 3
