"""Running sums, sorting and drawing indices."""

import pickle

import numpy as np
import pytest
from support import running
from support.running import array, calls_of, check, normal

import cudnn_cy as dnn
from cudnn_cy._compiler.target import Target


def stable_order(x, dim, descending):
    """NumPy puts NaN last, too."""
    if not descending:
        return np.argsort(x, dim, kind="stable")
    return np.flip(x.shape[dim] - 1 - np.argsort(np.flip(x, dim), dim, kind="stable"), dim)


def check_sorted(results, x, dim, descending, count=None):
    order = stable_order(x.values, dim, descending)
    order = order if count is None else order.take(range(count), dim)
    check(results, [np.take_along_axis(x.values, order, dim), order], [x.dtype, "int64"], tolerance=0)


SCANS = [((7,), 0), ((300, 5), 1), ((3, 2049), 1), ((2, 30_001), 1), ((2, 700, 37), 1), ((5000, 3), 0), ((4, 1), 1)]


@pytest.mark.parametrize(("shape", "dim"), SCANS)
def test_cumsum(run, rng, shape, dim):
    x = array(rng.integers(-9, 10, shape), "float32")
    check(run(lambda x: x.cumsum(dim), x), x.values.cumsum(dim), "float32", tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "asked", "result"),
    [
        ("bool", None, "int64"),
        ("int8", None, "int64"),
        ("int32", "int8", "int8"),
        ("bfloat16", None, "bfloat16"),
        ("float16", "float64", "float64"),
    ],
)
def test_the_types_of_cumsum(run, rng, dtype, asked, result):
    x = array(rng.integers(0, 3, (1000, 2)), dtype, (1, 0))
    expected = x.values.cumsum(0).astype("float64" if "float" in result else result)
    check(run(lambda x: dnn.cumsum(x, 0, dtype=asked), x), array(expected, result).values, result, tolerance=0)


def test_the_gradient_of_cumsum(run, rng):
    x, dy = normal(rng, (3, 20, 4)), normal(rng, (3, 20, 4))
    gradient = run(lambda x, dy: dnn.vjp(lambda x: x.cumsum(1), x)[1](dy)[0], x, dy)
    check(gradient, dy.values[:, ::-1].cumsum(1)[:, ::-1], "float64")


def test_a_long_sum_at_few_indices_is_exact_when_deterministic(run, rng):
    index, terms = array(rng.integers(0, 3, 12_000) ** 2, "int64"), array(rng.integers(-9, 10, 12_000), "float32")
    with dnn.options(deterministic=True):
        result = run(lambda x, i, s: x.index_add(0, i, s), array(np.zeros(6), "float32"), index, terms)
    check(result, np.bincount(index.values, terms.values, 6), "float32", tolerance=0)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_special_values_sort_as_in_pytorch(run, rng, dtype, descending):
    x = array(rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, 1e-30], (3, 50)), dtype)
    check_sorted(run(lambda x: x.sort(descending=descending), x), x, -1, descending)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "int64"])
def test_integers_sort(run, rng, dtype):
    ends = [0, 1] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1, 0, 1]
    x = array(rng.choice(ends, (37, 3)), dtype)
    results = run(lambda x: [dnn.sort(x, 0), dnn.argsort(x, 0, True)], x)
    check_sorted(results[0], x, 0, False)
    check(results[1], stable_order(x.values, 0, True), "int64")


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1500, 2), "float32"), ((2, 2048), "float32"), ((2, 2049), "float64"), ((11_000,), "float16")]
)
def test_rows_of_any_length_sort(run, rng, shape, dtype):
    x = normal(rng, shape, dtype)
    check_sorted(run(dnn.sort, x), x, -1, False)


@pytest.mark.parametrize(
    ("shape", "k", "largest"),
    [
        ((70, 8), 2, True),
        ((3, 100), 1, False),
        ((2, 9000), 50, True),
        ((13_000,), 512, False),
        ((2, 7000), 600, True),
        ((9000,), 3000, True),
    ],
)
def test_topk(run, rng, shape, k, largest):
    x = normal(rng, shape, "bfloat16")
    check_sorted(run(lambda x: x.topk(k, largest=largest), x), x, -1, largest, k)


def test_the_gradient_of_topk(run, rng):
    x, dy = normal(rng, (9, 4)), normal(rng, (3, 4))
    expected = np.zeros(x.shape)
    np.put_along_axis(expected, stable_order(x.values, 0, True)[:3], dy.values, 0)
    check(run(lambda x, dy: dnn.vjp(lambda x: x.topk(3, 0).values, x)[1](dy)[0], x, dy), expected, "float64")


def test_nothing_to_sort(run):
    one, none = array(2.0, "float32"), array(np.zeros((0, 3)), "float32")
    results = run(lambda a, b: [*a.sort(), a.cumsum(0), *b.topk(2), b.cumsum(0)], one, none)
    expected = [2.0, 0, 2.0, np.zeros((0, 2)), np.zeros((0, 2)), none.values]
    check(results, expected, ["float32", "int64", "float32", "float32", "int64", "float32"])


def test_too_large_a_k_is_refused(rng):
    with pytest.raises(ValueError, match="k must be between 0 and 3"):
        running.trace(lambda x: x.topk(4), [normal(rng, 3)])


