"""What each operation means, in plain float64 NumPy. Nothing here uses the package or cuDNN.

Arrays are indexed (batch, channel, *space) whatever their layout in memory. Convolution has its gradients written
out; for anything else, `gradients` differentiates the forward reference numerically.
"""

import itertools
import math

import numpy as np


def f64(array):
    return np.asarray(array).astype(np.float64)


def gradients(function, inputs, cotangents, step=1e-6):
    """The vector-Jacobian product for each input, by central differences: good to about 1e-8, for small inputs.

    Where `function` returns a tuple, `cotangents` is a tuple as well.
    """
    inputs = [f64(array) for array in inputs]

    def loss():
        outputs = function(*inputs)
        pairs = zip(outputs, cotangents, strict=True) if isinstance(outputs, tuple) else [(outputs, cotangents)]
        return sum(np.sum(output * f64(cotangent)) for output, cotangent in pairs)

    results = [np.empty(array.shape) for array in inputs]
    for array, result in zip(inputs, results, strict=True):
        for index in np.ndindex(array.shape):
            value = array[index]
            array[index] = value + step
            above = loss()
            array[index] = value - step
            result[index] = (above - loss()) / (2 * step)
            array[index] = value
    return results


class _Window:
    """A window sliding over the trailing dimensions. Each padding is a number or a (before, after) pair."""

    def __init__(self, space, size, stride, padding, dilation):
        def each(value):
            return [value] * len(size) if isinstance(value, int) else list(value)

        self.space, self.size, self.stride, self.dilation = space, size, each(stride), each(dilation)
        self.padding = [(pad, pad) if isinstance(pad, int) else tuple(pad) for pad in each(padding)]
        self.output = tuple(
            (length + sum(pad) - gap * (width - 1) - 1) // step + 1
            for length, pad, gap, width, step in zip(space, self.padding, self.dilation, size, self.stride, strict=True)
        )

    def pad(self, array, value=0.0):
        return np.pad(array, [(0, 0), (0, 0), *self.padding], constant_values=value)

    def crop(self, array):
        return array[..., *(slice(pad[0], pad[0] + n) for pad, n in zip(self.padding, self.space, strict=True))]

    def taps(self):
        """Yields each position in the window, with the padded input's elements that it meets, as two indexes."""
        for tap in np.ndindex(*self.size):
            axes = zip(tap, self.dilation, self.stride, self.output, strict=True)
            yield (..., *tap), (..., *(slice(t * gap, t * gap + n * step, step) for t, gap, step, n in axes))


def _split_channels(array, groups):
    """(N, C, *space) as (N, groups, C / groups, positions)."""
    return array.reshape(array.shape[0], groups, array.shape[1] // groups, math.prod(array.shape[2:]))


def _split_filters(matrix, groups):
    """(K, C / groups) as (groups, K / groups, C / groups)."""
    return matrix.reshape(groups, matrix.shape[0] // groups, matrix.shape[1])


def conv(x, w, stride=1, padding=0, dilation=1, groups=1):
    """Cross-correlation in any number of dimensions."""
    window = _Window(x.shape[2:], w.shape[2:], stride, padding, dilation)
    padded, w = window.pad(f64(x)), f64(w)
    y = sum(_split_filters(w[tap], groups) @ _split_channels(padded[met], groups) for tap, met in window.taps())
    return y.reshape(x.shape[0], w.shape[0], *window.output)


def conv_backward_data(x_shape, w, dy, stride=1, padding=0, dilation=1, groups=1):
    window = _Window(x_shape[2:], w.shape[2:], stride, padding, dilation)
    dx, w, dy = window.pad(np.zeros(x_shape)), f64(w), _split_channels(f64(dy), groups)
    for tap, met in window.taps():
        dx[met] += (_split_filters(w[tap], groups).swapaxes(1, 2) @ dy).reshape(dx[met].shape)
    return window.crop(dx)


def conv_backward_filter(x, w_shape, dy, stride=1, padding=0, dilation=1, groups=1):
    window = _Window(x.shape[2:], w_shape[2:], stride, padding, dilation)
    dw, padded, dy = np.zeros(w_shape), window.pad(f64(x)), _split_channels(f64(dy), groups)
    for tap, met in window.taps():
        dw[tap] = (dy @ _split_channels(padded[met], groups).swapaxes(2, 3)).sum(axis=0).reshape(w_shape[:2])
    return dw


def _windows(x, size, stride, padding, dilation, fill):
    """Every window's elements, along a new first axis."""
    window = _Window(x.shape[2:], size, size if stride is None else stride, padding, dilation)
    padded = window.pad(f64(x), fill)
    return np.stack([padded[met] for _, met in window.taps()])


def max_pool(x, size, stride=None, padding=0, dilation=1):
    return _windows(x, size, stride, padding, dilation, -np.inf).max(axis=0)


def avg_pool(x, size, stride=None, padding=0, count_include_pad=True):
    counts = _windows(np.ones(x.shape), size, stride, padding, 1, float(count_include_pad)).sum(axis=0)
    return _windows(x, size, stride, padding, 1, 0.0).sum(axis=0) / counts


def relu(x):
    return np.maximum(f64(x), 0)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -f64(x)))


