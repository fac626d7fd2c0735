import numpy as np
import pytest

from cudnn_cy._compiler import places


def random_view(rng):
    """A place, and a NumPy view whose elements are their own offsets."""
    shape = tuple(int(n) for n in rng.integers(1, 5, rng.integers(1, 5)))
    place, array = places.new_place("input", shape, "float32"), np.arange(np.prod(shape)).reshape(shape)
    order = rng.permutation(len(shape))
    place, array = place.permute(order), array.transpose(order)
    if rng.random() < 0.5:
        steps = tuple(int(step) for step in rng.choice([1, 1, 2, -1], array.ndim))
        starts = tuple(n - 1 if step < 0 else 0 for n, step in zip(array.shape, steps, strict=True))
        array = array[tuple(slice(None, None, step) for step in steps)]
        place = place.slice(starts, array.shape, steps)
    return place, array


def offsets(place):
    return place.offset + np.tensordot(place.strides, np.indices(place.shape), 1)


@pytest.mark.parametrize("seed", range(5))
def test_a_reshape_is_free_exactly_when_it_is_in_numpy(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        place, array = random_view(rng)
        assert np.array_equal(offsets(place), array)
        first = int(rng.choice([n for n in range(1, array.size + 1) if array.size % n == 0]))
        shape = (first, 1, array.size // first)
        reshaped, expected = place.reshape(shape), array.reshape(shape)
        assert (reshaped is not None) == np.shares_memory(expected, array)
        assert reshaped is None or np.array_equal(offsets(reshaped), expected)


def test_axes_of_size_one_say_nothing_about_the_layout():
    place = places.new_place("input", (2, 1, 5, 5), "float16")
    for stride in (0, 1, 999):
        odd = place._replace(strides=(25, stride, 5, 1))
        assert odd.is_dense(places.row_major(4))
        assert odd.is_dense(places.channels_last(4))
