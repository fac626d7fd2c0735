"""How each primitive reaches cuDNN, one file a family. Importing a file registers its lowerings."""

from cudnn_cy._compiler.lowering import convolution, matmul, normalization, pointwise, reduction, views

__all__ = ["convolution", "matmul", "normalization", "pointwise", "reduction", "views"]
