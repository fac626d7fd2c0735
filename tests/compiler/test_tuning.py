import io
import sys

import numpy as np
import pytest
from support import reference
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
def test_an_interrupt_leaves_the_caches_sound(monkeypatch):
    x, w = operands()
    fused, fastest, calls = dnn.fuse(network, autotune=True), tuning.fastest, []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return fastest(*arguments)

    monkeypatch.setattr(tuning, "fastest", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fused(x.on_gpu(), w.on_gpu())
    check(fetch(fused(x.on_gpu(), w.on_gpu())), expected(x, w), "float16")
    assert "damaged" not in {entry.kind for entry in dnn.cache.entries()}


@pytest.mark.gpu
def test_the_first_call_may_be_inside_a_capture():
    torch = pytest.importorskip("torch")
    x, w = operands()
    arrays, graph = [torch.from_numpy(a.values).to("cuda", torch.half) for a in (x, w)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = dnn.fuse(network, autotune=True)(*arrays)
    dnn.cache.clear()
    graph.replay()
    torch.cuda.synchronize()
    check(fetch(dnn.asarray(y)), expected(x, w), "float16")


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
