"""PyTorch's own samples of its functions: values and gradients in float64, in the interpreter."""

import warnings

import numpy as np
import pytest
from support.running import Array, array, check, interpret

import cudnn_cy as dnn
from cudnn_cy._tracing import nests

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
with torch.backends.__allow_nonbracketed_mutation():  # the import would forbid other tests to set PyTorch's switches
    op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db

NAMES = """zeros ones full arange zeros_like ones_like full_like view max min logsumexp all any tril triu roll repeat
    repeat_interleave unbind normalize pixel_shuffle pixel_unshuffle adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d mse_loss l1_loss binary_cross_entropy binary_cross_entropy_with_logits bmm einsum
    embedding gather scatter scatter_add index_select index_add index_copy cumsum topk sort argsort
    __getitem__""".split()  # noqa: SIM905
INFOS = [info for info in op_db if info.name.removeprefix("nn.functional.") in NAMES]


def as_array(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return array((tensor.double() if tensor.is_floating_point() else tensor).detach().numpy(), dtype)


def compare(info, name, sample):
    keywords = {key: x for key, x in sample.kwargs.items() if key not in ("device", "requires_grad")}
    given = ((sample.input, *sample.args), keywords)
    tensors = [x for x in nests.leaves(given) if torch.is_tensor(x)]
    if name == "einsum":  # its samples have the operands first
        given = ((*sample.args, *sample.input), keywords)
    if name == "embedding":  # and these the table
        given = ((*sample.args, sample.input), keywords)
    expected = nests.leaves(info.op(sample.input, *sample.args, **keywords))
    if name == "repeat_interleave":
        keywords["output_size"] = expected[0].shape[keywords.get("dim", 0)]

    def call(*xs):
        ours = dict(zip(map(id, tensors), xs, strict=True))
        args, kwargs = nests.map_leaves(lambda x: ours.get(id(x), x), given)
        function = getattr(dnn.Tensor if name in ("view", "repeat", "__getitem__") else dnn, name)
        return nests.leaves(function(*args, **kwargs))

    arrays = list(map(as_array, tensors))
    if name == "__getitem__" and any(x.dtype == torch.bool for x in tensors):
        with pytest.raises(dnn.NotSupportedError, match="depends on its values"):
            interpret(call, *arrays)
        return
    assert_same(interpret(call, *arrays), expected)
    if varying := [y for y in expected if y.requires_grad]:
        cotangents = [torch.randn_like(y) if y.requires_grad else y for y in expected]
        sources = [x for x in tensors if x.requires_grad]
        chosen = [dy for dy, y in zip(cotangents, expected, strict=True) if y.requires_grad]
        gradients = torch.autograd.grad(varying, sources, chosen, materialize_grads=True)

        def pulled_back(*xs):
            found = dnn.vjp(call, *xs[: len(tensors)])[1](list(xs[len(tensors) :]))
            return [dx for dx, x in zip(found, tensors, strict=True) if x.requires_grad]

        assert_same(interpret(pulled_back, *arrays, *map(as_array, cotangents)), gradients)


def assert_same(actual, expected):
    expected = list(map(as_array, expected))
    for found, wanted in zip(actual, expected, strict=True):
        check(Array(np.asarray(found.values), found.dtype), wanted.values, wanted.dtype, floor=1)


def test_each_function_has_samples():
    assert {info.name.removeprefix("nn.functional.") for info in INFOS} == set(NAMES)


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.formatted_name)
def test_the_samples_agree(info):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd))
        assert samples
        for sample in samples:
            print(sample.summary())
            compare(info, info.name.removeprefix("nn.functional."), sample)
