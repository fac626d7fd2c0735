"""Where things are, and running a snippet in a process of its own."""

import functools
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def run_python(code, cwd=None, **environment):
    """The output of `code`, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **environment},
        timeout=300,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


def apart(*packages):
    """Runs a test in a process of its own, since a fault could ruin the CUDA context or end the interpreter.

    The test takes no fixtures, and is skipped without `packages`.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**parameters):
            for package in packages:
                if importlib.util.find_spec(package) is None:
                    pytest.skip(f"needs {package}")
            found = f"runpy.run_path({test.__code__.co_filename!r})[{test.__name__!r}]"
            plugin = "support.releases.lent_properties"
            setup = f"import {plugin}; {plugin}.pytest_configure(); " if plugin in sys.modules else ""
            print(run_python(f"{setup}import runpy; {found}.__wrapped__(**{parameters!r})", ROOT / "tests"))

        return run

    return decorate
