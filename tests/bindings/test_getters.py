"""A getter for four dimensions, or for a window of two, drops no axis."""

import pytest

from cudnn_cy import bindings as b


@pytest.mark.parametrize("rank", [3, 5])
def test_another_rank_is_refused(rank):
    tensor, filters, convolution, pooling = (
        kind() for kind in (b.TensorDescriptor, b.FilterDescriptor, b.ConvolutionDescriptor, b.PoolingDescriptor)
    )
    ones = [1] * (rank - 2)
    tensor.set_nd(b.DataType.FLOAT, [2] * rank, [1] * rank)
    filters.set_nd(b.DataType.FLOAT, b.TensorFormat.NCHW, [2] * rank)
    convolution.set_nd(ones, ones, ones, b.ConvolutionMode.CONVOLUTION, b.DataType.FLOAT)
    pooling.set_nd(b.PoolingMode.MAX, b.NanPropagation.PROPAGATE_NAN, [2] * len(ones), ones, ones)
    for getter in (tensor.get_4d, filters.get_4d, convolution.get_2d, pooling.get_2d):
        with pytest.raises(ValueError, match=r"has \d dimensions, not \d"):
            getter()
