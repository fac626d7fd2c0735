"""Each case runs in a new process, on a folder of links to the real libraries."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.releases import installations

from cudnn_cy._core import errors, loader

REPORT = """
import ctypes, json
from cudnn_cy._core import errors, loader, search
try:
    library = loader.load()
except errors.LibraryError as error:
    print(json.dumps({"error": str(error)}))
else:
    cudnn = ctypes.CDLL(library.path)
    created = cudnn.cudnnCreateTensorDescriptor(ctypes.byref(ctypes.c_void_p()))
    used = {"status": created, "reported": cudnn.cudnnGetVersion(), "mapped": search.mapped_files("libcudnn")}
    print(json.dumps(library._asdict() | used))
"""
HIDE_WHEELS = "from cudnn_cy._core import search; search._wheel_roots = lambda: []\n"
HIDE_SYSTEM = "from cudnn_cy._core import search; search._system_folders = lambda: iter(())\n"


def run(code, **variables):
    unset = ("CUDNN_CY_LIBRARY", "CUDNN_PATH", "CONDA_PREFIX")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    for name, value in variables.items():
        rest = environment.get(name) if name == "LD_LIBRARY_PATH" else None
        environment[name] = f"{value}:{rest}" if rest else str(value)
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def load(before="", **variables):
    return run(before + REPORT, **variables)


@pytest.fixture
def real():
    return loader.load()


@pytest.fixture
def folder(tmp_path, real):
    return installations.linked(tmp_path / "a copy é" / "lib", real)


def only_from(report, real):
    own = {str(path.resolve()) for path in Path(real.path).parent.glob("libcudnn*.so.9")}
    return report["status"] == 0 and report["reported"] == real.version and set(report["mapped"]) <= own


def test_describes_the_library(real):
    major, minor, patch = map(int, real.version_text.split("."))
    assert (major, real.version) == (9, 90000 + 100 * minor + patch)
    assert real.cuda_major in (11, 12, 13)
    assert loader.load() is real
    assert os.path.samefile(loader.candidates()[0].path, real.path)


def test_importing_loads_nothing():
    code = """
import json, sys
import cudnn_cy._api.array, cudnn_cy._core.nvrtc
from cudnn_cy._core.search import mapped_files
frameworks = [name for name in ("torch", "cupy", "jax", "numba", "ml_dtypes") if name in sys.modules]
print(json.dumps(frameworks + mapped_files("libcud") + mapped_files("libnvrtc")))
"""
    assert run(code) == []


def test_threads_get_one_library(real):
    code = """
