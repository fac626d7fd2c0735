import copy
import gc
import threading

import numpy as np
import pytest

from cudnn_cy import bindings as b

HALF, FLOAT = b.DataType.HALF, b.DataType.FLOAT
NAN = b.NanPropagation.PROPAGATE_NAN


def tensor(*dims):
    made = b.TensorDescriptor()
    made.set_nd_ex(b.TensorFormat.NCHW, FLOAT, dims)
    return made


def test_out_parameters_are_a_named_tuple():
    x = b.TensorDescriptor()
    x.set_4d(b.TensorFormat.NHWC, HALF, 8, 64, 56, 28)
    got = x.get_4d()
    assert got == (HALF, 8, 64, 56, 28, 64 * 56 * 28, 1, 64 * 28, 64)
    assert got.data_type is HALF
    assert x.get_size_in_bytes() == 2 * 8 * 64 * 56 * 28
    assert repr(x) == "TensorDescriptor(data_type=HALF, dim_a=(8, 64, 56, 28), stride_a=(100352, 1, 1792, 64))"


def test_lengths_are_inferred_and_checked():
    x = b.TensorDescriptor()
    b.set_tensor_nd_descriptor(x, FLOAT, np.array([2, 3, 4, 5, 6]), [360, 120, 30, 6, 1])
    assert x.get_nd() == (FLOAT, (2, 3, 4, 5, 6), (360, 120, 30, 6, 1))
    with pytest.raises(ValueError, match=r"stride_a has 3 elements, but .* 4"):
        x.set_nd(FLOAT, (2, 3, 4, 5), (20, 5, 1))
    with pytest.raises(OverflowError, match="dim_a must be between"):
        x.set_nd(FLOAT, (2**31, 3, 4, 5), (60, 20, 5, 1))
    with pytest.raises(TypeError, match="dim_a must be a sequence, not None"):
        x.set_nd(FLOAT, None, (1,))
    with pytest.raises(ValueError, match="dim_a has 40 elements, but at most 8 fit"):
        x.set_nd_ex(b.TensorFormat.NHWC, FLOAT, (1,) * 40)


def test_a_refused_setter_changes_nothing():
    x, conv = tensor(1, 2, 9, 9), b.ConvolutionDescriptor()
    conv.set_nd((0, 0), (2, 2), (1, 1), b.ConvolutionMode.CONVOLUTION, FLOAT)
    before = x.get_nd(), conv.get_nd()
    with pytest.raises(b.CudnnError):
        x.set_4d(b.TensorFormat.NCHW, FLOAT, 2, 5, 2**15, 2**15)  # the first stride does not fit an int
    with pytest.raises(b.BadParamError):
        conv.set_nd((0, 0), (1, 0), (1, 1), b.ConvolutionMode.CONVOLUTION, FLOAT)
    assert (x.get_nd(), conv.get_nd()) == before


def test_convolution_and_pooling_shapes():
    conv, w, pool = b.ConvolutionDescriptor(), b.FilterDescriptor(), b.PoolingDescriptor()
    conv.set_nd((1, 0, 2), (2, 1, 1), (1, 1, 2), b.ConvolutionMode.CROSS_CORRELATION, FLOAT)
    w.set_nd(FLOAT, b.TensorFormat.NCHW, (5, 3, 3, 3, 3))
    pool.set_nd(b.PoolingMode.MAX, NAN, (2, 2, 3), (0, 0, 1), (2, 2, 3))
    assert conv.get_nd()[:3] == ((1, 0, 2), (2, 1, 1), (1, 1, 2))
    assert conv.get_nd_forward_output_dim(tensor(2, 3, 9, 8, 7), w) == (2, 5, 5, 6, 7)
    assert pool.get_nd().window_dim_a == (2, 2, 3)
    assert pool.get_nd_forward_output_dim(tensor(2, 3, 8, 8, 7)) == (2, 3, 4, 4, 3)


def test_an_array_shorter_than_its_length_by_rule():
    transform = b.TensorTransformDescriptor()
    transform.set(b.TensorFormat.NHWC, (0, 0, 1, 2), (0, 0, 3, 4), (1, 1), b.FoldingDirection.FOLD)
    assert transform.get(4)[1:4] == ((0, 0, 1, 2), (0, 0, 3, 4), (1, 1))
    with pytest.raises(ValueError, match="fold_a has 1 elements"):
        transform.set(b.TensorFormat.NHWC, (0,) * 4, (0,) * 4, (1,), b.FoldingDirection.FOLD)


