import logging

import pytest


def _bench(device, monkeypatch):
    torch = pytest.importorskip("torch")
    from support.peers.torch_backend import Bench

    torch._dynamo.reset()
    torch.manual_seed(0)
    made, logger = Bench(device, monkeypatch), logging.getLogger("cudnn_cy.torch")
    logger.addHandler(made)
    with torch._dynamo.config.patch(allow_rnn=True):
        yield made
    logger.removeHandler(made)
    torch._dynamo.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench(request, monkeypatch):
    yield from _bench(request.param, monkeypatch)


@pytest.fixture
def on_cpu(monkeypatch):
    yield from _bench("cpu", monkeypatch)


@pytest.fixture
def on_gpu(monkeypatch):
    yield from _bench("cuda", monkeypatch)
