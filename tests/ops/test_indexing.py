"""Gathers and scatters, against NumPy's indexing."""

import numpy as np
import pytest
from support import running
from support.running import array, calls_of, check, normal

import cudnn_cy as dnn


def integers(rng, shape, high, low=0, dtype="int64"):
    return array(rng.integers(low, high, shape), dtype)


def along(index, dim):
    """NumPy's index for the elements that `gather` reads."""
    at = list(np.indices(index.shape))
    at[dim] = index
    return tuple(at)


def added(x, at, terms):
    y = x.copy()
    np.add.at(y, at, terms)
    return y


def assigned(x, at, new):
    y = x.copy()
    y[at] = new
    return y


def with_gradients(function, count=1):
    """It takes a cotangent first, and also gives the gradients of the next `count` arrays."""

    def both(dy, *arrays):
        y, pullback = dnn.vjp(lambda *xs: function(*xs, *arrays[count:]), *arrays[:count])
        return [y, *pullback(dy)]

    return both


@pytest.mark.parametrize(
    ("dim", "shape", "dtype"), [(0, (9, 5, 6), "float32"), (1, (3, 2, 6), "bfloat16"), (-1, (4, 4, 16), "float64")]
)
def test_gather(run, rng, dim, shape, dtype):
    x, dy = normal(rng, (4, 5, 6), dtype, "channels_last"), normal(rng, shape, dtype)
    index = integers(rng, shape, x.shape[dim])
    at = along(index.values, dim)
    results = run(with_gradients(lambda x, index: x.gather(dim, index)), dy, x, index)
    check(results, [x.values[at], added(np.zeros(x.shape), at, dy.values)], dtype)


@pytest.mark.parametrize(("dim", "dtype"), [(0, "float16"), (1, "int8"), (2, "bool"), (1, "float8_e4m3fn")])
def test_index_select(run, rng, dim, dtype):
    x, index = array(rng.integers(-1, 3, (5, 6, 16)), dtype), integers(rng, 7, 5, dtype="int32")
    check(run(lambda x, i: x.index_select(dim, i), x, index), x.values.take(index.values, dim), dtype, tolerance=0)


def test_a_gather_through_a_tile(run, rng):
    x, index = array(rng.standard_normal((50, 70)), "float32", (1, 0)), integers(rng, 45, 70)
    check(run(lambda x, i: x.index_select(1, i), x, index), x.values[:, index.values], "float32")


@pytest.mark.parametrize(("dtype", "rows"), [("float32", 11), ("bfloat16", 11), ("bfloat16", 300)])
@pytest.mark.parametrize("by_frequency", [False, True])
def test_embedding(run, rng, dtype, rows, by_frequency):
    weight, tokens, dy = normal(rng, (rows, 24), dtype), integers(rng, (3, 9), 11), normal(rng, (3, 9, 24), dtype)
    function = with_gradients(lambda w, t: dnn.embedding(t, w, 2 - rows, scale_grad_by_freq=by_frequency))
    terms = dy.values / (np.bincount(tokens.values.ravel())[tokens.values][..., None] if by_frequency else 1)
    gradient = assigned(added(np.zeros(weight.shape), tokens.values, terms), 2, 0)
    check(run(function, dy, weight, tokens), [weight.values[tokens.values], gradient], dtype)


def test_a_frequent_token_loses_no_gradient_in_a_half_type(run):
    weight, tokens = array(np.zeros((4, 8)), "bfloat16"), array(np.ones(1024), "int64")
    gradient = run(lambda w, t: dnn.vjp(lambda w: dnn.embedding(t, w), w)[1](1.0)[0], weight, tokens)
    check(gradient, assigned(weight.values, 1, 1024), "bfloat16", tolerance=0)


def test_embedding_with_a_largest_norm(run, rng):
    weight, tokens = normal(rng, (6, 4), "float32"), array([1, 4, 1, 0], "int64")
    scaled = weight.values * np.minimum(1.5 / np.linalg.norm(weight.values, axis=1, keepdims=True), 1)
    results = run(lambda w, t: [dnn.embedding(t, w, max_norm=1.5), w], weight, tokens)
    check(results, [scaled[tokens.values], assigned(weight.values, [0, 1, 4], scaled[[0, 1, 4]])], "float32")


@pytest.mark.planning
def test_a_gather_fuses_with_its_readers(rng):
    def first_layer(tokens, words, places):
        return dnn.rms_norm(dnn.embedding(tokens, words) + places[tokens - 92], (64,))

    arrays = integers(rng, (4, 8), 100, 92), normal(rng, (100, 64), "bfloat16"), normal(rng, (8, 64), "bfloat16")
    assert len(calls_of(first_layer, arrays)) == 1


