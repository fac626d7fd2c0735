"""Recurrent networks, the CTC loss and multi-head attention, with their gradients."""

import gc

import numpy as np
import pytest
from support import reference
from support.fuzzing.operands import DATA_TYPES, FLOATS, accumulator, asarray, dropout, int32s, nans, scratch, tensor
from support.tolerance import NUMERICAL_GRADIENT, assert_close

from cudnn_cy import bindings as b

pytestmark = pytest.mark.gpu

CELLS = {"LSTM": (reference.lstm_cell, 4), "GRU": (reference.gru_cell, 3)}
LENGTHS, FEATURES, HIDDEN, LAYERS = (4, 2, 3), 2, 3, 2


def positions(desc, address, weights):
    """Where in the flat `weights` each element of a matrix lies, given what cuDNN reports about the matrix."""
    *_, shape, strides = b.get_tensor_nd_descriptor(desc)
    first = (address - weights.ptr) // weights.numpy().itemsize
    return first + np.tensordot(strides, np.indices(shape), axes=1)


def recurrent_network(cell, dtype, directions, dropout_desc):
    desc = b.RNNDescriptor()
    b.set_rnn_descriptor_v8(
        desc,
        b.RNNAlgo.STANDARD,
        b.RNNMode[cell],
        b.RNNBiasMode.DOUBLE_BIAS,
        b.DirectionMode.BIDIRECTIONAL if directions == 2 else b.DirectionMode.UNIDIRECTIONAL,
        b.RNNInputMode.LINEAR_INPUT,
        DATA_TYPES[dtype],
        DATA_TYPES[accumulator(dtype)],
        b.MathType.FMA_MATH if dtype == "float32" else b.MathType.DEFAULT_MATH,
        FEATURES,
        HIDDEN,
        HIDDEN,
        LAYERS,
        dropout_desc,
        b.RNN_PADDED_IO_ENABLED,
    )
    return desc


def sequences(array, padding=0.0):
    desc, layout = b.RNNDataDescriptor(), b.RNNDataLayout.SEQ_MAJOR_UNPACKED
    b.set_rnn_data_descriptor(desc, DATA_TYPES[array.dtype.name], layout, len(array), array.shape[2], LENGTHS, padding)
    return desc, asarray(array)


def layer_positions(handle, rnn, layer, gates, size, weights):
    """A layer's parameters as `reference.recurrent` takes them, but as positions in the weight space."""
    matrices, biases = [], []
    for index in range(2 * gates):
        matrix, bias = b.TensorDescriptor(), b.TensorDescriptor()
        matrix_address, bias_address = b.get_rnn_weight_params(handle, rnn, layer, size, weights, index, matrix, bias)
        matrices.append(positions(matrix, matrix_address, weights)[0])
        biases.append(positions(bias, bias_address, weights).ravel())
    return [np.stack(part) for part in (matrices[:gates], matrices[gates:], biases[:gates], biases[gates:])]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("cell", "directions"), [("LSTM", 1), ("LSTM", 2), ("GRU", 1)])
