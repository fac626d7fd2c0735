import os
import pickle
import re

import numpy as np
import pytest
from support import interpreter, reference
from support.calls.random_calls import FAMILIES, random_call
from support.peers.on_torch import randn, torch
from support.project import apart
from support.running import array, check, execute, fetch, interpret, mismatch, normal, trace

import cudnn_cy as dnn
from cudnn_cy import layers
from cudnn_cy._compiler.checking import unfused
from cudnn_cy._compiler.cudnn import preferences
from cudnn_cy._compiler.cudnn.faults import fusion
from cudnn_cy._compiler.cudnn.faults.record import experiment
from cudnn_cy._ir import attention, leaves
from cudnn_cy._ir.graph import ancestors


@pytest.mark.gpu
@apart()
def test_a_wrong_engine_is_named_and_can_be_avoided():
    """The engine that compiles gets this wrong with the channels first. Here the compiler is made to prefer it."""
    os.environ["CUDNN_CY_CACHE_DIR"] = "off"
    fusion.OF_ENGINES, experiment.checks = (), False
    preferences.reordered = lambda graph, found: iter(sorted(found, key=lambda each: not each.compiled_at_run_time))
    rng = np.random.default_rng(0)
    dy, w = normal(rng, (1, 32, 13, 13), "float16"), normal(rng, (32, 8, 2, 2), "float16")
    arrays, out = [dy.on_gpu(), w.on_gpu()], dnn.asarray(np.zeros((1, 8, 14, 14), np.float16))
    expected = reference.conv_backward_data(out.shape, w.values, dy.values)

    def function(dy, w):
        return dnn.conv_transpose2d(dy, w)

    assert mismatch(execute(function, dy, w), expected, "float16"), "this cuDNN needs another example"
    fused = dnn.fuse(function, verify=True)
    step, _repair = fused.compile(*arrays).steps
    for _ in range(2):
        with pytest.raises(dnn.VerificationError, match=f"function: engine {step.engine} .* conv_back") as caught:
            fused(*arrays, out=out)
    print(caught.value)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.engine, error.operations, out.numpy().any()) == (step.engine, ("conv_backward_data",), False)
    eval(re.search(r"cudnn_cy\.errata\.add\(.*\)", str(error))[0], {"cudnn_cy": dnn})
    check(fetch(fused(*arrays, out=out)), expected, "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_right_plans_pass(family):
    seed = list(FAMILIES).index(family) % 4
    call, arrays, _ = random_call(family, seed)

    def both(*xs):
        y, pullback = dnn.vjp(lambda *xs: call(dnn, *xs), *xs)
        return y, pullback(y)[0]

    with dnn.options(verify=True):
        y, _ = execute(both, *arrays)
    np.testing.assert_array_equal(y.values, execute(both, *arrays)[0].values)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_training_step_is_checked_and_takes_effect_once(dtype):
    def trained(verify):
        rng = np.random.default_rng(0)
        w, ones = normal(rng, (16, 16, 3, 3), dtype, scale=0.1).on_gpu(), np.ones(16, np.float32)
        net = dnn.Pipeline(layers.Conv2d(w, padding=1), layers.BatchNorm(ones, ones, ones, ones), layers.ReLU())

        @dnn.fuse(verify=verify, deterministic=True)
        def step(x, rate):
            y, pullback = net.vjp(x)
            z, through_attention = dnn.vjp(lambda y: dnn.scaled_dot_product_attention(y, y, y, is_causal=True), y)
            gradients = pullback(through_attention(z / 64)[0])[1]
            for name, parameter in net.named_parameters():
                parameter -= rate / 2 * gradients[name]

        step(normal(rng, (4, 16, 16, 16), dtype, "channels_last").on_gpu(), 0.01)
        return {name: value.tolist() for name, value in net.state_dict().items()}

    checked = trained(verify=True)
    assert checked["1.num_batches_tracked"] == 1
    assert checked == trained(verify=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda y: 1 / y,
        lambda y: dnn.floor(y * 64),
        lambda y: y > 0,
        lambda y: dnn.cast(y * 8, "int8"),
        lambda y: dnn.exp(y * 8),
        lambda y: dnn.log(y),
        lambda y: dnn.layer_norm(y * 0 + 0.1, (30,)),
        lambda y: (y - y.mean()).sum(),
    ],
    ids=["pole", "steps", "threshold", "integers", "overflow", "nan", "constant rows", "cancellation"],
)
def test_ill_conditioned_work_is_no_alarm(function):
    rng = np.random.default_rng(0)
    x, w = (normal(rng, shape, "float16", "channels_last") for shape in ((8, 16, 32, 32), (16, 16, 3, 3)))
    fused = dnn.fuse(lambda x, w: function(dnn.conv2d(x, w, alpha=0.1)))
    with dnn.options(verify=True):
        checked = fused(x.on_gpu(), w.on_gpu()).numpy()
    np.testing.assert_array_equal(checked, fused(x.on_gpu(), w.on_gpu()).numpy())


