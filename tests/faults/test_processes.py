"""Threads, streams, captures, forks, exit and broken installations."""

import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.peers.on_torch import assert_right, randn, torch, wide
from support.project import apart, run_python

import cudnn_cy as dnn
from cudnn_cy._compiler.caching import process as compiled
from cudnn_cy._core import driver, loader, memory
from cudnn_cy._runtime import handles
from cudnn_cy._tracing import signature_tables


def network(f, x, w):
    """It has temporaries, and a workspace."""
    return f.conv2d(f.relu(f.conv2d(x, w, padding=1)), w, padding=1)


def operands():
    return randn(4, 32, 16, 16), randn(32, 32, 3, 3) / 16


def expected(x, w):
    return network(torch().nn.functional, wide(x), wide(w))


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.gpu
@apart()
def test_host_memory_levels_off():
    w, sizes = dnn.asarray(np.full((1, 1, 1), 2, np.float32)), []

    def work(first):
        for length in range(first + 1, first + 100):
            dnn.conv1d(dnn.empty((1, 1, length), "float32"), w)
        assert dnn.conv1d(np.ones((1, 1, first), np.float32), w).numpy().sum() == 2 * first

    for thread in range(50):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work, 1 + 100 * thread).result()
        sizes.append(resident_bytes() >> 20)
    print(sizes[::5], sizes[-1])
    assert (signature_tables.size(), compiled.size()) == (2048, 2048)
    assert handles.handle_count() <= 3
    assert sizes[-1] - sizes[24] < (sizes[20] - sizes[0]) / 10


@pytest.mark.gpu
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@apart()
def test_a_shape_leaves_nothing_outside_the_caches():
    statistics = ctypes.CDLL(None).mallinfo2
    statistics.restype = type("Counts", (ctypes.Structure,), {"_fields_": [("counts", ctypes.c_size_t * 10)]})
    w = dnn.asarray(np.ones((1, 1, 1), np.float32))

    def heap_after(lengths):
        for length in lengths:
            dnn.conv1d(dnn.empty((1, 1, length), "float32"), w)
        driver.synchronize()
        signature_tables.clear(), compiled.clear(), gc.collect(), memory.release_cache()
        counts = statistics().counts
        return counts[4] + counts[7]  # the bytes in use, in blocks of their own and in the heap

    # A leak shows in every round, and a table that doubles in one.
    sizes = [heap_after(range(start, start + 200)) for start in range(2, 1000, 200)]
    assert min(np.diff(sizes)) < 200 * 100, sizes


@pytest.mark.gpu
@apart("torch")
def test_threads_share_a_plan_on_streams_of_their_own():
    inputs = [operands() for _ in range(8)]
    plan, start = dnn.fuse(lambda x, w: network(dnn, x, w)).compile(*inputs[0]), threading.Barrier(8)
    torch().cuda.synchronize()

    def work(arrays):
        start.wait()
        with torch().cuda.stream(torch().cuda.Stream()):
            return torch().stack([plan(*arrays) for _ in range(200)]).cpu()

    with ThreadPoolExecutor(8) as pool:
        for arrays, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert_right(results[0], expected(*arrays))
            assert (results == results[0]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "own"])
def test_memory_is_not_reused_in_flight(library):
    x, w = operands()
    fused, side = dnn.fuse(lambda x, w: network(dnn, x, w)), torch().cuda.Stream()
    fused(x, w)
    for _ in range(5):
        copy = x.clone() if library == "torch" else dnn.asarray(x.cpu().numpy())
        with torch().cuda.stream(side):
            torch().cuda._sleep(20_000_000)
        with dnn.options(stream=side):
            y = fused(copy, w)
        del copy
        for _ in range(4):
            torch().full_like(x, np.nan)
            fused(dnn.asarray(np.full(x.shape, np.nan, np.float16)), w)
        assert_right(torch().from_dlpack(y), expected(x, w))


@pytest.mark.gpu
def test_exit_with_live_plans():
    output = run_python("""
        import threading
        import numpy as np
        import cudnn_cy as dnn

        x, w = dnn.asarray(np.ones((2, 8, 8, 8), np.float16)), dnn.asarray(np.ones((8, 8, 3, 3), np.float16))
        plan = dnn.fuse(lambda x, w: dnn.sigmoid(dnn.conv2d(x, w))).compile(x, w)
        replay, running = plan.capture(x, w), threading.Barrier(3)

        def forever(call):
            call(1)
            running.wait()
            for size in range(2, 10**9):
                call(size)

        threading.Thread(target=forever, args=[lambda size: plan(x, w)], daemon=True).start()
        compiles = lambda size: dnn.conv2d(dnn.empty((size, 8, 8, 8), "float16"), w)
        threading.Thread(target=forever, args=[compiles], daemon=True).start()
        running.wait()
        print(replay().numpy().min())
    """)
    assert output == "1.0"


@pytest.mark.gpu
@apart()
def test_fork():
    def compute():
        return dnn.relu(np.array([-1.0, 2.0], np.float32)).tolist()

    def in_a_child():
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(writer, str(compute()).encode())
            except dnn.NoDeviceError as error:
                os.write(writer, str(error).encode())
            finally:
                os._exit(0)
        os.close(writer)
        assert os.waitpid(child, 0)[1] == 0
        return os.read(reader, 4096).decode()

    assert in_a_child() == "[0.0, 2.0]"
    assert compute() == [0, 2]
    assert "'spawn' or 'forkserver'" in in_a_child()
    assert compute() == [0, 2]


@pytest.mark.gpu
@apart("torch")
def test_a_first_call_under_a_capture_with_autotuning():
    os.environ["CUDNN_CY_CACHE_DIR"] = "off"
    (x, w), graph = operands(), torch().cuda.CUDAGraph()
    with torch().cuda.graph(graph):
        y = dnn.fuse(lambda x, w: dnn.sigmoid(network(dnn, x, w)), autotune=True)(x, w)
    for _ in range(2):
        x.copy_(operands()[0])
        graph.replay()
        assert_right(y, expected(x, w).sigmoid())
        dnn.cache.clear()
        gc.collect()
        dnn.sigmoid(network(dnn, *operands()))


def test_a_missing_part_of_cudnn_is_an_error_and_no_abort(tmp_path):
    for path in Path(loader.load().path).parent.glob("libcudnn*.so.9"):
        if path.name == "libcudnn.so.9":
            (tmp_path / path.name).write_bytes(path.read_bytes())
        elif "graph" not in path.name:
            (tmp_path / path.name).symlink_to(path)
    code = """
        import cudnn_cy as dnn
        try:
            dnn.bindings.TensorDescriptor()
        except dnn.LibraryError as error:
            print(error)
    """
    message = run_python(code, CUDNN_CY_LIBRARY=str(tmp_path / "libcudnn.so.9"))
    assert str(tmp_path) in message
    assert "libcudnn_graph" in message


@pytest.mark.gpu
@apart("torch")
def test_plans_may_be_collected_during_a_capture():
    (x, w), graph = operands(), torch().cuda.CUDAGraph()
    plans = [
        dnn.fuse(lambda x, w: network(dnn, x, w)).compile(x, w),
        dnn.fuse(lambda x, w: dnn.scaled_dot_product_attention(x, x, x)).compile(x, w),
    ]
    assert all(plan(x, w).isfinite().all() for plan in plans)
    with torch().cuda.graph(graph):
        y = network(dnn, x, w)
        plans.clear()
        dnn.cache.clear(disk=False)
        gc.collect()
    graph.replay()
    assert_right(y, expected(x, w), slack=2)
