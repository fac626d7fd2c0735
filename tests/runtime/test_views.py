"""Eager indexing, reshaping and transposing share memory, as in PyTorch."""

import numpy as np
import pytest

import cudnn_cy as dnn

LIBRARIES = {
    "numpy": np.array,
    "ours": dnn.asarray,
    "cupy": lambda x: pytest.importorskip("cupy").asarray(x),
    "torch": lambda x: pytest.importorskip("torch").tensor(x, device="cuda"),
}
VIEWS = [
    (lambda x: dnn.reshape(x, (6, 4)), lambda x: x.reshape(6, 4)),
    (lambda x: dnn.narrow(dnn.transpose(x, 0, 2), 0, 1, 2), lambda x: x.T[1:3]),
    (lambda x: dnn.chunk(dnn.flatten(x), 3)[1], lambda x: x.ravel()[8:16]),
]


def numbers():
    return np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(("ours", "theirs"), VIEWS)
@pytest.mark.parametrize(
    "library", [name if name == "numpy" else pytest.param(name, marks=pytest.mark.gpu) for name in LIBRARIES]
)
def test_a_write_to_a_view_reaches_its_array(library, ours, theirs):
    x, expected = LIBRARIES[library](numbers()), numbers()
    part, same = ours(x), theirs(expected)
    part *= -2
    same *= -2
    assert (type(part), part.tolist(), x.tolist()) == (type(x), same.tolist(), expected.tolist())


@pytest.mark.gpu
def test_indexing():
    x, expected = dnn.asarray(numbers()), numbers()
    for each, library in ((x, dnn), (expected, np)):
        each[0][1] = 5
        library.exp(each[0, 0], out=each[1, 2])
        row = each[1, ::-1, 1]
        row += 1
        each[:, 1:] = each[:, :-1]
        each[0, 0] *= 2
        each.mT[1, 3] = np.arange(3, dtype=np.float32)
    np.testing.assert_allclose(x.numpy(), expected, rtol=1e-6)


@pytest.mark.gpu
def test_a_reshape_that_needs_a_copy_and_a_conversion_make_one():
    x = dnn.asarray(numbers())
    for made in (x.mT.reshape(24), x.astype("float32")):
        made += 1
    assert np.array_equal(x.numpy(), numbers())


@pytest.mark.gpu
def test_a_view_keeps_the_memory_and_shares_the_stream():
    torch = pytest.importorskip("torch")
    x, side = dnn.asarray(np.zeros((2, 1 << 20), np.float32)), torch.cuda.Stream()
    part = x[1]
    part += 0
    with torch.cuda.stream(side), dnn.options(stream=side):
        torch.cuda._sleep(200_000_000)
        part += 3
    assert x.numpy()[1].min() == 3
    del x
    dnn.asarray(np.ones((2, 1 << 20), np.float32))
    assert part.numpy().min() == 3
