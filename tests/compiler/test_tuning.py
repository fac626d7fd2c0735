import io
import itertools
import signal
import sys

import numpy as np
import pytest
from support import reference
from support.project import apart
from support.running import check, fetch, normal

import cudnn_cy as dnn
from cudnn_cy._compiler.cudnn import engines
from cudnn_cy._compiler.cudnn.faults import fusion
from cudnn_cy._compiler.cudnn.faults.record import experiment
from cudnn_cy._compiler.tuning import strategies, timing


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDNN_CY_CACHE_DIR", str(tmp_path))
    dnn.cache.clear()


def operands():
    rng = np.random.default_rng(0)
    return normal(rng, (4, 16, 12, 12), "float16"), normal(rng, (16, 16, 3, 3), "float16", scale=0.1)


def network(x, w):
    return dnn.conv2d(dnn.relu(dnn.conv2d(x, w, padding=1)), w, padding=1)


def expected(x, w):
    return reference.conv(np.maximum(reference.conv(x.values, w.values, padding=1), 0), w.values, padding=1)


@pytest.mark.gpu
def test_tuning_touches_no_array_and_repeats_no_effect():
    x, w = operands()
    total, arrays = dnn.asarray(np.ones(x.shape), "float16"), [x.on_gpu(), w.on_gpu()]

    @dnn.fuse(autotune=True)
    def accumulate(total, x, w):
        total += network(x, w)

    accumulate(total, *arrays)
    check(fetch(total), expected(x, w) + 1, "float16")
    assert np.array_equal(fetch(arrays[0]).values, x.values)
    assert {entry.kind for entry in dnn.cache.entries()} >= {"plan", "strategy"}


@pytest.mark.gpu
def test_a_tuned_choice_comes_back_from_the_disk(monkeypatch):
    x, w = operands()
    first = dnn.fuse(network).compile(x.spec(), w.spec(), autotune=True)
    dnn.cache.clear(disk=False)
    monkeypatch.setattr(timing, "fastest", lambda *arguments: pytest.fail("it was timed again"))
    second = dnn.fuse(network).compile(x.spec(), w.spec(), autotune=True)
    assert second.steps == first.steps
    check(fetch(second(x.on_gpu(), w.on_gpu())), expected(x, w), "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_matmul_s_tuned_algorithm_is_right_and_comes_back_from_the_disk(dtype, monkeypatch):
    rng = np.random.default_rng(0)
    x, w, bias = arrays = [normal(rng, shape, dtype) for shape in ((300, 512), (200, 512), (200,))]
    for _ in range(2):
        tuned = dnn.fuse(dnn.linear, autotune=True)
        check(fetch(tuned(*(each.on_gpu() for each in arrays))), x.values @ w.values.T + bias.values, dtype)
        dnn.cache.clear(disk=False)
        monkeypatch.setattr(timing, "fastest", lambda *arguments: pytest.fail("it was timed again"))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_fastest_engine_is_taken_only_if_it_agrees(layout, monkeypatch):
    """With cuDNN 9.19 on an H100, the engine that compiles is wrong for contiguous arrays. Here it wins the race."""
    rng, rivals, raced = np.random.default_rng(0), engines.Choice.rivals, []
    dy, w = normal(rng, (1, 32, 13, 13), "float16", layout), normal(rng, (32, 8, 2, 2), "float16", layout)

    def the_first_and_those_that_compile(choice):
        raced[:] = [each for rank, each in enumerate(rivals(choice)) if rank == 0 or each.compiled_at_run_time]
        return raced

    monkeypatch.setattr(fusion, "OF_ENGINES", ())
    monkeypatch.setattr(experiment, "checks", False)
    monkeypatch.setattr(engines.Choice, "rivals", the_first_and_those_that_compile)
    monkeypatch.setattr(timing, "fastest", lambda workshop, executables, *_: len(executables) - 1)
    monkeypatch.setattr(strategies, "fastest", lambda program, usual, *_: usual)
    tuned = dnn.fuse(dnn.conv_transpose2d).compile(dy.spec(), w.spec(), autotune=True)
    if len(raced) < 2:
        pytest.skip("no engine that compiles takes this convolution")
    right = reference.conv_backward_data((1, 8, 14, 14), w.values, dy.values)
    check(fetch(tuned(dy.on_gpu(), w.on_gpu())), right, "float16")
    if layout == "channels_last":
        assert tuned.steps[0].engine == raced[-1].index


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_a_filter_s_gradient_is_repaired_if_its_tuned_engine_needs_that(compiles, monkeypatch):
    rng, rivals = np.random.default_rng(0), engines.Choice.rivals
    x, dy = (normal(rng, (2, 96, side, side), "float16", "channels_last") for side in (14, 8))

    def of_one_kind(choice):
        return [each for each in rivals(choice) if each.compiled_at_run_time == compiles][:1]

    monkeypatch.setattr(engines.Choice, "rivals", of_one_kind)
    monkeypatch.setattr(strategies, "fastest", lambda program, usual, *_: usual)
    fused = dnn.fuse(lambda x, dy: dnn.conv_backward_filter(x, (96, 1, 7, 7), dy, groups=96), autotune=True)
    product, *others = fused.compile(x.spec(), dy.spec()).steps
    if (product.engine_kind == "generic fusion") != compiles:
        pytest.skip("no engine of that kind takes this gradient")
    assert [step.title for step in others] == ["repair"] * compiles


@pytest.mark.gpu
@apart()
def test_ctrl_c_leaves_the_caches_sound():
    """The signal comes at one point after another of a tuning, counted in Python calls."""
    x, w = operands()
    arrays, right, interrupted = [x.on_gpu(), w.on_gpu()], expected(x, w), []

    def tune(interrupted_at):
        dnn.cache.clear()
        fused, calls = dnn.fuse(network, autotune=True), itertools.count()

        def hook(frame, event, argument):
            if frame.f_code.co_filename.startswith(dnn.__path__[0]) and next(calls) == interrupted_at:
                signal.raise_signal(signal.SIGINT)

        sys.settrace(hook)
        try:
            fused(*arrays)
        except KeyboardInterrupt:
            interrupted.append(interrupted_at)
        finally:
            sys.settrace(None)
        return fused, next(calls)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    _, total = tune(None)
    for point in (int(total * share) for share in (0.05, 0.3, 0.6, 0.85)):
        fused, _ = tune(point)
        check(fetch(fused(*arrays)), right, "float16")
        assert "damaged" not in {entry.kind for entry in dnn.cache.entries()}
        assert not list(dnn.cache.directory().glob("*.part"))
        dnn.cache.clear(disk=False)
        check(fetch(fused(*arrays)), right, "float16")
    assert len(interrupted) >= 3  # Python swallows one that lands in a finalizer


@pytest.mark.parametrize(("is_terminal", "quiet", "shown"), [(True, 0, True), (True, 1e9, False), (False, 0, False)])
def test_progress_shows_on_a_terminal_once_it_takes_long(is_terminal, quiet, shown, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(timing, "QUIET_SECONDS", quiet)
    progress = timing.Progress()
    progress.show("conv (1 of 2)")
    progress.close()
    assert ("tuning conv (1 of 2)" in stream.getvalue()) == shown == bool(stream.getvalue())
