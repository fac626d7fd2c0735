"""Convolution + bias + ReLU in half precision, as one cuDNN execution plan on tensor cores, through the bindings.

Without a GPU it stops after planning, and shows the engine that cuDNN would choose on an H100.
"""

from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudnn_cy import NoDeviceError, asarray, empty
from cudnn_cy import bindings as b

# cuDNN lists dimensions as (N, C, H, W) in every layout; the strides say that the channels are innermost.
X_SHAPE, W_SHAPE, BIAS_SHAPE, Y_SHAPE = (4, 64, 28, 28), (128, 64, 3, 3), (1, 128, 1, 1), (4, 128, 28, 28)
X, W, BIAS, Y, CONVOLVED, BIASED = range(1, 7)  # the ids by which a variant pack gives each tensor its memory


def tensor(unique_id: int, shape: Sequence[int], virtual: bool = False) -> b.backend.Tensor:
    """A channels-last tensor. A virtual one joins two operations, and never reaches memory."""
    _, c, h, w = shape
    return b.backend.Tensor(
        data_type=b.DataType.FLOAT if virtual else b.DataType.HALF,
        dimensions=shape,
        strides=(h * w * c, 1, w * c, c),
        unique_id=unique_id,
        byte_alignment=16,
        is_virtual=virtual,
    ).finalize()


def operation_graph(handle: b.Handle | None) -> b.backend.OperationGraph:
    x, w, bias, y = tensor(X, X_SHAPE), tensor(W, W_SHAPE), tensor(BIAS, BIAS_SHAPE), tensor(Y, Y_SHAPE)
    convolved, biased = tensor(CONVOLVED, Y_SHAPE, virtual=True), tensor(BIASED, Y_SHAPE, virtual=True)
    conv = b.backend.Convolution(
        comp_type=b.DataType.FLOAT,
        conv_mode=b.ConvolutionMode.CROSS_CORRELATION,
        spatial_dims=2,
        pre_paddings=(1, 1),
        post_paddings=(1, 1),
        dilations=(1, 1),
        filter_strides=(1, 1),
    ).finalize()
    add = b.backend.Pointwise(mode=b.PointwiseMode.ADD, math_prec=b.DataType.FLOAT).finalize()
    relu = b.backend.Pointwise(mode=b.PointwiseMode.RELU_FWD, math_prec=b.DataType.FLOAT).finalize()
    operations = [
        b.backend.OperationConvolutionForward(x=x, w=w, y=convolved, conv_desc=conv, alpha=1.0, beta=0.0).finalize(),
        b.backend.OperationPointwise(pw_descriptor=add, xdesc=convolved, bdesc=bias, ydesc=biased).finalize(),
        b.backend.OperationPointwise(pw_descriptor=relu, xdesc=biased, ydesc=y).finalize(),
    ]
    return b.backend.OperationGraph(ops=operations, handle=handle).finalize()


def plan_on_tensor_cores(handle: b.Handle | None, device: b.backend.DeviceProperties | None) -> b.backend.ExecutionPlan:
    """The heuristic's best engine that uses tensor cores and accepts the graph."""
    graph = operation_graph(handle)
    heuristics = b.backend.EngineHeuristics(operation_graph=graph, mode=b.BackendHeurMode.A, deviceprop=device)
    for config in heuristics.finalize().results:
        engine = config.engine
        if b.BackendNumericalNote.TENSOR_CORE not in engine.numerical_note:
            continue
        try:
            plan = b.backend.ExecutionPlan(engine_config=config, handle=handle, deviceprop=device).finalize()
        except b.NotSupportedError:
            continue
        notes = ", ".join(note.name for note in engine.numerical_note)
        print(f"conv + bias + ReLU is one plan: engine {engine.global_index} ({notes})")
        return plan
    raise SystemExit("No tensor core engine runs this graph.")


def channels_last(array: NDArray[Any]) -> NDArray[np.float16]:
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1), np.float16).transpose(0, 3, 1, 2)


def in_float64(x: NDArray[Any], w: NDArray[Any], bias: NDArray[Any]) -> NDArray[np.float64]:
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], axis=(2, 3))
    convolved = np.einsum("nchwrs,kcrs->nkhw", windows, w.astype(np.float64), optimize=True)
    return np.asarray(np.maximum(convolved + bias, 0))


def run(handle: b.Handle) -> None:
    plan = plan_on_tensor_cores(handle, None)
    generator = np.random.default_rng(0)
    inputs = [channels_last(generator.standard_normal(shape)) for shape in (X_SHAPE, W_SHAPE, BIAS_SHAPE)]
    y = asarray(channels_last(np.full(Y_SHAPE, np.nan)))
    pack = b.backend.VariantPack(
        unique_ids=(X, W, BIAS, Y),
        data_pointers=(*map(asarray, inputs), y),
        workspace=empty((plan.workspace_size,), "uint8"),
    ).finalize()
    b.backend_execute(handle, plan, pack)

    expected = in_float64(*inputs)
    error = np.abs(y.numpy() - expected).max() / expected.max()
    if not error < 1e-3:
        raise SystemExit(f"The result is wrong: relative error {error:.1e}.")
    print(f"The result agrees with float64: relative error {error:.1e}.")


def main() -> None:
    major, minor, patch = b.get_version() // 10000, b.get_version() // 100 % 100, b.get_version() % 100
    print(f"cuDNN {major}.{minor}.{patch}")
    try:
        handle = b.Handle()
    except NoDeviceError:
        print("There is no GPU here, so nothing will run. Planning for an H100 instead.")
        h100 = resources.files("cudnn_cy").joinpath("_compiler/targets/h100.json").read_text()
        plan_on_tensor_cores(None, b.backend.DeviceProperties(json_representation=h100).finalize())
    else:
        run(handle)


if __name__ == "__main__":
    main()
