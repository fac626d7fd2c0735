"""A valid call of each function that takes a handle, as recipes: where the search for invalid ones starts."""

import re
from typing import NamedTuple

from support.fuzzing.recipes import AMPLE, HANDLE, Asked, Memory, Provided, made
from support.fuzzing.wrapper_fuzz import SIGNATURES

from cudnn_cy import bindings as b

FUNCTIONS = [name for name, signature in SIGNATURES.items() if "descriptors.Handle" in signature.values()]
FLOAT, DOUBLE, HALF = b.DataType.FLOAT, b.DataType.DOUBLE, b.DataType.HALF
NCHW, NHWC = b.TensorFormat.NCHW, b.TensorFormat.NHWC
NAN = b.NanPropagation.PROPAGATE_NAN
STATES = Asked("dropout_get_states_size")


class Style(NamedTuple):
    """What all the tensors of a call share. `variant` chooses among a function's ways of working."""

    data_type: b.DataType = FLOAT
    layout: b.TensorFormat = NCHW
    shape: tuple = (2, 8, 6, 4)
    variant: int = 0

    @property
    def precision(self):
        return DOUBLE if self.data_type == DOUBLE else FLOAT

    @property
    def spatial(self):
        return len(self.shape) - 2

    def pick(self, *choices):
        return choices[self.variant % len(choices)]

    def tensor(self, shape=None, data_type=None, layout=None):
        data_type, layout = (
            self.data_type if data_type is None else data_type,
            self.layout if layout is None else layout,
        )
        return made("TensorDescriptor", ("set_tensor_nd_descriptor_ex", layout, data_type, list(shape or self.shape)))

    def filter(self, shape):
        return made("FilterDescriptor", ("set_filter_nd_descriptor", self.data_type, self.layout, list(shape)))

    def channels(self, data_type=None):
        return self.tensor((1, self.shape[1], *[1] * self.spatial), data_type)


STYLES = [Style(), Style(HALF, NHWC, variant=1), Style(DOUBLE, NCHW, (3, 4, 2, 5, 3), 2)]


def valid_call(function, style):
    """Recipes by parameter. Parameters that describe alike tensors share one recipe."""
    family = next(family for pattern, family in FAMILIES.items() if re.search(pattern, function))
    known, call, tensor = family(function, style), {}, style.tensor()
    extents = dict(re.findall(r"(\w+): device memory.* extent that (\w+)", getattr(b, function).__doc__))
    for name, annotation in SIGNATURES[function].items():
        if name in known:
            call[name] = known[name]
        elif annotation == "_types.DevicePointer":
            call[name] = Memory(extents.get(name, AMPLE))
        elif annotation.startswith("enums."):
            call[name] = style.pick(*getattr(b, annotation.removeprefix("enums.")))
        elif annotation.startswith("descriptors.TensorDescriptor"):
            call[name] = tensor
        else:
            call[name] = {"descriptors.Handle": HANDLE, "float": 0.5, "_types.Stream": None}[annotation]
    return call


def each(names, recipe):
    return dict.fromkeys(names.split(), recipe)


def activation(mode=b.ActivationMode.RELU):
    return made("ActivationDescriptor", ("set_activation_descriptor", mode, NAN, 0.5))


def dropout():
    return made("DropoutDescriptor", ("set_dropout_descriptor", HANDLE, 0.5, Memory(16 << 20), STATES, 1))


def transform(style, padding=0):
    pads = [0, 0, *[padding] * style.spatial]
    settings = (style.layout, pads, pads, [1] * style.spatial, b.FoldingDirection.FOLD)
    return made("TensorTransformDescriptor", ("set_tensor_transform_descriptor", *settings))


def convolution_descriptor(style, stride=1):
    ones, mode = [1] * style.spatial, b.ConvolutionMode.CROSS_CORRELATION
    return made(
        "ConvolutionDescriptor",
        ("set_convolution_nd_descriptor", ones, [stride] * style.spatial, ones, mode, style.precision),
        ("set_convolution_group_count", 1),
    )


