"""`cudnn-cy doctor`: what is installed, what would be used, and whether it works.

Each copy of cuDNN is tried in a process of its own, since a process can load only one, and a crash is then a finding.
"""

import base64
import hashlib
import json
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import cudnn_cy as dnn
from cudnn_cy._core import driver, loader, origin, search
from cudnn_cy._core.errors import DriverError, LibraryError, NoDeviceError

_PATIENCE = 300  # seconds for one trial
_TOLERANCE = 2e-3  # a few units in the last place of float16
_ANSWER = "answer: "


def diagnose() -> bool:
    """Prints the report. False if cudnn-cy would not work; a warning, or the lack of a GPU, is no failure."""
    b = dnn.bindings
    headers = f"{b.MAJOR}.{b.MINOR}.{b.PATCHLEVEL}"
    print(f"cudnn-cy {dnn.__version__}, bindings of cuDNN {headers}, Python {platform.python_version()}")
    library, problems = _show_copies()
    has_gpu = _show_gpus()
    if library:
        problems += _altered_files(library.path)
    if library and has_gpu and driver.version() // 1000 < library.cuda_major:
        problems.append(
            f"{library.path} is built for CUDA {library.cuda_major}, which this driver does not support. Update the "
            f"driver, or replace that cuDNN by nvidia-cudnn-cu{driver.version() // 1000}."
        )
    elif library and has_gpu:
        problems += _show_convolution(library.path)
    else:
        print(f"\nConvolution: not checked, for lack of {'a GPU' if library else 'cuDNN'}")
    print()
    for warning in _wheel_warnings():
        print(f"warning: {warning}")
    for problem in problems:
        print(f"error: {problem}")
    if not problems:
        print("No problem found." if has_gpu else "cuDNN loads. Without a GPU it can describe and plan, but not run.")
    return not problems


def _show_copies() -> tuple[loader.Library | None, list[str]]:
    print("\nCopies of cuDNN 9, in order of preference")
    trials = [(candidate, _trial("library", candidate.path)) for candidate in search.candidates()]
    for index, (candidate, trial) in enumerate(trials):
        print(f"  {candidate.path}")
        print(f"    {'found' if index else 'chosen'} because {candidate.reason} ({candidate.source})")
        if "error" in trial:
            print(f"    unusable: {trial['error']}" if index else "    unusable: see below")
        else:
            print(f"    cuDNN {trial['version_text']} for CUDA {trial['cuda_major']}")
            print(f"    cuBLASLt {trial['cublas_lt']}\n    NVRTC {trial['nvrtc']}")
    if not trials:
        print("  none")
    for path in search.other_majors():
        print(f"  {path}\n    ignored: another major version")

    chosen = trials[0][1] if trials else _library()
    if "error" not in chosen:
        return loader.Library(**chosen), []
    usable = [candidate.path for candidate, trial in trials if "error" not in trial]
    return None, [chosen["error"] + (f" Or use another copy: {search.OVERRIDE}={usable[0]}" if usable else "")]


def _show_gpus() -> bool:
    version = driver.version()
    print(f"\nDriver: supports CUDA {version // 1000}.{version % 1000 // 10}" if version else "\nDriver: none")
    try:
        driver.require_device()
        for device in range(driver.device_count()):
            major, minor = driver.compute_capability(device)
            memory = driver.total_memory(device) / 2**30
            print(f"  GPU {device}: {driver.device_name(device)}, compute capability {major}.{minor}, {memory:.0f} GiB")
    except (NoDeviceError, DriverError) as error:
        print(f"  no GPU: {error}")
        return False
    return True


def _show_convolution(path: str) -> list[str]:
    trial = _trial("convolution", path)
    is_right = "error" not in trial and trial["difference"] <= _TOLERANCE
    if is_right:
        print(f"\nConvolution: agrees with float64 on GPU 0 (relative error {trial['difference']:.1e})")
        return []
    print("\nConvolution: failed")
    cause = trial.get("error") or f"its relative error is {trial['difference']:.1e}"
    return [f"A convolution on GPU 0 failed: {cause}"]


