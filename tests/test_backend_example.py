"""examples/backend_convolution.py, run as a user runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "backend_convolution.py"
ENGINE = re.compile(r"one plan: engine \d+ \(.*TENSOR_CORE")


def run_example(**environment):
    done = subprocess.run([sys.executable, EXAMPLE], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.gpu
def test_it_runs_on_tensor_cores_and_agrees_with_float64():
    output = run_example()
    assert ENGINE.search(output)
    assert "agrees with float64" in output


def test_without_a_gpu_it_says_so_and_plans_for_an_h100():
    output = run_example(CUDA_VISIBLE_DEVICES="")
    assert "no GPU" in output
    assert ENGINE.search(output)