from concurrent.futures import ThreadPoolExecutor
from cudnn_cy._core import loader
print(len({id(library) for library in ThreadPoolExecutor(8).map(lambda _: loader.load(), range(8))}))
"""
    assert run(code, CUDNN_CY_LIBRARY=real.path) == 1


def test_the_variable_is_final(folder, real):
    report = load(CUDNN_CY_LIBRARY=folder / "libcudnn.so.9")
    assert (report["path"], report["source"]) == (str(folder / "libcudnn.so.9"), "CUDNN_CY_LIBRARY")
    assert only_from(report, real)
    assert "does not exist" in load(CUDNN_CY_LIBRARY=folder / "absent.so")["error"]
    assert "is a folder" in load(CUDNN_CY_LIBRARY=folder)["error"]


@pytest.mark.parametrize(
    ("variable", "source"), [("CONDA_PREFIX", "conda"), ("CUDNN_PATH", "CUDNN_PATH"), ("LD_LIBRARY_PATH", "system")]
)
def test_searches(folder, variable, source):
    if Path(sys.prefix, "conda-meta").is_dir() and Path(sys.prefix, "lib/libcudnn.so.9").exists():
        pytest.skip("this conda environment's own cuDNN comes first")
    report = load(HIDE_WHEELS, **{variable: folder if source == "system" else folder.parent})
    assert (report["path"], report["source"]) == (str(folder / "libcudnn.so.9"), source)


def test_a_loaded_copy_comes_first(real):
    report = load(f"import ctypes; ctypes.CDLL({real.path!r}).cudnnGetVersion()\n")
    assert report["source"] == "loaded"
    assert only_from(report, real)


def test_nothing_found_names_other_majors(tmp_path):
    (tmp_path / "libcudnn.so.8").touch()
    error = load(HIDE_WHEELS + HIDE_SYSTEM + "search._conda_prefixes = list\n", CUDNN_PATH=tmp_path)["error"]
    assert "libcudnn.so.8 is of another major version" in error
    assert "pip install" in error


@pytest.mark.parametrize("part", ["graph", "ops", "heuristic", "engines_precompiled", "engines_runtime_compiled"])
def test_missing_part(folder, part):
    (folder / f"libcudnn_{part}.so.9").unlink()
    error = load(CUDNN_CY_LIBRARY=folder / "libcudnn.so.9")["error"]
    assert f"lacks {folder}/libcudnn_{part}.so.9" in error
    assert "pip install" in error


@pytest.mark.parametrize("pattern", ["libcublasLt.so", "libnvrtc.so", "libnvrtc-builtins.so"])
def test_missing_companion(folder, real, pattern):
    for path in folder.glob(f"{pattern}*"):
        path.unlink()
    if "builtins" in pattern:  # a link would lead to the folder that still has them
        (folder / f"libnvrtc.so.{real.cuda_major}").unlink()
        shutil.copy(real.nvrtc, folder / f"libnvrtc.so.{real.cuda_major}")
    hide = HIDE_WHEELS + HIDE_SYSTEM + "search._conda_prefixes = list\n"
    error = load(hide, CUDNN_CY_LIBRARY=folder / "libcudnn.so.9")["error"]
    assert pattern in error
    assert "pip install" in error


@pytest.mark.parametrize("length", [0, 1_000_000])
def test_truncated_part(folder, length):
    content = (folder / "libcudnn_cnn.so.9").read_bytes()[:length]
    (folder / "libcudnn_cnn.so.9").unlink()
    (folder / "libcudnn_cnn.so.9").write_bytes(content)
    assert "libcudnn_cnn.so.9 cannot be loaded" in load(CUDNN_CY_LIBRARY=folder / "libcudnn.so.9")["error"]


@pytest.mark.parametrize(("content", "message"), [(b"\0libcudnn.so.8\0", "is cuDNN 8"), (b"", "is not cuDNN 9")])
def test_wrong_file(tmp_path, content, message):
    (tmp_path / "libcudnn.so").write_bytes(content)
    assert message in load(CUDNN_CY_LIBRARY=tmp_path / "libcudnn.so")["error"]


@pytest.mark.parametrize("components", [1, 2, 3])
def test_the_linker_path_cannot_substitute_parts(tmp_path, real, components):
    suffix = ".".join(real.version_text.split(".")[:components])
    for part in ("graph", "ops"):
        shutil.copy(Path(real.path).with_name("libcudnn_cnn.so.9"), tmp_path / f"libcudnn_{part}.so.{suffix}")
    assert only_from(load(CUDNN_CY_LIBRARY=real.path, LD_LIBRARY_PATH=tmp_path), real)


def test_the_linker_path_cannot_substitute_cublas_lt(tmp_path, real):
    soname = f"libcublasLt.so.{real.cuda_major}"
    shutil.copy(real.path, tmp_path / soname)
    code = f"""
