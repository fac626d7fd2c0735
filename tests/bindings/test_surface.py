"""Every wrapper at once: that it exists, matches its stub, and refuses bad arguments without a crash."""

import ast
import enum
import inspect
import re
from pathlib import Path

import pytest
from support.fuzzing.wrapper_fuzz import STUBS
from support.project import run_python

import cudnn_cy
from cudnn_cy import bindings as b
from cudnn_cy._codegen import history
from cudnn_cy._codegen.naming import snake
from cudnn_cy._core import driver

FOLDER = Path(b.__file__).parent
FUNCTIONS = [name for name, node in STUBS.items() if isinstance(node, ast.FunctionDef)]
PARAMETERS = [(name, p.arg, ast.unparse(p.annotation)) for name in FUNCTIONS for p in STUBS[name].args.args]


def plausible(annotation):
    """An argument that passes the wrapper's own checks."""
    annotation = annotation.removesuffix(" | None")
    module, _, name = annotation.rpartition(".")
    if annotation.startswith("Sequence"):
        return ()
    if name == "Handle":
        # Each test makes another argument bad, so this address never reaches cuDNN.
        return b.Handle() if driver.device_count() else b.Handle.from_ptr(8)
    if name == "BackendDescriptor":
        return b.backend.Tensor()
    if module == "enums":
        return next(iter(getattr(b, name)))
    if module == "descriptors":
        return getattr(b, name)(b.FusedOps(0)) if "FusedOps" in name else getattr(b, name)()
    return 1


def call_with(function, parameter, value):
    arguments = {p: plausible(annotation) for name, p, annotation in PARAMETERS if name == function and p != parameter}
    return getattr(b, function)(**arguments, **{parameter: value})


def parameters_like(pattern):
    special = "destroy|fused_ops_.*attribute|backend_(?!finalize|initialize)|execution_plan"
    found = [row for row in PARAMETERS if re.fullmatch(pattern, row[2]) and not re.search(special, row[0])]
    assert len(found) > 100
    return found


def test_every_c_function_has_a_python_one():
    c_names = re.findall(r"^cdef [\w *]+ (cudnn\w+)\(", (FOLDER / "capi.pxd").read_text(), flags=re.M)
    assert len(c_names) == 243 if b.MINOR == 29 else len(c_names) >= 218
    assert sorted(map(snake, c_names)) == sorted(FUNCTIONS)
    record = history.load()
    assert set(c_names) <= record.introduced.keys(), "run `make history`"
    for c_name in c_names:
        assert c_name in getattr(b, snake(c_name)).__doc__
        assert record.sentence(c_name) in getattr(b, snake(c_name)).__doc__


def test_signatures_match_the_stubs():
    def names(node):
        return [p.arg for p in node.args.args + node.args.kwonlyargs]

    for name, node in STUBS.items():
        if isinstance(node, ast.FunctionDef):
            assert list(inspect.signature(getattr(b, name)).parameters) == names(node), name
            continue
        for method in node.body:
            if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                assert list(inspect.signature(getattr(b, name)).parameters) == names(method)[1:], name
            elif isinstance(method, ast.FunctionDef) and not method.decorator_list and method.name[0] != "_":
                assert list(inspect.signature(getattr(getattr(b, name), method.name)).parameters) == names(method)


def test_no_descriptor_parameter_takes_a_bad_descriptor():
    for function, parameter, annotation in parameters_like(r"descriptors\.\w+( \| None)?"):
        closed = plausible(annotation)
        other = b.LRNDescriptor() if not isinstance(closed, b.LRNDescriptor) else b.TensorDescriptor()
        closed.close()
        cases = [(closed, ValueError), (other, TypeError), (0, TypeError)]
        for value, error in cases if "None" in annotation else [*cases, (None, TypeError)]:
            with pytest.raises(error, match=f"{function}: {parameter} "):
                call_with(function, parameter, value)


def test_no_integer_parameter_wraps_around():
    for function, parameter, _ in parameters_like("int"):
        for value, error in [
            (2**64, OverflowError),
            (-(2**63) - 1, OverflowError),
            (1.5, TypeError),
            (None, TypeError),
        ]:
            with pytest.raises(error, match=f"{function}: {parameter} "):
                call_with(function, parameter, value)


def test_no_enum_parameter_takes_another_enum_or_an_unknown_value():
    other = enum.IntEnum("Other", {"ZERO": 0}).ZERO
    for function, parameter, _ in parameters_like(r"enums\.\w+"):
        for value, error in [(other, TypeError), (987654, ValueError), (None, TypeError)]:
            with pytest.raises(error, match=f"{function}: {parameter} "):
                call_with(function, parameter, value)


def test_enums_and_constants():
    assert (b.DataType.HALF, b.TensorFormat.NHWC, b.ConvolutionBwdDataAlgo.ALGO_1) == (2, 1, 1)
    assert b.Status.ARCH_MISMATCH is b.Status.NOT_SUPPORTED_ARCH_MISMATCH
    assert (b.DIM_MAX, b.LRN_MIN_K, b.SEV_WARNING_EN) == (8, 1e-5, 4)
    assert cudnn_cy.BadParamError is b.BadParamError


@pytest.mark.parametrize("module", ["_wrapping.attributes", "_wrapping.checks", "bindings.capi"])
def test_either_half_of_the_bindings_can_be_imported_first(module):
    assert run_python(f"import cudnn_cy.{module}; print(cudnn_cy.bindings.backend.Tensor().finalized)") == "False"


def test_importing_loads_no_library():
    loaded = run_python("""
        import sys, cudnn_cy
        print(sorted(name for name in sys.modules if name.startswith("cudnn_cy")))
        from cudnn_cy import *
        from cudnn_cy import bindings
        print([name for name in ("libcudnn", "libcuda.", "libtorch") if name in open("/proc/self/maps").read()])
    """)
    assert loaded.split("\n") == ["['cudnn_cy']", "[]"]
