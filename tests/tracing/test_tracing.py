"""What tracing makes of a function, seen through plans for a GPU that is not here."""

import inspect
import pickle

import numpy as np
import pytest
from support import interpreter

import cudnn_cy as dnn
from cudnn_cy._ir.graph import Primitive, ancestors
from cudnn_cy._tracing import operation, static, update
from cudnn_cy._tracing.recording import _overlaps_itself

X = dnn.Spec((4, 8), "float32")


def recorded(function, *args, **kwargs):
    return dnn.fuse(function)._record(args, kwargs)


def array(*shape):
    return np.zeros(shape or (4, 8), np.float32)


def test_an_operation_looks_like_its_implementation():
    assert pickle.loads(pickle.dumps(dnn.relu)) is dnn.relu
    assert dnn.relu.__name__ == "relu" and dnn.relu.__doc__
    assert next(iter(inspect.signature(dnn.conv2d).parameters)) == "input"


def test_arrays_and_floats_are_inputs_and_the_rest_is_given():
    def function(nest, scale, count, flag):
        assert (count, flag) == (3, True) and type(count) is int
        return nest["a"][0] * scale + nest["b"]

    program = recorded(function, {"a": [array()], "b": array(8)}, np.float32(2), np.int64(3), flag=True).program
    assert [value.node.params["name"] for value in program.inputs] == ["nest['a'][0]", "nest['b']"]
    assert len(program.scalars) == 1


def test_a_closed_over_array_is_one_input_and_a_constant_is_none():
    closed, frozen = array(), dnn.constant(array())
    recording = recorded(lambda x: x + closed + closed + frozen, array())
    assert len(recording.program.inputs) == 2
    assert [each is closed for each in recording.closed] == [True]


@pytest.mark.parametrize("use", [bool, float, int, np.asarray])
def test_a_tensor_has_no_elements(use):
    with pytest.raises(TypeError, match="no elements"):
        dnn.fuse(lambda x: use(x))(array())


def test_a_tensor_does_not_outlive_or_leave_its_trace():
    leaked = []
    recorded(lambda x: leaked.append(x), array())
    with pytest.raises(ValueError, match="after that trace ended"):
        dnn.relu(leaked[0])
    with pytest.raises(ValueError, match="another graph"):
        dnn.Graph().input("a", X) + dnn.Graph().input("b", X)


def test_static_specialises_on_the_floats_that_it_needs():
    seen = []
    recording = recorded(lambda a, b, c: seen.append(static((a * 2 + c, "same"))), 1.0, 2.0, 4.0)
    assert seen == [(6.0, "same")] and sorted(recording.guards) == [0, 2]
    with pytest.raises(TypeError, match="not an array"):
        recorded(static, array())


def test_writes_to_arguments_become_stores():
    @operation
    def accumulate(x, total):
        update(total, total + x)

    def function(x, total):
        dnn.relu(x + 1, inplace=True)
        accumulate(x, total)

    assert recorded(function, array(), array()).written == (1,)


def test_an_unused_effect_is_kept():
    draw = Primitive("draw_for_test", lambda x: [(x.shape, x.dtype)], effect=True)
    program = recorded(lambda x: [operation(lambda x: draw(x) + 1)(x), x][1], array()).program
    assert [value.op for value in program.effects] == [draw]


@pytest.mark.parametrize(
    "copy",
    [dnn.clone, lambda x: dnn.cat([x]), lambda x: x**1, lambda x: dnn.flip(x, 0), lambda x: dnn.pad(x, (0, 0))],
    ids=["clone", "cat", "pow", "flip", "pad"],
)
def test_a_copy_and_its_source_are_written_apart(copy):
    def function(x):
        changed, kept = copy(x), copy(x)
        changed += 1
        x *= 2
        return changed, kept

    program = recorded(function, array()).program
    [(_, stored)], (changed, kept) = program.stores, program.outputs
    assert [stored.node.name, changed.node.name] == ["mul", "add"]
    assert stored.node not in ancestors([changed, kept])
    assert changed.node not in ancestors([stored, kept])


def test_two_clones_of_one_tensor_are_updated_apart():
    def function(x, start):
        mean, variance = dnn.clone(start), dnn.clone(start)
        dnn.batch_norm(x, mean, variance, training=True, momentum=1.0)
        return mean, variance

    x = np.random.default_rng(0).standard_normal((5, 3))
    program = recorded(function, x, np.ones(3)).program
    results = interpreter.evaluate(program.outputs, dict(zip(program.inputs, (x, np.ones(3)), strict=True)))
    np.testing.assert_allclose(results, [x.mean(0), x.var(0, ddof=1)])


def test_writes_that_a_view_would_miss_are_refused():
    def stale_view(x):
        view = x.reshape(32)
        x += 1
        return view

    def stale_base(x):
        base = x + 1
        dnn.relu(base.reshape(32), inplace=True)
        return base

    for function in (stale_view, stale_base):
        with pytest.raises(ValueError, match="written through another tensor"):
            recorded(function, array())
    with pytest.raises(ValueError, match="is a view of x"):
        recorded(lambda x: dnn.relu(x.reshape(32), inplace=True), array())
    with pytest.raises(ValueError, match="is a constant"):
        dnn.relu(dnn.constant(array()), inplace=True)


