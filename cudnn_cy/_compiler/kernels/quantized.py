"""The product of a few rows with quantized weights. Reading the weights bounds it, so it needs no tensor cores."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from cudnn_cy._compiler.kernels import handwritten
from cudnn_cy._compiler.kernels.calls import Job, KernelCall, text_of
from cudnn_cy._compiler.kernels.schedules import power_of_two
from cudnn_cy._compiler.kernels.statements import TYPES
from cudnn_cy._compiler.places import Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import quantized
from cudnn_cy._ir.graph import Node

MOST_ROWS = 16  # beyond these, the multiplications take longer than the tensor cores would
RUN = 16  # weights that a thread loads at once; they share a scale
TILE_ROWS, TILE_COLUMNS = 8, 4  # the results of a block
MOST_THREADS = 128


def takes(node: Node) -> bool:
    x, (rows, depth) = node.inputs[0], node.inputs[0].shape
    is_aligned = depth % RUN == node.params["block"][1] % RUN == 0
    return rows <= MOST_ROWS and is_aligned and x.dtype != "float64" and max(depth, node.output.size) < 2**30


def product(node: Node, operands: Sequence[Place], result: Place) -> KernelCall:
    """The places are dense, aligned and row-major."""
    (x, weight, scales), (rows, columns), depth = operands, result.shape, operands[0].shape[1]
    tile = min(power_of_two(rows), TILE_ROWS)
    items = 2 if tile <= 2 else 1
    threads = max(min(1 << max(depth // (RUN * items), 1).bit_length() - 1, MOST_THREADS), 32)
    settings = {"RUN": RUN, "ROWS": tile, "COLUMNS": TILE_COLUMNS, "ITEMS": items}
    settings |= {
        "BITS": 4 if weight.dtype == quantized.PACKED else 8,
        "IS_FLOAT": int(dtypes.is_floating(weight.dtype)),
    }
    types = {"Factor": x, "Weight": weight, "Scale": scales, "Result": result}
    body = handwritten.defined(settings) + handwritten.aliased({name: TYPES[x.dtype] for name, x in types.items()})
    numbers = struct.pack(
        "6I", rows, columns, depth // RUN, node.params["block"][0], node.params["block"][1] // RUN, scales.shape[1]
    )
    job = Job([*operands, result], numbers, -(-rows // tile) * -(-columns // TILE_COLUMNS))
    fields = "unsigned rows, columns, runs, block_columns, block_runs, scales;"
    return handwritten.call(node, "rows", body + text_of("quantized.cuh"), job, threads, [result], fields)
