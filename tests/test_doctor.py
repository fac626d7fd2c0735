"""`cudnn-cy doctor`, as a user runs it, on installations of the real libraries."""

import os
import re
import subprocess
import sys

import pytest
from support.releases import installations

from cudnn_cy._core import loader


def doctor(*arguments, site=None, **variables):
    """The exit status and the report. No GPU is visible, unless a test says otherwise."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDNN_CY_LIBRARY"}
    variables = {"CUDA_VISIBLE_DEVICES": ""} | variables
    environment |= {name: str(value) for name, value in variables.items() if value is not None}
    if site:
        environment["PYTHONPATH"] = os.pathsep.join([str(site), *sys.path])
    command = [sys.executable, "-m", "cudnn_cy", "doctor", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout


def entry(report, path):
    return re.search(rf"(?m)^  {re.escape(str(path))}\n((?:    .*\n)+)", report)[1]


@pytest.fixture
def real():
    return loader.load()


def test_it_shows_each_copy_and_why_one_is_chosen(real, tmp_path):
    other = installations.other_release()
    (tmp_path / "libcudnn.so.8").touch()
    status, report = doctor(CUDNN_CY_LIBRARY=real.path, CUDNN_PATH=other.parents[1], LD_LIBRARY_PATH=tmp_path)
    assert status == 0, report
    assert "chosen because CUDNN_CY_LIBRARY names it" in entry(report, real.path)
    for fact in (f"cuDNN {real.version_text} for CUDA {real.cuda_major}", "libcublasLt.so", "libnvrtc.so"):
        assert fact in entry(report, real.path)
    assert f"found because CUDNN_PATH is {other.parents[1]}" in entry(report, other)
    assert re.search(r"cuDNN (9\.\S+) for", entry(report, other))[1] != real.version_text
    assert "another major version" in entry(report, tmp_path / "libcudnn.so.8")
    assert "no GPU: " in report
    assert "Convolution: not checked, for lack of a GPU" in report


def test_a_broken_choice_fails_and_names_a_copy_that_works(real, tmp_path):
    broken = installations.linked(tmp_path / "broken é", real)
    installations.replace(broken / "libcudnn.so.9", real.path)
    (broken / "libcudnn_heuristic.so.9").unlink()
    status, report = doctor(CUDNN_CY_LIBRARY=broken / "libcudnn.so.9", CUDNN_PATH=os.path.dirname(real.path))
    assert status == 1
    assert re.search(rf"error: .* lacks {broken}/libcudnn_heuristic.so.9.* another copy: CUDNN_CY_LIBRARY=/", report)

    status, report = doctor(CUDNN_CY_LIBRARY=real.path, CUDNN_PATH=broken)
    assert status == 0, report
    assert "unusable: " in entry(report, broken / "libcudnn.so.9")


def test_wheels_that_overwrite_each_other_are_a_warning(real, tmp_path):
    installations.wheel(tmp_path, real, "nvidia_cudnn_cu12")
    folder = installations.wheel(tmp_path, real, "nvidia_cudnn_cu13")
    status, report = doctor(site=tmp_path)
    assert status == 0, report
    assert f"chosen because {tmp_path} is on sys.path" in entry(report, folder / "libcudnn.so.9")
    assert re.search(rf"warning: nvidia-cudnn-cu12==\S+ and nvidia-cudnn-cu13==\S+ both install into {folder}", report)
    assert "pip uninstall nvidia-cudnn-cu12 nvidia-cudnn-cu13" in report


def test_a_wheel_that_lost_its_files_is_a_warning(real, tmp_path):
    (installations.wheel(tmp_path, real) / "libcudnn.so.9").unlink()
    status, report = doctor(site=tmp_path, CUDNN_CY_LIBRARY=real.path)
    assert status == 0, report
    assert re.search(r"warning: nvidia-cudnn-cu12==\S+ is installed, but .* gone.*--force-reinstall", report)


def test_a_file_of_the_right_size_and_other_content_fails(real, tmp_path):
    part = installations.wheel(tmp_path, real) / "libcudnn_cnn.so.9"
    content = bytearray(part.read_bytes())
    at = content.rindex(b".shstrtab")  # a name that the dynamic linker never reads
    content[at + 1] = ord("S")
    part.write_bytes(content)
    status, report = doctor(site=tmp_path)
    assert status == 1
    assert f"error: {part}: not as its wheel installed it. Mend it with `pip install --force-reinstall" in report


def test_bad_arguments():
    assert doctor("--cure") == (2, "")


@pytest.mark.gpu
def test_it_checks_a_convolution():
    status, report = doctor(CUDA_VISIBLE_DEVICES=None, CUDNN_CY_LIBRARY=loader.load().path)
    assert status == 0, report
    assert re.search(r"Driver: supports CUDA \d+\.\d+\n  GPU 0: .+, compute capability \d+\.\d", report)
    assert "Convolution: agrees with float64" in report
    assert report.endswith("No problem found.\n")
