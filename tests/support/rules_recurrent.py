"""The interpreter's rules for recurrent networks: it evaluates their unrolled form, which cuDNN's calls do not use."""

from support.interpreter import evaluate, rule

from cudnn_cy._ir import recurrent
from cudnn_cy._ir.leaves import input_array


def _evaluated(function, arrays):
    inputs = [input_array(array.shape, "float64") for array in arrays]
    return tuple(evaluate(function(inputs), dict(zip(inputs, arrays, strict=True))))


@rule("recurrent")
def _(*arrays, network, mode):
    return _evaluated(lambda inputs: recurrent.unrolled(inputs, network), arrays)


@rule("recurrent_backward")
def _(*arrays, **params):
    return _evaluated(lambda inputs: recurrent.unrolled_backward(*inputs, **params), arrays)
