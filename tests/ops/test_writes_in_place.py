"""A scatter into the caller's array touches only its positions, and each read sees the array as it was then."""

import numpy as np
import pytest
from support import reference
from support.cpu.executor import Executor, allocate, layout_of
from support.tolerance import assert_close

import cudnn_cy as dnn
from cudnn_cy._compiler.planning import Overlap
from cudnn_cy._compiler.policy import Policy


def on_the_cpu(function, blocks, views):
    graph = dnn.Graph()
    results = function(*(graph.input(f"x{n}", x.shape, x.dtype.name) for n, x in enumerate(views)))
    program = graph._trace.record(tuple(results), Policy()).program
    return Executor(program, list(map(layout_of, views))).run(views, blocks)


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.planning), pytest.param("gpu", marks=pytest.mark.gpu)])
def update(request):
    """`update(function, *arrays)` gives the function's results, and then the arrays as it leaves them.

    It is passed `view` of the first.
    """

    def run(function, *arrays, view=np.s_[...]):
        if request.param == "gpu":
            copies = [dnn.asarray(x) for x in arrays]
            return [y.numpy() for y in (*dnn.fuse(function)(copies[0][view], *copies[1:]), *copies)]
        blocks = [allocate(x.nbytes) for x in arrays]
        copies = [block.view(x.dtype).reshape(x.shape) for block, x in zip(blocks, arrays, strict=True)]
        for copy, x in zip(copies, arrays, strict=True):
            copy[...] = x
        return [*on_the_cpu(function, blocks, [copies[0][view], *copies[1:]]), *copies]

    return run


def sum_after(x, i, new):
    x[i] = new * 2
    return [x.sum(0)]


def read_before(x, i, new):
    old, total = x[i] + 1, x.sum(0)
    x[i] = new
    return [old + x[i], total - x.sum(0)]


def increment(x, i, new):
    x[i] += new
    return []


def shift(x, i, new):
    x[i] = x[1:3]
    x[i - 1] = x[i] * 2
    return [x[0] * 1]


def keep_a_copy(x, i, new):
    old = x + 0
    x[i] = new
    return [old, old - x]


def keep_a_clone(x, i, new):
    old = x.clone() if hasattr(x, "clone") else x.copy()
    x[i] = new
    return [old, old - x]


def twice_from_one(x, i, new):
    y = x * 2
    z = y.clone() if hasattr(y, "clone") else y.copy()
    y[i] = new
    z[i - 1] = new
    return [y, z]


def then_overwritten(x, i, new):
    x[i] = new
    seen = x.sum(1)
    x *= 3
    x[i - 1, ::2] = 1
    return [seen]


def like_steps_between(x, i, new):
    totals = []
    for step in range(3):
        totals.append(x.sum(0))
        x[i - step] = new + step
    return totals


def indices_overwritten(x, i, new):
    x[i] = new
    i[i[:1] - 2] = 0
    x[i] = -new
    return []


FUNCTIONS = [sum_after, read_before, increment, shift, keep_a_copy, keep_a_clone, twice_from_one, then_overwritten]
FUNCTIONS += [like_steps_between, indices_overwritten]
CASES = [(function, np.s_[...]) for function in FUNCTIONS]
CASES += [(read_before, np.s_[::-1, :]), (sum_after, np.s_[1:, 1:]), (then_overwritten, np.s_[:, ::2])]


@pytest.mark.parametrize(("function", "view"), CASES, ids=lambda each: getattr(each, "__name__", ""))
def test_it_does_what_numpy_does(update, rng, function, view):
    x = rng.integers(-9, 9, (7, 16)).astype(np.float32)
    arrays = [x, np.array([2, 5]), rng.integers(-9, 9, (2, x[view].shape[1])).astype(np.float32)]
    actual = update(function, *arrays, view=view)
    for found, expected in zip(actual, [*function(x[view], *arrays[1:]), *arrays], strict=True):
        np.testing.assert_array_equal(found, expected)


def decode(cache, position, q, new):
    for layer in range(2):
        cache[layer, 0, :, :, position] = new * 2
        cache[layer, 1, :, :, position] = q
        q = dnn.scaled_dot_product_attention(q, cache[layer, 0], cache[layer, 1])
    return [q]


def test_attention_reads_what_was_written(update, rng):
    cache, q, new = (
        rng.standard_normal(shape).astype(np.float16) for shape in [(2, 2, 2, 4, 64, 32), *[(2, 4, 1, 32)] * 2]
    )
    y, written, *_ = update(decode, cache, np.array([9]), q, new)
    for layer in range(2):
        cache[layer, 0, :, :, 9:10], cache[layer, 1, :, :, 9:10] = new * 2, q
        keys, values = cache[layer].astype(np.float64)
        q = reference.softmax(q.astype(np.float64) @ keys.swapaxes(2, 3) / 32**0.5, 3) @ values
    assert_close(np.asarray(y, np.float16), q, 5e-3)
    assert_close(written, cache)


