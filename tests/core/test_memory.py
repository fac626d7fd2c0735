import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cudnn_cy._api.array import asarray, empty
from cudnn_cy._core import driver, memory
from cudnn_cy._core.array import uninitialized

pytestmark = pytest.mark.gpu

DELAY = 200_000_000  # GPU clock cycles: long enough for unordered work to overtake


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def empty_cache():
    gc.collect()
    memory.release_cache()


def as_tensor(torch, block):
    class Raw:
        __cuda_array_interface__ = {"version": 2, "data": (block.ptr, False), "shape": (block.size,), "typestr": "|u1"}  # noqa: RUF012

    return torch.as_tensor(Raw(), device="cuda")


def test_reuse_and_release():
    used, reserved = memory.usage()
    block = memory.allocate_bytes(1_000_000)
    address, taken = block.ptr, memory.usage()[0] - used
    assert 1_000_000 <= taken <= 1_125_000
    del block
    assert memory.usage() == (used, reserved + taken)
    assert memory.allocate_bytes(999_000).ptr == address
    memory.release_cache()
    assert memory.usage()[1] <= reserved
    assert memory.allocate_bytes(0).ptr == 0


def test_exhaustion_releases_the_cache_and_recovers():
    memory.allocate_bytes(1 << 24)
    reserved = memory.usage()[1]
    with pytest.raises(MemoryError, match="MiB are free"):
        memory.allocate_bytes(2 * driver.total_memory(0))
    assert memory.usage()[1] <= reserved - (1 << 24)
    assert asarray([1, 2]).tolist() == [1, 2]


def test_threads():
    def work(seed):
        values = np.random.default_rng(seed).random((100, 300))
        return all(np.array_equal(asarray(row).numpy(), row) for row in values)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_streams_do_not_share_blocks(torch):
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    address = memory.allocate_bytes(4096, stream=first).ptr
    assert address not in (memory.allocate_bytes(4096, stream=second).ptr, memory.allocate_bytes(4096).ptr)
    assert memory.allocate_bytes(4096, stream=first).ptr == address


def test_reuse_waits_for_a_recorded_stream(torch):
    side, block = torch.cuda.Stream(), memory.allocate_bytes(4096)
    tensor = as_tensor(torch, block).fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        copy = tensor.clone()
        torch.cuda._sleep(DELAY)
        copy.copy_(tensor)
    block.record_use(side)
    del block
    assert memory.allocate_bytes(4096).ptr == tensor.data_ptr()
    tensor.fill_(2)
    torch.cuda.synchronize()
    assert (copy == 1).all()


def test_memory_lent_to_another_stream_is_not_reused_in_flight(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(asarray(np.ones(1000, np.float32)))
        copy = tensor.clone().fill_(0)
        torch.cuda._sleep(DELAY)
        copy.copy_(tensor)
    del tensor
    torch.from_dlpack(empty(1000, "float32")).fill_(2)
    torch.cuda.synchronize()
    assert (copy == 1).all()


def test_a_captured_graph_keeps_what_it_uses(torch):
    class Kept:
        pass

    stream, graph, kept = torch.cuda.Stream(), torch.cuda.CUDAGraph(), Kept()
    result, reference = torch.zeros(1 << 20, device="cuda"), weakref.ref(kept)
    assert not memory.keep_alive_for_capture(stream, kept)
    reserved = memory.usage()[1]
    with torch.cuda.graph(graph, stream=stream):
        scratch = uninitialized((1 << 20,), (1,), "float32", stream=stream)
        address = scratch.ptr
        result.copy_(torch.from_dlpack(scratch).fill_(5))
        del scratch
        assert memory.allocate_bytes(4 << 20, stream=stream).ptr == address
        assert memory.keep_alive_for_capture(stream, kept)
        assert repr(uninitialized((2,), (1,), "int8", stream=stream)).startswith("DeviceArray(shape")
    del kept
    memory.release_cache()
    assert memory.allocate_bytes(4 << 20, stream=stream).ptr != address
    graph.replay()
    assert (result == 5).all()
    assert reference() is not None

    del graph
    for _ in range(1000):  # the driver reports a graph's end from a thread of its own
        memory.release_cache()
        if reference() is None:
            break
        time.sleep(0.01)
    assert reference() is None
    assert memory.usage()[1] <= reserved
