"""Another library's writes and reads in a fused function would happen only once, so they are refused."""

import numpy as np
import pytest

import cudnn_cy as dnn

X = dnn.Spec((4,), "float32")


def trace(function):
    return dnn.fuse(function)._record((np.ones(X.shape, X.dtype),), {})


@pytest.mark.parametrize(
    "write",
    [
        lambda torch, w: torch.optim.SGD([w], 1.0, foreach=True).step(),
        lambda torch, w: torch._foreach_lerp_([torch.ones(4), w], [torch.zeros(4)] * 2, 0.5),
        lambda torch, w: torch.ops.aten.add_.Tensor(w, torch.ones(4)),
        lambda torch, w: torch.nn.functional.hardtanh(w, 0, 0.5, inplace=True),
        lambda torch, w: torch.nn.init.constant_(w, 3),
        lambda torch, w: setattr(w, "data", torch.zeros(4)),
        lambda torch, w: torch.nn.functional.batch_norm(torch.zeros(2, 4), w, torch.ones(4), training=True),
    ],
)
def test_pytorch_writes_nothing(write):
    torch = pytest.importorskip("torch")
    w = torch.ones(4)
    w.grad = torch.ones(4)
    with pytest.raises(ValueError, match="writes to a tensor"):
        trace(lambda x: [write(torch, w), -x][1])
    assert w.tolist() == [1] * 4


@pytest.mark.parametrize("read", [lambda w: float(f"{w[0]:.3f}"), lambda w: complex(w[0]).real])
def test_pytorch_reads_no_element(read):
    w = pytest.importorskip("torch").ones(4)
    with pytest.raises(ValueError, match="reads a tensor's elements"):
        trace(lambda x: x * read(w))
