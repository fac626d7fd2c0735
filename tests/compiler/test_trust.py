"""Fused steps are checked against their unfused route, and each known fault has a record."""

import logging
import re

import numpy as np
import pytest
from support import interpreter
from support.cpu import libraries
from support.graphs import workload
from support.peers.on_torch import torch
from support.project import apart, run_python
from support.rules import rules_attention
from support.running import Array, array, calls_of, check, execute, fetch, interpret, normal, on_the_cpu, trace

import cudnn_cy as dnn
from cudnn_cy._compiler import places
from cudnn_cy._compiler.checking import comparison, sequences, trust
from cudnn_cy._compiler.context import Context, Strategy
from cudnn_cy._compiler.cudnn import faults
from cudnn_cy._compiler.cudnn.faults.record import experiment
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import host
from cudnn_cy._ir import attention, leaves
from cudnn_cy._ir.graph import ancestors
from cudnn_cy._numerics import comparing
from cudnn_cy._numerics.graphs import RandomGraph

PROGRAMS = workload.programs()
FAULTS = pytest.mark.parametrize("fault", faults.known(), ids=lambda fault: fault.name)


def trials_of(function, arrays):
    target = Target.resolve("h100")
    return trust.pending(calls_of(function, arrays), Context(Policy(), target, Strategy(), faults.errata_for(target)))


@pytest.mark.planning
@pytest.mark.since("9.14", bindings=False)
@pytest.mark.parametrize("function", [workload.block, workload.attention, workload.attention_gradient])
def test_the_reference_fuses_nothing(function):
    trials = trials_of(function, PROGRAMS[function])
    assert trials
    for trial in trials:
        assert all(
            len(call.nodes) == 1 and not call.is_compiled
            for call in trial._comparison[1].calls
            if call.kind == "backend"
        )


@pytest.mark.planning
@pytest.mark.since("9.19", bindings=False)
@pytest.mark.parametrize("seed", [804, 1957, 4921, *range(30)])
def test_each_step_of_a_random_graph_has_data_and_a_reference(seed):
    """The first three have a transposed convolution with fewer multiplications than results."""
    graph = RandomGraph(seed)
    arrays = [Array(x, graph.dtype) for x in comparing.drawn(graph.operands)]
    for trial in trials_of(lambda *xs: graph.function(dnn, *xs), arrays):
        assert trial._comparison
        assert all(0 <= data.scale < 1e3 for special in trial._rounds() for data in special.values())


@pytest.mark.planning
@pytest.mark.since("9.18")
def test_the_data_for_experts_passes_a_right_step_and_fails_a_wrong_one():
    """The interpreter stands for the step, and runs the comparison."""
    x = Array(np.zeros((24, 1024)), "bfloat16")
    arrays = [x, Array(np.zeros((4, 1024, 256)), x.dtype), Array(np.zeros(4, int), "int32")]
    (trial,) = trials_of(lambda a, b, ends: dnn.grouped_mm(a, b, offs=ends), arrays)
    (node,), (program, planned, (size,)) = trial.call.nodes, trial._comparison
    assert all(call.kind != "backend" for call in planned.calls)
    for special in trial._rounds():
        bound = {}
        for number, value in enumerate(node.inputs):
            data = special.get(value, trust.Data())
            stored = np.frombuffer(
                data.exact or trust._pattern(number, value.dtype, data), host.storage_dtype(value.dtype)
            )
            bound[value] = libraries.numbers(np.resize(stored, value.shape), value.dtype)
        (y,) = interpreter.evaluate([node.output], bound)
        for result, is_wrong in ((y, False), (np.roll(y, 1, 0), True)):
            given = [*bound.values(), libraries.numbers(libraries.rounded(result, x.dtype), x.dtype)]
            figures = interpreter.evaluate(program.outputs, dict(zip(program.inputs, given, strict=True)))
            limit = comparison.limit_of([node], allow_tf32=False)
            assert bool(comparison.disagreement([each.item() for each in figures], size, limit)) == is_wrong


