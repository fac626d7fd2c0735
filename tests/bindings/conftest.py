import os

import pytest

from cudnn_cy._core import loader


@pytest.fixture
def other_library():
    path = os.environ.get("CUDNN_CY_TEST_OTHER_LIBRARY")
    if not path:
        pytest.skip("CUDNN_CY_TEST_OTHER_LIBRARY does not name the libcudnn.so.9 of a second release")
    return path


@pytest.fixture(params=["loaded", "other"])
def library(request):
    """The path of each release at hand, for CUDNN_CY_LIBRARY."""
    return str(loader.load().path) if request.param == "loaded" else request.getfixturevalue("other_library")