@pytest.mark.gpu
def test_quantized_work_is_no_alarm():
    rng = np.random.default_rng(0)
    x, w = (array(rng.integers(-4, 5, shape), "int8") for shape in ((4, 16, 16, 16), (16, 16, 3, 3)))
    with dnn.options(verify=True):
        y = execute(lambda x, w: dnn.cast(dnn.relu(dnn.conv2d(x, w) * 0.1), "int8"), x, w)
    assert np.abs(y.values - np.maximum(reference.conv(x.values * 1.0, w.values * 1.0) / 10, 0)).max() < 0.51


@pytest.mark.gpu
def test_a_capture_needs_a_plan_that_has_been_checked():
    x, w = randn(2, 8, 8, 8), randn(8, 8, 3, 3)
    plan, graph = dnn.fuse(dnn.conv2d).compile(x, w, verify=True), torch().cuda.CUDAGraph()
    with pytest.raises(ValueError, match="once before the capture"), torch().cuda.graph(torch().cuda.CUDAGraph()):
        plan(x, w)
    replay = plan.capture(x, w)
    with torch().cuda.graph(graph):
        y = plan(x, w)
    graph.replay()
    assert y.equal(replay())
    check(fetch(dnn.asarray(y)), reference.conv(x.double().cpu().numpy(), w.double().cpu().numpy()), "float16")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_is_the_same_mathematics_in_the_interpreter(family):
    for seed in range(8):
        call, arrays, _ = random_call(family, seed)
        inputs, y = trace(lambda *xs, call=call: call(dnn, *xs), arrays)
        nodes = ancestors([y])
        known = [node.output for node in nodes if node.op in (leaves.LITERAL, leaves.CONSTANT)]
        program, _ = unfused.reference([node for node in nodes if node.op not in leaves.LEAVES], inputs + known, [y])
        values = [x.values for x in arrays] + interpreter.evaluate(known, {}) + [np.zeros(())]
        (result,) = interpreter.evaluate(program.outputs, dict(zip(program.inputs, values, strict=True)))
        check(interpret(lambda *xs, call=call: call(dnn, *xs), *arrays), result, y.dtype, floor=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_tolerance_passes_rounding_and_nothing_else(dtype):
    rng = np.random.default_rng(0)
    a, b = normal(rng, (64, 256), dtype), normal(rng, (256, 64), dtype)
    tolerance = unfused.Tolerance([trace(dnn.matmul, [a, b])[1].node], allow_tf32=False)
    shift = tolerance.precision * rng.uniform(-1, 1, a.shape)
    expected, *moved = (a.values * (1 + sign * shift) @ b.values for sign in (0, 1, -1))

    def fault(actual):
        return tolerance.fault(actual, expected, moved, dtype)

    assert fault(array(expected, dtype).values) is None
    assert "elements are wrong" in fault(a.values[:, :-1] @ b.values[:-1] if dtype != "bfloat16" else expected * 0.9)
    for value in (0, np.nan, np.inf):
        one_wrong = np.where(expected == expected.max(), value, expected)
        assert f"1 of 4,096 elements are wrong; at {divmod(int(expected.argmax()), 64)}" in fault(one_wrong)
    if dtype in ("float32", "float64"):
        assert fault(array(a.values, "float16").values @ array(b.values, "float16").values)  # the digits of TF32


def fault_in_the_interpreter(function, actual, *arrays):
    """As a plan's one step is checked, with `actual` for what its engine gave."""
    inputs, y = trace(function, arrays)
    nodes = [node for node in ancestors([y]) if node.op not in leaves.LEAVES]
    numbers = [node.output for node in ancestors([y]) if node.op is leaves.LITERAL]
    (program, _), tolerance = unfused.reference(nodes, inputs + numbers, [y]), unfused.Tolerance(nodes, False)

    def moved_by(sign):
        rng = np.random.default_rng(1)
        shifts = [sign * tolerance.precision * rng.uniform(-1, 1, x.shape) * ("float" in x.dtype) for x in arrays]
        values = [x.values * (1 + shift) for x, shift in zip(arrays, shifts, strict=True)]
        values += [np.float64(np.float32(leaves.literal_value(number))) for number in numbers]
        bound = zip(program.inputs, [*values, np.float64(sign * tolerance.rounding)], strict=True)
        return interpreter.evaluate(program.outputs, dict(bound))[0]

    return tolerance.fault(actual, moved_by(0), [moved_by(1), moved_by(-1)], y.dtype)


def test_the_rounding_of_intermediates_is_no_alarm():
    rng, f = np.random.default_rng(0), np.float32
    a, b = (array(rng.integers(-8, 8, (64, 64)), "int8") for _ in range(2))
    product = np.clip(np.rint((a.values.astype(int) @ b.values).astype(f) * f(0.1)), -128, 127)
    assert fault_in_the_interpreter(lambda a, b: dnn.cast(a @ b * 0.1, "int8"), product, a, b) is None
    assert fault_in_the_interpreter(lambda a, b: dnn.cast(a @ b * 0.1, "int8"), product + 1, a, b)
    x = normal(rng, (64, 64), "float32", scale=0.01)
    narrow = x.values.astype(f)
    assert fault_in_the_interpreter(lambda x: dnn.sqrt(x * x + 1) - 1, np.sqrt(narrow * narrow + 1) - 1, x) is None
    assert fault_in_the_interpreter(lambda x: x + 1e4 - 1e4, narrow + f(1e4) - f(1e4), x) is None


def test_large_values_and_thresholds_hide_no_fault():
    rng = np.random.default_rng(0)
    x, y = (normal(rng, (256, 256), "float16") for _ in range(2))
    mask = array(np.triu(np.full(x.shape, -6e4), 1), "float16")
    assert (
        fault_in_the_interpreter(lambda x, mask: x + mask, array(x.values + mask.values, "float16").values, x, mask)
        is None
    )
    assert fault_in_the_interpreter(lambda x, mask: x + mask, mask.values, x, mask)
    above = x.values > y.values
    assert fault_in_the_interpreter(dnn.gt, above, x, y) is None
    assert fault_in_the_interpreter(dnn.gt, above ^ (np.arange(256) == 7)[:, None], x, y)


def test_the_gradient_of_attention_may_inherit_the_rounding_of_its_result():
    """Where one key has all the weight, that rounding is all that the gradient of a query consists of."""
    rng = np.random.default_rng(0)
    q, dy = (rng.standard_normal((2, 4, 32, 32)) * 2 for _ in range(2))
    scores = q @ q.swapaxes(2, 3) / 4
    weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)
    y = array(weights @ q, "bfloat16").values
    dscores = weights * (dy @ q.swapaxes(2, 3) - (dy * y).sum(3, keepdims=True))

    arrays = [q, q, q, y, q[..., :1], dy]
    operands = [leaves.input_array(x.shape, "bfloat16") for x in arrays]
    dq = attention.ATTENTION_BACKWARD(*operands, settings=attention.Settings(1 / 4))
    program, _ = unfused.reference([dq.node], operands, [dq])
    (result,) = interpreter.evaluate(program.outputs, dict(zip(program.inputs, [*arrays, 0.0], strict=True)))
    np.testing.assert_allclose(result, dscores @ q / 4, atol=1e-9)
