"""Releases to come need no change to the generator. test_wheel.py compiles and runs the same invented release."""

import ast
import re
import shutil
import subprocess
import sys

import pytest
from support.project import ROOT
from support.releases.invented_headers import add_member, append, make_future, remove_function

from cudnn_cy._codegen import overrides


@pytest.fixture
def data(monkeypatch, tmp_path):
    """A copy of the overrides, which the generator then uses."""
    copy, load = shutil.copytree(overrides.DATA, tmp_path / "data"), overrides.load
    monkeypatch.setattr(overrides, "load", lambda: load(copy))
    return copy


def settle(data, warning):
    """Does as a warning says."""
    file, table, line = re.search(r"settle it in (\S+) (\[\w+\]) with (.*), or another", warning).groups()
    (data / file).write_text((data / file).read_text().replace(f"\n{table}\n", f"\n{table}\n{line}\n"))


def signatures(stub):
    functions = [node for node in ast.parse(stub.read_text()).body if isinstance(node, ast.FunctionDef)]
    return {function.name: ast.unparse(function.args) for function in functions}


def test_all_that_is_new_is_bound(generate, headers, tmp_path):
    out = tmp_path / "out"
    assert generate("--headers", make_future(headers), "--out", out)[0] == 0
    new = signatures(out / "_widget_api.pyi")
    assert new["set_widget_descriptor"] == (
        "widget_desc: descriptors.WidgetDescriptor, mode: enums.WidgetMode, lambda_: float, dim_a: Sequence[int]"
    )
    assert new["widget_polish"] == "from_: int, is_: int, include_: int, table: int"
    assert "in_: _types.DevicePointer" in new["widget_forward"]
    assert "ROUND = 0\n    MODE_3D = 7" in (out / "enums.py").read_text()
    assert "cdef class WidgetDescriptor(Descriptor)" in (out / "descriptors.pxd").read_text()
    assert "xdesc: _Attribute[Tensor] = _Attribute(90000)" in (out / "backend.py").read_text()
    for path in [*out.glob("*.py"), *out.glob("*.pyi"), *out.glob("*.pyx")]:
        assert not re.search("query_runtime_error|backend_initialize", path.read_text()), path
        if path.suffix != ".pyx":
            compile(path.read_text(), path, "exec")


def test_cython_accepts_the_new_header(generate, headers, tmp_path):
    package = tmp_path / "cudnn_cy"
    for name in ("_core", "_wrapping"):
        shutil.copytree(ROOT / "cudnn_cy" / name, package / name, ignore=shutil.ignore_patterns("*.so"))
    (package / "__init__.py").touch()
    generate("--headers", make_future(headers), "--out", package / "bindings")
    source = package / "bindings/_widget_api.pyx"
    subprocess.run([sys.executable, "-m", "cython", "-3", source], cwd=tmp_path, check=True)
    assert "cudnnWidgetForward" in source.with_suffix(".c").read_text()


def test_the_warnings_lines_settle_what_is_undecided(generate, headers, data, tmp_path):
    arguments = "--headers", make_future(headers), "--out", tmp_path / "out"
    warnings = [line for line in generate(*arguments)[1].splitlines() if "settle it" in line]
    assert len(warnings) == 2
    assert "cudnnWidgetPolish's table" in warnings[0]
    assert "CUDNN_ATTR_OPERATION_WIDGET_TEETH" in warnings[1]
    for warning in warnings:
        settle(data, warning)
    assert "settle it" not in generate(*arguments)[1]
    assert "table: _types.DevicePointer" in signatures(tmp_path / "out/_widget_api.pyi")["widget_polish"]
    assert "teeth: _Attribute[int]" in (tmp_path / "out/backend.py").read_text()


def test_an_override_that_matches_nothing_is_a_warning(generate, headers, tmp_path):
    status, printed = generate("--headers", make_future(headers), "--out", tmp_path / "out")
    assert status == 0
    assert "warning: functions.toml [parameters] cudnnQueryRuntimeError.tag matches nothing" in printed


@pytest.mark.parametrize(
    "declaration",
    [
        "cudnnGetThings(int count, float *unclear_values)",
        "cudnnGetThings(int64_t *unclearIds, size_t capacity)",
        "cudnnThingForward(cudnnHandle_t handle, float *unclear)",
        "cudnnSetThing(void *unclear)",
        "cudnnSetThings(int n, const cudnnTensorDescriptor_t *unclear)",
        "cudnnSetThings(const char **unclear)",
    ],
)
def test_a_pointer_is_not_guessed(declaration, generate, headers, tmp_path):
    append(headers / "cudnn.h", f"cudnnStatus_t {declaration};")
    status, printed = generate("--headers", headers, "--out", tmp_path / "out")
    assert status == 0
    assert re.search(r"'s unclear\w*, so it takes a raw address", printed)


@pytest.mark.parametrize(
    ("declaration", "expected", "message"),
    [
        ("typedef struct { int dims[8]; int n; } cudnnThing_t;", 0, "the array cudnnThing_t.dims is left out"),
        ("typedef union { int a; double b; } cudnnThing_t;", 2, "cudnnThing_t has a union"),
        ("typedef struct { int a : 3; } cudnnThing_t;", 2, "cudnnThing_t has a union, a bit field"),
        ("cudnnFraction_t cudnnGetThing(void);", 2, "cudnnGetThing returns a struct"),
    ],
)
def test_a_type_that_cannot_be_bound_is_named(declaration, expected, message, generate, headers, tmp_path):
    append(headers / "cudnn.h", declaration)
    status, printed = generate("--headers", headers, "--out", tmp_path / "out")
    assert status == expected
    assert message in printed


def test_an_attribute_of_no_kind_asks_for_a_prefix(generate, headers, tmp_path):
    add_member(headers, "cudnnBackendAttributeName_t", "CUDNN_ATTR_STRAY_SIZE = 90000")
    status, printed = generate("--headers", headers, "--out", tmp_path / "out")
    assert status == 0
    assert '[kinds] with KIND = { prefixes = ["STRAY"] }' in printed


def test_a_header_that_nothing_includes_is_named(generate, headers, tmp_path):
    (headers / "cudnn_extra.h").write_text("cudnnStatus_t CUDNNWINAPI cudnnExtra(void);")
    status, printed = generate("--headers", headers, "--out", tmp_path / "out")
    assert status == 0
    assert "cudnn_extra.h is left out" in printed


def test_the_loss_of_a_function_that_a_template_calls_is_named(generate, headers, tmp_path):
    remove_function(headers / "cudnn_ops.h", "cudnnGetTensorSizeInBytes")
    status, printed = generate("--headers", headers, "--out", tmp_path / "out")
    assert status == 2
    assert "lack cudnnGetTensorSizeInBytes, which tensors.pyx uses" in printed
