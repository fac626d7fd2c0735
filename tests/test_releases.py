"""One build on other releases of cuDNN. `make test-libraries test-headers` runs these, and the rest, on older ones."""

import os
import subprocess
import sys

import pytest
from support.graphs import workload
from support.project import ROOT, run_python
from support.running import plan

import cudnn_cy as dnn
from cudnn_cy import bindings as b
from cudnn_cy._compiler import versions
from cudnn_cy._compiler.cudnn import descriptions, engines
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import loader

PROGRAMS = workload.programs()
ON_CUDNN = [function for function in PROGRAMS if function not in (workload.dense, workload.norm)]


@pytest.mark.parametrize("call", ["describe_gpu()", "fuse(dnn.relu).compile(dnn.Spec((8,), 'float32'), target='h100')"])
def test_describing_a_gpu_names_the_version_it_needs(call):
    if min(b.get_version(), b.VERSION) >= 90800:
        pytest.skip("needs a library or bindings older than cuDNN 9.8")
    message = run_python(f"""
        import cudnn_cy as dnn
        try:
            dnn.{call}
        except dnn.NotSupportedError as error:
            print(error)
    """)
    assert "needs cuDNN 9.8 or later" in message
    if b.get_version() < 90800:
        assert f"{loader.load().version_text} is loaded ({loader.load().path})" in message
    else:
        assert f"generated from 9.{b.MINOR}." in message


@pytest.mark.parametrize("function", ON_CUDNN, ids=lambda function: function.__name__)
def test_the_graphs_that_the_compiler_prefers_are_valid(function, monkeypatch):
    """Before 9.8 no engine can be asked without a GPU. But every release checks a graph, so that much is tested."""
    graphs = []

    def search(choice, modes):
        graphs.append(descriptions.build(choice.graph))
        yield engines.Candidate(None, 0, False)

    monkeypatch.setattr(engines.Choice, "_search", search)
    nowhere = Target(f"no GPU, for {function.__name__}", (9, 0), None, '{"multiProcessorCount": 1}')
    dnn.fuse(function).compile(*(x.spec() for x in PROGRAMS[function]), target=nowhere)
    assert graphs
    assert all(graph.finalized for graph in graphs)


@pytest.mark.planning
@pytest.mark.parametrize("function", ON_CUDNN, ids=lambda function: function.__name__)
def test_the_workload_is_fused(function):
    steps = plan(function, *PROGRAMS[function]).steps
    assert any(step.kind == "backend" for step in steps)
    assert len(steps) == 1 or function in (workload.training, workload.attention_gradient)


def test_a_feature_needs_the_library_and_the_bindings():
    oldest = min(b.get_version(), b.VERSION)
    assert versions.has(oldest)
    assert not versions.has(oldest + 1)
    with pytest.raises(dnn.NotSupportedError, match=r"time travel needs cuDNN 9\.99 or later, but 9\.\d+\.\d+ is"):
        versions.require(99900, "time travel")


def run_workload(path):
    command = [sys.executable, "-m", "support.graphs.workload"]
    environment = os.environ | {"CUDNN_CY_LIBRARY": path}
    return subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def other_releases():
    """The path of each other cuDNN that loads here, by its version."""
    paths = [candidate.path for candidate in loader.candidates()]
    paths += filter(None, [os.environ.get("CUDNN_CY_TEST_OTHER_LIBRARY")])
    found, unloadable = {}, []
    for path in paths:
        if os.path.samefile(path, loader.load().path):
            continue
        code = """
            from cudnn_cy._core import errors, loader
            try:
                print(loader.load().version)
            except errors.LibraryError as error:
                print(error)
        """
        answer = run_python(code, CUDNN_CY_LIBRARY=path)
        if not answer.isdecimal():
            unloadable.append(answer)
        elif int(answer) != b.get_version():
            found.setdefault(answer, path)
    return found or pytest.skip(" ".join(["no second release of cuDNN loads here.", *unloadable]))


@pytest.mark.gpu
def test_every_other_release_on_this_machine_computes_the_same(other_releases):
    for version, path in other_releases.items():
        for occasion in ("compiling", "reading the plans from the disk"):
            done = run_workload(path)
            expected = [version, *(function.__name__ for function in PROGRAMS)]
            story = f"{path}, {occasion}:\n{done.stdout}\n{done.stderr}"
            assert (done.returncode, done.stdout.splitlines()) == (0, expected), story


@pytest.mark.gpu
@pytest.mark.alone
def test_they_get_a_large_3d_convolution_right(other_releases):
    """Left to itself, cuDNN 9.14 gets the far end of this one wrong."""
    code = """
        import numpy as np
        from support import reference
        from support.running import check, fetch, normal
        import cudnn_cy as dnn

        rng = np.random.default_rng(0)
        shapes = (1, 16, 124, 1282, 1), (1, 16, 124, 1, 722), (16, 16, 1, 3, 3)
        rows, columns, w = (normal(rng, shape, "bfloat16") for shape in shapes)
        x = rows.on_gpu() + columns.on_gpu()
        expected = reference.conv(fetch(x[:, :, -1:, -6:, -6:]).values, w.values)
        check(fetch(dnn.conv3d(x, w.on_gpu())[:, :, -1:, -4:, -4:]), expected, "bfloat16")
        print("right")
    """
    for path in other_releases.values():
        assert run_python(code, ROOT / "tests", CUDNN_CY_LIBRARY=path) == "right"
