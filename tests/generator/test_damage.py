"""Headers with random damage give an error and the old output, or bindings that are true to what is left."""

import ast
import importlib
import re
import runpy
import shutil
import sys
import types

import pytest
from support.calls.drawing import drawn
from support.project import ROOT
from support.releases.damaged_headers import compiled, damage
from support.releases.invented_headers import add_member, append, edit

SHIM = ROOT / "generator/shim"


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.suffix != ".so"}


def check_python(files):
    for name, text in files.items():
        if name.endswith((".py", ".pyi")):
            compile(text, name, "exec")


def check_imports(out):
    """The modules that need nothing compiled."""
    sys.modules["damaged"] = package = types.ModuleType("damaged")
    package.__path__ = [str(out)]
    try:
        for name in ("constants", "enums", "errors", "structs", "_schema"):
            importlib.import_module(f"damaged.{name}")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "damaged"]:
            del sys.modules[name]


def check_against_the_compiler(headers, out):
    """The same functions and enumerators as it finds, of the same types and values."""
    capi = (out / "capi.pxd").read_text()
    functions = re.findall(r"^cdef ([\w *]+) (?!check_)(\w+)\(([^)]*?),?\s*\) noexcept", capi, flags=re.M)
    values = dict(re.findall(r"^    (\w+) = (-?\d+)$", capi, flags=re.M))
    claims = [f'_Static_assert({name} == {value}, "{name}");' for name, value in values.items()]
    claims += [f"{result} {name}({parameters or 'void'});" for result, name, parameters in functions]
    verdict = compiled(headers, SHIM, "-fsyntax-only", source="\n".join(claims))
    assert verdict.returncode == 0, verdict.stderr[:2000]

    code = compiled(headers, SHIM, "-E", "-P").stdout
    declarations = re.sub(r"\btypedef\b(\{[^}]*\}|[^;])*;|#.*", "", code)
    assert set(re.findall(r"(\w+)\s*\((?!\()", declarations)) == {name for _, name, _ in functions}
    bodies = re.findall(r"\benum\b[^{;]*\{([^}]*)\}", code)
    enumerators = [name for body in bodies for name in re.findall(r"(?:^|,)\s*(\w+)", body)]
    assert set(enumerators) <= set(values)
    classes = [item for item in runpy.run_path(out / "enums.py").values() if hasattr(item, "_member_map_")]
    assert sum(len(cls.__members__) for cls in classes) == len(enumerators)

    paths = [*out.glob("*.pyi"), *ROOT.glob("cudnn_cy/_wrapping/*.pyi")]
    stubs = [node for path in paths for node in ast.parse(path.read_bytes()).body]
    wrappers = {node.name for node in stubs if isinstance(node, ast.FunctionDef)} - {"_ask", "_read", "_register"}
    assert len(wrappers) == len(functions)