@pytest.mark.parametrize("settings", [{}, {"left": 5, "right": 2}, {"right": 0, "has_bias": True}], ids=str)
def test_the_parts_of_attention_that_are_compared_agree_with_the_whole(settings, monkeypatch):
    monkeypatch.setattr(comparison, "MOST_POSITIONS", 7)
    settings, rng = attention.Settings(0.3, **settings), np.random.default_rng(0)
    shapes = [(2, 4, 12, 8), (2, 2, 12, 8), (2, 2, 12, 8), *[(1, 4, 1, 12)] * settings.has_bias, (2, 4, 12, 8)]
    *operands, dy = inputs = [leaves.input_array(shape, "float16") for shape in shapes]
    forward = attention.ATTENTION.apply(*operands, settings=settings)
    backward = attention.ATTENTION_BACKWARD(*operands, *forward, dy, settings=settings)
    bound = {x: rng.standard_normal(x.shape) for x in inputs}
    for node in (forward[0].node, backward.node):
        pairs = comparison.pairs_of([node], {x: x for x in (*node.inputs, *node.outputs)})
        assert len(pairs) == len(node.outputs)
        for pair in pairs:
            np.testing.assert_allclose(*interpreter.evaluate(pair, bound), atol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_that_grow_with_the_positions_leave_the_compared_gradients_finite(monkeypatch, sign):
    monkeypatch.setattr(comparison, "MOST_POSITIONS", 7)
    rng = np.random.default_rng(0)
    arrays = [normal(rng, (2, heads, 20, 8), "float16") for heads in (4, 2, 2)]

    def layer(*xs):
        return dnn.scaled_dot_product_attention(
            *xs, enable_gqa=True, score_mod=lambda s, b, h, i, j: s + 50 * sign * (i - j)
        )

    _, gradients = trace(lambda *xs: dnn.vjp(layer, *xs)[1](1.0), arrays)
    (node,) = (each for each in ancestors(gradients) if each.op is attention.ATTENTION_BACKWARD)
    known = {x: leaves.input_array(x.shape, x.dtype) for x in (*node.inputs, *node.outputs)}
    given = {x: rng.standard_normal(x.shape) for x in known.values()}
    (found,) = interpreter.evaluate(comparison.statistics_for(node, known), given)
    place = places.new_place("temporary", (2, 4, 20, 1), "float32")
    part, content = sequences.last_statistics(place, bytearray(found.astype("float32").tobytes()))
    given[known[node.inputs[-2]]].ravel()[part.offset :] = np.frombuffer(content, "float32")
    for wanted in interpreter.evaluate([y for _, y in comparison.pairs_of([node], known)], given):
        assert 0.1 < np.abs(wanted).max() < 100


@pytest.mark.planning
@pytest.mark.since("9.14", bindings=False)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("is_tamed", [False, True])
def test_attention_is_checked_with_rows_that_a_finite_mask_hides(monkeypatch, is_tamed, is_causal):
    """With its remedy, each key of such a row is to get a weight of 1. Without, the keys are to share that."""
    monkeypatch.setattr(experiment, "avoids", is_tamed)
    rng = np.random.default_rng(0)
    arrays = [normal(rng, shape, "bfloat16") for shape in [*[(1, 1, 128, 16)] * 3, (1, 1, 128, 128)]]

    def gradients(q, k, v, mask):
        return dnn.vjp(lambda *xs: dnn.scaled_dot_product_attention(*xs, mask, is_causal=is_causal), q, k, v)[1](q)

    forward, backward = trials_of(gradients, arrays)
    assert [*forward._rounds()][-1][forward.call.nodes[0].inputs[3]].shift <= -(2.0**60)
    (node,), special = backward.call.nodes, [*backward._rounds()][-1]
    known = {x: leaves.input_array(x.shape, x.dtype) for x in (*node.inputs, *node.outputs)}
    given = {y: np.full(x.shape, special.get(x, trust.Data(shift=1)).shift, float) for x, y in known.items()}
    (dv,) = interpreter.evaluate([comparison.pairs_of([node], known)[2][1]], given)
    seen = np.tri(128) if is_causal else np.ones((128, 128))
    np.testing.assert_allclose(dv[0, 0, :, 0], (seen if is_tamed else seen / seen.sum(1)[:, None]).sum(0), rtol=0.02)


def every_option(q, k, v, lengths, slopes, table=None):
    def layer(q, k, v, slopes):
        return dnn.scaled_dot_product_attention(
            *(q, k, v),
            enable_gqa=True,
            window=(20, 3),
            align="bottom_right",
            query_lengths=None if table is not None else lengths,
            key_lengths=lengths,
            page_table=table,
            score_mod=lambda s, b, h, i, j: 3 * dnn.tanh(s / 3) + slopes[h] * (j - i),
        )

    y, pullback = dnn.vjp(layer, q, k, v, slopes)
    return [y, *pullback(dnn.cos(y))]


@pytest.mark.planning
@pytest.mark.since("9.14")
@pytest.mark.parametrize("is_paged", [False, True])
def test_attention_is_checked_with_nan_in_its_padding(monkeypatch, is_paged):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(comparison, "MOST_POSITIONS", 30)
    q, k, v = (
        normal(rng, shape, "float16")
        for shape in [(3, 4, 40, 16), *[(13, 2, 16, 16) if is_paged else (3, 2, 64, 16)] * 2]
    )
    others = [array([1, 2, 3], "int32"), normal(rng, (4,), "float32"), *[array(np.zeros((3, 4)), "int32")] * is_paged]
    trials = trials_of(every_option, [q, k, v, *others])
    assert [trial.call.operations for trial in trials] == [("attention",), ("attention_backward",)]
    for trial in trials:
        (node,), places = trial.call.nodes, trial.arrays
        assert trial._comparison and list(trial._rounds())
        given = {x: rng.standard_normal(x.shape) / 2 for x in places}
        given |= {x: np.full(x.shape, each.buffer.data) for x, each in trial.call.values.items() if x not in places}
        for part, content in sequences.contents(node, places):
            value = next(x for x, place in places.items() if place.buffer is part.buffer)
            offsets = [x.offset + np.tensordot(x.strides, np.indices(x.shape), 1) for x in (places[value], part)]
            is_index = value.dtype == "int32"
            given[value][np.isin(*offsets)] = np.frombuffer(content, np.int32) if is_index else np.nan
        assert np.isnan(given[node.inputs[2]]).any()
        operands = [given[x].astype(interpreter.carrier(x.dtype)) for x in node.inputs]
        with np.errstate(all="ignore"):
            if node.op is attention.ATTENTION_BACKWARD:
                operands[-3:-1] = interpreter.RULES["attention"](*operands[:-3], **node.params)
            results = dict(zip(node.outputs, interpreter.evaluate_node(node, operands), strict=True))
            given = dict(zip(node.inputs, operands, strict=True))
            given |= rules_attention.as_an_engine_leaves_them(node, operands, results)
        for number, pair in enumerate(comparison.pairs_of([node], {x: x for x in given})):
            found, wanted = interpreter.evaluate(pair, given)
            assert np.isfinite(wanted).all() and wanted.any()
            np.testing.assert_allclose(found, wanted, atol=1e-6, err_msg=f"result {number} of {node}")


@pytest.mark.parametrize(
    ("spoil", "is_wrong"),
    [
        (lambda y: y, False),
        (lambda y: np.where(np.isinf(y), np.nan, y), False),
        (lambda y: np.where(y < 0, y * 0.99, y), True),
        (lambda y: np.where(np.isinf(y), 0, y), True),
        (lambda y: np.where(y == np.sort(y)[9], np.nan, y), True),
        (lambda y: np.where(y == np.sort(y)[9], 0, y), True),
    ],
)
def test_what_counts_as_a_disagreement(spoil, is_wrong):
    expected = np.append(np.random.default_rng(0).standard_normal(4000), np.inf)
    inputs = [leaves.input_array(expected.shape, "float16") for _ in range(2)]
    bound = dict(zip(inputs, (spoil(expected).astype(np.float16).astype(float), expected), strict=True))
    with np.errstate(invalid="ignore"):
        figures = [y.item() for y in interpreter.evaluate(comparison.figures_of(*inputs), bound)]
    assert bool(comparison.disagreement(figures, expected.size, 2.0**-8)) == is_wrong


def leaky(x, w):
    return dnn.leaky_relu(dnn.conv2d(x, w), 3.0)


@pytest.mark.gpu
@apart()
def test_a_wrong_step_gives_way_inside_a_capture_and_its_verdict_is_kept():
    """With no remedy, cuDNN's own leaky ReLU is taken, which is wrong for this slope."""
    experiment.avoids, experiment.fuses = False, True
    x, w = PROGRAMS[workload.block][:2]
    arrays, graph = [torch().from_dlpack(each.on_gpu()) for each in (x, w)], torch().cuda.CUDAGraph()
    state = torch().cuda.get_rng_state()
    with torch().cuda.graph(graph):
        y = dnn.fuse(leaky)(*arrays)
    graph.replay()
    check(fetch(dnn.asarray(y)), interpret(leaky, x, w).values, "float16")
    assert state.equal(torch().cuda.get_rng_state())
    dnn.cache.clear(disk=False)
    trust.Trial._run = None
    assert "failed its check" in dnn.fuse(leaky).compile(*arrays).explain()


@pytest.mark.gpu
def test_a_step_that_cannot_be_checked_is_not_taken(monkeypatch):
    def full(size):
        raise MemoryError

    rng = np.random.default_rng(0)
    arrays = [normal(rng, shape, "float16", "channels_last", 0.3) for shape in ((3, 24, 9, 5), (24, 24, 3, 3))]
    arrays.append(normal(rng, (24,), "float16"))
    with monkeypatch.context() as patch:
        patch.setattr(trust, "Allocation", full)
        unchecked = dnn.fuse(workload.block).compile(*(x.spec() for x in arrays))
    assert "too full to check" in unchecked.explain()
    check(fetch(unchecked(*(x.on_gpu() for x in arrays))), interpret(workload.block, *arrays).values, "float16")
    assert len(dnn.fuse(workload.block).compile(*(x.spec() for x in arrays)).steps) == 1


@pytest.mark.gpu
def test_right_steps_raise_no_alarm(caplog, monkeypatch):
    monkeypatch.setenv("CUDNN_CY_CACHE_DIR", "off")
    dnn.cache.clear(disk=False)
    with caplog.at_level(logging.INFO, "cudnn_cy"):
        for function, arrays in PROGRAMS.items():
            execute(function, *arrays)
    assert not caplog.messages


@pytest.mark.planning
@FAULTS
def test_each_reproducer_is_right_as_planned(fault):
    function, operands, tolerance = fault.reproducer
    if fault.name in ("huge mask", "attention dropout", "long window", "failed launch", "two results"):
        assert (
            dnn.fuse(lambda *xs: function(dnn, *xs))
            .compile(*(dnn.Spec(x.shape, x.dtype) for x in operands), target="h100")
            .steps
        )
        return
    arrays = [
        Array(x if "float" in o.dtype else x.astype(o.dtype), o.dtype)
        for x, o in zip(comparing.drawn(operands), operands, strict=True)
    ]

    def listed(*xs):
        return dnn._tracing.nests.leaves(function(dnn, *xs))

    for found, wanted in zip(on_the_cpu(listed, *arrays), interpret(listed, *arrays), strict=True):
        assert not comparing.difference(found.values, wanted.values, tolerance or 4e-3, 0.05)


def test_an_engine_s_number_has_a_scope():
    assert all(erratum.gpus for erratum in faults.errata() if erratum.engines)


@pytest.mark.planning
@pytest.mark.parametrize("seed", range(40))
def test_the_doctor_s_graphs_are_well_conditioned(seed):
    graph = RandomGraph(seed, may_be_large=False)
    arrays = [Array(x, graph.dtype) for x in comparing.drawn(graph.operands, graph.has_integers)]
    actual, expected = (
        [y.values for y in run(lambda *xs: graph.function(dnn, *xs), *arrays)] for run in (on_the_cpu, interpret)
    )
    assert not comparing.judged(graph, actual, expected), graph


# With cuDNN 9.19 at compute capability 9.0: faults that show with no remedy, and those that the check then misses.
SHOWN = {
    *("lost infinity", "lost infinity with a bias", "approximate GELU", "rough Winograd", "float16 sums"),
    *("silent TF32", "wider gradient", "loose match", "channels first", "dropped NaN", "steep leaky ReLU"),
    *("single pixels", "negative scale", "shared mask row", "huge mask", "padded keys"),
    *("mixed groups", "zero taps", "missed taps", "zero cotangents", "spreading tiles", "leaky padding"),
    "lost NaN of few channels",
}
MISSED = {"missed taps"}  # it is in a lone step, which has no unfused route


@pytest.mark.gpu
def test_the_doctor_finds_the_faults_and_no_wrong_result():
    report = run_python("from cudnn_cy._cli import main; main(['doctor', '--numerics', '--graphs', '8'])")
    print(report)
    assert report.endswith("No wrong result."), report
    if "cuDNN 9.19." in report and "compute capability 9.0" in report:
        assert set(re.findall(r"(?m)^  (.+?)  +right; cuDNN shows it", report)) >= SHOWN
        assert set(re.findall(r"(?m)^  (.+?)  +right; .* misses it", report)) == MISSED


@pytest.mark.planning
@pytest.mark.since("9.14", bindings=False)
def test_a_convolution_is_checked_with_a_few_nan():
    (trial,) = trials_of(workload.block, PROGRAMS[workload.block])
    x = trial.call.nodes[0].inputs[0]
    patterns = [trust._pattern(0, x.dtype, special.get(x, trust.Data())) for special in trial._rounds()]
    assert any(0 < np.isnan(np.frombuffer(pattern, x.dtype)).mean() < 0.01 for pattern in patterns)