def _altered_files(path: str) -> list[str]:
    """The loader compares only sizes with a wheel's RECORD, which is quick. This compares the contents."""
    wheels = origin.wheels_of(os.path.dirname(os.path.realpath(path)))
    files = [file for file in {file for wheel in wheels for file in wheel.files} if os.path.isfile(file)]
    digests = {file: _digest(file) for file in files if any(wheel.lists(file) for wheel in wheels)}
    differences = [
        sorted(file for file, (_, digest) in wheel.files.items() if digests.get(file, digest) != digest)
        for wheel in wheels
    ]
    if not wheels or not all(differences):
        return []
    fewest = min(differences, key=len)
    return [f"{', '.join(fewest)}: not as its wheel installed it. {loader.wheel_advice(wheels)}"]


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return "sha256=" + base64.urlsafe_b64encode(hashlib.file_digest(file, "sha256").digest()).decode().rstrip("=")


def _wheel_warnings() -> Iterator[str]:
    for wheels in search.wheels():
        rivals = [a for a in wheels if any(a is not b and a.files.keys() & b.files.keys() for b in wheels)]
        if rivals:
            folder = os.path.dirname(next(iter(rivals[0].files)))
            present = [wheel.pin for wheel in rivals if all(map(wheel.lists, wheel.files))]
            yield (
                f"{' and '.join(wheel.pin for wheel in rivals)} both install into {folder}, which now holds "
                f"{' or '.join(present) or 'neither of them whole'}. {loader.wheel_advice(rivals)}"
            )
    for wheel in search.emptied_wheels():
        yield f"{wheel.pin} is installed, but its {search.SONAME} is gone. {loader.wheel_advice([wheel])}"


def _trial(name: str, path: str) -> dict[str, Any]:
    """The findings of `_library` or `_convolution` with the cuDNN at `path`; "error" says why there are none."""
    variables = {search.OVERRIDE: path, "PYTHONPATH": os.pathsep.join(sys.path), "CUDNN_CY_CACHE_DIR": "off"}
    command = [sys.executable, "-P", "-m", __name__, name]
    try:
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, errors="replace", timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        return {"error": f"{path} gave no answer in {_PATIENCE} seconds."}
    # cuDNN's own log may go to the same stream.
    answers = [line.removeprefix(_ANSWER) for line in done.stdout.splitlines() if line.startswith(_ANSWER)]
    if done.returncode == 0 and answers:
        return dict(json.loads(answers[-1]))
    ending = signal.strsignal(-done.returncode) if done.returncode < 0 else f"exit status {done.returncode}"
    last_words = done.stderr.strip().rpartition("\n")[2]
    return {"error": f"A process that used {path} ended with {ending}. {last_words}".strip()}


def _library() -> dict[str, Any]:
    try:
        dnn.bindings.TensorDescriptor().close()
    except (LibraryError, dnn.CudnnError) as error:
        return {"error": str(error)}
    return loader.load()._asdict()


def _convolution() -> dict[str, Any]:
    """Channels last and with a tanh, so that cuDNN needs its heuristics and its runtime compiler."""
    generator = np.random.default_rng(0)
    shapes = (2, 12, 12, 16), (16, 3, 3, 16)
    x, w = ((generator.standard_normal(shape) / 4).astype(np.float16).transpose(0, 3, 1, 2) for shape in shapes)
    try:
        y = dnn.fuse(lambda x, w: dnn.tanh(dnn.conv2d(x, w)))(x, w)
    except (dnn.CudnnError, DriverError, LibraryError, NoDeviceError, MemoryError) as error:
        return {"error": str(error)}
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), axis=(2, 3))
    expected = np.tanh(np.einsum("nchwrs,kcrs->nkhw", windows, w.astype(np.float64)))
    return {"difference": float(np.abs(y - expected).max() / np.abs(expected).max())}


if __name__ == "__main__":
    print(f"\n{_ANSWER}{json.dumps({'library': _library, 'convolution': _convolution}[sys.argv[1]]())}")
