import json
import shutil

import pytest
from support.releases.invented_headers import append, make_future, renumber

# The old declaration, the new one, and the one change between them.
CASES = [
    ("int f(int a);", "long f(int a);", ("function", "f", "changed", True, "result int -> long")),
    ("int f(int a);", "int f(int a, float *b);", ("function", "f", "changed", True, "gains float* b")),
    ("int f(int a, int b);", "int f(int b);", ("function", "f", "changed", True, "loses int a")),
    ("int f(int a);", "int f(size_t a);", ("function", "f", "changed", True, "a: int -> size_t")),
    ("int f(int a);", "int f(int b);", ("function", "f", "changed", True, "parameter a -> b")),
    ("int f(int padH);", "int f(int pad_h);", ("function", "f", "changed", False, "parameter padH -> pad_h")),
    ("int f(void *a);", "int f(const void *a);", ("function", "f", "changed", False, "a: void* -> const void*")),
    ("int f(const void *a);", "int f(void *a);", ("function", "f", "changed", True, "a: const void* -> void*")),
    ("int f(void);", "CUDNN_DEPRECATED int f(void);", ("function", "f", "deprecated", False, "")),
    ("typedef enum {A} e;", "typedef enum {A = 2} e;", ("enum value", "A", "changed", True, "0 -> 2")),
    ("typedef enum {A, B} e;", "typedef enum {A} e;", ("enum value", "B", "removed", True, "1 in e")),
    ("typedef enum {A} e;", "typedef enum {A CUDNN_DEPRECATED_ENUM} e;", ("enum value", "A", "deprecated", False, "")),
    (
        "typedef enum {A_COUNT} e;",
        "typedef enum {A_COUNT = 1} e;",
        ("enum value", "A_COUNT", "changed", False, "0 -> 1"),
    ),
    (
        "typedef struct {int a[2];} s;",
        "typedef struct {int a[3];} s;",
        ("struct", "s", "changed", True, "loses int a[2]; gains int a[3]"),
    ),
    (
        "typedef struct {int a, b;} s;",
        "typedef struct {int b, a;} s;",
        ("struct", "s", "changed", True, "its fields are in another order"),
    ),
    ("typedef void (*c)(int a);", "typedef void (*c)(long a);", ("callback", "c", "changed", True, "a: int -> long")),
    ("#define CUDNN_X 1", "#define CUDNN_X 2", ("macro", "CUDNN_X", "changed", True, "1 -> 2")),
]


@pytest.fixture
def changes(command):
    def run(old, new):
        status, output, _ = command("diff", old, new, "--json")
        assert status == 0
        return [tuple(change.values()) for change in json.loads(output)["changes"]]

    return run


@pytest.mark.parametrize(("before", "after", "change"), CASES)
def test_one_change(before, after, change, changes, headers, tmp_path):
    new = shutil.copytree(headers, tmp_path / "new")
    append(headers / "cudnn.h", before)
    append(new / "cudnn.h", after)
    assert changes(headers, new) == [change]


def test_a_future_release(changes, installed_headers, headers):
    found = changes(installed_headers, make_future(headers))
    assert [change[:3] for change in found if change[3]] == [
        ("function", "cudnnBackendInitialize", "removed"),
        ("function", "cudnnQueryRuntimeError", "removed"),
    ]
    assert {change[:2] for change in found if change[2] == "added"} >= {
        ("function", "cudnnWidgetForward"),
        ("enum", "cudnnWidgetMode_t"),
        ("enum value", "CUDNN_WIDGET_MODE_3D"),
        ("attribute", "CUDNN_ATTR_OPERATION_WIDGET_TEETH"),
        ("opaque type", "cudnnWidgetDescriptor_t"),
        ("macro", "CUDNN_WIDGET_MAX_TEETH"),
    }


def test_text_marks_what_breaks(command, installed_headers, headers):
    status, output, _ = command("diff", installed_headers, make_future(headers), "--check")
    assert status == 1
    assert "\n! removed    cudnnQueryRuntimeError\n" in output
    assert "\n  added      CUDNN_WIDGET_MODE_3D: 7 in cudnnWidgetMode_t\n" in output
    assert output.endswith("cuDNN 9.29.0 to 9.99.0: 16 changes; 2 would break callers (!)\n")


def test_a_new_number_alone_is_no_change(command, installed_headers, headers):
    renumber(headers, "9.30.1")
    assert command("diff", installed_headers, headers, "--check") == (0, "cuDNN 9.29.0 to 9.30.1: no changes\n", "")


def test_the_ways_of_cudnn_8(changes, installed_headers, headers):
    """It has _v8 twins, another header of CUDA's, and an unnamed union."""
    renumber(headers, "8.9.7")
    append(headers / "cudnn.h", "#include <cuda_runtime.h>\ntypedef struct { union { int a; } u; } cudnnOld_t;")
    for header in list(headers.iterdir()):
        header.rename(headers / f"{header.stem}_v8.h")
    assert changes(headers, installed_headers) == [("struct", "cudnnOld_t", "removed", True, "")]


def test_neither_a_version_nor_a_folder(command, headers, tmp_path):
    assert command("diff", headers, tmp_path / "absent") == (2, "", f"error: {tmp_path}/absent is not a folder\n")
