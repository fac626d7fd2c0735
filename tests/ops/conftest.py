import numpy as np
import pytest
from support import running


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """`run(function, *arrays)`. The interpreter checks what is traced, and the GPU what becomes of it."""
    return running.interpret if request.param == "interpreter" else running.execute


@pytest.fixture
def rng():
    return np.random.default_rng(0)