def test_out_must_match_and_be_writable():
    with pytest.raises(ValueError, match=r"relu: out has the shape \(8,\)"):
        dnn.relu(array(), out=array(8))
    with pytest.raises(TypeError, match="out has the dtype float64"):
        dnn.relu(array(), out=np.zeros((4, 8)))
    with pytest.raises(ValueError, match="out is written to, but is read-only"):
        dnn.relu(array(), out=np.broadcast_to(array(8), (4, 8)))


def test_self_overlap_is_exact():
    generator = np.random.default_rng(0)
    for _ in range(300):
        shape, strides = (tuple(generator.integers(low, high, 3).tolist()) for low, high in ((1, 4), (-7, 8)))
        offsets = [np.dot(index, strides) for index in np.ndindex(shape)]
        assert _overlaps_itself(shape, strides) == (len(set(offsets)) < len(offsets))


def test_an_unhashable_argument_is_named():
    with pytest.raises(TypeError, match=r"relu: an argument is a set"):
        dnn.relu({1})


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"allow_tf32": 1}, TypeError),
        ({"workspace_limit": -1}, ValueError),
        ({"engine": "fast"}, TypeError),
        ({"allow_tf16": True}, TypeError),
        ({"stream": "default"}, TypeError),
    ],
)
def test_options_are_checked(values, error):
    with pytest.raises(error):
        dnn.options(**values)


def test_options_nest_and_the_stricter_part_of_a_graph_wins():
    exact = dnn.fuse(lambda x: x + x, allow_tf32=False, deterministic=True)
    with dnn.options(allow_tf32=True), dnn.options(workspace_limit=5):
        plain, nested = recorded(dnn.relu, array()).policy, recorded(lambda x: exact(x), array()).policy
    assert (plain.allow_tf32, plain.workspace_limit, plain.deterministic) == (True, 5, False)
    assert (nested.allow_tf32, nested.deterministic) == (False, True)
    assert not recorded(dnn.relu, array()).policy.allow_tf32


def test_vjp_inside_a_trace_mirrors_the_arguments():
    def function(x, n):
        _, pullback = dnn.vjp(lambda a, rest, n: a * rest[0] * rest[1] + n, x, [x, 2.0], n)
        da, (db, dscale), dn = pullback(x)
        assert (da.shape, db.shape, dscale, dn) == (x.shape, x.shape, None, None)
        return da, db

    assert len(recorded(function, array(), np.zeros(8, np.int32)).program.outputs) == 2


def test_a_spec_knows_its_layout():
    assert dnn.Spec((2, 3, 4, 5), "half", "channels_last").strides == (60, 1, 15, 3)
    assert dnn.Spec((2, 1, 4), np.float32, strides=(4, 999, 1)) == dnn.Spec((2, 1, 4), "float32")
    with pytest.raises(ValueError, match="channels_last needs"):
        dnn.Spec((2, 3), "float32", "channels_last")


@pytest.mark.planning
class TestPlans:
    def test_a_graph_describes_its_plan(self):
        graph, spec = dnn.Graph(), dnn.Spec((8, 64, 8, 8), "float16", "channels_last")
        a = graph.input('a "b"', spec)
        graph.output(dnn.sigmoid(a + a * a))
        plan = graph.compile(target="h100")
        assert len(plan.steps) == 1 and "sigmoid" in plan.explain()
        assert (plan.inputs, plan.outputs) == ({'a "b"': spec}, (spec,))
        assert plan.explain(format="dot") == plan.to_dot() and plan._repr_svg_().startswith("<svg")

    def test_a_plan_refuses_what_it_was_not_compiled_for(self):
        plan = dnn.fuse(lambda x, scale, n: x * scale + n).compile(X, 2.0, n=1, target="h100")
        for arguments, message in [
            ((array(8, 4), 1.0, 1), "x differs in its shape"),
            ((array().astype("float16"), 1.0, 1), "x differs in its dtype"),
            ((array(8, 4).T, 1.0, 1), "x differs in its layout"),
            ((array(), 1.0, 2), "n is 2, but the plan was compiled for 1"),
        ]:
            with pytest.raises(ValueError, match=message):
                plan(*arguments)
        with pytest.raises(TypeError, match="scale must be a float"):
            plan(array(), array(), 1)
        with pytest.raises(dnn.NoDeviceError, match="inspected but not run"):
            plan(n=1, out=array(), scale=3.0, x=array())

    def test_a_method_compiles_for_its_object(self):
        class Layer:
            weight = array(8)

            @dnn.fuse
            def apply(self, x):
                return x * self.weight

        plan = Layer().apply.compile(X, target="h100")
        assert list(plan.inputs) == ["x"]
        with pytest.raises(dnn.NoDeviceError, match="inspected but not run"):
            plan(array())


def test_a_dtype_equals_its_namesakes():
    x = dnn.Graph().input("x", (2,), "float32")
    assert x.dtype == np.float32 == x.dtype == np.dtype("f4") and x.dtype == "float32"
    assert x.dtype != np.float16 and x.dtype != 3 and {x.dtype: 1}["float32"]
    torch = pytest.importorskip("torch")
    assert x.dtype == torch.float32 == x.dtype and x.dtype not in (torch.half, torch.bfloat16)
