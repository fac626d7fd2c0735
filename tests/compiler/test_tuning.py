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
from cudnn_cy._compiler import tuning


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
    monkeypatch.setattr(tuning, "fastest", lambda *arguments: pytest.fail("it was timed again"))
    second = dnn.fuse(network).compile(x.spec(), w.spec(), autotune=True)
    assert second.steps == first.steps
    check(fetch(second(x.on_gpu(), w.on_gpu())), expected(x, w), "float16")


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
    monkeypatch.setattr(tuning, "QUIET_SECONDS", quiet)
    progress = tuning.Progress()
    progress.show("conv (1 of 2)")
    progress.close()
    assert ("tuning conv (1 of 2)" in stream.getvalue()) == shown == bool(stream.getvalue())
