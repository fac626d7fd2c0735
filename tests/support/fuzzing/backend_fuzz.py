"""Sample backend descriptors, and a fuzzer that fills every kind with random attributes."""

import contextlib
import functools
from importlib.resources import files

import numpy as np
from support.calls.drawing import drawn
from support.fuzzing.misfits import MISFITS, REFUSALS
from support.fuzzing.survival import report

from cudnn_cy import bindings as b
from cudnn_cy.bindings import _schema, backend

FUZZED = ["backend_set_attribute", "backend_initialize", "backend_finalize", "backend_get_attribute"]


def tensor(uid, dims=(2, 16, 8, 8), strides=(1024, 1, 128, 16)):
    return backend.Tensor(
        data_type=b.DataType.HALF, dimensions=dims, strides=strides, unique_id=uid, byte_alignment=16
    ).finalize()


def convolution_graph(handle=None):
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
    return backend.OperationGraph(ops=[operation.finalize()], handle=handle).finalize()


def h100():
    description = files("cudnn_cy").joinpath("_compiler/targets/h100.json").read_text()
    return backend.DeviceProperties(json_representation=description).finalize()


def heuristics(graph):
    return backend.EngineHeuristics(operation_graph=graph, mode=b.BackendHeurMode.A, deviceprop=h100()).finalize()


@functools.cache
def execution_plan(handle, variant):
    """Of a convolution. The variants: the best engine, one that needs a workspace, and one that fills CUDA graphs."""
    configs = backend.EngineHeuristics(operation_graph=convolution_graph(handle), mode=b.BackendHeurMode.A).finalize()
    for config in configs.results:
        notes = [getattr(note, "name", "") for note in config.engine.behavior_note]
        with contextlib.suppress(b.NotSupportedError):
            if variant != 2 or "SUPPORTS_CUDA_GRAPH_NATIVE_API" in notes:
                plan = backend.ExecutionPlan(engine_config=config, handle=handle).finalize()
                if plan.workspace_size <= 4 << 20 and (variant != 1 or plan.workspace_size):
                    return plan
    return execution_plan(handle, 0) if variant else None


@functools.cache
def sample_parts():
    graph = convolution_graph()
    config = heuristics(graph).results[0]
    operation = graph.ops[0]
    parts = [h100(), graph, operation, operation.conv_desc, operation.x, operation.w, config, config.engine]
    parts.append(backend.Pointwise(mode=b.PointwiseMode.ADD, math_prec=b.DataType.FLOAT).finalize())
    parts.append(backend.Matmul(comp_type=b.DataType.FLOAT).finalize())
    parts.append(backend.Reduction(operator=b.ReduceTensorOp.ADD, comp_type=b.DataType.FLOAT).finalize())
    return parts


def fill(kind, attributes, rng, note):
    """Builds, finalizes and reads one descriptor. Returns whether cuDNN accepted it."""

    def call(function, *arguments):
        assert function in FUZZED
        arguments = [descriptor, *arguments]
        if rng.random() > 0.97:
            arguments[rng.randrange(len(arguments))] = rng.choice(MISFITS)
        calls.append(f"{function}{tuple(arguments[1:])!r:.200}")
        note(f"{kind}: {', after '.join(calls[:-20:-1])}")
        with contextlib.suppress(*REFUSALS):
            getattr(b, function)(*arguments)

    try:
        descriptor, calls = getattr(backend, kind)(), []
    except b.CudnnError:
        return False
    share = rng.choice([1, 0.9, 0.6, 0.3, 0])
    for name, attribute in attributes.items():
        if rng.random() < share and not attribute.read_only and not attribute.is_question:
            count = rng.choice([1, 0, 2, 2, 4, 4, 9, 300]) if attribute.many else 1
            word = rng.choice(attribute.types)
            values = [random_value(rng, word, attribute, sample_parts()) for _ in range(min(count, 9))]
            values = (values * count)[:count]
            if values and rng.random() > 0.95:
                values[-1] = rng.choice(MISFITS)
            call("backend_set_attribute", name, None, values[0] if word == "SHAPES" and values else values)
        if rng.random() > 0.98 and hasattr(b, "backend_initialize"):
            call("backend_initialize")
    call("backend_finalize")
    for name in attributes if descriptor.finalized else ():
        call("backend_get_attribute", name, None, None)
    with contextlib.suppress(*REFUSALS):
        backend.OperationGraph(ops=[descriptor]).finalize()
    return descriptor.finalized


def search(kind, note):
    attributes = {n: a for n, a in _schema.ATTRIBUTES.items() if a.label.decode().startswith(f"{kind}.")}
    return sum(drawn(lambda rng: fill(kind, attributes, rng, note), 8, copies=10))


def fuzz():
    """Prints how many descriptors of each kind cuDNN accepted."""
    report([functools.partial(search, kind.name) for kind in _schema.KINDS.values()])


def random_value(rng, word, attribute, parts):
    if word == "BACKEND_DESCRIPTOR":
        return rng.choice([part for part in parts if part.kind in attribute.kinds] or parts)
    if word in _schema.ENUMS:
        return rng.choice(list(_schema.ENUMS[word]))
    choices = {"CHAR": ["", "{}", "x"], "BOOLEAN": [False, True], "HOST_VALUE": [np.float32(1)], "SHAPES": [[[1, 2]]]}
    return rng.choice(choices.get(word, [0, 1, 1, 2, 2, 4, 16, -1, 2**31 - 1]))
