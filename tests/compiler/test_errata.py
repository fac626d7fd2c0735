import numpy as np
import pytest
from support import reference
from support.calls.random_calls import FAMILIES, random_call
from support.project import ROOT
from support.running import check, execute, normal, plan

import cudnn_cy as dnn
from cudnn_cy import bindings as b
from cudnn_cy._compiler import errata
from cudnn_cy._compiler.target import Target

RNG = np.random.default_rng(0)
X, W = normal(RNG, (4, 16, 12, 12), "float16"), normal(RNG, (16, 16, 3, 3), "float16")
RELEASE = f"9.{b.get_version() // 100 % 100}"


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    yield
    for erratum in list(errata.added):
        dnn.errata.remove(erratum)


def engine_of_the_convolution():
    return plan(dnn.conv2d, X, W).steps[0].engine


@pytest.mark.planning
@pytest.mark.parametrize(
    ("conditions", "applies"),
    [
        ({}, True),
        ({"cudnn": RELEASE, "gpus": ["8.6", "9.0"], "dtypes": "float16", "elements": "9216"}, True),
        ({"cudnn": f"9.0..{RELEASE}", "gpus": "h100", "shapes": ["*, 16, 10.., ..12", "*, *, 3, 3"]}, True),
        ({"cudnn": f"{RELEASE}.0..", "gpus": "9"}, True),
        ({"cudnn": "..9.7"}, False),
        ({"cudnn": f"{RELEASE}.99.."}, False),
        ({"gpus": ["8", "9.1", "10", "A100"]}, False),
        ({"dtypes": ["bfloat16", np.float32]}, False),
        ({"shapes": "*, *, *"}, False),
        ({"shapes": ["*, *, *, *", "*, *, 1, 1"]}, False),
        ({"shapes": ["*, *, *, *", "*, *, *, *", "*, *, 10, 10"]}, True),
        ({"shapes": ["*, *, *, *", "*, *, *, *", "*, *, 12, 12"]}, False),
        ({"shapes": ["*, *, *, *"] * 4}, False),
        ({"elements": "9217.."}, False),
        ({"unless": "relu"}, True),
        ({"unless": "conv"}, False),
        ({"beside": ["add", "relu"]}, False),
    ],
)
def test_an_engine_is_avoided_where_the_conditions_hold(conditions, applies):
    usual = engine_of_the_convolution()
    erratum = dnn.errata.add("it is wrong", "conv", engines=usual, **conditions)
    assert dnn.errata.entries()[-1] == erratum
    assert (engine_of_the_convolution() != usual) == applies
    assert (f"engine {usual} is avoided: it is wrong" in plan(dnn.conv2d, X, W).explain()) == applies
    dnn.errata.remove(erratum)
    assert engine_of_the_convolution() == usual


@pytest.mark.planning
def test_an_erratum_that_changes_nothing_is_not_mentioned():
    dnn.errata.add("it is wrong", "conv", engines=9999)
    assert "it is wrong" not in plan(dnn.conv2d, X, W).explain()


@pytest.mark.planning
def test_without_any_engine_the_error_gives_the_reason():
    dnn.errata.add("all are wrong", "conv")
    with pytest.raises(dnn.NotSupportedError, match="all are wrong"):
        engine_of_the_convolution()


@pytest.mark.planning
def test_an_engine_that_is_asked_for_is_used():
    usual = engine_of_the_convolution()
    dnn.errata.add("it is wrong", "conv", engines=usual)
    assert plan(dnn.fuse(dnn.conv2d, engine=usual), X, W).steps[0].engine == usual
    of_another_direction = dnn.fuse(dnn.conv2d, engine=b.ConvolutionBwdDataAlgo.ALGO_1)
    assert plan(of_another_direction, X, W).steps[0].engine != usual


@pytest.mark.gpu
def test_a_function_that_has_run_takes_another_route():
    def block(x, w):
        return dnn.softmax(dnn.relu(dnn.conv2d(x, w)) / 8, 1)

    fused, arrays = dnn.fuse(block, autotune=True), (X.on_gpu(), W.on_gpu())
    fused(*arrays)
    before = {(step.operations[0], step.engine) for step in fused.compile(*arrays).steps if step.kind != "generic"}
    for operation, engine in before:
        dnn.errata.add("it is wrong", operation, engines=engine)
    assert before.isdisjoint((step.operations[0], step.engine) for step in fused.compile(*arrays).steps)
    powers = np.exp(np.maximum(reference.conv(X.values, W.values), 0) / 8)
    check(execute(fused, X, W), powers / powers.sum(1, keepdims=True), "float16", tolerance=5e-3)

    dnn.errata.add("all are wrong", "conv")
    with pytest.raises(dnn.NotSupportedError, match="all are wrong"):
        fused(*arrays)


