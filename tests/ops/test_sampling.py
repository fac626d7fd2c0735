"""Padding, resizing and sampling on grids, against PyTorch in float64."""

import math

import numpy as np
import pytest
from support.peers.namesakes import agree
from support.running import FLOATS, array, execute, interpret, normal

import cudnn_cy as dnn


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("shape", "amounts", "dtype"),
    [((2, 5), (4, 0), "bfloat16"), ((2, 3, 5, 6), (2, -1, -2, 1), "float32"), ((1, 2, 3, 4, 3), (1, 2) * 3, "float64")],
)
def test_pad(run, rng, mode, shape, amounts, dtype):
    value = -1.5 if mode == "constant" else None
    agree(run, lambda f, x: f.pad(x, amounts, mode, value), normal(rng, shape, dtype, "channels_last"))


@pytest.mark.parametrize(
    ("shape", "dtype", "keywords"),
    [
        ((2, 3, 4, 5), "float16", {"scale_factor": 2}),
        ((2, 3, 8, 9), "bfloat16", {"size": (4, 3)}),
        ((2, 3, 7, 5), "float32", {"scale_factor": (1.7, 0.7)}),
        ((2, 700, 7), "float32", {"size": 10, "mode": "nearest-exact"}),
        ((1, 2, 3, 4, 5), "float64", {"size": (4, 9, 2)}),
        ((2, 3, 4, 5), "float16", {"scale_factor": 2, "mode": "bilinear"}),
        ((2, 3, 7, 5), "float32", {"scale_factor": (1.7, 0.7), "mode": "bilinear"}),
        ((2, 3, 7, 5), "float64", {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}),
        ((2, 1030, 3, 5), "float32", {"size": (1, 8), "mode": "bilinear", "align_corners": True}),
        ((2, 3, 1, 5), "float32", {"size": (3, 8), "mode": "bilinear"}),
        ((0, 3, 4, 5), "float32", {"size": (3, 8), "mode": "bilinear"}),
        ((2, 3, 17, 5), "float64", {"size": (5, 8), "mode": "bilinear", "antialias": True}),
        ((2, 3, 17, 5), "float64", {"size": (5, 8), "mode": "bicubic", "antialias": True}),
        ((2, 3, 17, 5), "float64", {"size": (5, 8), "mode": "bicubic", "antialias": True, "align_corners": True}),
        ((2, 3, 7, 5), "float32", {"size": (5, 8), "mode": "bicubic"}),
        ((2, 3, 7), "bfloat16", {"size": 12, "mode": "linear", "align_corners": True}),
        ((1, 2, 3, 4, 5), "float64", {"size": (4, 9, 2), "mode": "trilinear"}),
        ((2, 3, 7, 5), "float64", {"size": (3, 2), "mode": "area"}),
    ],
)
def test_interpolate(run, rng, shape, dtype, keywords):
    agree(run, lambda f, x: f.interpolate(x, **keywords), normal(rng, shape, dtype, "channels_last"))


def test_lanczos(rng):
    if not hasattr(pytest.importorskip("torch")._C._nn, "_upsample_lanczos2d_aa"):
        pytest.skip("needs a PyTorch that has this mode")
    agree(interpret, lambda f, x: f.interpolate(x, (5, 8), mode="lanczos", antialias=True), normal(rng, (2, 3, 17, 5)))


def test_filtering_bytes_is_refused():
    with pytest.raises(dnn.NotSupportedError, match="uint8"):
        dnn.interpolate(dnn.Graph().input("x", (1, 2, 3, 4), "uint8"), 2, mode="bilinear")


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_nearest_copies_exactly(run, rng, dtype):
    x = rng.integers(0, 256, (1, 2, 5, 300)).astype(float)
    if dtype == "float32":
        x[0, 0, 1, 2], x[0, 1, 3, 3] = -math.inf, math.nan
    agree(run, lambda f, x: f.interpolate(x, (7, 431)), array(x, dtype), gradients=False, slack=0)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("size", "dtype"), [((2, 3, 4, 5), "float32"), ((3, 1, 1, 4), "float16"), ((2, 1, 3, 4, 2), "float64")]
)
@pytest.mark.filterwarnings("ignore:Since version")
def test_affine_grid(run, rng, size, dtype, align_corners):
    theta = normal(rng, (size[0], len(size) - 2, len(size) - 1), dtype)
    agree(run, lambda f, theta: f.affine_grid(theta, size, align_corners), theta)


def sampled(run, rng, shape, dtype, *arguments):
    grid = normal(rng, (shape[0], *[3, 2, 2][: len(shape) - 2], len(shape) - 2), dtype, scale=1.2)
    x = normal(rng, shape, dtype, "channels_last")
    agree(run, lambda f, x, grid: f.grid_sample(x, grid, *arguments), x, grid, slack=2)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "dtype"), [("bilinear", "float32"), ("nearest", "float64")])
def test_grid_sample(run, rng, mode, dtype, padding_mode, align_corners):
    sampled(run, rng, (2, 3, 5, 6), dtype, mode, padding_mode, align_corners)


@pytest.mark.parametrize(
    ("shape", "dtype", "arguments"),
    [
        *(((2, 3, 5, 6), dtype, ("bilinear", "zeros", True)) for dtype in FLOATS),
        ((2, 3, 1, 6), "float64", ("bilinear", "zeros", False)),
        ((2, 3, 4, 1), "float64", ("bilinear", "reflection", True)),
        ((0, 3, 4, 2), "float32", ("bilinear", "zeros", False)),
        ((70000, 1, 2, 2), "float64", ("bilinear", "zeros", True)),
        ((2, 3, 5, 6), "float64", ("bicubic", "reflection", False)),
        ((2, 3, 4, 5, 3), "float64", ("bilinear", "zeros", False)),
    ],
)
def test_grid_sample_of_other_shapes(run, rng, shape, dtype, arguments):
    sampled(run, rng, shape, dtype, *arguments)


def test_nearest_rounds_halves_to_even(run, rng):
    grid = array(np.stack(np.meshgrid(*[np.arange(-10, 11) / 8] * 2), -1)[None], "float32")
    x = normal(rng, (1, 1, 5, 5), "float32")
    agree(run, lambda f, x, grid: f.grid_sample(x, grid, "nearest", align_corners=True), x, grid, gradients=False)


@pytest.mark.gpu
def test_deterministic_gradient(rng):
    with dnn.options(deterministic=True):
        sampled(execute, rng, (2, 3, 5, 6), "float32", "bilinear", "zeros", True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dnn.pad(x, (1, 2, 3)), "two entries"),
        (lambda x: dnn.pad(x, (4, 0), "reflect"), "at most 3"),
        (lambda x: dnn.pad(x, (-3, -2)), "crops more"),
        (lambda x: dnn.pad(x.to("int8"), (1, 1), value=300), "out of the range of int8"),
        (lambda x: dnn.interpolate(x, 2, mode="lanczos"), "needs antialias=True"),
        (lambda x: dnn.interpolate(x), "either size or scale_factor"),
        (lambda x: dnn.interpolate(x, 2, align_corners=True), "align_corners"),
        (lambda x: dnn.interpolate(x, 2, mode="linear"), "3 dimensions"),
        (lambda x: dnn.grid_sample(x, x), "grid must have the shape"),
        (lambda x: dnn.affine_grid(x[0], (2, 1, 3, 3)), "theta must have the shape"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(dnn.Graph().input("x", (1, 2, 3, 4), "float32"))