@pytest.mark.parametrize("data_type", [HALF, FLOAT, b.DataType.DOUBLE])
def test_arrays_of_any_length_and_typed_fill_values_come_back(data_type):
    lengths = tuple(1 + i % 7 for i in range(500))
    data = b.RNNDataDescriptor()
    data.set(data_type, b.RNNDataLayout.SEQ_MAJOR_UNPACKED, 7, 3, lengths, -2.5)
    assert data.get() == (data_type, b.RNNDataLayout.SEQ_MAJOR_UNPACKED, 7, 3, lengths, -2.5)
    axes = tuple(b.SeqDataAxis)
    sequence = b.SeqDataDescriptor()
    sequence.set(data_type, (7, 250, 2, 3), axes, lengths)
    assert sequence.get()[1:4] == ((7, 250, 2, 3), axes, lengths)


def test_closing():
    with tensor(1, 2, 3, 4) as x:
        assert x.ptr != 0
    assert (x.closed, x.ptr, repr(x)) == (True, 0, "<TensorDescriptor, closed>")
    x.close()
    b.destroy_tensor_descriptor(x)
    with pytest.raises(ValueError, match="closed"):
        x.get_nd()
    with pytest.raises(TypeError, match="takes a FilterDescriptor"):
        b.destroy_filter_descriptor(b.create_tensor_descriptor())
    with pytest.raises(TypeError, match="copied"):
        copy.copy(tensor(1, 2, 3, 4))


def test_a_borrowed_descriptor_is_never_destroyed():
    owner = tensor(1, 2, 3, 4)
    borrowed = b.TensorDescriptor.from_ptr(owner.ptr)
    assert borrowed.get_nd().dim_a == (1, 2, 3, 4)
    borrowed.close()
    others = [tensor(5, 6, 7, 8) for _ in range(20)]
    assert owner.ptr not in [other.ptr for other in others]
    assert owner.get_nd().dim_a == (1, 2, 3, 4)
    with pytest.raises(ValueError, match="null"):
        b.TensorDescriptor.from_ptr(0)


def test_every_new_descriptor_has_a_repr():
    classes = [cls for cls in b.Descriptor.__subclasses__() if cls not in (b.Handle, b.BackendDescriptor)]
    assert len(classes) == 19
    for cls in classes:
        assert cls.__name__ in repr(cls(b.FusedOps(0)) if "FusedOps" in cls.__name__ else cls())


def test_a_descriptor_outlives_close_while_another_points_to_it():
    dropout, attention = b.DropoutDescriptor(), b.AttnDescriptor()
    address = dropout.ptr
    attention.set(0, 2, 1.0, FLOAT, FLOAT, b.MathType.DEFAULT_MATH, dropout, None, 8, 8, 8, 4, 4, 4, 8, 5, 5, 2, 1)
    dropout.close()
    gc.collect()
    assert address not in [other.ptr for other in [b.DropoutDescriptor() for _ in range(50)]]
    got = attention.get()
    assert (got.attn_dropout_desc.ptr, got.post_dropout_desc, got.n_heads) == (address, None, 2)


def test_closing_while_other_threads_call():
    shared, seen, stop = [tensor(1, 2, 3, 4)], set(), threading.Event()

    def read():
        while not stop.is_set():
            try:
                seen.add(shared[0].get_nd().dim_a)
            except ValueError:
                seen.add("closed")

    threads = [threading.Thread(target=read) for _ in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(300):
        shared[0].close()
        shared[0] = tensor(1, 2, 3, 4)
    stop.set()
    for thread in threads:
        thread.join()
    assert seen
    assert seen <= {(1, 2, 3, 4), "closed"}


def test_fused_parameter_packs_are_typed_by_label():
    kind, label = b.FusedOps.SCALE_BIAS_ACTIVATION_CONV_BNSTATS, b.FusedOpsConstParamLabel
    constants = b.FusedOpsConstParamPack(kind)
    assert b.get_fused_ops_const_param_pack_attribute(constants, label.XDESC) is None
    b.set_fused_ops_const_param_pack_attribute(constants, label.XDESC, tensor(1, 2, 3, 4))
    b.set_fused_ops_const_param_pack_attribute(constants, label.BN_MODE, b.BatchNormMode.SPATIAL)
    assert b.get_fused_ops_const_param_pack_attribute(constants, label.XDESC).get_nd().dim_a == (1, 2, 3, 4)
    assert b.get_fused_ops_const_param_pack_attribute(constants, label.BN_MODE) is b.BatchNormMode.SPATIAL
    with pytest.raises(TypeError, match="FilterDescriptor"):
        b.set_fused_ops_const_param_pack_attribute(constants, label.WDESC, tensor(1, 2, 3, 4))

    variants, label = (
        b.FusedOpsVariantParamPack(b.FusedOps.BN_FINALIZE_STATISTICS_TRAINING),
        b.FusedOpsVariantParamLabel,
    )
    for name, value in [
        ("PTR_YSUM", 4096),
        ("SCALAR_DOUBLE_BN_EPSILON", 0.25),
        ("SCALAR_INT64_T_BN_ACCUMULATION_COUNT", 7),
    ]:
        b.set_fused_ops_variant_param_pack_attribute(variants, label[name], value)
        assert b.get_fused_ops_variant_param_pack_attribute(variants, label[name]) == value
