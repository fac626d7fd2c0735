"""Installs the package outside the checkout in each of the ways that users do."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from support.project import ROOT

pytestmark = [
    pytest.mark.packaging,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
]

USE = """
import sys, cudnn_cy
from cudnn_cy import bindings as b
assert cudnn_cy.__file__.startswith(sys.argv[1]) and b.capi.__file__.startswith(sys.argv[1])
x = b.TensorDescriptor()
x.set_4d(b.TensorFormat.NHWC, b.DataType.HALF, 1, 2, 3, 4)
print(x.get_size_in_bytes())
"""
USE_CONSUMER = "import nogil_convolution as m; print(m.Convolution((2, 3, 9, 8), (4, 3, 3, 2)).output_shape)"
PIP_INSTALL = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "--no-build-isolation",
    "--no-index",
    "--no-deps",
    "--no-cache-dir",
]


def run(*command, cwd, **environment):
    # Unoptimized code compiles three times as fast, and these tests are about which files arrive.
    environment = {**os.environ, "CUDNN_CY_CFLAGS": "-O0", **environment}
    done = subprocess.run([str(word) for word in command], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def install_and_use(source, folder):
    site = folder / "site"
    run(*PIP_INSTALL, "--target", site, source, cwd=folder)
    assert run(sys.executable, "-c", USE, site, cwd=folder, PYTHONPATH=str(site)) == "48"
    for name in ("py.typed", "bindings/capi.pxd", "bindings/_ops_api.pyi", "_codegen/templates/parts/macros.j2"):
        assert (site / "cudnn_cy" / name).is_file()
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "cudnn_cy"}
    return site


@pytest.fixture
def repository(tmp_path):
    """The files that git tracks, as they are now, committed in a new repository."""
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\n"):
        if os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "All", cwd=copy)
    return copy


def test_a_wheel_built_from_the_sdist(repository, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=repository)
    [sdist], [wheel] = (tmp_path / "dist").glob("*.tar.gz"), (tmp_path / "dist").glob("*.whl")
    with tarfile.open(sdist) as archive, zipfile.ZipFile(wheel) as package:
        assert not [name for name in archive.getnames() + package.namelist() if name.endswith("cudnn.h")]
    site = install_and_use(wheel, tmp_path)

    consumer = shutil.copytree(repository / "examples/cimport", tmp_path / "consumer")
    run(*PIP_INSTALL, "--target", tmp_path / "theirs", consumer, cwd=tmp_path, PYTHONPATH=str(site), CFLAGS="-O0")
    path = os.pathsep.join([str(site), str(tmp_path / "theirs")])
    assert run(sys.executable, "-c", USE_CONSUMER, cwd=tmp_path, PYTHONPATH=path) == "(2, 4, 7, 7)"

    pytest.importorskip("clang")
    command = [site / "bin/cudnn-cy", "generate", "--out", repository / "generated", "--check"]
    assert "is current" in run(*command, cwd=tmp_path, PYTHONPATH=str(site))


def test_a_git_url(repository, tmp_path):
    install_and_use(f"git+file://{repository}", tmp_path)


def test_an_editable_install(repository, tmp_path):
    site = tmp_path / "site"
    run(*PIP_INSTALL, "--target", site, "--editable", repository, cwd=tmp_path)
    # The new folder's .pth file has to win over whatever copy of the package the tests themselves use.
    activate = f"import site, sys; old = sys.path[:]; sys.path.clear(); site.addsitedir({str(site)!r}); sys.path += old"
    assert run(sys.executable, "-c", activate + USE, repository, cwd=tmp_path) == "48"
