"""Each test here is a kind of fault that was reported against another wrapper of cuDNN."""

import importlib.util

import pytest


@pytest.fixture(autouse=True)
def seeded(request):
    if importlib.util.find_spec("torch") and not hasattr(request.function, "__wrapped__"):
        importlib.import_module("torch").manual_seed(0)