def test_indices_that_the_same_function_computes(run, rng):
    logits, table = normal(rng, (5, 40), "float32"), normal(rng, (40, 40), "float32")
    best = logits.values.argmax(1)
    results = run(lambda x, w: [w[x.argmax(1)] + x, dnn.pad(w[x.argmax(1) - 40], (0, 0, 2, 1))], logits, table)
    check(results, [table.values[best] + logits.values, np.pad(table.values[best], ((2, 1), (0, 0)))], "float32")


# Each takes distinct indices of the shapes (3,), (2, 1) and ().
KEYS = {
    "rows": lambda i, j, n: i,
    "matrix": lambda i, j, n: (slice(None), j),
    "adjacent": lambda i, j, n: (slice(1, None), i, j),
    "apart": lambda i, j, n: (i, slice(None, None, -2), j),
    "new axes": lambda i, j, n: (None, ..., i, None, slice(2, 7)),
    "one position": lambda i, j, n: (2, slice(None), n),
    "lists": lambda i, j, n: ([0, -1], slice(None), [True, False, False, True, False, False]),
    "last": lambda i, j, n: (..., i),
}


@pytest.mark.parametrize("name", KEYS)
def test_reading_and_writing_with_arrays(run, rng, name):
    x, indices = normal(rng, (4, 5, 6, 8), "float32"), [array(v, "int64") for v in ([2, -1, 0], [[-1], [2]], -2)]
    at = KEYS[name](*(each.values if each.shape else int(each.values) for each in indices))
    new, dy = normal(rng, x.values[at].shape, "float32"), normal(rng, x.shape, "float32")

    def read(x, *indices):
        return x[KEYS[name](*indices)]

    def write(x, new, *indices):
        y = x.clone()
        y[KEYS[name](*indices)] = new
        return y

    expected = [x.values[at], added(np.zeros(x.shape), at, new.values)]
    check(run(with_gradients(read), new, x, *indices), expected, "float32")
    expected = [assigned(x.values, at, new.values), assigned(dy.values, at, 0), dy.values[at]]
    check(run(with_gradients(write, 2), dy, x, new, *indices), expected, "float32")


def test_an_integer_goes_before_the_arrays_are_placed(run, rng):
    x, index = normal(rng, (2, 3, 4), "float32"), integers(rng, 5, 4)
    check(run(lambda x, i: x[1, :, i], x, index), x.values[1][:, index.values], "float32")


def test_assigning_to_a_mask(run, rng):
    x, mask = normal(rng, (3, 4, 5), "float32"), array(rng.random(4) < 0.5, "bool")

    def function(x, mask):
        x = x * 1
        x[x < 0] = 0
        x[1:, mask, 2] = 7.0
        x[0, mask] = x[2, 3]
        return x

    check(run(function, x, mask), function(x.values, mask.values), "float32")


@pytest.mark.parametrize("dim", [0, 1])
def test_scatter(run, rng, dim):
    x, source, dy = (normal(rng, shape, "float32") for shape in ((6, 6), (5, 7), (6, 6)))
    index = array(rng.permuted(np.indices((6, 6))[dim], axis=dim)[:4, :5], "int64")
    at, dsource = along(index.values, dim), np.zeros(source.shape)
    dsource[:4, :5] = dy.values[at]
    results = run(with_gradients(lambda x, s, i: x.scatter(dim, i, s), 2), dy, x, source, index)
    check(results, [assigned(x.values, at, source.values[:4, :5]), assigned(dy.values, at, 0), dsource], "float32")
    check(run(lambda x, i: x.scatter(dim, i, value=2.5), x, index), assigned(x.values, at, 2.5), "float32")


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int32", "int64", "bool"])
def test_sums_at_repeated_indices(run, rng, dtype, deterministic):
    x, source = (array(rng.integers(-60, 60, shape) * (rng.random(shape) < 0.4), dtype) for shape in ((5, 9), (5, 30)))
    index = integers(rng, (5, 30), 8)
    with dnn.options(deterministic=deterministic):
        results = run(lambda x, s, i: [x.scatter_add(1, i, s), x.index_add(1, i[0], s)], x, source, index)
    places = along(index.values, 1), np.s_[:, index.values[0]]
    check(results, [added(x.values, at, source.values) for at in places], dtype, tolerance=0)


