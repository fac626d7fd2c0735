"""What cuDNN takes on trust in calls that run on the GPU, and dies of. functions.toml says where each check is made.

A check refuses only what would read or write outside an array, end the process, or drop an axis.
All else is left to cuDNN.
"""

from cudnn_cy._core cimport marshal
from cudnn_cy._core.marshal cimport Resource
from cudnn_cy.bindings.descriptors cimport Descriptor

import math
import sys

from cudnn_cy.bindings import enums, errors

# The generated package, which is still being imported here.
_package = sys.modules["cudnn_cy.bindings"]

cdef dict WIDTHS = {"DOUBLE": 8, "INT64": 8, "FLOAT": 4, "INT32": 4, "HALF": 2, "BFLOAT16": 2}
# The pointers that each fused operation follows without a look.
cdef dict FUSED_POINTERS = {
    "BN_FINALIZE_STATISTICS_INFERENCE": ("PTR_BN_SCALE", "PTR_BN_RUNNING_VAR"),
    "BN_FINALIZE_STATISTICS_TRAINING": ("PTR_BN_SCALE", "PTR_BN_BIAS", "PTR_YSUM", "PTR_YSQSUM"),
}


cdef class Given:
    """An argument, with its name for error messages."""

    cdef readonly str where
    cdef readonly object value

    def __init__(self, where, value):
        self.where = where
        self.value = value

    @property
    def name(self):
        return self.where.partition(": ")[2]


cdef int width(data_type):
    return WIDTHS.get(getattr(data_type, "name", ""), 1)


cdef object noted(Given given, key):
    """What a descriptor was set to from Python, where cuDNN has no getter. None if it was not."""
    cdef Resource held = (<Descriptor>given.value)._resource
    return None if held is None or held.kept is None else held.kept.get(key)


cdef tuple shape(Given tensor, int rank=0):
    dims = tensor.value.get_nd()[2 if isinstance(tensor.value, _package.FilterDescriptor) else 1]
    if len(dims) < rank:
        raise ValueError(f"{tensor.where} has {len(dims)} dimensions, but at least {rank} are needed")
    return dims


cdef bint is_null(value, str where) except -1:
    return marshal.device_pointer(value, 0, None, False, where.encode()) == NULL


cdef holds(Given array, count, int element):
    """Passes None, which cuDNN may allow."""
    size = min(max(count, 0) * element, sys.maxsize)
    marshal.check_aligned(
        marshal.device_pointer(array.value, size, None, False, array.where.encode()), element, array.where.encode()
    )


cdef within(Given inner, Given outer, int axes):
    """The kernel walks over `inner`, and takes the same positions in `outer`."""
    small, large = shape(inner), shape(outer)
    if any([i > o for i, o in zip(small[:axes], large)]):
        raise ValueError(f"{inner.where} has the dimensions {small}, which exceed those of {outer.name}, {large}")


def present(*arrays):
    for array in arrays:
        if is_null(array.value, array.where):
            raise ValueError(f"{array.where} must be device memory, not None or the null address")


def is_set(Given desc):
    is_convolution = isinstance(desc.value, _package.ConvolutionDescriptor)
    if not (desc.value.get_nd().pad_a if is_convolution else desc.value.get().seq_length_array):
        raise ValueError(f"{desc.where} is not set")


def has_rank(*descriptors):
    """For the functions of 4-D arrays and 2-D windows, which would drop further axes or report missing ones as 0."""
    for desc in descriptors:
        is_window = isinstance(desc.value, (_package.ConvolutionDescriptor, _package.PoolingDescriptor))
        sizes = desc.value.get_nd().stride_a if is_window else shape(desc)
        wanted = 2 if is_window else 4
        if len(sizes) not in (0, wanted):
            raise ValueError(f"{desc.where} has {len(sizes)} dimensions, not {wanted}. Use the function for Nd.")


def transformation(Given desc, Given source, Given target):
    """cuDNN compares the images' sizes, but not their numbers."""
    _, before, after, folds, direction = desc.value.get(4)
    old, new = shape(source, 1), shape(target, 1)
    is_padded = old[1:] != new[1:]  # or else the padding is ignored
    is_unfolded = direction == enums.FoldingDirection.UNFOLD and max(folds) > 1
    if is_padded and (min(before[0], after[0]) < 0 or (is_unfolded and before[0] + after[0])):
        return  # images are dropped
    needed = old[0] + before[0] * is_padded
    if needed > new[0]:
        raise ValueError(f"{target.where} has room for {new[0]} images or filters, but {needed} are needed")


def filters(Given desc, *arrays):
    for array in arrays:
        holds(array, desc.value.get_size_in_bytes(), 1)
        holds(array, 0, 4)


def reordered_bias(Given desc, Given is_wanted, *arrays):
    for array in arrays if is_wanted.value else ():
        holds(array, shape(desc, 1)[0], 4)


