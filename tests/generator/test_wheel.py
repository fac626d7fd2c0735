"""What someone who has only an installed copy can do."""

import os
import shutil
import subprocess
import sys

import pytest
from support.project import ROOT, run_python
from support.releases.invented_headers import make_future

USE = """
import inspect, pytest, cudnn_cy
from cudnn_cy import bindings as b

x = b.TensorDescriptor()
x.set_4d(b.TensorFormat.NHWC, b.DataType.HALF, 1, 2, 3, 4)
assert x.get_size_in_bytes() == 48
assert (b.MINOR, b.WIDGET_MAX_TEETH, b.WidgetMode.MODE_3D) == (99, 32, 7)
assert not hasattr(b, "query_runtime_error") and hasattr(b.backend.OperationWidget, "xdesc")
assert list(inspect.signature(b.WidgetDescriptor.set).parameters) == ["self", "mode", "lambda_", "dim_a"]
with pytest.raises(b.NotSupportedError, match="cudnnWidgetPolish.*which cuDNN 9.99.0 has"):
    b.widget_polish(from_=1, is_=True, include_=2, table=0)
assert callable(cudnn_cy.conv2d)
print(cudnn_cy.__file__)
"""


@pytest.fixture
def site(tmp_path):
    """The files that installing leaves: no links, and nothing of the checkout around them."""
    shutil.copytree(ROOT / "cudnn_cy", tmp_path / "site/cudnn_cy", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "site"


def run_installed(site, *arguments, **environment):
    environment = {
        **os.environ,
        "PYTHONPATH": str(site),
        "PYTHONDONTWRITEBYTECODE": "1",
        "CUDNN_CY_CFLAGS": "-O0",
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as the value of build isolation
        **environment,
    }
    command = [sys.executable, "-P", "-m", "cudnn_cy", *map(str, arguments)]
    return subprocess.run(command, cwd=site.parent, env=environment, capture_output=True, text=True)


def state(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.packaging
def test_a_wheel_for_future_headers_installs_and_works(site, headers, tmp_path):
    before = state(site)
    done = run_installed(site, "generate", "--headers", make_future(headers), "--wheel", tmp_path / "mes roues à moi")
    assert done.returncode == 0, done.stderr
    assert state(site) == before
    [wheel] = (tmp_path / "mes roues à moi").iterdir()
    assert done.stdout == f"{wheel}\n"
    assert "+cudnn9.99.0-" in wheel.name

    new = tmp_path / "new"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", new, wheel]
    subprocess.run(install, check=True)
    assert run_python(USE, tmp_path, PYTHONPATH=str(new)).startswith(str(new))
    # The new copy has all that it takes to do the same again.
    assert "is current for cuDNN 9.99.0" in run_installed(new, "generate", "--headers", headers, "--check").stdout
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        assert (new / f"cudnn_cy/_codegen/templates/project/{name}.j2").is_file()


def test_an_installed_copy_is_never_written_to(site):
    before = state(site)
    for target in ([], ["--out", site / "cudnn_cy/bindings"], ["--wheel", site / "cudnn_cy/wheels"]):
        done = run_installed(site, "generate", *target)
        assert done.returncode == 2
        assert "--wheel DIR" in done.stderr
    assert state(site) == before


def test_site_packages_is_never_written_to(generate, monkeypatch, tmp_path):
    monkeypatch.setattr("site.getsitepackages", lambda: [str(tmp_path)])
    status, printed = generate("--out", tmp_path / "bindings")
    assert status == 2
    assert "among the installed packages" in printed
    assert not list(tmp_path.iterdir())


def test_a_failed_build_shows_why_and_leaves_no_wheel(site, tmp_path):
    (site / "cudnn_cy/_codegen/templates/project/setup.py.j2").write_text("raise SystemExit('no compiler here')")
    done = run_installed(site, "generate", "--wheel", tmp_path / "wheels")
    assert done.returncode == 2
    assert "no compiler here" in done.stderr
    assert not list((tmp_path / "wheels").iterdir())


def test_a_wheel_cannot_be_checked(generate, tmp_path):
    status, printed = generate("--wheel", tmp_path, "--check")
    assert status == 2
    assert "not with --wheel" in printed