import ctypes, json
from cudnn_cy._core import loader
loader.load()
print(json.dumps(hasattr(ctypes.CDLL({soname!r}), "cublasLtCreate")))
"""
    if os.path.dirname(real.cublas_lt) in os.environ.get("LD_LIBRARY_PATH", ""):
        pytest.skip("cuBLASLt is itself found through LD_LIBRARY_PATH here")
    assert run(code, CUDNN_CY_LIBRARY=real.path, LD_LIBRARY_PATH=tmp_path) is True


def test_another_copy_already_loaded(tmp_path, real):
    other = shutil.copy(real.path, tmp_path / "libcudnn.so.9")
    error = load(f"import ctypes; ctypes.CDLL({str(other)!r})\n", CUDNN_CY_LIBRARY=real.path)["error"]
    assert str(other) in error
    assert real.path in error


PARTS = ["", "_graph", "_ops", "_cnn", "_adv", "_heuristic", "_engines_precompiled", "_engines_runtime_compiled"]
# Leaves what the files themselves tell, as with copies that no installer made.
HIDE_RECORDS = "from cudnn_cy._core import origin; origin.mixture = lambda paths: None\n"


@pytest.mark.parametrize("part", PARTS)
def test_mixed_releases(folder, real, part):
    file = folder / f"libcudnn{part}.so.9"
    file.unlink()
    file.symlink_to(installations.other_release().with_name(file.name))
    error = load(CUDNN_CY_LIBRARY=folder / "libcudnn.so.9")["error"]
    assert all(text in error for text in ("are mixed", str(file), real.version_text, "pip install")), error
    if part:
        assert str(folder) in load(HIDE_RECORDS, CUDNN_CY_LIBRARY=folder / "libcudnn.so.9")["error"]


def test_a_release_is_told_by_a_file_name(folder, real):
    """The layout of archives, conda and distributions. Neighbouring releases link, as this copy does."""
    for name, version in (("libcudnn.so.9", real.version_text), ("libcudnn_cnn.so.9", "9.0.99")):
        shutil.copy(folder / name, folder / f"{name[:-1]}{version}")
        (folder / name).unlink()
        (folder / name).symlink_to(f"{name[:-1]}{version}")
    assert f"{folder}/libcudnn_cnn.so.9 is 9.0.99" in load(CUDNN_CY_LIBRARY=folder / "libcudnn.so.9")["error"]


def test_a_file_copied_over_that_of_a_wheel(tmp_path, real):
    file = installations.wheel(tmp_path, real) / "libcudnn.so.9"
    assert load(CUDNN_CY_LIBRARY=file)["version"] == real.version
    installations.replace(file, installations.other_release())
    error = load(CUDNN_CY_LIBRARY=file)["error"]
    assert f"{file} is not the file of that wheel" in error
    assert f"pip install --force-reinstall --no-deps nvidia-cudnn-cu12=={real.version_text}.1" in error


def test_a_wheel_whose_files_another_took_with_it(tmp_path, real):
    shutil.rmtree(installations.wheel(tmp_path, real))
    hide = HIDE_WHEELS + HIDE_SYSTEM + "search._conda_prefixes = list\n"
    error = load(f"{hide}import sys; sys.path.insert(0, {str(tmp_path)!r})\n")["error"]
    assert "libcudnn.so.9 is gone" in error
    assert "pip install --force-reinstall --no-deps nvidia-cudnn-cu12==" in error


USES = {
    "torch": "import torch; x = torch.ones(1, 8, 8, 8, device='cuda'); assert torch.conv2d(x, x).item() == 512\n",
    "jax": "import jax; x = jax.numpy.ones((1, 8, 8, 8)); assert jax.lax.conv(x, x, (1, 1), 'VALID').item() == 512\n",
}


@pytest.mark.gpu
@pytest.mark.parametrize("we_are_first", [True, False])
@pytest.mark.parametrize("framework", USES)
def test_shares_one_copy(framework, we_are_first):
    if find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    first = "from cudnn_cy._core import loader; loader.load()\n" if we_are_first else ""
    report = load(first + USES[framework])
    assert {os.path.dirname(path) for path in report["mapped"]} == {os.path.dirname(os.path.realpath(report["path"]))}


@pytest.mark.parametrize(
    "error", [errors.LibraryError("text"), errors.NoDeviceError("text"), errors.DriverError("text", 700)]
)
def test_errors_pickle(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "text", vars(error))
