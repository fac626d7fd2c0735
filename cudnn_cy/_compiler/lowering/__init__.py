"""How each primitive reaches cuDNN, one file a family. Importing a file registers its lowerings."""

from cudnn_cy._compiler.lowering import (
    attention,
    convolution,
    matmul,
    normalization,
    pointwise,
    reduction,
    response_norm,
    views,
)

__all__ = ["attention", "convolution", "matmul", "normalization", "pointwise", "reduction", "response_norm", "views"]
