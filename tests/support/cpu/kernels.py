"""Compiles the source of a generated kernel for the CPU, and launches it."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from support.project import ROOT

HERE = Path(__file__).parent
FOLDER = ROOT / "build" / "cpu-kernels"  # by the digest of their source, so later runs find them
# A misaligned vector ends the process, as it would the GPU's context.
FLAGS = "-xc++ -std=c++17 -w -fwrapv -ffp-contract=off -fno-gnu-unique -fvisibility-inlines-hidden -nostdlib"
FLAGS += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"


def _library(source, flags, mode=ctypes.DEFAULT_MODE):
    path = FOLDER / f"{hashlib.sha256((flags + source).encode()).hexdigest()}.so"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            command = ["gcc", *flags.split(), "-pipe", "-shared", "-fPIC", "-o", f"{folder}/made", "-", "-lm", "-lgcc"]
            subprocess.run(command, input=source, text=True, check=True)
            os.replace(f"{folder}/made", path)
    return ctypes.CDLL(path, mode)


@functools.cache
def _threads():
    return _library((HERE / "threads.c").read_text(), "-xc -O2 -U_FORTIFY_SOURCE", ctypes.RTLD_GLOBAL)


@functools.cache
def _entry(source):
    _threads()
    entry = 'extern "C" void run(const Arguments* arguments) { NAME(*arguments); }'
    return _library((HERE / "cuda.h").read_text() + source + entry, FLAGS).run


def launch(source, arguments, blocks, threads):
    assert len(arguments) <= 4096 and threads[0] * threads[1] <= 1024
    assert not _threads().launch(_entry(source), arguments, blocks, *threads), "threads disagree on a barrier"
