"""Functions that are composed of primitives, against NumPy in float64, and their gradients against differences."""

import itertools
import math

import numpy as np
import pytest
from support import reference
from support.running import Array, array, calls_of, check, interpret, normal, trace

import cudnn_cy as dnn


def shuffled(x, r):
    y = np.empty((len(x), x.shape[1] // r**2, x.shape[2] * r, x.shape[3] * r))
    for i, j in itertools.product(range(r), repeat=2):
        y[:, :, i::r, j::r] = x[:, i * r + j :: r * r]
    return y


def adaptive_maxima(x, counts):
    """And where they lie."""
    y, found = (np.empty((*x.shape[:2], *counts)) for _ in range(2))
    numbers = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:])
    for at in np.ndindex(counts):
        window = [slice(i * n // m, -(-(i + 1) * n // m)) for i, n, m in zip(at, x.shape[2:], counts, strict=True)]
        elements = x[..., *window].reshape(*x.shape[:2], -1)
        y[..., *at], found[..., *at] = elements.max(-1), numbers[*window].ravel()[elements.argmax(-1)]
    return y, found


def binary_entropy(p, y, positive=1):
    return -(positive * y * np.log(p) + (1 - y) * np.log1p(-p))


COUNTS = np.array([2, 0, 1, 3])
# Families of (ours, NumPy's). Each takes x and y of (2, 4, 5, 6), and y lies between 0 and 1.
FAMILIES = {
    "reductions": [
        (lambda x, y: x.max() + dnn.min(x, y), lambda x, y: x.max() + np.minimum(x, y)),
        (lambda x, y: x.max(1).values, lambda x, y: x.max(1)),
        (lambda x, y: dnn.min(x, -1, True)[0], lambda x, y: x.min(-1, keepdims=True)),
        (lambda x, y: x.logsumexp((0, 2)), lambda x, y: np.log(np.exp(x).sum((0, 2)))),
        (lambda x, y: dnn.normalize(x), lambda x, y: x / np.linalg.norm(x, axis=1, keepdims=True)),
    ],
    "rearranging": [
        (lambda x, y: x.tril(1) + y.triu(-2), lambda x, y: np.tril(x, 1) + np.triu(y, -2)),
        (lambda x, y: x.roll((1, -8), (1, 3)) + y.roll(7), lambda x, y: np.roll(x, (1, -8), (1, 3)) + np.roll(y, 7)),
        (lambda x, y: x[0, 0].repeat(2, 1, 3), lambda x, y: np.tile(x[0, 0], (2, 1, 3))),
        (lambda x, y: x.repeat_interleave(2, -2), lambda x, y: x.repeat(2, -2)),
        (lambda x, y: x.repeat_interleave(dnn.constant(COUNTS), 1, output_size=6), lambda x, y: x.repeat(COUNTS, 1)),
        (lambda x, y: x.unbind(2)[3], lambda x, y: x[:, :, 3]),
    ],
    "images": [
        (lambda x, y: dnn.pixel_shuffle(x, 2), lambda x, y: shuffled(x, 2)),
        (lambda x, y: dnn.pixel_unshuffle(dnn.pixel_shuffle(x, 2), 2) * y, lambda x, y: x * y),
        (lambda x, y: dnn.adaptive_max_pool2d(x, (3, 4)), lambda x, y: adaptive_maxima(x, (3, 4))[0]),
        (lambda x, y: dnn.adaptive_max_pool1d(x[0], 3), lambda x, y: adaptive_maxima(x[0], (3,))[0]),
    ],
    "losses": [
        (lambda x, y: dnn.mse_loss(x, y), lambda x, y: ((x - y) ** 2).mean()),
        (lambda x, y: dnn.l1_loss(x, y[0], weight=y), lambda x, y: np.average(abs(x - y[0]), weights=y)),
        (
            lambda x, y: dnn.binary_cross_entropy(y, y.flip(0), x[0], reduction="none"),
            lambda x, y: binary_entropy(y, y[::-1]) * x[0],
        ),
        (
            lambda x, y: dnn.binary_cross_entropy_with_logits(x, y, reduction="sum", pos_weight=y[0, 0]),
            lambda x, y: binary_entropy(1 / (1 + np.exp(-x)), y, y[0, 0]).sum(),
        ),
    ],
    "products": [
        (lambda x, y: x[0].bmm(y[1].mT), lambda x, y: x[0] @ y[1].swapaxes(1, 2)),
        (lambda x, y: dnn.einsum("bhqd,bhkd->bqhk", x, y), lambda x, y: np.einsum("bhqd,bhkd->bqhk", x, y)),
        (
            lambda x, y: dnn.einsum("...ii,j...->j", x[..., :5], y[:, 0, 0, :4]),
            lambda x, y: np.einsum("abii,jb->j", x[..., :5], y[:, 0, 0, :4]),
        ),
    ],
}


def operands(rng, dtype):
    """The elements of x are distinct in every dtype, and far from those of y, so that no gradient meets a tie."""
    x = (rng.permutation(240).reshape(2, 4, 5, 6) * 2 - 239) / 128
    return array(x, dtype, (0, 2, 3, 1)), array(rng.integers(1, 64, x.shape) / 64, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_values(run, rng, family, dtype):
    (ours, theirs), (x, y) = zip(*FAMILIES[family], strict=True), operands(rng, dtype)
    check(run(lambda x, y: [f(x, y) for f in ours], x, y), [f(x.values, y.values) for f in theirs], dtype)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(run, rng, family):
    (ours, theirs), (x, y) = zip(*FAMILIES[family], strict=True), operands(rng, "float64")
    cotangents = [normal(rng, np.shape(f(x.values, y.values))) for f in theirs]
    actual = run(lambda x, y, *dys: dnn.vjp(lambda *xs: [f(*xs) for f in ours], x, y)[1](list(dys)), x, y, *cotangents)
    parts = [reference.gradients(f, (x.values, y.values), dy.values) for f, dy in zip(theirs, cotangents, strict=True)]
    check(actual, list(np.sum(parts, 0)), "float64", tolerance=1e-6)


def test_indices_are_those_of_the_first_of_equals(run, rng):
    x = array(rng.integers(0, 3, (2, 3, 7, 5)), "float16")

    def indices(x):
        pooled = [dnn.adaptive_max_pool2d(x, counts, True)[1] for counts in ((4, 3), (7, 1), (9, 2))]
        return [x.max(2).indices, (x > 0).min(1, keepdim=True).indices, *pooled]

    pooled = [adaptive_maxima(x.values, counts)[1] for counts in ((4, 3), (7, 1), (9, 2))]
    check(run(indices, x), [x.values.argmax(2), (x.values > 0).argmin(1, keepdims=True), *pooled], "int64")


def test_all_and_any(run):
    x = array([[0, math.nan, 2], [0, 0, 0], [1, -1, 3]], "float32")
    actual = run(lambda x: [x.all(1), x.any(1), x.any(), x[:0].all(0), x[:0].any(), (x > 0).to("uint8").any(0)], x)
    expected = [[False, False, True], [True, False, True], True, [True] * 3, False, [1, 0, 1]]
    check(actual, expected, ["bool"] * 5 + ["uint8"])


def test_extreme_arguments(run):
    rows = array([[1000, 1000], [-math.inf] * 2, [math.inf, 0], [math.nan, 0], [-1000, -math.inf]], "float32")
    p, y = array([0, 1, 0, 1, 1e-9, 2], "float32"), array([0, 1, 1, 0, 0, 1], "float32")

    def results(rows, p, y):
        losses, pullback = dnn.vjp(lambda p: dnn.binary_cross_entropy(p, y, reduction="none"), p)
        logits = dnn.binary_cross_entropy_with_logits(y * 400 - 200, y.flip(0), reduction="none")
        return [rows.logsumexp(1), losses, pullback(1.0)[0][:5], logits, dnn.normalize(p[:1], dim=0)]

    expected = [[1000 + math.log(2), -math.inf, math.inf, math.nan, -1000], [0, 0, 100, 100, 1e-9, math.nan]]
    expected += [[0, 0, -1e12, 1e12, 1], np.where(y.values == y.values[::-1], 0, 200), [0]]
    check(run(results, rows, p, y), expected, "float32", floor=1e-20)


def test_repeating_by_many_counts(run, rng):
    counts = rng.integers(0, 3, 300)
    total = int(counts.sum())
    actual = run(lambda counts: dnn.repeat_interleave(counts, output_size=total), array(counts, "int32"))
    check(actual, np.arange(300).repeat(counts), "int32")


def test_counts_that_do_not_add_up_are_an_error(run):
    for counts in ([1, 1, 1], [2, 2, 1], [3, -1, 2]):
        with pytest.raises(IndexError, match="repeat_interleave"):
            run(lambda n: n.repeat_interleave(n, output_size=4), array(counts, "int64"))


EQUATIONS = """ij,jk ji i,i i,j ii iii->i ij-> ijk,ikl->lji ...j,j... i...,...i->... ij,ij,ij->j bij,bjk,bkl,bl->bi
    ia,aj,jb,bk,kc->ic Ba,aA ii,jj,ij ,i ij,kl->ljik iij,jkk->ki ai,bi,ci->abc""".split()  # noqa: SIM905


@pytest.mark.parametrize("dtype", ["float64", "int64"])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(rng, equation, dtype):
    for sizes in (rng.integers(2, 5, 128), rng.integers(1, 3, 128), rng.integers(0, 3, 128)):
        parts = equation.partition("->")[0].replace("...", "xy").split(",")
        arrays = [array(rng.integers(-3, 4, [sizes[ord(label)] for label in part]), dtype) for part in parts]
        expected = np.einsum(equation, *(x.values for x in arrays))
        check(interpret(lambda *xs: dnn.einsum(equation, *xs), *arrays), expected, dtype)


def test_einsum_in_its_other_forms(rng):
    a, b = normal(rng, (2, 1, 3, 4)), normal(rng, (5, 1, 6))
    actual = interpret(
        lambda a, b: [dnn.einsum("...ij, ...jk", [a, b]), dnn.einsum(a, [..., 0, 1], b, [..., 1, 2], [..., 0, 2])], a, b
    )
    check(actual, [a.values @ b.values.repeat(4, 1)] * 2, "float64")


@pytest.mark.planning
def test_einsum_keeps_its_intermediates_small(rng):
    tall, wide = (Array(np.zeros(shape), "float32") for shape in ((4096, 8), (8, 4096)))
    calls = calls_of(lambda *xs: dnn.einsum("ij,jk,kl,lm,mn->in", *xs), [tall, wide, tall, wide, tall])
    assert [call.engine for call in calls] == ["cublasLtMatmul"] * 4
    assert sorted(call.writes[0].size for call in calls) == [64, 64, 64, 4096 * 8]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x[:0].max(), ValueError, "no elements"),
        (lambda x: x[:0].min(0), IndexError, "no elements"),
        (lambda x: x.max(keepdim=True), TypeError, "the forms are"),
        (lambda x: x[0].tril(), ValueError, "at least two dimensions"),
        (lambda x: x.roll((1, 2), 0), ValueError, "one entry for each"),
        (lambda x: x.repeat(2), ValueError, "for each dimension"),
        (lambda x: x.repeat_interleave(-1), ValueError, "must not be negative"),
        (lambda x: x.repeat_interleave(2, 0, output_size=5), ValueError, "the repeats make 4"),
        (lambda x: x.repeat_interleave(x[:, 0].int(), 0), dnn.NotSupportedError, "give output_size"),
        (lambda x: dnn.pixel_shuffle(x[None], 2), ValueError, "not a multiple"),
        (lambda x: dnn.pixel_unshuffle(x[None], 2), ValueError, "not multiples"),
        (lambda x: dnn.mse_loss(x, x.T), ValueError, "cannot be broadcast"),
        (lambda x: dnn.l1_loss(x, x, reduction="max"), ValueError, "reduction must be"),
        (lambda x: dnn.binary_cross_entropy(x, x[0]), ValueError, "target must have the shape"),
        (lambda x: dnn.binary_cross_entropy_with_logits(x[0], x[0], x), ValueError, "does not broadcast"),
        (lambda x: dnn.bmm(x, x.T), ValueError, r"\(B, M, K\)"),
        (lambda x: dnn.einsum("ij,jk", x, x), ValueError, "'j' has the sizes 3 and 2"),
        (lambda x: dnn.einsum("ii", x), ValueError, "repeated for different sizes"),
        (lambda x: dnn.einsum("ijk", x), ValueError, "do not fit operand 0"),
        (lambda x: dnn.einsum("ij,jk", x), ValueError, "is for 2 operands"),
        (lambda x: dnn.einsum("ij->k", x), ValueError, "must be in an operand"),
        (lambda x: dnn.einsum("i1", x), ValueError, "subscripts are letters"),
        (lambda x: dnn.einsum(x, [0, 52]), ValueError, "from 0 to 51"),
    ],
)
def test_errors(rng, call, error, message):
    with pytest.raises(error, match=message):
        trace(call, [normal(rng, (2, 3))])
