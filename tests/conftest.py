"""The shared fixtures. Skips the tests that this machine cannot run, saying why."""

import fcntl
import functools
import os
import shutil
import tempfile

import numpy as np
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


@functools.cache
def missing_descriptions():
    from cudnn_cy import bindings as b
    from cudnn_cy._compiler.target import Target

    try:
        Target.resolve("h100")
    except b.NotSupportedError as error:
        return str(error)
    return None


def missing_release(version, library=True, bindings=True):
    from cudnn_cy import bindings as b

    number = 90000 + 100 * int(version.removeprefix("9."))
    if bindings and number > b.VERSION:
        return f"needs the bindings of cuDNN {version}, and these are of 9.{b.MINOR}"
    if library and b.get_version() < number:
        return f"needs cuDNN {version}, and 9.{b.get_version() // 100 % 100} is loaded"
    return None


def pytest_configure(config):
    # One new disk cache for the run, which its workers and their child processes inherit.
    if not hasattr(config, "workerinput"):
        os.environ["CUDNN_CY_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="cudnn-cy-tests-")
        os.environ["CUDNN_CY_TEST_FOLDER"] = folder
        os.environ.pop("CUDNN_CY_ERRATA", None)
        # Otherwise the first worker that uses JAX keeps three quarters of the GPU from the others.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        # An earlier test's garbage, such as a CUDA graph of PyTorch's, must not be collected during a capture.
        os.environ["TORCH_CUDAGRAPH_GC"] = "1"
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: bool(item.get_closest_marker("alone")))  # last, when few others are left to wait for


@pytest.fixture(autouse=True)
def turn_on_the_gpu(request):
    """Tests share the GPU, except that one marked `alone` waits for the others, and they for it."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    folder = os.environ["CUDNN_CY_TEST_FOLDER"]
    with open(f"{folder}/queue.lock", "w") as queue, open(f"{folder}/gpu.lock", "w") as gpu:
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(gpu, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield
        fcntl.flock(gpu, fcntl.LOCK_UN)


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.planning), pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """`run(function, *arrays)` compiles the function, and runs its plan."""
    from support import running

    return running.on_the_cpu if request.param == "cpu" else running.execute


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_runtest_setup(item):
    for marker, missing in (("gpu", missing_gpu), ("planning", missing_driver)):
        if item.get_closest_marker(marker) and (reason := missing()):
            if os.environ.get("CUDNN_CY_REQUIRE_GPU") == "1":
                pytest.fail(reason, pytrace=False)
            pytest.skip(reason)
    if item.get_closest_marker("planning") and (reason := missing_descriptions()):
        pytest.skip(reason)
    for marker in item.iter_markers("since"):
        if reason := missing_release(*marker.args, **marker.kwargs):
            pytest.skip(reason)