@pytest.fixture
def verdict(generate, headers, tmp_path):
    """Generates over good output, checks what comes of it, and returns the exit status and the messages."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    out, good = tmp_path / "out", content(ROOT / "generated")

    def judge():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        for name, text in good.items():
            (out / name).write_bytes(text)
        status, printed = generate("--headers", headers, "--out", out)
        files = content(out)
        if status == 2:
            assert re.search(
                r"^error: .*(\.h\b|cudnn\w|CUDNN_|holds cuDNN|these headers lack \w)",
                printed.replace(str(headers), ""),
                flags=re.M,
            )
            assert files == good
        else:
            assert status == 0
            check_python({name: text for name, text in files.items() if text != good.get(name)})
            check_imports(out)
            check_against_the_compiler(headers, out)
        assert not list(tmp_path.glob(".out*"))
        return status, printed

    return judge


def test_the_checks_pass_on_whole_headers(verdict):
    assert verdict()[0] == 0


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "message"),
    [
        ("graph", r"\} cudnnResampleMode_t;", "};", "cudnn_graph.h:"),
        ("graph", r"\bCUDNN_STATUS_INTERNAL_ERROR\b", "CUDNN_STATUS_OTHER", "Status.INTERNAL_ERROR"),
        ("graph", r"\bCUDNN_TYPE_VOID_PTR\b", "CUDNN_TYPE_VOID", "VOID_PTR"),
        ("graph", r"\bCUDNN_DATA_DOUBLE\b", "CUDNN_DATA_OTHER", "DOUBLE"),
        ("ops", r"(cudnnGetTensorSizeInBytes\()[^,]*,", r"\1", "cudnnGetTensorSizeInBytes takes 1"),
        ("version", r"#define CUDNN_MAJOR 9", "#define CUDNN_MAJOR CUDNN_GRAPH_MAJOR", "no version"),
    ],
)
def test_damage_to_what_the_templates_rely_on_is_named(name, pattern, replacement, message, verdict, headers):
    edit(headers / f"cudnn_{name}.h", pattern, replacement)
    status, printed = verdict()
    assert status == 2
    assert message in printed


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("enum { CUDNN_NAMELESS = 1 };", "CUDNN_NAMELESS"),
        ("cudnnStatus_t (cudnnThing);", "cudnnThing is defined as a variable"),
        ("int cudnnThing(int a$b);", "cudnn.h:"),
        ("#define CUDNN_THING '1", "cudnn.h:"),
        ("#define CUDNN_THING 1\0 2", "cudnn.h:"),
        ("int cudnnThing(int xDesc, int x_desc);", "cudnnThing"),
        ("int cudnnThing(int count, ...);", "cudnnThing"),
        ("int cudnn2Things(void);", "cudnn2Things"),
        ("int cudnnGetversion(void); int cudnn_getversion(void);", "cudnn_getversion"),
        ("typedef enum { CUDNN_THING_A, CUDNN_THING_B } cudnn_t;", "cudnn_t"),
        ("typedef enum { CUDNN_THING_A, CUDNN_THING_B } DataType;", "cudnnDataType_t"),
        ("typedef enum { CUDNN_THING_A, CUDNN_THING_ } cudnnThing_t;", "CUDNN_THING_"),
        ("typedef enum { CUDNN_THING_A, CUDNN_THING__B_ } cudnnThing_t;", "CUDNN_THING__B_"),
        ("typedef struct { int _a; } cudnnThing_t;", "cudnnThing_t"),
        ("#define CUDNN_1X 1", "CUDNN_1X"),
    ],
)
def test_a_declaration_that_would_be_lost_or_give_invalid_code_is_named(declaration, message, verdict, headers):
    append(headers / "cudnn.h", declaration)
    status, printed = verdict()
    assert status == 2
    assert message in printed


def test_two_enumerators_of_one_python_name_are_named(verdict, headers):
    add_member(headers, "cudnnDataType_t", "CUDNN_FLOAT = 99")
    assert "CUDNN_DATA_FLOAT and CUDNN_FLOAT" in verdict()[1]


@pytest.mark.parametrize("body", ["(1 << -1)", "(1 << 99999999999)", "1e999"])
def test_a_macro_that_is_no_number_is_no_constant(body, verdict, headers, tmp_path):
    append(headers / "cudnn.h", f"#define CUDNN_THING {body}")
    assert verdict()[0] == 0
    assert "THING" not in (tmp_path / "out/constants.py").read_text()


def test_random_damage(verdict, headers):
    whole = {path: path.read_bytes() for path in sorted(headers.iterdir())}
    by_size = [path for path, text in whole.items() for _ in range(1 + text.count(b";") // 40)]

    def trial(rng):
        path = rng.choice(by_size)
        text, what = damage(whole[path], rng)
        path.unlink()
        if text is not None:
            path.write_bytes(text)
        try:
            return verdict()[0]
        except Exception as error:
            error.add_note(f"{path.name}: {what}")
            raise
        finally:
            path.write_bytes(whole[path])

    assert set(drawn(trial, 14, copies=1)) == {0, 2}
