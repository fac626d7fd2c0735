"""The names that users give are text wherever they are shown, and are no part of a path."""

import html
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import cudnn_cy as dnn

NAMES = [
    'a"]; evil [label="x',
    "</text><script>alert(1)</script>",
    "&lt;b&gt; &amp; \\N \\G \\",
    "line\nbreak\r\x00\x1b[2J\u202e\ud800",
    "../../outside",
    "{0} %s ${HOME} größe 重み",
]


def shown(name):
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def graph_with(name):
    graph = dnn.Graph()
    graph.output(dnn.exp(graph.input(name, (4,), "float32")))
    return graph


@pytest.mark.planning
@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_a_name_stays_text(name):
    plan, plain = (graph_with(each).compile(target="h100") for each in (name, "x"))
    assert list(plan.inputs) == [name]
    assert plan.explain() == plain.explain().replace("reads  x", f"reads  {shown(name)}")
    assert json.loads(plan.explain("json"))["steps"][0]["inputs"] == [f"{shown(name)} float32[4]"]

    drawing, usual = (ElementTree.fromstring(each._repr_svg_().encode()) for each in (plan, plain))
    assert [element.tag for element in drawing.iter()] == [element.tag for element in usual.iter()]
    assert shown(name) in "".join(drawing.itertext())

    strings = re.compile(r'"((?:[^"\\]|\\.)*)"')
    assert strings.sub("", plan.to_dot()) == strings.sub("", plain.to_dot())
    assert html.unescape(re.sub(r"\\(.)", r"\1", strings.search(plan.to_dot())[1])) == shown(name)


def test_a_layers_name_keeps_to_its_line():
    table = dnn.Pipeline({"a\nb\x1b[2J": dnn.relu}).summary()
    assert r"a\nb\x1b[2J" in table
    assert len(table.splitlines()) == 4


@pytest.mark.gpu
def test_no_name_reaches_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDNN_CY_CACHE_DIR", str(tmp_path / "a" / "b"))
    dnn.cache.clear()
    for name in NAMES:
        y = graph_with(name).compile()(**{name: np.zeros(4, np.float32)})
        assert y.tolist() == [1] * 4
    (path,) = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert re.fullmatch(r"a/b/[0-9a-f]{64}\.entry", str(path.relative_to(tmp_path)))
    assert not any(name.encode(errors="ignore") in path.read_bytes() for name in NAMES)
