"""A Python float as alpha reaches the engine in the precision that it reads."""

import numpy as np
import pytest
from support import reference

import cudnn_cy as dnn
from cudnn_cy import bindings as b

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "name", "limit"), [("float16", "HALF", 2e-2), ("float64", "DOUBLE", 1e-12)])
def test_alpha_of_a_lone_convolution(dtype, name, limit):
    rng, handle = np.random.default_rng(0), b.Handle()
    x, w = rng.standard_normal((2, 8, 5, 5)).astype(dtype), rng.standard_normal((8, 8, 1, 1)).astype(dtype)
    arrays = [dnn.asarray(x), dnn.asarray(w), dnn.empty(x.shape, dtype)]
    tensors = {
        key: b.backend.Tensor(
            data_type=b.DataType[name], dimensions=a.shape, strides=a.strides, unique_id=uid, byte_alignment=16
        ).finalize()
        for uid, (key, a) in enumerate(zip("xwy", arrays, strict=True))
    }
    convolution = b.backend.Convolution(
        comp_type=b.DataType.DOUBLE if name == "DOUBLE" else b.DataType.FLOAT,
        conv_mode=b.ConvolutionMode.CROSS_CORRELATION,
        spatial_dims=2,
        dilations=(1, 1),
        filter_strides=(1, 1),
        pre_paddings=(0, 0),
        post_paddings=(0, 0),
    ).finalize()
    operation = b.backend.OperationConvolutionForward(**tensors, conv_desc=convolution, alpha=0.3, beta=0.0).finalize()
    graph = b.backend.OperationGraph(ops=[operation], handle=handle).finalize()
    config = b.backend.EngineHeuristics(operation_graph=graph, mode=b.BackendHeurMode.A).finalize().results[0]
    plan = b.backend.ExecutionPlan(engine_config=config, handle=handle).finalize()
    workspace = dnn.empty(plan.workspace_size, "uint8")
    pack = b.backend.VariantPack(unique_ids=range(3), data_pointers=arrays, workspace=workspace).finalize()
    b.backend_execute(handle, plan, pack)
    np.testing.assert_allclose(arrays[2].numpy(), 0.3 * reference.conv(x, w), rtol=0, atol=limit)
