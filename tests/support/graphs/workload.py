"""A few programs that reach cuDNN's engines, cuBLASLt and generated kernels. As a script, it checks them on the GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support.running import check, execute, interpret, normal

import cudnn_cy as dnn


def block(x, w, bias):
    return dnn.relu(dnn.conv2d(x, w, bias, padding=1) + x)


def dense(x, w, bias):
    return dnn.gelu(dnn.linear(x, w, bias))


def norm(x, w, bias):
    return dnn.layer_norm(x, x.shape[-1:], bias, bias)


def attention(q, k, v):
    return dnn.scaled_dot_product_attention(q, k, v, is_causal=True)


def training(x, w, bias, dy):
    y, pullback = dnn.vjp(lambda x, w, bias: dnn.batch_norm(dnn.conv2d(x, w), None, None, bias, bias, True), x, w, bias)
    return [y, *pullback(dy)]


def attention_gradient(q, k, v, dy):
    return list(dnn.vjp(attention, q, k, v)[1](dy))


def programs():
    """Each function, with its arguments."""
    rng = np.random.default_rng(0)
    image, dy = (normal(rng, (2, 16, 8, 8), "float16", "channels_last") for _ in range(2))
    filters = [normal(rng, (16, 16, size, size), "float16", "channels_last", scale=0.1) for size in (3, 1)]
    channels = normal(rng, (16,), "float16")
    rows = [normal(rng, shape, "float16", scale=0.3) for shape in ((24, 64), (64, 64), (64,))]
    heads = [normal(rng, (1, 2, 128, 64), "float16") for _ in range(4)]
    return {
        block: [image, filters[0], channels],
        dense: rows,
        norm: rows,
        attention: heads[:3],
        training: [image, filters[1], channels, dy],
        attention_gradient: heads,
    }


def compare(function, arrays):
    exact = interpret(function, *arrays)
    expected = [each.values for each in exact] if isinstance(exact, list) else exact.values
    try:
        check(execute(function, *arrays), expected, "float16", tolerance=1e-2)
    except (AssertionError, dnn.CudnnError) as error:
        return f"{function.__name__}: {error!r}"
    return function.__name__


def main():
    """Prints the version, then the name of each program, with whatever was wrong with it."""
    print(dnn.bindings.get_version(), flush=True)
    with ThreadPoolExecutor() as pool:  # side by side, since compiling takes most of the time
        for line in pool.map(compare, *zip(*programs().items(), strict=True)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
