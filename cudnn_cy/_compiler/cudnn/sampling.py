"""The gradient of bilinear sampling on cuDNN's spatial transformer, which adds in no fixed order."""

from __future__ import annotations

from cudnn_cy import bindings as b
from cudnn_cy._compiler import places
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn import fixed
from cudnn_cy._compiler.cudnn.calls import add_fixed
from cudnn_cy._compiler.cudnn.descriptions import data_type
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._ir.graph import Node
from cudnn_cy._runtime import layer_steps


def lower(lowering: Lowering, node: Node) -> None:
    x, grid, _ = node.inputs
    if grid.size >= places.INDEX_LIMIT:
        raise Refused("the sampler takes grids of fewer than 2**31 elements")
    sampled = x.shape[:2] + grid.shape[1:3]
    images = [fixed.tensor(x.dtype, shape, places.dense_strides(shape)) for shape in (x.shape, sampled)]
    transformer = b.SpatialTransformerDescriptor()
    transformer.set_nd(b.SamplerType.BILINEAR, data_type(x.dtype), sampled)
    results = {value: lowering.places[value] for value in node.outputs}
    add_fixed(
        lowering,
        node,
        results,
        function="cudnnSpatialTfSamplerBackward",
        launch=layer_steps.SampleBackward,
        operands=[*results.values(), *(lowering.dense(lowering.places[value]) for value in node.inputs)],
        descriptors=[*images, transformer],
        is_double=x.dtype == "float64",
    )
