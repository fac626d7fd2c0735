"""The code in the documentation runs, and the names in it exist."""

import functools
import importlib.util
import re

import pytest
from support.project import ROOT, run_python

import cudnn_cy as dnn

# The manual of the bindings has a test of its own, which needs no GPU.
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if page.name != "bindings.md"]


def code_of(page):
    """The Python blocks of a page, each on the lines where the page has it."""
    pieces = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page.read_text())
    return "".join(piece if index % 2 else "\n" * piece.count("\n") for index, piece in enumerate(pieces))


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page).strip()], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    code = code_of(page)
    for package in re.findall(r"(?m)^(?:import|from) (\w+)", code):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    output = run_python(f"exec(compile({code!r}, {str(page)!r}, 'exec')); print('done')", cwd=tmp_path)
    assert output.endswith("done")


def test_every_public_name_has_a_docstring():
    """The site's reference is made of them."""
    members = [getattr(module, name) for module in (dnn, dnn.layers) for name in module.__all__]
    assert [member for member in members if not member.__doc__] == []


@pytest.mark.parametrize("name", ["migrating.md", "pipelines.md", "reference.md", "verifying.md"])
def test_the_names_that_a_page_mentions_exist(name):
    roots = {"dnn": dnn, "b": dnn.bindings}
    mentioned = re.findall(r"`(dnn|b)\.([\w.]+)", (ROOT / "docs" / name).read_text())
    assert mentioned
    for root, path in mentioned:
        functools.reduce(getattr, path.split("."), roots[root])


def test_the_tests_that_hold_the_guarantees_exist():
    named = re.findall(r"`([\w/]*test_\w+\.py)?(?:::)?(test_\w+)?`", (ROOT / "docs/guarantees.md").read_text())
    assert len(named) > 10
    for path, test in filter(any, named):
        source = "".join(file.read_text() for file in (ROOT / "tests").glob(path or "faults/*.py"))
        assert (f"def {test}(" if test else "def test_") in source, (path, test)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_lists_every_kind_of_operation():
    kinds = {name.removeprefix("Operation") for name in dir(dnn.bindings.backend) if name.startswith("Operation")}
    table = (ROOT / "docs/reference.md").read_text().partition("## cuDNN's kinds of operation")[2]
    assert kinds - set(re.findall(r"`(\w+)`", table)) == {"", "Graph"}
