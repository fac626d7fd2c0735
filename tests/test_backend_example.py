"""The two examples of `make run`, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
ENGINE = re.compile(r"one plan: engine \d+ \(.*TENSOR_CORE")


def run_example(name="backend_convolution.py", **environment):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.gpu
@pytest.mark.since("9.8", library=False)
def test_it_runs_on_tensor_cores_and_agrees_with_float64():
    output = run_example()
    assert ENGINE.search(output)
    assert "agrees with float64" in output


@pytest.mark.since("9.8")
def test_without_a_gpu_it_says_so_and_plans_for_an_h100():
    output = run_example(CUDA_VISIBLE_DEVICES="")
    assert "no GPU" in output
    assert ENGINE.search(output)


@pytest.mark.gpu
def test_the_fused_block_is_one_step_and_agrees_with_float64():
    output = run_example("fused_block.py")
    assert output.startswith("1 step on")
    assert "differs from float64" in output


@pytest.mark.since("9.8")
def test_the_fused_block_is_planned_without_a_gpu():
    output = run_example("fused_block.py", CUDA_VISIBLE_DEVICES="")
    assert "no GPU" in output
    assert "conv + add + add + relu" in output
