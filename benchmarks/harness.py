"""What the benchmarks share: compiling their native parts, timing fairly, and naming the machine."""

import ctypes
import importlib.util
import os
import random
import shlex
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType

import cudnn_cy
from cudnn_cy._core import driver, loader

HERE = Path(__file__).parent


def _compile(source: Path, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    include = sysconfig.get_path("include")
    subprocess.run([*compiler, "-O2", "-shared", "-fPIC", "-I", include, source, "-o", library], check=True)


def load_c(name: str) -> ctypes.CDLL:
    """Compiles and loads NAME.c from this folder."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"{name}.so")
        _compile(HERE / f"{name}.c", library)
        return ctypes.CDLL(str(library))


def load_cython(name: str) -> ModuleType:
    """Compiles and imports NAME.pyx from this folder."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, f"{name}.c"), Path(folder, f"{name}.so")
        declarations = Path(cudnn_cy.__file__).parents[1]
        cython = [sys.executable, "-m", "cython", "-3"]
        subprocess.run([*cython, "-I", declarations, HERE / f"{name}.pyx", "-o", source], check=True)
        _compile(source, library)
        spec = importlib.util.spec_from_file_location(name, library)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def machine() -> str:
    """The current GPU, and the versions of cuDNN and Python."""
    cudnn = loader.load().version_text
    return f"{driver.device_name(driver.current_device())}, cuDNN {cudnn}, Python {sys.version.split()[0]}"


def host_times(loops: Mapping[str, Callable[[int], object]], calls: int = 200, rounds: int = 500) -> dict[str, float]:
    """The median host time of one call, in microseconds, for each function that makes a given number of calls.

    The contenders take turns in a shuffled order, so that drift in clock speed falls on all alike. A turn starts
    with an idle GPU and is too short to fill the launch queue, which would time the GPU instead.
    """
    for loop in loops.values():
        loop(calls)
    samples: dict[str, list[float]] = {name: [] for name in loops}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(loops), len(loops)):
            driver.synchronize()
            start = time.perf_counter()
            loops[name](calls)
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    driver.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}