def convolution(function, style):
    n, c, *image = style.shape
    stride = 2 if "folded" in function else 1
    x, y = style.tensor(), style.tensor((n, 16, *[(size - 1) // stride + 1 for size in image]))
    w = style.filter((16, c, *[3] * style.spatial))
    direction = next((word for word in ("backward_data", "backward_filter") if word in function), "forward")
    size = Asked(f"get_convolution_{direction}_workspace_size", renamed={"grad_desc": "dw_desc"})
    algos = {
        "forward": b.ConvolutionFwdAlgo.IMPLICIT_PRECOMP_GEMM,
        "backward_data": b.ConvolutionBwdDataAlgo.ALGO_1,
        "backward_filter": b.ConvolutionBwdFilterAlgo.ALGO_1,
    }
    return {
        **each("x_desc src_desc dx_desc", x),
        **each("y_desc dest_desc dy_desc diff_desc z_desc", y),
        **each("w_desc filter_desc dw_desc", w),
        **each("bias_desc db_desc", style.tensor((1, 16, *[1] * style.spatial))),
        **each("padded_diff_desc folded_grad_desc", made("TensorDescriptor")),
        **{name: made("TensorTransformDescriptor") for name in SIGNATURES[function] if name.endswith("_trans_desc")},
        "folded_filter_desc": made("FilterDescriptor"),
        "folded_conv_desc": made("ConvolutionDescriptor"),
        "transform_format": style.layout,
        "grad_desc": w if direction == "backward_filter" else x,
        "conv_desc": convolution_descriptor(style, stride),
        "activation_desc": activation(),
        "algo": algos[direction],
        "requested_algo_count": 2,
        "work_space_size_in_bytes": AMPLE if "find" in function else size,
    }


def reordering(function, style):
    settings = (b.DataType.INT8x32, b.TensorFormat.NCHW_VECT_C, [32, 32, 3, 3])
    w = made("FilterDescriptor", ("set_filter_nd_descriptor", *settings))
    return {"filter_desc": w, "reorder_type": b.ReorderType.DEFAULT_REORDER, "reorder_bias": style.pick(1, 0)}


def transformation(function, style):
    padding = style.pick(1, 0)
    describe = style.filter if "filter" in function else style.tensor
    padded = (*style.shape[:2], *[size + 2 * padding for size in style.shape[2:]])
    descs = {"trans_desc": transform(style, padding), "src_desc": describe(style.shape), "dest_desc": describe(padded)}
    return {**descs, "beta": 0.0}


def arithmetic(function, style):
    operation = made("OpTensorDescriptor", ("set_op_tensor_descriptor", b.OpTensorOp.ADD, style.precision, NAN))
    return {"op_tensor_desc": operation, "b_desc" if function == "op_tensor" else "a_desc": style.channels()}


def reduction(function, style):
    indices = style.pick(b.ReduceTensorIndices.FLATTENED_INDICES, b.ReduceTensorIndices.NO_INDICES)
    settings = (b.ReduceTensorOp.MAX, style.precision, NAN, indices, b.IndicesType.INDICES_32BIT)
    return {
        "reduce_tensor_desc": made("ReduceTensorDescriptor", ("set_reduce_tensor_descriptor", *settings)),
        "c_desc": style.channels(),
        "indices_size_in_bytes": Asked("get_reduction_indices_size"),
        "workspace_size_in_bytes": Asked("get_reduction_workspace_size"),
    }


def pooling(function, style):
    mode, twos = style.pick(*b.PoolingMode), [2] * style.spatial
    desc = made("PoolingDescriptor", ("set_pooling_nd_descriptor", mode, NAN, twos, [0] * style.spatial, twos))
    pooled = style.tensor((*style.shape[:2], *[max(size // 2, 1) for size in style.shape[2:]]))
    return {"pooling_desc": desc, **each("y_desc dy_desc", pooled)}


def normalization(function, style):
    """The second variant adds and rectifies, which cuDNN does for channels-last halves."""
    is_batch, is_fused = "batch" in function, style.variant == 1 and "inference" not in function
    stem = "get_batch_normalization_{}_ex_{}_size" if is_batch else "get_normalization_{}_{}_size"
    direction = "backward" if "backward" in function else "forward_training"
    statistics = [name for name in SIGNATURES[function] if re.search("(scale_bias|mean_var)_desc", name)]
    modes = (b.BatchNormMode.SPATIAL_PERSISTENT if is_fused else b.BatchNormMode.SPATIAL, b.NormMode.PER_CHANNEL)
    return {
        **dict.fromkeys(statistics, style.channels(style.precision)),
        "mode": modes[not is_batch],
        "bn_ops": b.BatchNormOps.BN_ADD_ACTIVATION if is_fused else b.BatchNormOps.BN,
        "norm_ops": b.NormOps.NORM_ADD_ACTIVATION if is_fused else b.NormOps.NORM,
        "algo": b.NormAlgo.PERSIST if is_fused else b.NormAlgo.STANDARD,
        "activation_desc": activation() if is_fused else None,
        "group_cnt": 1,
        **{name: float("alpha" in name) for name in SIGNATURES[function] if re.match("alpha|beta", name)},
        **({} if is_fused else each("z_desc z z_data dz_desc dz_data", None)),
        "work_space_size_in_bytes": Asked(stem.format(direction, "workspace")),
        "reserve_space_size_in_bytes": Asked(stem.format("training", "reserve_space")),
    }


def sampling(function, style):
    settings = (b.SamplerType.BILINEAR, style.data_type, list(style.shape))
    return {"st_desc": made("SpatialTransformerDescriptor", ("set_spatial_transformer_nd_descriptor", *settings))}


def dropping(function, style):
    renamed = {"xdesc": "dxdesc"} if "backward" in function else {}
    return {
        "dropout_desc": made("DropoutDescriptor") if re.match("set|restore", function) else dropout(),
        "state_size_in_bytes": STATES,
        "seed": 1,
        "reserve_space_size_in_bytes": Asked("dropout_get_reserve_space_size", renamed=renamed),
    }


def recurrence(function, style):
    lengths, features, hidden, layers, directions = [4, 3, 2], 8, 16, 2, style.pick(1, 2, 1)
    layout = style.pick(*b.RNNDataLayout)
    algo = b.RNNAlgo.PERSIST_DYNAMIC if function == "build_rnn_dynamic" else b.RNNAlgo.STANDARD
    settings = (
        *(algo, style.pick(b.RNNMode.LSTM, b.RNNMode.GRU, b.RNNMode.RNN_TANH), b.RNNBiasMode.DOUBLE_BIAS),
        *(b.DirectionMode(directions - 1), b.RNNInputMode.LINEAR_INPUT, style.data_type, style.precision),
        *(b.MathType.DEFAULT_MATH, features, hidden, hidden, layers, style.pick(dropout(), None)),
        int(algo == b.RNNAlgo.STANDARD and layout != b.RNNDataLayout.SEQ_MAJOR_PACKED),
    )

    def data(size):
        return made("RNNDataDescriptor", ("set_rnn_data_descriptor", style.data_type, layout, 4, size, lengths, 0.0))

    training = {"fwd_mode": b.ForwardMode.TRAINING}
    renamed = {} if "fwd_mode" in SIGNATURES[function] else training
    return {
        **training,
        **each("h_desc c_desc", style.tensor((layers * directions, len(lengths), hidden), layout=NCHW)),
        **each("m_desc b_desc", made("TensorDescriptor")),
        **each("pseudo_layer lin_layer_id", 1),
        "rnn_desc": made("RNNDescriptor", ("set_rnn_descriptor_v8", *settings)),
        "x_desc": data(features),
        "y_desc": data(directions * hidden),
        "dev_seq_lengths": Memory(holding=(*lengths, *[1] * 8)),
        "mini_batch": len(lengths),
        "add_grad": b.WgradMode.ADD,
        "weight_space_size": Asked("get_rnn_weight_space_size"),
        "work_space_size": Asked("get_rnn_temp_space_sizes", 0, renamed),
        "reserve_space_size": Asked("get_rnn_temp_space_sizes", 1, renamed),
    }


def attention(function, style):
    batch, time, features, axis = 2, 3, 8, b.SeqDataAxis
    settings = (
        *(style.pick(0, 2), 2, 0.5, style.data_type, style.data_type, b.MathType.DEFAULT_MATH),
        *(*[style.pick(None, dropout())] * 2, *[features] * 3, 4, 4, 4, features, time, time, batch, 1),
    )
    order = [axis.BATCH_DIM, axis.BEAM_DIM, axis.TIME_DIM, axis.VECT_DIM]
    data = (style.data_type, [time, batch, 1, features], order, [time] * batch, None)
    sequences = made("SeqDataDescriptor", ("set_seq_data_descriptor", *data))
    sizes = ("weight_size_in_bytes", "work_space_size_in_bytes", "reserve_space_size_in_bytes")
    return {
        **{name: sequences for name, kind in SIGNATURES[function].items() if "SeqData" in kind},
        **{name: Memory(holding=(time,) * 8) for name in SIGNATURES[function] if name.startswith("dev_seq")},
        **{name: Asked("get_multi_head_attn_buffers", index) for index, name in enumerate(sizes)},
        "attn_desc": made("AttnDescriptor", ("set_attn_descriptor", *settings)),
        "w_desc": made("TensorDescriptor"),
        "curr_idx": -1,
        "lo_win_idx": [0] * time,
        "hi_win_idx": [time] * time,
        "add_grad": b.WgradMode.ADD,
    }


def ctc(function, style):
    settings = (FLOAT, b.LossNormalizationMode.SOFTMAX, b.CTCGradMode.ZERO_OOB_GRADIENTS, 3)
    targets = {"labels": [1, 2, 2, 3, 4, 1], "label_lengths": [3, 1, 2], "input_lengths": [7, 7, 7]}
    is_v8 = function.endswith("v8")
    renamed = {name: f"host_{name}" for name in targets}
    return {
        **{name: Memory(holding=(*values, *[1] * 8)) if is_v8 else values for name, values in targets.items()},
        **{renamed[name]: values for name, values in targets.items()},
        **each("probs_desc gradients_desc", style.tensor((7, 3, 5), FLOAT, NCHW)),
        **(each("gradients_desc gradients", None) if style.variant == 1 else {}),
        "ctc_loss_desc": made("CTCLossDescriptor", ("set_ctc_loss_descriptor_v9", *settings)),
        "work_space_size_in_bytes": Asked("get_ctc_loss_workspace_size" + "_v8" * is_v8, renamed=renamed),
    }


def fused(function, style):
    """Folds statistics into a scale and a bias, or scales, convolves and takes statistics."""
    constant, variant = b.FusedOpsConstParamLabel, b.FusedOpsVariantParamLabel
    if style.variant == 1:
        ops, style = b.FusedOps.SCALE_BIAS_ACTIVATION_CONV_BNSTATS, style._replace(shape=(2, 32, 8, 8))
        settings = {
            **each("XDESC YDESC", style.tensor()),
            "WDESC": style.filter((32, 32, 3, 3)),
            "CONV_DESC": convolution_descriptor(style),
            "YSTATS_DESC": style.channels(FLOAT),
            "BN_EQSCALEBIAS_DESC": style.channels(),
            "ACTIVATION_DESC": activation(),
        }
        arrays = ["XDATA", "WDATA", "YDATA", "YSUM", "YSQSUM", "BN_EQSCALE", "BN_EQBIAS"]
        numbers = {}
    else:
        style = style._replace(shape=style.shape[:4])
        ops = b.FusedOps.BN_FINALIZE_STATISTICS_INFERENCE
        settings = each("BN_SCALEBIAS_MEANVAR_DESC BN_EQSCALEBIAS_DESC", style.channels(FLOAT))
        arrays = ["BN_SCALE", "BN_BIAS", "BN_RUNNING_MEAN", "BN_RUNNING_VAR", "BN_EQSCALE", "BN_EQBIAS"]
        numbers = {"SCALAR_DOUBLE_BN_EPSILON": 0.001}
    if style.variant == 2:
        ops = b.FusedOps.BN_FINALIZE_STATISTICS_TRAINING
        settings["YSTATS_DESC"] = style.channels(FLOAT)
        arrays += ["YSUM", "YSQSUM", "BN_SAVED_MEAN", "BN_SAVED_INVSTD"]
        numbers |= {"SCALAR_INT64_T_BN_ACCUMULATION_COUNT": 48, "SCALAR_DOUBLE_BN_EXP_AVG_FACTOR": 0.5}
    settings["BN_MODE"] = b.BatchNormMode.SPATIAL
    settings |= {f"{name}_PLACEHOLDER": b.FusedOpsPointerPlaceHolder(2) for name in arrays}
    values = {f"PTR_{name}": Memory() for name in [*arrays, "WORKSPACE"]}
    values |= {**numbers, "SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES": AMPLE}
    steps = [("set_fused_ops_const_param_pack_attribute", constant[name], value) for name, value in settings.items()]
    constants = made("FusedOpsConstParamPack", *steps, given=(ops,))
    steps = [("set_fused_ops_variant_param_pack_attribute", variant[name], value) for name, value in values.items()]
    return {
        "const_pack": constants,
        "var_pack": made("FusedOpsVariantParamPack", *steps, given=(ops,)),
        "plan": made("FusedOpsPlan", *[("make_fused_ops_plan", constants)] * ("execute" in function), given=(ops,)),
    }


def execution(function, style):
    name = b.BackendAttributeName
    pack = made(
        "BackendDescriptor",
        ("backend_set_attribute", name.VARIANT_PACK_UNIQUE_IDS, None, [1, 2, 3]),
        ("backend_set_attribute", name.VARIANT_PACK_DATA_POINTERS, None, [Memory()] * 3),
        ("backend_set_attribute", name.VARIANT_PACK_WORKSPACE, None, Memory(4 << 20)),
        ("backend_finalize",),
        given=(b.BackendDescriptorType.VARIANT_PACK_DESCRIPTOR,),
    )
    return {"execution_plan": Provided("plan", (style.variant,)), "variant_pack": pack, "graph": Provided("graph")}


def local(function, style):
    return {"norm_desc": made("LRNDescriptor", ("set_lrn_descriptor", 3, 0.5, 0.75, 2.0))}


FAMILIES = {
    "conv|im2col": convolution,
    "reorder": reordering,
    "transform_(tensor_ex|filter)": transformation,
    "add_tensor|op_tensor": arithmetic,
    "reduc": reduction,
    "pooling": pooling,
    "lrn|divisive": local,
    "normalization": normalization,
    "spatial_tf": sampling,
    "dropout": dropping,
    "rnn": recurrence,
    "attn": attention,
    "ctc": ctc,
    "fused_ops": fused,
    "backend|execution_plan": execution,
    "": lambda function, style: {"activation_desc": activation(style.pick(*b.ActivationMode))},
}
