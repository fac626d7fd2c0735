"""Calls of which cuDNN would die, or in which it would overrun an array, are refused with the argument's name."""

import json
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from support.fuzzing.recipes import Memory, made
from support.fuzzing.survival import DIRTY
from support.fuzzing.valid_calls import Style, convolution_descriptor
from support.project import ROOT, run_python

from cudnn_cy import bindings as b

STYLE, SHORT = Style(), Memory(4)
UNSET_CONVOLUTION, UNSET_TENSOR = made("ConvolutionDescriptor"), made("TensorDescriptor")
BACKWARDS = made("TensorDescriptor", ("set_tensor_nd_descriptor", b.DataType.FLOAT, [2, 8, 6, 4], [-192, 24, 4, 1]))
INFERENCE, TRAINING = b.FusedOps.BN_FINALIZE_STATISTICS_INFERENCE, b.FusedOps.BN_FINALIZE_STATISTICS_TRAINING

# The function, what replaces the arguments of its valid call, and the words after the function's name.
CASES = [
    ("softmax_forward", {"x": Memory("x_desc", offset=1)}, "x is at 0x"),
    ("im2col", {"col_buffer": SHORT}, "col_buffer holds 4 bytes, but 13824 are needed"),
    ("im2col", {"conv_desc": UNSET_CONVOLUTION}, "conv_desc is not set"),
    ("im2col", {"conv_desc": convolution_descriptor(Style(shape=(1, 1, 1)))}, "conv_desc has 1 spatial"),
    ("im2col", {"w_desc": STYLE.filter((16, 8, 3))}, "w_desc has 3 dimensions"),
    ("im2col", {"w_desc": STYLE.filter((16, 8, 3, 99))}, "w_desc has a window of 99"),
    ("get_folded_conv_backward_data_descriptors", {"conv_desc": UNSET_CONVOLUTION}, "conv_desc is not set"),
    ("reorder_filter_and_bias", {"reordered_filter_data": SHORT}, "reordered_filter_data holds 4 bytes"),
    ("reorder_filter_and_bias", {"bias_data": SHORT}, "bias_data holds 4 bytes, but 128"),
    ("make_fused_ops_plan", {"const_pack": made("FusedOpsConstParamPack", given=(INFERENCE,))}, "const_pack holds no"),
    ("fused_ops_execute", {"var_pack": made("FusedOpsVariantParamPack", given=(INFERENCE,))}, "var_pack has no PTR"),
    ("fused_ops_execute", {"var_pack": made("FusedOpsVariantParamPack", given=(TRAINING,))}, "var_pack has no PTR"),
    ("transform_tensor_ex", {"src_desc": STYLE.tensor((9, 8, 6, 4))}, "dest_desc has room for 2"),
    ("transform_filter", {"src_desc": STYLE.filter((9, 8, 6, 4))}, "dest_desc has room for 2"),
    ("transform_tensor_ex", {"src_desc": BACKWARDS}, "src_data does not reach the 768 bytes back"),
    ("reduce_tensor", {"indices": None}, "indices must be device memory"),
    ("reduce_tensor", {"workspace": None}, "workspace must be device memory"),
    ("reduce_tensor", {"indices": SHORT, "indices_size_in_bytes": 4}, "indices holds 4 bytes, but 32"),
    ("pooling_backward", {"dx_desc": STYLE.tensor((2, 8, 6))}, "dx_desc has 3 dimensions"),
    ("pooling_backward", {"dy_desc": STYLE.tensor((9, 8, 3, 2))}, "dy_desc has the dimensions (9,"),
    ("spatial_tf_grid_generator_forward", {"grid": SHORT}, "grid holds 4 bytes, but 384"),
    ("spatial_tf_grid_generator_backward", {"dtheta": SHORT}, "dtheta holds 4 bytes, but 48"),
    ("spatial_tf_sampler_forward", {"y_desc": STYLE.tensor((2, 8, 6))}, "y_desc has 3 dimensions"),
    ("spatial_tf_sampler_backward", {"dgrid": SHORT}, "dgrid holds 4 bytes, but 384"),
    ("get_rnn_temp_space_sizes", {"x_desc": made("RNNDataDescriptor")}, "x_desc is not set"),
    ("rnn_forward", {"x": None}, "x must be device memory"),
    ("rnn_forward", {"y": SHORT}, "y holds 4 bytes, but 768"),
    ("rnn_forward", {"h_desc": UNSET_TENSOR, "hx": None, "hy": SHORT}, "hy holds 4 bytes, but 384"),
    ("rnn_backward_data_v8", {"dy": None}, "dy must be device memory"),
    ("rnn_backward_data_v8", {"c_desc": None, "dcx": SHORT}, "dcx holds 4 bytes, but 384"),
    ("rnn_backward_weights_v8", {"y": None}, "y must be device memory"),
    ("multi_head_attn_forward", {"out": SHORT}, "out holds 4 bytes, but 192"),
    ("multi_head_attn_backward_data", {"dev_seq_lengths_dkdv": SHORT}, "dev_seq_lengths_dkdv holds 4 bytes, but 8"),
    ("multi_head_attn_backward_weights", {"keys": SHORT}, "keys holds 4 bytes, but 192"),
    ("ctc_loss", {"costs": None}, "costs must be device memory"),
    ("ctc_loss", {"gradients_desc": None}, "gradients_desc is None"),
    ("ctc_loss", {"host_labels": [1, 2, 2, 5, 4, 1]}, "host_labels holds 5"),
    ("ctc_loss_v8", {"labels": None}, "labels must be device memory"),
    ("ctc_loss_v8", {"workspace": None}, "workspace must be device memory"),
    ("ctc_loss_v8", {"input_lengths": SHORT}, "input_lengths holds 4 bytes, but 12"),
]


@pytest.mark.gpu
def test_each_is_refused():
    code = """
        import functools
        from bindings.test_checks import CASES, STYLE
        from support.fuzzing import handle_fuzz
        from support.fuzzing import survival
        from support.fuzzing import valid_calls

        calls = [(name, valid_calls.valid_call(name, STYLE) | changes) for name, changes, _ in CASES]
        survival.report([functools.partial(handle_fuzz.attempt, *call) for call in calls])
    """
    refusals = json.loads(run_python(code, ROOT / "tests"))
    expected = [f"ValueError: {function}: {words}" for function, _, words in CASES]
    assert [refusal[: len(start)] for refusal, start in zip(refusals, expected, strict=True)] == expected


def test_a_new_descriptor_holds_no_leftovers():
    code = """
        from cudnn_cy import bindings as b
        print(*(any(cls().get()) for cls in (b.ActivationDescriptor, b.OpTensorDescriptor, b.ReduceTensorDescriptor)))
    """
    assert run_python(code, **DIRTY) == "False False False"


@pytest.mark.parametrize("number", [np.float32(8), np.bool_(True), Fraction(17, 2), Decimal(8)], ids=repr)
def test_a_number_that_is_no_integer_is_no_address(number):
    with pytest.raises(TypeError, match="from_ptr: ptr must be an integer"):
        b.TensorDescriptor.from_ptr(number)
