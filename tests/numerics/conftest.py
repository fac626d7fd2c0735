import numpy as np
import pytest

from cudnn_cy import bindings as b


@pytest.fixture
def handle():
    with b.Handle() as handle:
        yield handle


@pytest.fixture
def normal():
    """Draws normally distributed arrays, the same ones on every run."""
    generator = np.random.default_rng(0)
    return lambda shape, dtype="float32": generator.standard_normal(shape).astype(dtype)
