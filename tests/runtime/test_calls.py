"""Stores, overlap, caches and replays, on our own arrays and NumPy's."""

import gc
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import cudnn_cy as dnn
from cudnn_cy._core import driver
from cudnn_cy._runtime.handles import handle_count
from cudnn_cy._tracing import operation, signature_tables, static, update

pytestmark = pytest.mark.gpu


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-5, atol=1e-5)


def view(array, offset, shape, strides):
    interface = {
        "version": 3,
        "data": (array.ptr + 4 * offset, False),
        "shape": shape,
        "strides": tuple(4 * stride for stride in strides),
        "typestr": "<f4",
    }
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_strided_out_changes_only_the_view(compiled):
    x, buffer = random(4, 6), dnn.asarray(np.zeros((4, 13), np.float32))
    function = dnn.fuse(lambda x: x * 2)
    out = view(buffer, 1, (4, 6), (13, 2))
    assert (function.compile(x) if compiled else function)(dnn.asarray(x), out=out) is out
    expected = np.zeros((4, 13))
    expected[:, 1::2] = x * 2
    close(buffer, expected)


def test_numpy_arrays_are_written_back():
    x, out = random(4, 6), np.zeros((4, 12), np.float32)
    dnn.relu(x[::-1], out=out[:, ::2])
    close(out[:, ::2], np.maximum(x[::-1], 0))
    assert not out[:, 1::2].any()
    expected = np.maximum(x, 0)
    assert dnn.relu(x, inplace=True) is x
    close(x, expected)


@pytest.mark.parametrize("shift", [0, 4, 1, 1 << 18])
def test_out_may_overlap_an_input(shift):
    size = 1 << 18
    host = random(2 * size)
    buffer = dnn.asarray(host)
    dnn.mul(view(buffer, 0, (size,), (1,)), 2.0, out=view(buffer, shift, (size,), (1,)))
    host[shift : shift + size] = host[:size] * 2
    close(buffer, host)


def test_writes_that_have_no_one_meaning_are_refused():
    x, y = dnn.asarray(random(8)), dnn.asarray(random(8))
    with pytest.raises(ValueError, match="elements share memory"):
        dnn.relu(x, out=view(y, 0, (8,), (0,)))
    with pytest.raises(ValueError, match="both are written"):
        dnn.fuse(lambda x: (x + 1, x + 2))(x, out=(y, y))
    with pytest.raises(ValueError, match="read after the first is written"):
        dnn.fuse(lambda a, b: dnn.relu(a, inplace=True) + b)(x, x)


def test_interleaved_outputs_do_not_overlap():
    x, buffer = random(8), dnn.empty((8, 2), "float32")
    dnn.fuse(lambda x: (x + 1, x + 2))(dnn.asarray(x), out=[view(buffer, i, (8,), (2,)) for i in (0, 1)])
    close(buffer, np.stack([x + 1, x + 2], 1))


def test_an_update_happens_once_for_each_call():
    @operation
    def count(x, total):
        update(total, total + x)
        return x * 2

    x, total = dnn.asarray(np.ones(8, np.float32)), dnn.asarray(np.zeros(8, np.float32))
    count(x, total)
    function = dnn.fuse(lambda x: count(count(x, total), total))
    function(x)
    _, pullback = dnn.vjp(function, x)
    close(pullback(x)[0], np.full(8, 4))
    close(total, np.full(8, 7))


def test_closed_over_arrays_are_references_and_constants_are_snapshots():
    host = random(8)
    live = dnn.asarray(host)
    frozen = dnn.constant(live)
    function = dnn.fuse(lambda x: (x + live, x + frozen * 2, x + host))
    x = dnn.asarray(np.zeros(8, np.float32))
    function(x)
    original = host.copy()
    live += 1
    host += 5
    for actual, expected in zip(function(x), (original + 1, original * 2, original + 5), strict=True):
        close(actual, expected)
    close(dnn.add(x, frozen), original)


