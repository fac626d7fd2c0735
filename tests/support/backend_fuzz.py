"""Sample backend descriptors, and a fuzzer that fills every kind with random attributes."""

import contextlib
import random
from importlib.resources import files

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy.bindings import _schema, backend

REFUSALS = (b.CudnnError, TypeError, ValueError, OverflowError)


def tensor(uid, dims=(2, 16, 8, 8), strides=(1024, 1, 128, 16)):
    return backend.Tensor(
        data_type=b.DataType.HALF, dimensions=dims, strides=strides, unique_id=uid, byte_alignment=16
    ).finalize()


def convolution_graph():
    convolution = backend.Convolution(
        comp_type=b.DataType.FLOAT,
        conv_mode=b.ConvolutionMode.CROSS_CORRELATION,
        spatial_dims=2,
        dilations=(1, 1),
        filter_strides=(1, 1),
        pre_paddings=(0, 0),
        post_paddings=(0, 0),
    ).finalize()
    w = tensor(2, (16, 16, 1, 1), (16, 1, 16, 16))
    operation = backend.OperationConvolutionForward(
        x=tensor(1), w=w, y=tensor(3), conv_desc=convolution, alpha=1, beta=0
    )
    return backend.OperationGraph(ops=[operation.finalize()]).finalize()


def h100():
    description = files("cudnn_cy").joinpath("_compiler/targets/h100.json").read_text()
    return backend.DeviceProperties(json_representation=description).finalize()


def heuristics(graph):
    return backend.EngineHeuristics(operation_graph=graph, mode=b.BackendHeurMode.A, deviceprop=h100()).finalize()


def fuzz(rounds):
    """Builds, finalizes and reads `rounds` descriptors of each kind. Returns how many cuDNN accepted."""
    graph = convolution_graph()
    config = heuristics(graph).results[0]
    operation = graph.ops[0]
    parts = [h100(), graph, operation, operation.conv_desc, operation.x, operation.w, config, config.engine]
    parts.append(backend.Pointwise(mode=b.PointwiseMode.ADD, math_prec=b.DataType.FLOAT).finalize())
    parts.append(backend.Matmul(comp_type=b.DataType.FLOAT).finalize())
    parts.append(backend.Reduction(operator=b.ReduceTensorOp.ADD, comp_type=b.DataType.FLOAT).finalize())
    accepted = 0
    for kind in _schema.KINDS.values():
        attributes = {n: a for n, a in _schema.ATTRIBUTES.items() if a.label.decode().startswith(f"{kind.name}.")}
        for seed in range(rounds):
            rng = random.Random(seed)
            share = rng.choice([0, 0.3, 0.6, 0.9, 1])
            with contextlib.suppress(*REFUSALS):
                descriptor = getattr(backend, kind.name)()
                for name, attribute in attributes.items():
                    if rng.random() < share and not attribute.read_only and not attribute.is_question:
                        count = rng.choice([0, 1, 2, 2, 4, 4, 9, 300]) if attribute.many else 1
                        word = rng.choice(attribute.types)
                        values = [random_value(rng, word, attribute, parts) for _ in range(count)]
                        with contextlib.suppress(*REFUSALS):
                            descriptor.set_attribute(name, None, values[0] if word == "SHAPES" else values)
                    if rng.random() < 0.02:
                        with contextlib.suppress(*REFUSALS):
                            descriptor.initialize()
                descriptor.finalize()
                accepted += 1
                for name in attributes:
                    with contextlib.suppress(*REFUSALS):
                        descriptor.get_attribute(name)
                backend.OperationGraph(ops=[descriptor]).finalize()
    return accepted


def random_value(rng, word, attribute, parts):
    if word == "BACKEND_DESCRIPTOR":
        return rng.choice([part for part in parts if part.kind in attribute.kinds] or parts)
    if word in _schema.ENUMS:
        return rng.choice(list(_schema.ENUMS[word]))
    choices = {"CHAR": ["", "{}", "x"], "BOOLEAN": [False, True], "HOST_VALUE": [np.float32(1)], "SHAPES": [[[1, 2]]]}
    return rng.choice(choices.get(word, [0, 1, 1, 2, 2, 4, 16, -1, 2**31 - 1]))
