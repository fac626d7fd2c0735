import csv
import re

from support.project import ROOT

from cudnn_cy._codegen.roles import Role

# The roles that agree with each label of data/pointer-parameters.csv, a model-labelled list made without the rules.
AGREEING = {
    "scalar out": {Role.VALUE_OUT, Role.COUNT},
    "new handle out": {Role.NEW},
    "borrowed handle out": {Role.DESCRIPTOR_OUT, Role.ADDRESS_OUT},
    "string out": {Role.TEXT_OUT},
    "opaque, pass NULL": {Role.NULL},
    "host array in": {Role.ARRAY},
    "host array out": {Role.ARRAY_OUT},
    "host scale": {Role.SCALE},
    "host element": {Role.ELEMENT, Role.ELEMENT_OUT, Role.SCALE},  # cudnnSetTensor was measured to read a scale
    "device": {Role.DEVICE},
    "device typed": {Role.DEVICE},
    "device, retained": {Role.DEVICE},
    "device address out": {Role.ADDRESS_OUT},
    "struct in": {Role.STRUCT},
    "struct array out": {Role.STRUCTS_OUT},
}


def test_everything_is_parsed(bindings):
    api = bindings.api
    assert api.version == (9, 29, 0)
    assert (len(api.functions), len(api.opaques), len(api.structs)) == (243, 22, 7)
    assert sum(name.startswith("cudnn") for name in api.enums) == 73
    assert sum(function.deprecated for function in api.functions.values()) == 135
    assert api.functions["cudnnGetVersion"].result.spelling == "size_t"
    assert (len(bindings.backend.kinds), len(bindings.backend.attributes)) == (51, 385)


def test_nothing_is_left_undecided(bindings):
    assert bindings.warnings == []
    assert bindings.new_prefixes == {}


def test_roles_agree_with_the_separate_labels(bindings):
    arguments = {(w.function.name, a.name): a for w in bindings.wrappers for a in w.arguments}
    written_out = {function.name for functions in bindings.written_out.values() for function in functions}
    with (ROOT / "tests/data/pointer-parameters.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["function"] not in written_out]
    assert len(rows) > 750
    for row in rows:
        argument = arguments[row["function"], row["parameter"]]
        assert argument.role in AGREEING[row["kind"]], row
        assert argument.kept == (row["kind"] == "device, retained"), row


def test_no_comment_of_the_headers_is_in_the_project(installed_headers):
    def phrases(text):
        words = re.findall(r"[a-z]+", re.sub(r"\w*[_\d]\w*|\w+[a-z][A-Z]\w*", " ", text).lower())
        return {" ".join(words[i : i + 9]) for i in range(len(words) - 8)}

    theirs = set()
    for header in installed_headers.glob("*.h"):
        for comment in re.findall(r"/\*.*?\*/", header.read_text(), flags=re.S):
            theirs |= phrases(comment)
    assert len(theirs) > 10000
    for folder in ("generated", "templates", "generator", "docs"):
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and path.suffix not in (".so", ".pyc", ".png"):
                assert not phrases(path.read_text()) & theirs, path