def test_index_add_and_index_copy_have_gradients(run, rng):
    x, source, dy = (normal(rng, (2, size, 8), "float64") for size in (5, 3, 5))
    index, at = array([4, 0, 2], "int32"), np.s_[:, [4, 0, 2]]
    results = run(with_gradients(lambda x, s, i: x.index_add(1, i, s, alpha=-2), 2), dy, x, source, index)
    check(results, [added(x.values, at, -2 * source.values), dy.values, -2 * dy.values[at]], "float64")
    results = run(with_gradients(lambda x, s, i: x.index_copy(1, i, s), 2), dy, x, source, index)
    check(results, [assigned(x.values, at, source.values), assigned(dy.values, at, 0), dy.values[at]], "float64")


def test_the_last_write_wins_when_deterministic(run, rng):
    x, new = normal(rng, (3, 4, 4), "float32"), normal(rng, (600, 4), "float32")
    pages, slots = integers(rng, 600, 3), integers(rng, 600, 3)

    def function(x, new, pages, slots):
        x[pages, :, slots] = new
        return x

    expected = x.values.copy()
    for page, slot, row in zip(pages.values, slots.values, new.values, strict=True):
        expected[page, :, slot] = row
    with dnn.options(deterministic=True):
        check(run(function, x, new, pages, slots), expected, "float32", tolerance=0)


@pytest.mark.planning
def test_atomics_are_only_for_sums_in_any_order(rng):
    arrays = normal(rng, (9, 8), "float32"), integers(rng, 4, 9), normal(rng, (4, 8), "float32")

    def has_atomics(function, **options):
        return any("atomic" in call.body for call in calls_of(lambda x, i, s: function(x, 0, i, s), arrays, **options))

    assert has_atomics(dnn.index_add)
    assert not has_atomics(dnn.index_add, deterministic=True)
    assert not has_atomics(dnn.index_copy)


def test_constant_operands(run, rng):
    table, x, index = rng.standard_normal((6, 8)), normal(rng, (2, 8)), array([5, 0], "int64")

    def function(x, index):
        w, fixed = dnn.constant(table), dnn.constant(np.array([1, 3]))
        return [w.index_copy(0, index, x), w.index_add(0, fixed, w[:2]).cumsum(1)[index], w.sort().values[fixed] + x]

    expected = [assigned(table, index.values, x.values), added(table, [1, 3], table[:2]).cumsum(1)[index.values]]
    check(run(function, x, index), [*expected, np.sort(table)[[1, 3]] + x.values], "float64")


def test_the_embedding_layer(rng):
    weight, tokens = rng.standard_normal((7, 4)), rng.integers(0, 7, (2, 3))
    layer = dnn.layers.Embedding(np.zeros((7, 4)), padding_idx=-1)
    layer.load_state_dict({"weight": weight})
    assert (list(layer.state_dict()), layer.padding_idx) == (["weight"], 6)
    check(running.interpret(layer.freeze(), array(tokens, "int64")), weight[tokens], "float64")
    with pytest.raises(TypeError, match="its weight as an array"):
        dnn.layers.Embedding(7, 4)


@pytest.mark.gpu
def test_the_gradient_of_the_embedding_layer():
    _, pullback = dnn.layers.Embedding(np.ones((3, 2)), padding_idx=0).vjp(np.array([0, 2, 2]))
    dx, gradients = pullback(np.ones((3, 2)))
    assert (dx, gradients["weight"].tolist()) == (None, [[0, 0], [0, 0], [2, 2]])


OUT_OF_RANGE = [
    ("embedding", -1, lambda x, i: dnn.embedding(i, x)),
    ("gather", 2**32, lambda x, i: x.gather(0, i[:, None])),
    ("index_select", 1, lambda x, i: x[:1].index_select(0, i)),
    ("index", -5, lambda x, i: x[i]),
    ("scatter", 4, lambda x, i: x.scatter(0, i[:, None], 1.0)),
    ("index_add", -(2**40), lambda x, i: x.index_add(0, i, x[:2])),
    ("index_copy", 4, lambda x, i: x.index_copy(0, i, x[:2])),
]


@pytest.mark.parametrize(("name", "wrong", "function"), OUT_OF_RANGE, ids=[case[0] for case in OUT_OF_RANGE])
def test_an_index_out_of_range_is_reported(run, rng, name, wrong, function):
    with pytest.raises(IndexError, match=f"^{name}: .*out of range"):
        run(function, normal(rng, (4, 8), "float32"), array([0, wrong], "int64"))