@pytest.mark.planning
@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_can_be_named(family):
    for seed in range(4):
        call, arrays, _ = random_call(family, seed)
        steps = plan(lambda *xs, call=call: dnn.vjp(lambda *xs: call(dnn, *xs), *xs)[1](1.0), *arrays).steps
        named = {name for step in steps if step.kind != "generic" for name in step.operations}
        assert named - {"copy", "fill"} <= errata.OPERATIONS


def test_the_packages_own_are_for_some_releases_and_gpus_only():
    hopper, blackwell = Target("H100", (9, 0), None), Target("RTX 5090", (12, 0), None)
    (cublas,) = [erratum for erratum in dnn.errata.entries() if 58 in erratum.engines]
    assert (errata.concerns(cublas, hopper), errata.concerns(cublas, blackwell)) == (False, True)


@pytest.mark.planning
def test_a_file_of_the_first_format(monkeypatch):
    monkeypatch.setenv("CUDNN_CY_ERRATA", str(ROOT / "tests/data/errata-1.toml"))
    assert dnn.errata.entries()[-1] == dnn.errata.Erratum(
        "a sample",
        ["conv", "matmul"],
        beside=["add"],
        unless=["relu"],
        engines=[3, "cudnnOpTensor"],
        cudnn="9.2..9.4.1",
        gpus=["8.6", "A100"],
        dtypes=["float16"],
        shapes=["*, 3, 100..200, *"],
        elements="1000..",
    )
    assert dnn.errata.entries()[-2].reason == "a sample of the fewest fields"


@pytest.mark.planning
def test_a_matmul_has_cudnn_to_fall_back_on():
    x = normal(RNG, (64, 64), "float16")
    assert plan(dnn.matmul, x, x).steps[0].engine == "cublasLtMatmul"
    dnn.errata.add("it is wrong", "matmul", engines="cublasLtMatmul")
    planned = plan(dnn.matmul, x, x)
    assert (planned.steps[0].kind, "it is wrong" in planned.explain()) == ("backend", True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("format = 2", "its format is 2"),
        ("[[erratum]\n", "line 1"),
        ("[[errata]]", r"\[\[erratum\]\] tables"),
        ('[[erratum]]\nreason = "x"\noperations = "conv"\nengine = 3', "erratum 1: .*'engine'"),
    ],
)
def test_a_file_that_cannot_be_used_is_not_ignored(content, message, tmp_path, monkeypatch):
    if content is not None:
        (tmp_path / "errata.toml").write_text(content)
    monkeypatch.setenv("CUDNN_CY_ERRATA", str(tmp_path / "errata.toml"))
    with pytest.raises(ValueError, match=f"CUDNN_CY_ERRATA names .*errata.toml.*{message}"):
        dnn.errata.entries()


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"operations": "conv2d"}, ValueError, "Did you mean 'conv'"),
        ({"operations": []}, ValueError, "at least one operation"),
        ({"engines": "5"}, ValueError, "neither an engine's index"),
        ({"engines": "cudnnSoftmaxFoward"}, ValueError, "neither an engine's index"),
        ({"gpus": "sm_90"}, ValueError, "as '9.0'"),
        ({"engines": True}, TypeError, "strings or ints"),
        ({"cudnn": 9.1}, TypeError, "cudnn must be a string"),
        ({"cudnn": "91900"}, ValueError, "releases of cuDNN 9"),
        ({"cudnn": ">=9.8"}, ValueError, "a range such as"),
        ({"cudnn": "9.14..9.8"}, ValueError, "is empty"),
        ({"shapes": [(1, 2)]}, TypeError, "shapes must be strings"),
        ({"shapes": "1, x"}, ValueError, "shapes takes"),
        ({"dtypes": "half-ish"}, TypeError, "half-ish"),
    ],
)
def test_an_erratum_that_could_never_apply_is_refused(fields, error, message):
    with pytest.raises(error, match=message):
        dnn.errata.add(**{"reason": "it is wrong", "operations": "conv"} | fields)
    assert not errata.added
