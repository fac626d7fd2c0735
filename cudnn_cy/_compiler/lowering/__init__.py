"""How each primitive reaches cuDNN, one file a family. Importing a file registers its lowerings."""

from cudnn_cy._compiler.lowering import (
    attention,
    convolution,
    ctc,
    matmul,
    normalization,
    pointwise,
    pooling,
    random,
    recurrent,
    reduction,
    response_norm,
    sampling,
    softmax,
    views,
)

__all__ = [
    "attention",
    "convolution",
    "ctc",
    "matmul",
    "normalization",
    "pointwise",
    "pooling",
    "random",
    "recurrent",
    "reduction",
    "response_norm",
    "sampling",
    "softmax",
    "views",
]
