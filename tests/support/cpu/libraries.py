"""What the libraries' calls compute, in NumPy.

A product is evaluated from its description alone, which checks how it was described; cuDNN's modes are taken at their
word. Attention and the fixed-function calls of cuDNN are evaluated from their nodes.
"""

import functools

import numpy as np
from support import interpreter
from support.rules import rules_attention

from cudnn_cy._compiler.cudnn.descriptions import _DATA_TYPES
from cudnn_cy._core import host
from cudnn_cy._ir.linear import Geometry

_DTYPES = {name: dtype for dtype, name in _DATA_TYPES.items() if dtype != "bool"}
_NAMES = {"swish": "silu"}
_PRODUCTS = {
    "OperationConvolutionForward": ("conv", "x", "w", "y"),
    "OperationConvolutionBackwardData": ("conv_backward_data", "dy", "w", "dx"),
    "OperationConvolutionBackwardFilter": ("conv_backward_filter", "x", "dy", "dw"),
    "OperationMatmul": ("matmul", "adesc", "bdesc", "cdesc"),
}


def numbers(storage, dtype):
    return host.convert(storage, dtype, interpreter.carrier(dtype).name).copy()


def rounded(values, dtype):
    return host.convert(interpreter.saturated(values, dtype) if "int" in dtype else np.asarray(values), None, dtype)


def _mode(name, *xs):
    name = name.lower().removeprefix("cmp_").removesuffix("_fwd")
    return interpreter.MODES[_NAMES.get(name, name)](*xs)


def _pointwise(operation, *xs):
    settings = operation.get("pw_descriptor")
    mode = settings.get("mode").name
    xs = [x.astype(_DTYPES[settings.get("math_prec").name]) for x in xs]
    xs = [x * (operation.get(f"alpha{index}") or 1) for index, x in enumerate(xs, 1)]
    if mode in ("IDENTITY", "BINARY_SELECT"):
        return np.where(xs[2], *xs[:2]) if xs[1:] else xs[0]
    return _mode(mode, *(x.astype(np.float64) for x in xs))


def _product(operation, name, a, b, shape):
    if name == "matmul":
        return a.astype(np.float64) @ b
    window = operation.get("conv_desc").get
    sizes = map(window, ("filter_strides", "pre_paddings", "post_paddings", "dilations"))
    x, w = (operation.get(n) or operation.get(f"d{n}") for n in "xw")
    groups = x.get("dimensions")[1] // w.get("dimensions")[1]
    params = {"geometry": Geometry(*sizes, groups, window("conv_mode").name == "CONVOLUTION"), "dtype": None}
    assert operation.get("beta") == 0
    rule = functools.partial(interpreter.RULES[name], **params, **({"shape": shape} if "_" in name else {}))
    y = operation.get("alpha") * rule(a, b)
    if name == "conv_backward_data" and (is_spoiled := ~np.isfinite(b)).any():
        # Where a tap misses dy, an engine may multiply its weight by zero or skip it.
        totals = is_spoiled.reshape(groups, -1, b.shape[1], b[0, 0].size).sum((1, 3))
        is_missed = rule(np.ones(a.shape), is_spoiled * 1.0) < totals.reshape(-1, *[1] * (y.ndim - 2))
        y[is_missed & (np.random.default_rng(0).random(shape) < 0.25)] = np.nan
    return y


def _backend(call, executor):
    views, known = {}, {}
    for operation in call.choice.graph:
        tensors = operation.tensors
        product, *names = _PRODUCTS.get(operation.kind) or (None, *list(tensors)[1:], next(iter(tensors)))
        *operands, result = (tensors[name] for name in names)
        for tensor in (x for x in tensors.values() if not x.get("is_virtual")):
            place, dtype = call.bound[tensor.get("unique_id")], _DTYPES[tensor.get("data_type").name]
            assert place.buffer.on_host == bool(tensor.get("is_by_value"))
            assert place.buffer.on_host or executor.address(place) % tensor.get("byte_alignment") == 0
            views[tensor] = executor.view(place, dtype, tensor.get("dimensions"), tensor.get("strides"))
            known.setdefault(tensor, numbers(views[tensor], dtype))
        xs, shape = [known[x] for x in operands], result.get("dimensions")
        y = _product(operation, product, *xs, shape) if product else _pointwise(operation, *xs)
        assert y.shape == shape
        dtype = _DTYPES[result.get("data_type").name]
        known[result] = numbers(rounded(y, dtype), dtype)
        if not result.get("is_virtual"):
            views[result][...] = rounded(y, dtype)
    first = call.choice.graph[0]
    factors = [first.get(name) for name in _PRODUCTS.get(first.kind, ())[1:3]]
    written = [x for x in views if call.bound[x.get("unique_id")].buffer in {y.buffer for y in call.writes}]
    for y, x in ((y, x) for y in written for x in views if x is not y):
        is_same = views[x].__array_interface__ == views[y].__array_interface__ and x not in factors
        assert is_same or not np.shares_memory(views[x], views[y]), "a step overwrites what it still reads"


def _cublas(call, executor):
    problem = call.problem

    def matrices(place, described):
        shape = problem.batch, described.rows, described.columns
        assert described.column_stride >= described.rows and executor.address(place) % described.alignment == 0
        view = executor.view(place, described.dtype, shape, (described.batch_stride, 1, described.column_stride))
        return view.swapaxes(1, 2) if described.is_transposed else view

    a, b, c, d = map(matrices, call.operands[:4], (problem.a, problem.b, problem.d, problem.d))
    assert not np.shares_memory(a, d) and not np.shares_memory(b, d), "a step overwrites what it still reads"
    y = call.alpha * (numbers(a, problem.a.dtype) @ numbers(b, problem.b.dtype))
    if call.beta:
        y += call.beta * numbers(c, problem.d.dtype)
    if problem.has_bias:
        y += numbers(executor.view(call.operands[4], problem.d.dtype, (problem.d.rows, 1), (1, 1)), problem.d.dtype)
    d[...] = rounded(interpreter.MODES["gelu_tanh"](y) if problem.has_gelu else y, problem.d.dtype)


def _by_its_nodes(call, executor):
    made = {value for node in call.nodes for value in node.outputs}
    given = {x: numbers(executor.operand(place), x.dtype) for x, place in call.values.items() if x not in made}
    wanted = [value for value in call.values if value in made]
    node, results = call.nodes[0], dict(zip(wanted, interpreter.evaluate(wanted, given), strict=True))
    if node.name in ("attention", "attention_backward"):
        with np.errstate(all="ignore"):
            results = rules_attention.as_an_engine_leaves_them(node, [given[x] for x in node.inputs], results)
    for value, result in results.items():
        executor.view(call.values[value])[...] = rounded(result, value.dtype)


def run(call, executor):
    if call.engine == "cublasLtMatmul":
        return _cublas(call, executor)
    is_product = call.kind == "backend" and call.nodes[0].name.startswith(("conv", "matmul"))
    return (_backend if is_product else _by_its_nodes)(call, executor)