def test_recurrent_network(handle, normal, dtype, cell, directions):
    step, gates = CELLS[cell]
    rnn = recurrent_network(cell, dtype, directions, dropout(handle, 0.0))
    size = b.get_rnn_weight_space_size(handle, rnn)
    flat = 0.5 * normal(size // np.dtype(dtype).itemsize, dtype)
    host_x, dy = normal((4, 3, FEATURES), dtype), normal((4, 3, directions * HIDDEN), dtype)
    h, c, dhy, dcy = normal((4, LAYERS * directions, 3, HIDDEN), dtype)
    weights, lengths = asarray(flat), int32s(LENGTHS)
    layers = [layer_positions(handle, rnn, layer, gates, size, weights) for layer in range(LAYERS * directions)]
    outputs = 3 if cell == "LSTM" else 2

    def forward(x, flat, h, c):
        parameters = [[flat[part] for part in layer] for layer in layers]
        return reference.recurrent(step, x, LENGTHS, h, c, parameters, directions)[:outputs]

    x, y, hx, cx = sequences(host_x), sequences(nans(dy)), tensor(h), tensor(c)
    hy, cy, dhx, dcx = (asarray(nans(h)) for _ in range(4))
    work_size, reserve_size = b.get_rnn_temp_space_sizes(handle, rnn, b.ForwardMode.TRAINING, x[0])
    spaces = (work_size, scratch(work_size)[0], reserve_size, scratch(reserve_size)[0])

    b.rnn_forward(handle, rnn, b.ForwardMode.TRAINING, lengths, *x, *y, *hx, hy, *cx, cy, size, weights, *spaces)
    for actual, expected in zip((y[1], hy, cy)[:outputs], forward(host_x, flat, h, c), strict=True):
        assert_close(actual.numpy(), expected)

    dx, dweights = sequences(np.zeros_like(host_x)), asarray(np.zeros_like(flat))
    states = (*hx, asarray(dhy), dhx, *cx, asarray(dcy), dcx)
    b.rnn_backward_data_v8(handle, rnn, lengths, *y, asarray(dy), *dx, *states, size, weights, *spaces)
    b.rnn_backward_weights_v8(handle, rnn, b.WgradMode.ADD, lengths, *x, *hx, *y, size, dweights, *spaces)
    gradients = reference.gradients(forward, (host_x, flat, h, c), (dy, dhy, dcy)[:outputs])
    for actual, expected in zip((dx[1], dweights, dhx, dcx)[: outputs + 1], gradients, strict=False):
        assert_close(actual.numpy(), expected, NUMERICAL_GRADIENT)


def infer(handle, rnn, normal, dtype="float32", padding=0.0, mode=b.ForwardMode.INFERENCE):
    """The output of a network with weights of a half, from zero states, with every optional pointer left out."""
    size = b.get_rnn_weight_space_size(handle, rnn)
    weights = asarray(np.full(size // np.dtype(dtype).itemsize, 0.5, dtype))
    x, y = sequences(np.ones((4, 3, FEATURES), dtype)), sequences(np.full((4, 3, HIDDEN), np.nan, dtype), padding)
    state = (tensor(normal((LAYERS, 3, HIDDEN), dtype)).desc, None, None)
    work_size, reserve_size = b.get_rnn_temp_space_sizes(handle, rnn, mode, x[0])
    spaces = (work_size, scratch(work_size)[0], reserve_size, scratch(reserve_size)[0])
    b.rnn_forward(handle, rnn, mode, int32s(LENGTHS), *x, *y, *state, *state, size, weights, *spaces)
    return y[1].numpy()


@pytest.mark.parametrize("dtype", FLOATS)
def test_padding_is_filled_with_a_number_of_the_sequences_type(handle, normal, dtype):
    y = infer(handle, recurrent_network("LSTM", dtype, 1, None), normal, dtype, padding=-1.7)
    past_the_end = np.arange(4)[:, None] >= LENGTHS
    assert (y[past_the_end] == np.array(-1.7, dtype)).all()
    assert (y[~past_the_end] > 0).all()


def test_a_network_survives_its_dropout_descriptor_being_closed(handle, normal):
    kept, closed = dropout(handle, 0.5, seed=7), dropout(handle, 0.5, seed=7)
    networks = [recurrent_network("LSTM", "float32", 1, desc) for desc in (kept, closed)]
    closed.close()
    del closed
    gc.collect()
    _in_the_freed_memory = [dropout(handle, 0.0, seed) for seed in range(4)]

    expected, actual = (infer(handle, rnn, normal, mode=b.ForwardMode.TRAINING) for rnn in networks)
    np.testing.assert_array_equal(actual, expected)
    assert not np.array_equal(actual, infer(handle, networks[0], normal))  # something was dropped


@pytest.mark.parametrize("labels_on", ["host", "device"])
def test_ctc_loss(handle, normal, labels_on):
    labels, lengths = [[1, 2, 2], [3], [4, 1]], [7, 7, 7]
    scores = normal((7, 3, 5))
    desc, algo = b.CTCLossDescriptor(), b.CTCLossAlgo.DETERMINISTIC
    b.set_ctc_loss_descriptor_v9(
        desc, b.DataType.FLOAT, b.LossNormalizationMode.SOFTMAX, b.CTCGradMode.ZERO_OOB_GRADIENTS, 8
    )
    x, dx, costs = tensor(scores), tensor(nans(scores)), asarray(nans(scores, 3))
    targets = ([symbol for label in labels for symbol in label], [len(label) for label in labels], lengths)

    if labels_on == "host":
        workspace = scratch(b.get_ctc_loss_workspace_size(handle, x.desc, dx.desc, *targets, algo, desc))
        b.ctc_loss(handle, *x, *targets, costs, *dx, algo, desc, *workspace)
    else:
        workspace, size = scratch(b.get_ctc_loss_workspace_size_v8(handle, algo, desc, x.desc, dx.desc))
        targets = [int32s(values) for values in targets]
        b.ctc_loss_v8(handle, algo, desc, *x, *targets, costs, *dx, size, workspace)

    def loss(scores):
        return reference.ctc_loss(reference.log_softmax(scores, 2), labels, lengths)

    assert_close(costs.numpy(), loss(scores))
    assert_close(dx.numpy(), reference.gradients(loss, [scores], np.ones(3))[0])


def attention_sequences(array):
    """(batch, time, features), with one beam and every sequence of full length."""
    batch, time, features = array.shape
    axis, desc = b.SeqDataAxis, b.SeqDataDescriptor()
    sizes = {axis.BATCH_DIM: batch, axis.BEAM_DIM: 1, axis.TIME_DIM: time, axis.VECT_DIM: features}
    dimensions = [sizes[name] for name in sorted(sizes)]
    b.set_seq_data_descriptor(desc, DATA_TYPES[array.dtype.name], dimensions, list(sizes), [time] * batch, None)
    return desc, asarray(array)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_multi_head_attention(handle, normal, dtype):
    batch, time, features, heads, projected, scale = 2, 3, 4, 2, 3, 0.6
    desc, kind = b.AttnDescriptor(), b.MultiHeadAttnWeightKind
    types = (
        DATA_TYPES[dtype],
        DATA_TYPES[dtype],
        b.MathType.FMA_MATH if dtype == "float32" else b.MathType.DEFAULT_MATH,
    )
    sizes = (*[features] * 3, *[projected] * 3, features, time, time, batch, 1)
    b.set_attn_descriptor(desc, b.ATTN_QUERYMAP_ALL_TO_ONE, heads, scale, *types, None, None, *sizes)
    size, work_size, reserve_size = b.get_multi_head_attn_buffers(handle, desc)
    flat = 0.5 * normal(size // np.dtype(dtype).itemsize, dtype)
    weights, spaces = asarray(flat), (work_size, scratch(work_size)[0], reserve_size, scratch(reserve_size)[0])
    matrices = []
    for which in (kind.Q_WEIGHTS, kind.K_WEIGHTS, kind.V_WEIGHTS, kind.O_WEIGHTS):
        matrix = b.TensorDescriptor()
        address = b.get_multi_head_attn_weights(handle, desc, which, size, weights, matrix)
        matrices.append(positions(matrix, address, weights))

    def forward(q, k, v, flat):
        *projections, output = (reference.f64(flat[matrix]) for matrix in matrices)
        q, k, v = (np.einsum("hpf,btf->bhtp", w, x) for w, x in zip(projections, (q, k, v), strict=True))
        return np.einsum("hfp,bhtp->btf", output, reference.attention(q, k, v, scale, np.tri(time, dtype=bool)))

    *inputs, host_do = normal((4, batch, time, features), dtype)
    q, k, v, do = map(attention_sequences, (*inputs, host_do))
    o, dq, dk, dv = (attention_sequences(nans(host_do)) for _ in range(4))
    causal = ([0] * time, list(range(1, time + 1)), int32s([time] * batch), int32s([time] * batch))

    b.multi_head_attn_forward(handle, desc, -1, *causal, *q, None, *k, *v, *o, size, weights, *spaces)
    assert_close(o[1].numpy(), forward(*inputs, flat))

    dweights = asarray(np.zeros_like(flat))
    b.multi_head_attn_backward_data(handle, desc, *causal, *do, *dq, q[1], *dk, k[1], *dv, v[1], size, weights, *spaces)
    b.multi_head_attn_backward_weights(handle, desc, b.WgradMode.ADD, *q, *k, *v, *do, size, weights, dweights, *spaces)
    gradients = reference.gradients(forward, (*inputs, flat), host_do)
    for actual, expected in zip((dq[1], dk[1], dv[1], dweights), gradients, strict=True):
        assert_close(actual.numpy(), expected, NUMERICAL_GRADIENT)
