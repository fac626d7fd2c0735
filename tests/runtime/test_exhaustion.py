"""A full GPU is a MemoryError, after which everything works."""

import os
import pickle

import numpy as np
import pytest
from support.peers.on_torch import assert_right, randn, torch, wide
from support.project import apart

import cudnn_cy as dnn
from cudnn_cy._core import driver, memory
from cudnn_cy._runtime.building import Allocation

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("library", ["torch", "cupy", "cudnn_cy"])
def test_a_result_that_is_too_large(library):
    module = pytest.importorskip(library)
    x = dnn.asarray(np.arange(-4, 2**20 - 4, dtype=np.float32))
    x = x if module is dnn else module.from_dlpack(x)
    with pytest.raises(MemoryError) as caught:
        dnn.add(x[:, None], x)
    if library == "torch":
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), module.cuda.OutOfMemoryError)
    assert dnn.relu(x[:6]).tolist() == [0, 0, 0, 0, 0, 1]


def all_that_is_free():
    held, size = [], driver.total_memory(0)
    while size >= 256:
        try:
            held.append(Allocation(size))
        except MemoryError:
            size //= 2
    return held


@pytest.mark.alone
@apart("torch")
def test_first_calls_on_a_full_gpu():
    os.environ["CUDNN_CY_CACHE_DIR"] = "off"
    x, w = randn(8, 64, 32, 32), randn(64, 64, 3, 3)
    calls = [
        lambda f, x, w: f.conv2d(x, w),
        lambda f, x, w: f.gelu(x),
        lambda f, x, w: f.softmax(x, 1),
        lambda f, x, w: f.linear(x, x[0, 0]),
        lambda f, x, w: f.layer_norm(x, (32,)),
        lambda f, x, w: f.scaled_dot_product_attention(x, x, x),
        lambda f, x, w: f.dropout(x, 1e-9),
    ]
    expected = [call(torch().nn.functional, wide(x), wide(w)) for call in calls]
    outs = [torch().empty(y.shape, dtype=x.dtype, device="cuda") for y in expected]
    fused = [dnn.fuse(lambda x, w, call=call: call(dnn, x, w)) for call in calls]
    # Before cuDNN has a handle, before it has loaded these kernels, and with only the plans to make.
    for prepare in (lambda: None, lambda: dnn.clone(x), dnn.cache.clear):
        prepare()
        held, refused = all_that_is_free(), 0
        for function, out in zip(fused, outs, strict=True):
            try:
                function(x, w, out=out)
            except MemoryError:
                refused += 1
        del held
        print(refused)
        assert refused
    for function, out, y in zip(fused, outs, expected, strict=True):
        assert_right(function(x, w, out=out.zero_()), y, slack=2)


@pytest.mark.alone
@apart("torch")
def test_each_library_gets_what_another_has_cached():
    x, cached = randn(8, dtype="float32"), torch().empty(1 << 31, dtype=torch().uint8, device="cuda")
    held = all_that_is_free()
    del cached
    assert_right(dnn.softmax(x, 0), wide(x).softmax(0))  # cuDNN needs some for its handle
    del held
    size = memory.capacity()[0] * 2 // 3 // 4
    torch().empty(size, device="cuda")
    dnn.empty(size, "float32")
    assert dnn.relu(x[:1].expand(size))[-1] == x[0].relu()


@pytest.mark.alone
@apart("cupy")
def test_so_does_cupy():
    import cupy

    x = dnn.abs(cupy.full(1, 3, "float32"))
    size = memory.capacity()[0] * 2 // 3 // 4
    cupy.empty(size, "float32")
    assert cupy.get_default_memory_pool().free_bytes() >= 4 * size
    dnn.empty(size, "float32")
    assert dnn.relu(cupy.broadcast_to(x, size))[-1] == 3