def columns(Given x, Given w, Given conv, Given buffer):
    is_set(conv)
    (n, channels, *image), (_, filter_channels, *window) = shape(x, 4), shape(w, 4)
    pads, strides, dilations = conv.value.get_nd()[:3]
    if len(pads) < 2:
        raise ValueError(f"{conv.where} has 1 spatial dimension, but 2 are needed")
    count = n * min(channels, filter_channels)
    for size, taps, pad, stride, dilation in zip(image[:2], window, pads, strides, dilations):
        if taps > size + 2 * pad:
            raise ValueError(f"{w.where} has a window of {taps}, but the padded input has only {size + 2 * pad}")
        count *= taps * max(1, 1 + (size + 2 * pad - (taps - 1) * dilation - 1) // stride)
    holds(buffer, count, width(x.value.get_nd().data_type))


def reduction(Given handle, Given desc, Given a, Given c, Given indices, Given workspace):
    if is_null(workspace.value, workspace.where):
        if _package.get_reduction_workspace_size(handle.value, desc.value, a.value, c.value):
            present(workspace)
    operation, _, _, wanted, _ = desc.value.get()
    results = math.prod(shape(c))
    if wanted and getattr(operation, "name", "") in ("MIN", "MAX", "AMAX") and results < math.prod(shape(a)):
        present(indices)
        holds(indices, results, 4)


def pooling_gradient(Given desc, Given y, Given dy, Given x, Given dx):
    mode, _, window, _, _ = desc.value.get_nd()
    shape(dx, len(window) + 2)
    within(dy, dx, 2)
    if mode.name.startswith("MAX"):  # an average reads neither x nor y
        within(dy, x, 2)
        within(dy, y, 2)


def affine_grid(Given desc, Given theta, Given grid):
    dims = noted(desc, "dim_a") or ()
    if len(dims) >= 4:
        element = width(marshal.enum_member(noted(desc, "data_type"), enums.DataType))
        holds(theta, dims[0] * 6, element)
        holds(grid, dims[0] * dims[2] * dims[3] * 2, element)


def sampling(Given x, Given y, *grids):
    n, _, height, breadth = shape(y, 4)[:4]
    shape(x, 4)
    within(y, x, 2)
    for grid in grids:
        holds(grid, n * height * breadth * 2, width(y.value.get_nd().data_type))


def recurrent_data(Given desc, *arrays):
    data_type, layout, steps, features, lengths, _ = desc.value.get()
    vectors = sum(lengths) if layout == enums.RNNDataLayout.SEQ_MAJOR_PACKED else steps * len(lengths)
    for array in arrays if vectors else ():
        present(array)
        holds(array, vectors * features, width(data_type))


cdef int recurrent_states(settings, Given data, int size, tuple arrays) except -1:
    """The network's settings count: cuDNN does not look at the states' descriptors."""
    rows = settings.num_layers * (1 + settings.dir_mode) * len(data.value.get().seq_length_array)
    for array in arrays:
        holds(array, rows * size, width(settings.data_type))
    return 0


def hidden_states(Given desc, Given data, *arrays):
    settings = desc.value.get_v8()
    recurrent_states(settings, data, min(settings.proj_size, settings.hidden_size), arrays)


def cell_states(Given desc, Given data, *arrays):
    settings = desc.value.get_v8()
    if settings.cell_mode == enums.RNNMode.LSTM:
        recurrent_states(settings, data, settings.hidden_size, arrays)


def recurrent_weights(Given desc, Given weights):
    holds(weights, 0, width(desc.value.get_v8().data_type))


def attention_data(Given attention, Given desc, *arrays):
    """The type is the attention's, whatever the sequences' descriptor says."""
    for array in arrays:
        holds(array, math.prod(desc.value.get().dim_a), width(attention.value.get().data_type))


def attention_lengths(Given desc, Given lengths):
    holds(lengths, len(desc.value.get().seq_length_array), 4)


def attention_weights(Given attention, *arrays):
    for array in arrays:
        holds(array, 0, width(attention.value.get().data_type))


def ctc_results(Given desc, Given costs, Given gradients_desc, Given gradients):
    dims, element = shape(desc, 2), width(desc.value.get_nd().data_type)
    holds(costs, dims[1], element)
    if gradients_desc.value is None and not is_null(gradients.value, gradients.where):
        raise ValueError(f"{gradients_desc.where} is None, but {gradients.name} is not")
    holds(gradients, math.prod(dims), element)


def ctc_host_labels(Given desc, Given labels, Given label_lengths, Given input_lengths):
    steps, _, symbols = shape(desc, 3)[:3]
    for label in labels.value:
        if not 0 <= label < symbols:
            raise ValueError(f"{labels.where} holds {label}, but {desc.name} has only {symbols} symbols")
    if min(label_lengths.value, default=0) < 0:
        raise ValueError(f"{label_lengths.where} holds the negative length {min(label_lengths.value)}")
    if max(input_lengths.value, default=0) > steps:
        raise ValueError(f"{input_lengths.where} holds {max(input_lengths.value)}, but {desc.name} has {steps} steps")


def ctc_device_labels(Given loss, Given desc, Given labels, *lengths):
    if labels.value is None and loss.value.get_v9().max_label_length > 0:
        present(labels)
    holds(labels, 0, 4)
    for array in lengths:
        holds(array, shape(desc, 2)[1], 4)


def fused_constants(Given pack):
    descriptors = []
    for label in enums.FusedOpsConstParamLabel:
        if label.name.endswith("DESC"):
            try:
                descriptors.append(_package.get_fused_ops_const_param_pack_attribute(pack.value, label))
            except errors.CudnnError:  # not a label of this operation
                pass
    if descriptors and not any(descriptors):
        raise ValueError(f"{pack.where} holds no descriptor")


def fused_pointers(Given pack):
    operation = noted(pack, "ops")
    for name in () if operation is None else FUSED_POINTERS.get(enums.FusedOps(operation).name, ()):
        if is_null(noted(pack, enums.FusedOpsVariantParamLabel[name]), pack.where):
            raise ValueError(f"{pack.where} has no {name}")