def test_only_floats_that_must_be_known_are_traced_again():
    seen = []

    @operation
    def scaled(x, known, free):
        seen.append(static(known * 2))
        return x * seen[-1] + free

    x = dnn.asarray(random(8))
    for known, free in ((1.0, 1.0), (1.0, 2.0), (3.0, 2.0), (1.0, 5.0)):
        close(scaled(x, known, free), x.numpy() * known * 2 + free)
    assert seen == [2.0, 6.0]


def test_a_plan_takes_inputs_by_name_and_at_any_alignment():
    graph = dnn.Graph()
    a, b = graph.input("a", (8,), "float32"), graph.input("b c", (8,), "float32")
    graph.output(a - b, a * b)
    plan = graph.compile()
    x, y = random(8), random(9, seed=1)
    out = dnn.empty(8, "float32")
    difference, product = plan(out=(None, out), **{"b c": view(dnn.asarray(y), 1, (8,), (1,)), "a": dnn.asarray(x)})
    assert product is out
    close(difference, x - y[1:])
    close(product, x * y[1:])


def test_a_replay_reads_its_inputs_anew():
    x, w = random(16, 16) / 4, random(16, 16, seed=1) / 4
    live = dnn.asarray(x)
    replay = dnn.fuse(lambda x, w, s: (x @ w) @ w * s).compile(x, w, 1.0).capture(live, dnn.asarray(w), 2.0)
    signature_tables.clear()
    gc.collect()
    close(replay(), x @ w @ w * 2)
    live += 1
    assert replay() is replay.outputs
    close(replay.outputs, (x + 1) @ w @ w * 2)


@pytest.mark.parametrize("library", ["ours", "torch"])
def test_a_cached_call_runs_no_python(library):
    x, y = dnn.asarray(random(8)), dnn.empty(8, "float32")
    if library == "torch":
        torch = pytest.importorskip("torch")
        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            pytest.skip("needs a PyTorch that has DLPack's exchange API")
        x, y = torch.from_dlpack(x), torch.from_dlpack(y)
    plan = dnn.fuse(lambda x: x + x).compile(x)
    frames = []
    for watch in (None, lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name)):
        sys.setprofile(watch)
        plan(x, out=y)
        dnn.relu(x)
        sys.setprofile(None)
    assert frames == []


def test_one_bound_holds_for_all_functions():
    former = signature_tables.set_limit(4)
    try:
        for size in range(1, 7):
            x = random(size)
            close(dnn.relu(x), np.maximum(x, 0))
            close(dnn.add(x, x), 2 * x)
            assert signature_tables.size() <= 4
    finally:
        signature_tables.set_limit(former)


def test_each_object_has_its_own_method_and_may_die():
    class Scale:
        def __init__(self, factor):
            self.factor = dnn.asarray(np.float32([factor]))

        @dnn.fuse
        def apply(self, x):
            return x * self.factor

    x = dnn.asarray(random(8))
    for factor in range(4):
        layer = Scale(factor)
        close(layer.apply(x), x.numpy() * factor)
        factor_reference = weakref.ref(layer.factor)
        del layer
        gc.collect()
        assert factor_reference() is None


def test_short_lived_threads_reuse_handles():
    x = dnn.asarray(random(8))
    dnn.relu(x)
    before, results = handle_count(), []
    for _ in range(20):
        thread = threading.Thread(target=lambda: results.append(dnn.relu(x)))
        thread.start()
        thread.join()
    assert len(results) == 20
    assert handle_count() - before < 10  # join returns a little before the thread gives its handle up


def test_arrays_on_two_gpus_are_refused():
    if driver.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = dnn.asarray(random(8))
    driver.activate(1)
    try:
        y = dnn.asarray(random(8))
    finally:
        driver.activate(0)
    with pytest.raises(ValueError, match="other is on GPU 1, but input is on GPU 0"):
        dnn.add(x, y)
