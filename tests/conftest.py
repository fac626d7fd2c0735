"""Skips the tests that this machine cannot run, saying why."""

import functools
import os
import shutil
import tempfile

import pytest


@functools.cache
def missing_gpu():
    from cudnn_cy._core import driver
    from cudnn_cy._core.errors import NoDeviceError

    try:
        driver.require_device()
    except NoDeviceError as error:
        return f"needs a GPU: {error}"
    return None


@functools.cache
def missing_driver():
    from cudnn_cy._core import driver

    if driver.is_loadable():
        return None
    return "needs a CUDA driver, or NVIDIA's stub of it as libcuda.so.1 on LD_LIBRARY_PATH"


def pytest_configure(config):
    # One new disk cache for the run, which its workers and their child processes inherit.
    if not hasattr(config, "workerinput"):
        os.environ["CUDNN_CY_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="cudnn-cy-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_runtest_setup(item):
    for marker, missing in (("gpu", missing_gpu), ("planning", missing_driver)):
        if item.get_closest_marker(marker) and (reason := missing()):
            if os.environ.get("CUDNN_CY_REQUIRE_GPU") == "1":
                pytest.fail(reason, pytrace=False)
            pytest.skip(reason)
