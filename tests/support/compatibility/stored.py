"""Samples of all that can be pickled. Run with a file name, it writes them; a committed file never changes."""

import pickle
import sys
from pathlib import Path

import numpy as np
from support import interpreter

import cudnn_cy as dnn
from cudnn_cy import layers

IMAGE = (2, 8, 6, 6)


def values(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def everything(x, recurrent):
    """Each primitive that has a meaning apart from random numbers."""
    w, ones = dnn.constant(values(1, 8, 8, 3, 3) / 8), dnn.constant(np.ones(8, np.float32))
    rows = x.reshape(12, 2, 24)[:5, :, :4]
    half = x.reshape(1, 2, 36, 8).half()
    return [
        dnn.conv2d(x, x.reshape(8, 8, 3, 3), stride=2, padding=((1, 0), (2, 1))),
        dnn.batch_norm(dnn.conv2d(x, w), ones, ones),
        dnn.relu(dnn.batch_norm(x, None, None, training=True)),
        dnn.layer_norm(x, (6,)) @ x.mT,
        dnn.max_pool2d(x, 2) + dnn.avg_pool2d(x, 2),
        dnn.local_response_norm(x, 3),
        dnn.leaky_relu(dnn.softmax(x, 1) - 0.1, 0.2).amax(2),
        dnn.cat([dnn.pad(x, (1, 2), value=0.5), x.flip(1)], 3).contiguous("channels_last"),
        dnn.grid_sample(x, dnn.tanh(x[:, :3, :, :2]), align_corners=True),
        dnn.scaled_dot_product_attention(half, half, half, is_causal=True).float(),
        dnn.ctc_loss(dnn.log_softmax(rows, 2), dnn.constant(np.array([[1, 2], [3, 3]])), (5, 5), (2, 2)),
        recurrent(rows)[0],
        dnn.dropout(x, seed=1) * 0,
        dnn.interpolate(x, (4, 9), mode="bilinear"),
        dnn.cross_entropy(x, x.argmax(1)),
        dnn.max_pool2d(x, 2, return_indices=True)[1].float(),
        x.detach() * dnn.dequantize(dnn.constant(np.arange(18, dtype=np.uint8).reshape(6, 3) * 13), x[0, 0, :, :2], 4),
        dnn.grouped_mm(x.reshape(96, 6), x[0, :3], offs=dnn.constant(np.array([5, 5, 90]))),
        dnn.embedding(x.argmin(3), x[0, 0], padding_idx=1).cumsum(2).topk(2).values,
        dnn.varlen_attn(*[x.reshape(36, 2, 8)] * 3, *[dnn.constant(np.array([0, 6, 36], np.int32))] * 2, 30, 30),
    ]


def recurrent_layer():
    layer = layers.LSTM(4, 3)
    layer.load_state_dict({name: values(2, *array.shape) for name, array in layer.named_parameters()})
    return layer


def graph():
    made = dnn.Graph()
    results, pullback = dnn.vjp(everything, made.input("an image", IMAGE, "float32"), recurrent=recurrent_layer())
    made.output(*results, *pullback(results))
    return made


def random_graph():
    made = dnn.Graph()
    q = made.input("q", (1, 2, 64, 16), "float16")

    def gradient(q):
        return dnn.vjp(lambda q: dnn.scaled_dot_product_attention(q, q, q, dropout_p=0.5), q)[1](1.0)[0]

    made.output(dnn.dropout(q), dnn.rand_like(q), (q * q)[0, 0].multinomial(3, True), *dnn.vjp(gradient, q)[1](1.0))
    made.output(dnn.scaled_dot_product_attention(*[q.to("float8_e4m3fn")] * 3, query_scale=0.5))
    return made


def plan(**options):
    w, total = dnn.constant(values(1, 8, 8, 3, 3)), np.zeros((2, 8, 4, 4), np.float32)

    def block(x, /, weights, slope, *, scale=1.0, mode="plain"):
        y = dnn.leaky_relu(dnn.conv2d(x, w) + weights["bias"][0], slope) * (scale + 1)
        return {"y": y, "others": [dnn.add(total, y, out=total), mode]}

    weights = {"bias": (dnn.Spec((8, 1, 1), "float32"),)}
    fused = dnn.fuse(block, deterministic=True)
    return fused.compile(dnn.Spec(IMAGE, "float32"), weights, 0.25, scale=2.0, mode="kept", **options)


def pipeline():
    v, shared = np.abs(values(3, 4, 8)) + 0.5, layers.Conv2d(values(1, 8, 8, 3, 3) / 8, padding=1)
    return dnn.Pipeline(
        shared,
        layers.BatchNorm(*v),
        layers.Residual(shared, layers.GELU(), shortcut={"down": layers.GroupNorm(2, v[0])}, activation=dnn.tanh),
        layers.Function(dnn.mul, dnn.constant(v[0, :6])),
        dnn.fuse(dnn.sigmoid, deterministic=True),
        layers.MaxPool2d(2),
        layers.Dropout(),
        layers.Flatten(),
        head=layers.Linear(values(4, 5, 72), v[0, :5]),
    ).eval()


def every_layer():
    v = values(3, 8)
    arguments = {"Function": [dnn.relu], "Pipeline": [dnn.relu], "Residual": [dnn.relu], "Linear": [values(1, 3, 6)]}
    arguments |= {"BatchNorm": [v, v * v], "InstanceNorm": [v, v * v], "LayerNorm": [6], "RMSNorm": [6]}
    arguments |= {"GroupNorm": [2], "LocalResponseNorm": [3], "Softmax": [1], "LogSoftmax": [1]}
    arguments["Embedding"] = [values(1, 5, 3), 2]
    arguments |= dict.fromkeys(("LSTM", "GRU", "RNN"), (6, 3))
    for rank in (1, 2, 3):
        arguments |= {f"{name}{rank}d": [values(1, 8, 8, *(2,) * rank)] for name in ("Conv", "ConvTranspose")}
        arguments |= {f"{name}Pool{rank}d": [2] for name in ("Max", "Avg", "AdaptiveAvg")}
    return [getattr(layers, name)(*arguments.get(name, ())).eval() for name in layers.__all__ if name != "Layer"]


def input_of(layer):
    name = type(layer).__name__
    if name == "Embedding":
        return np.array([[4, 2], [0, 4]])
    return values(0, 2, 8, *(6,) * (int(name[-2]) if name[-2:] in ("2d", "3d") else 1))


def graph_of(layer, x):
    made = dnn.Graph()
    y = layer(made.input("x", x.shape, x.dtype.name))
    made.output(y[0] if isinstance(y, tuple) else y)
    return made


def interpreted(made, *arrays):
    """The outputs of a Graph in float64."""
    recording = made._trace.record(tuple(made._outputs), dnn._compiler.policy.Policy())
    given, closed = iter(arrays), iter(recording.closed)
    inputs = recording.program.inputs
    bound = {value: np.array(next(given if slot in made._operands else closed)) for slot, value in enumerate(inputs)}
    bound = {value: x.astype(interpreter.carrier(value.dtype)) for value, x in bound.items()}
    return interpreter.evaluate(recording.program.outputs, bound)


def main(path):
    """With each object goes what it computed when it was stored."""
    x, stored = values(0, *IMAGE), {"graph": graph(), "random graph": random_graph(), "pipeline": pipeline()}
    stored |= {"layers": every_layer(), "plan": plan(target="h100")}
    expected = {
        "graph": interpreted(stored["graph"], x),
        "pipeline": interpreted(graph_of(stored["pipeline"], x), x),
        "layers": [interpreted(graph_of(each, input_of(each)), input_of(each))[0] for each in stored["layers"]],
    }
    expected = {name: [(y.shape, y.astype("<f4").tobytes()) for y in ys] for name, ys in expected.items()}
    Path(path).write_bytes(pickle.dumps(({name: pickle.dumps(x, 4) for name, x in stored.items()}, expected), 4))


if __name__ == "__main__":
    main(sys.argv[1])