def elu(x, alpha=1.0):
    return relu(x) + alpha * np.expm1(np.minimum(f64(x), 0))


def log_softmax(x, axis):
    shifted = f64(x) - f64(x).max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def softmax(x, axis):
    return np.exp(log_softmax(x, axis))


def moments(x, axes):
    """The mean and the biased variance, with `axes` kept as size 1."""
    return f64(x).mean(axis=axes, keepdims=True), f64(x).var(axis=axes, keepdims=True)


def standardize(x, mean, variance, scale=1.0, bias=0.0, eps=1e-5):
    return (f64(x) - f64(mean)) / np.sqrt(f64(variance) + eps) * f64(scale) + f64(bias)


def normalize(x, axes, scale=1.0, bias=0.0, eps=1e-5):
    """Batch, layer or instance normalization, according to `axes`. Scale and bias broadcast."""
    return standardize(x, *moments(x, axes), scale, bias, eps)


def local_response_norm(x, size, alpha, beta, k):
    """Across channels. An even window reaches further back than forward, as in PyTorch."""
    x = f64(x)
    squares = [np.square(x[:, max(c - size // 2, 0) : c + (size + 1) // 2]).sum(axis=1) for c in range(x.shape[1])]
    return x / (k + alpha / size * np.stack(squares, axis=1)) ** beta


def divisive_norm(x, means, size, alpha, beta, k):
    """Within each channel, over an odd square window."""
    neighbours = _windows(x, (size,) * (x.ndim - 2), 1, size // 2, 1, np.nan)
    spread = np.nansum(np.square(neighbours - f64(means)), axis=0) / len(neighbours)
    return f64(x) / (k + alpha * spread) ** beta


def affine_grid(theta, height, width):
    """(N, height, width, 2) sampling points as (x, y), with -1 and 1 at the centres of the corner pixels."""
    x, y = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    return np.einsum("hwj,nij->nhwi", np.stack([x, y, np.ones_like(x)], axis=-1), f64(theta))


def grid_sample(x, grid):
    """Bilinear, with aligned corners and zeros outside."""

    def weights(coordinates, length):
        return np.maximum(1 - np.abs((f64(coordinates)[..., None] + 1) * (length - 1) / 2 - np.arange(length)), 0)

    rows, columns = weights(grid[..., 1], x.shape[2]), weights(grid[..., 0], x.shape[3])
    return np.einsum("nchw,nijh,nijw->ncij", f64(x), rows, columns)


def lstm_cell(from_input, from_state, h, c):
    """One step, given each gate's two affine parts in the order input, forget, cell, output."""
    i, f, g, o = from_input + from_state
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def gru_cell(from_input, from_state, h, c):
    """One step, with the gates in the order reset, update, new."""
    reset, update = sigmoid(from_input[:2] + from_state[:2])
    return (1 - update) * np.tanh(from_input[2] + reset * from_state[2]) + update * h, c


def recurrent(cell, x, lengths, h, c, weights, directions=1):
    """A stack of recurrent layers on x (time, batch, features). Returns y, zero past each length, and the last h and c.

    `weights` has (input matrices, state matrices, input biases, state biases) for each direction of each layer, all
    with the gate as their first axis.
    """
    x, h, c = f64(x), f64(h), f64(c)
    for first in range(0, len(weights), directions):
        y = np.zeros((*x.shape[:2], directions, h.shape[-1]))
        for direction in range(directions):
            layer = first + direction
            w, r, w_bias, r_bias = map(f64, weights[layer])
            for t in range(len(x))[:: -1 if direction else 1]:
                live = t < np.asarray(lengths)
                from_input = x[t, live] @ w.swapaxes(1, 2) + w_bias[:, None]
                from_state = h[layer, live] @ r.swapaxes(1, 2) + r_bias[:, None]
                h[layer, live], c[layer, live] = cell(from_input, from_state, h[layer, live], c[layer, live])
                y[t, live, direction] = h[layer, live]
        x = y.reshape(*x.shape[:2], -1)
    return x, h, c


def ctc_loss(log_probs, labels, lengths):
    """Each sequence's negative log likelihood, for log_probs (time, batch, classes) with class 0 as the blank."""
    losses = []
    for n, (label, length) in enumerate(zip(labels, lengths, strict=True)):
        path = np.array([0, *itertools.chain.from_iterable((symbol, 0) for symbol in label)])
        may_skip = path[2:] != path[:-2]
        reach = np.full(len(path), -np.inf)
        reach[:2] = f64(log_probs[0, n, path[:2]])
        for t in range(1, length):
            before = reach.copy()
            reach[1:] = np.logaddexp(reach[1:], before[:-1])
            reach[2:] = np.logaddexp(reach[2:], np.where(may_skip, before[:-2], -np.inf))
            reach += log_probs[t, n, path]
        losses.append(-np.logaddexp.reduce(reach[-2:]))
    return np.array(losses)


def attention(q, k, v, scale, mask=True):
    """Scaled dot-product attention on (..., position, features). `mask` is true where a query may see a key."""
    return softmax(np.where(mask, f64(q) @ f64(k).swapaxes(-1, -2) * scale, -np.inf), -1) @ f64(v)
