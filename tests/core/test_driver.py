import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cudnn_cy._core import driver, nvrtc


def output_of(code, **variables):
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_no_device_says_why():
    code = """
from cudnn_cy._core import driver, errors
try:
    driver.require_device()
except errors.NoDeviceError as error:
    print(driver.device_count(), error)
"""
    output = output_of(code, CUDA_VISIBLE_DEVICES="")
    assert output.startswith("0 ")
    assert any(reason in output for reason in ("no NVIDIA driver", "stub", "found no GPU"))


def test_stream_handles():
    class Stream:
        def __cuda_stream__(self):
            return 0, 0x7000

    assert [driver.stream_handle(stream) for stream in (None, 0, 1, 2, Stream())] == [0, 0, 0, 2, 0x7000]
    with pytest.raises(TypeError, match="not str"):
        driver.stream_handle("default")
    for handle in (-1, 7, 2**64, True):
        with pytest.raises(ValueError, match="not the handle"):
            driver.stream_handle(handle)


@pytest.mark.gpu
def test_devices():
    assert driver.compute_capability(0) >= (5, 0)
    assert driver.multiprocessor_count(0) > 0
    assert driver.total_memory(0) > 2**28
    assert driver.device_name(0)
    assert driver.version() >= 11000
    with pytest.raises(ValueError, match="no GPU"):
        driver.activate(driver.device_count())


@pytest.mark.gpu
def test_a_new_thread_needs_no_context():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (driver.synchronize(), driver.current_device())).result() == (None, 0)


FORK = """
import os
from cudnn_cy._api.array import asarray
from cudnn_cy._core.errors import NoDeviceError
{before}
if os.fork() == 0:
    try:
        print(asarray([3]).item())
    except NoDeviceError as error:
        print(error)
else:
    assert os.wait()[1] == 0
"""


@pytest.mark.gpu
def test_fork():
    assert output_of(FORK.format(before="")) == "3\n"
    assert "forked" in output_of(FORK.format(before="kept = asarray([1])"))
    assert "forked" in output_of(FORK.format(before="import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"))


@pytest.mark.gpu
def test_exit_with_live_arrays():
    code = """
import threading
from cudnn_cy._api.array import asarray
kept = asarray([1.0])
capsule = kept.__dlpack__()
started = threading.Event()
def work():
    while True:
        asarray([2.0]).numpy()
        started.set()
threading.Thread(target=work, daemon=True).start()
print(started.wait())
"""
    assert output_of(code) == "True\n"


def test_nvrtc_makes_a_cubin():
    cubin = nvrtc.compile_cubin(
        'extern "C" __global__ void twice(float* x) { x[0] *= FACTOR; }', (9, 0), options=["-DFACTOR=2"]
    )
    assert cubin.startswith(b"\x7fELF")
    assert b"twice" in cubin


def test_nvrtc_errors_carry_the_log():
    with pytest.raises(nvrtc.CompileError, match="undeclared_name") as caught:
        nvrtc.compile_cubin("__global__ void f() { undeclared_name(); }", (9, 0))
    assert "undeclared_name" in caught.value.log
    with pytest.raises(nvrtc.CompileError, match="sm_10"):
        nvrtc.compile_cubin("", (1, 0))
