"""Views, joins and indexing give NumPy's elements exactly."""

import numpy as np
import pytest
from support.running import array, check, fetch, interpret, normal

import cudnn_cy as dnn

VIEWS = {
    "reshape": (lambda x: x.reshape(5, -1, 2), lambda x: x.reshape(5, -1, 2)),
    "flatten": (lambda x: dnn.flatten(x, 1, 2), lambda x: x.reshape(2, 12, 5)),
    "permute": (lambda x: x.permute(2, 0, -1, 1), lambda x: x.transpose(2, 0, 3, 1)),
    "transpose": (lambda x: dnn.transpose(x, 0, -2), lambda x: x.swapaxes(0, 2)),
    "reshape of a transpose": (lambda x: x.T.reshape(-1), lambda x: x.T.reshape(-1)),
    "flip": (lambda x: x.flip(0, 3), lambda x: np.flip(x, (0, 3))),
    "squeeze": (lambda x: x[:1, :, 1:2].squeeze((1, 2)).unsqueeze(-1), lambda x: x[:1, :, 1, :, None]),
    "expand": (lambda x: x[:, :1].expand(2, -1, 3, -1, -1), lambda x: np.broadcast_to(x[:, :1], (2, 2, 3, 4, 5))),
    "narrow": (lambda x: x.narrow(3, -4, 2), lambda x: x[..., 1:3]),
    "cat": (lambda x: dnn.cat([x[:, 2:], x[:, :0], x], 1), lambda x: np.concatenate([x[:, 2:], x], 1)),
    "stack": (lambda x: dnn.stack(list(x), -1), lambda x: np.moveaxis(x, 0, -1)),
    "split": (lambda x: x.split(2, -1)[2], lambda x: x[..., 4:]),
    "sections": (lambda x: dnn.split(x, [1, 3], 2)[1], lambda x: x[:, :, 1:]),
    "chunk": (lambda x: x.chunk(2, 1)[0], lambda x: x[:, :2]),
}
INDICES = [
    np.s_[1],
    np.s_[-1, 2, 0, 4],
    np.s_[..., 1:4],
    np.s_[:, ::-1, None, ::2],
    np.s_[None, ..., -2::-2, 0],
    np.s_[1:100, -100:2],
    np.s_[:, 2:1],
    np.s_[:, :, 0:0:-1],
    np.s_[np.int64(1), ..., None],
    np.s_[()],
]


def sample(rng, dtype, order=None):
    return array(rng.integers(0, 2 if dtype == "bool" else 120, (2, 3, 4, 5)), dtype, order)


@pytest.mark.parametrize(("dtype", "order"), [("float16", None), ("float64", (0, 2, 3, 1)), ("int64", (3, 1, 0, 2))])
def test_views(run, rng, dtype, order):
    x = sample(rng, dtype, order)
    actual = run(lambda x: {name: function(x) for name, (function, _) in VIEWS.items()}, x)
    check(actual, {name: plain(x.values) for name, (_, plain) in VIEWS.items()}, dtype, tolerance=0)


@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_indexing(run, rng, dtype):
    x = sample(rng, dtype)
    actual = run(lambda x: {str(index): x[index] for index in INDICES}, x)
    check(actual, {str(index): x.values[index] for index in INDICES}, dtype, tolerance=0)


def assigned(x, row):
    x = x * 2
    x[0, 1:, ::-2] = row
    x[1, ..., 3] = 7
    x[:, 0] = x[:, 1] + 1
    return x


def test_assignment(run, rng):
    x, row = sample(rng, "float32"), normal(rng, 5, "float32")
    check(run(assigned, x, row), assigned(x.values, row.values), "float32")


def test_views_feed_arithmetic(run, rng):
    def function(x):
        return x[:, ::-1, 1:] * x.T.reshape(2, 3, 4, 5)[:, :, :-1] + x[0, 0, 0]

    x = normal(rng, (2, 3, 4, 5), "float32")
    check(run(function, x), function(x.values), "float32")


def test_cat_promotes(rng):
    a, b = sample(rng, "int8"), sample(rng, "float16")
    check(interpret(lambda a, b: dnn.cat((a, b)), a, b), np.concatenate([a.values, b.values]), "float16")


@pytest.mark.gpu
def test_memory_formats(rng):
    x = sample(rng, "float16")
    last = x.on_gpu().contiguous(memory_format="channels_last")
    first = last.contiguous()
    assert (last.strides, last.clone().strides, first.strides) == ((60, 1, 15, 3), (60, 1, 15, 3), (60, 20, 5, 1))
    check([fetch(last), fetch(first)], [x.values] * 2, "float16", tolerance=0)