def paged(cache, page, slot, new):
    cache[page, :, slot] = new
    return dnn.gather(cache, 0, page.reshape(-1, 1, 1, 1))


def swapped(cache, position, new):
    old = cache.index_select(2, position)
    cache.index_copy_(2, position, new)
    return old


def accumulated(cache, position, new):
    cache[:, :, position] += new


def spec(*shape):
    return dnn.Spec(shape, "bfloat16")


INDICES = dnn.Spec((3,), "int64")
TOUCHING = {
    "decode": (decode, spec(2, 2, 8, 8, 4096, 128), dnn.Spec((1,), "int64"), spec(8, 8, 1, 128), spec(8, 8, 1, 128)),
    "paged": (paged, spec(4096, 8, 16, 128), INDICES, INDICES, spec(3, 8, 128)),
    "swapped": (swapped, spec(8, 8, 4096, 128), INDICES, spec(8, 8, 3, 128)),
    "accumulated": (accumulated, spec(8, 8, 4096, 128), INDICES, spec(8, 8, 3, 128)),
    "added": (lambda x, i, s: x.index_add_(0, i, s), spec(65536, 1024), INDICES, spec(3, 1024)),
    "with gaps": (
        swapped,
        dnn.Spec((8, 8, 4096, 128), "bfloat16", strides=(1 << 23, 256, 2048, 1)),
        INDICES,
        spec(8, 8, 3, 128),
    ),
}


@pytest.mark.planning
@pytest.mark.parametrize("name", TOUCHING)
def test_the_cache_is_not_copied(name):
    function, *specs = TOUCHING[name]
    plan = dnn.fuse(function).compile(*specs, target="h100")
    writers = [step for step in plan.steps if any(text.startswith(("cache", "x ")) for text in step.outputs)]
    assert writers
    assert all("put" in step.operations for step in writers), plan.explain()
    assert plan.memory < 8 << 20, plan.explain()


@pytest.mark.planning
@pytest.mark.parametrize("is_identical", [True, False])
def test_an_array_that_is_both_operand_and_out(is_identical):
    """An eager write passes it twice. Where the two only overlap, the operand must be copied."""
    block = allocate(5 * 32)
    whole = block.view(np.float32).reshape(5, 8)
    whole[...] = np.arange(5)[:, None]
    views = [whole[:4] if is_identical else whole[1:], np.array([2]), np.full((1, 8), 9, np.float32), whole[:4]]
    graph = dnn.Graph()
    x, index, new, out = (graph.input(f"x{n}", x.shape, x.dtype.name) for n, x in enumerate(views))
    program = graph._trace.record(dnn.index_copy(x, 0, index, new, out=out), Policy()).program
    executor = Executor(program, list(map(layout_of, views)), overlaps=[Overlap(3, 0, is_identical)])
    executor.run(views, [block, *(x.view(np.uint8).ravel() for x in views[1:3])])
    assert whole[:, 7].tolist() == ([0, 1, 9, 3, 4] if is_identical else [1, 2, 9, 4, 4])
    assert (len(executor.calls) == 1) == is_identical


def test_an_index_out_of_range_writes_nothing(update, request):
    x, new = np.zeros((4, 8), np.float32), np.ones((2, 8), np.float32)
    if "gpu" in request.node.name:
        on_gpu = dnn.asarray(x)
        with pytest.raises(IndexError, match="index_copy"):
            on_gpu.index_copy_(0, dnn.asarray(np.array([1, 4])), dnn.asarray(new)).numpy()
        x = on_gpu.numpy()
    else:
        arrays = x, np.array([1, 4]), new
        with pytest.raises(IndexError, match="index_copy"):
            on_the_cpu(lambda x, i, new: [x.index_copy_(0, i, new)], [a.view(np.uint8).ravel() for a in arrays], arrays)
    assert x.sum(1).tolist() == [0, 8, 0, 0]


@pytest.mark.gpu
def test_a_replay_writes_at_the_position_of_its_time():
    cache, position = dnn.asarray(np.zeros((2, 5, 8), np.float32)), dnn.asarray(np.array(0))

    @dnn.fuse
    def step(cache, position):
        cache[:, position] = position + 1
        position += 1

    replay = step.compile(cache, position).capture(cache, position)
    for _ in range(3):
        replay()
    assert position.item() == 3
    assert cache.numpy()[1, :, 7].tolist() == [1, 2, 3, 0, 0]