@pytest.mark.parametrize(("shape", "dim"), [((3, 50), 1), ((50, 3), 0)])
def test_an_index_from_a_reduction_is_in_range(run, rng, shape, dim):
    """The block has threads for more results than there are."""
    x, y = (normal(rng, shape, "float32") for _ in range(2))
    actual = run(lambda x, y: y.gather(dim, x.argmax(dim, True)), x, y)
    check(actual, np.take_along_axis(y.values, x.values.argmax(dim, keepdims=True), dim), "float32")


def test_an_index_is_not_overwritten_while_idle_threads_check_it(run, rng):
    x, y = normal(rng, (36, 4)), normal(rng, (36,))
    check(run(lambda y: y.topk(1).values, y), y.values.max(keepdims=True), "float64")
    actual = run(lambda x, y: x[y.argsort(), x.argmax(1)], x, y)
    check(actual, x.values[y.values.argsort(), x.values.argmax(1)], "float64")


INVALID = {
    "gather: index must be of an integer dtype": (TypeError, lambda x, i: x.gather(0, x)),
    "as many dimensions as input": (ValueError, lambda x, i: x.gather(0, i)),
    "is larger than input": (ValueError, lambda x, i: x[:2].gather(1, i[:, None])),
    "is larger than src": (ValueError, lambda x, i: x.scatter(0, i[:, None], x[:2])),
    "src must have the dtype of input": (TypeError, lambda x, i: x.scatter_add(0, i[:, None], x.half())),
    "either src or value": (TypeError, lambda x, i: x.scatter(0, i[:, None])),
    "multiply": (dnn.NotSupportedError, lambda x, i: x.scatter(0, i[:, None], 2.0, reduce="multiply")),
    "at most one dimension": (ValueError, lambda x, i: x.index_select(0, i[None])),
    "a slice for each index": (ValueError, lambda x, i: x.index_copy(0, i, x)),
    "padding_idx is 4": (ValueError, lambda x, i: dnn.embedding(i, x, 4)),
    "weight must have 2 dimensions": (ValueError, lambda x, i: dnn.embedding(i, x[0])),
    "has no elements": (IndexError, lambda x, i: x[:0][i]),
    "4 is out of range": (IndexError, lambda x, i: x[[0, 4]]),
    "cannot be broadcast": (ValueError, lambda x, i: x[i, i[:2]]),
    "depends on its values": (dnn.NotSupportedError, lambda x, i: x[x > 0]),
    "does not fit dimension 0": (IndexError, lambda x, i: x[[True, False]]),
    "not a float32 array": (TypeError, lambda x, i: x[x]),
    "index with an array": (TypeError, lambda x, i: x[i[0] :]),
    "cannot be assigned": (ValueError, lambda x, i: x.__setitem__(i, x)),
}


@pytest.mark.parametrize("message", INVALID)
def test_invalid_calls_are_refused(rng, message):
    kind, function = INVALID[message]
    with pytest.raises(kind, match=message):
        running.trace(function, [normal(rng, (4, 8), "float32"), integers(rng, 3, 4)])


@pytest.mark.gpu
def test_eager_calls(rng):
    x, index = rng.standard_normal((6, 8)).astype(np.float32), np.array([4, 1])
    on_gpu = dnn.asarray(x)
    assert np.array_equal(on_gpu[index].numpy(), x[index])
    assert np.array_equal(on_gpu[:, [1, 3]].numpy(), x[:, [1, 3]])
    on_gpu[dnn.asarray(index), 2:] = x[index, 2:] = 3.0
    on_gpu[:, ::2].index_add_(0, dnn.asarray(index), dnn.asarray(np.ones((2, 4), np.float32)))
    x[index, ::2] += 1
    assert np.array_equal(on_gpu.numpy(), x)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "deterministic"), [("float32", False), ("float32", True), ("float16", False)])
def test_a_large_embedding(rng, dtype, deterministic):
    weight, dy = (rng.integers(-2, 3, (rows, 256)).astype(dtype) for rows in (50_000, 8192))
    tokens = np.minimum(rng.zipf(1.2, 8192), 49_999)
    function = dnn.fuse(with_gradients(lambda w, t: dnn.embedding(t, w)), deterministic=deterministic)
    y, gradient = function(dy, weight, tokens)
    assert np.array_equal(y, weight[tokens])
    assert np.array_equal(gradient, added(np.zeros(weight.shape, np.float32), tokens, dy.astype(np.float32)))