@pytest.mark.planning
def test_a_stored_plan_names_no_private_module():
    stored = pickle.dumps(dnn.fuse(lambda x: x.topk(2)).compile(dnn.Spec((5,), "float32"), target="h100"))
    assert b"cudnn_cy._" not in stored
    assert pickle.loads(stored).steps


@pytest.mark.planning
def test_nvrtc_compiles_the_kernels(rng):
    def function(x):
        drawn = x.abs().multinomial(9, True)
        return [x.sort().values, x.topk(3).values, x.scatter_add(1, drawn, x), x.long().scatter_add(1, drawn, drawn)]

    calls = {call.source: call for call in calls_of(function, [normal(rng, (1, 20_000), "bfloat16")])}.values()
    assert {"sort", "scan", "search"} <= {call.schedule for call in calls}
    for call in calls:
        assert call.cubin(Target.resolve("h100")).startswith(b"\x7fELF")


@pytest.mark.planning
def test_a_new_size_compiles_nothing(rng):
    def sources(*shape):
        return {call.source for call in calls_of(lambda x: [x.argsort(), x.cumsum(1)], [normal(rng, shape, "float32")])}

    assert sources(3, 20_000) == sources(5, 70_001)


@pytest.mark.planning
def test_memory_grows_with_the_job():
    top = dnn.fuse(lambda x: x.topk(50)).compile(dnn.Spec((1, 128_256), "bfloat16"), target="h100")
    assert len(top.steps) <= 4
    assert top.memory < 64 << 10
    assert dnn.fuse(dnn.sort).compile(dnn.Spec((5_000_000,), "float32"), target="h100").memory < 40 * 5_000_000


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "k"),
    [((2_000_003,), "int16", None), ((300_001,), "float64", None), ((8, 128_256), "float32", 50)],
)
def test_large_sorts(rng, shape, dtype, k):
    x = (rng.standard_normal(shape) * 1000).astype(dtype)
    values, indices = dnn.sort(x, descending=True) if k is None else dnn.topk(x, k)
    assert np.array_equal(indices, stable_order(x, -1, True)[..., :k])
    assert np.array_equal(values, np.take_along_axis(x, indices, -1))


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dim"), [((10_000_019,), 0), ((2000, 3001), 0), ((2000, 3001), 1)])
def test_large_running_sums(rng, shape, dim):
    x = rng.integers(-9, 100, shape, np.int32)
    assert np.array_equal(dnn.cumsum(x, dim), x.cumsum(dim))


WEIGHTS = np.array([0, 1, 0, 4, 2, 1, 0]) / 8


def assert_frequencies(drawn, chances):
    """Within six standard deviations, which for a chance of 0 means never."""
    found = np.bincount(drawn.ravel(), minlength=len(chances)) / drawn.size
    assert (np.abs(found - chances) <= 6 * np.sqrt(chances * (1 - chances) / drawn.size)).all(), found


@pytest.mark.parametrize(("rows", "count", "dtype"), [(8000, 1, "bfloat16"), (2, 4000, "float32")])
def test_multinomial_with_replacement(run, rows, count, dtype):
    drawn = run(lambda x: x.multinomial(count, True), array(np.tile(WEIGHTS * 24, (rows, 1)), dtype))
    assert (drawn.shape, drawn.dtype) == ((rows, count), "int64")
    assert_frequencies(drawn.values, WEIGHTS)


def test_multinomial_without_replacement(run):
    drawn = run(lambda x: dnn.multinomial(x, 4), array(np.tile(WEIGHTS, (4000, 1)), "float32")).values
    assert (np.sort(drawn) == np.flatnonzero(WEIGHTS)).all()
    odds = WEIGHTS / (1 - WEIGHTS)
    assert_frequencies(drawn[:, 0], WEIGHTS)
    assert_frequencies(drawn[:, 1], WEIGHTS * (odds.sum() - odds))


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1, np.nan], [np.inf, 1]], ids=str)
def test_invalid_weights_are_reported(run, weights):
    with pytest.raises(IndexError, match=r"^multinomial"):
        run(lambda x: x.multinomial(3, True), array([[1, 1], weights], "float32"))


def test_too_many_samples_are_refused(rng):
    with pytest.raises(ValueError, match="without replacement"):
        running.trace(lambda x: x.multinomial(4), [normal(rng, 3)])


@pytest.mark.gpu
def test_many_samples_from_many_weights():
    weights = np.zeros(200_000, np.float32)
    weights[::30_000] = WEIGHTS
    drawn = dnn.multinomial(weights, 1_000_000, True)
    assert not (drawn % 30_000).any()
    assert_frequencies(drawn // 30_000, WEIGHTS)


@pytest.mark.gpu
def test_sampling_follows_the_seed_and_differs_between_replays():
    logits, tokens = dnn.asarray(np.zeros((64, 1000), np.float32)), dnn.empty((64, 1), "int64")

    @dnn.fuse
    def sample(logits):
        values, indices = logits.topk(50)
        return indices.gather(1, values.softmax(1).multinomial(1))

    replay, drawn = sample.compile(logits).capture(logits, out=tokens), []
    for _ in range(2):
        dnn.manual_seed(3)
        for _ in range(2):
            replay()
            drawn.append(tokens.tolist())
    assert drawn[:2] == drawn[2:]
    assert drawn[0] != drawn[1]
    assert np.max(drawn) < 50
