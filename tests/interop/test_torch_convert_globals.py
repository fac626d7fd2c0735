"""interop.torch.convert, of a module whose code keeps state outside it."""

import builtins
import collections
import functools
import math
import re

import pytest

import cudnn_cy as dnn

torch = pytest.importorskip("torch")

from support.peers.torch_backend import assert_close, randn  # noqa: E402
from support.peers.torch_converted import interpret  # noqa: E402

convert = dnn.interop.torch.convert
SOURCE = """
kept, lazy, length, seen, table, recent, names = 0, None, 0, [], {{}}, collections.deque(maxlen=2), set()
ramp = lambda n: torch.arange(n).double() * 2
cached = functools.cache(ramp)

def make():
    cell = None
    class Model(torch.nn.Module):
        kept, lazy = 0, None
        def forward(self, x):
            global kept, lazy, length
            nonlocal cell
            {}
    return Model(), lambda: [kept, lazy, length, seen, table, list(recent), names, cell, Model.kept, Model.lazy]
"""
UNTOUCHED = [0, None, 0, [], {}, [], set(), None, 0, None]


def module_of(body):
    """The module, and a function that lists the state around it."""
    scope = {"__name__": "models", "torch": torch, "collections": collections, "functools": functools, "math": math}
    exec(SOURCE.format(body), scope)
    return scope["make"]()


STATES = [
    ("kept", "kept += 1; return x * kept"),
    ("kept", "kept += 1; return x * (kept > 100)"),
    ("Model.kept", "Model.kept += 1; return x * Model.kept"),
    ("seen", "seen.append(x.sum(0)); return x * sum(seen)"),
    ("recent", "recent.append(x); return x + recent[0]"),
    ("table", "return x * table.setdefault(0, x.sum(0))"),
    ("cell", "cell = x if cell is None else cell + x; return cell"),
]


@pytest.mark.parametrize(("name", "body"), STATES)
def test_state_is_refused_by_name_and_left_as_it_was(name, body):
    model, state = module_of(body)
    with pytest.raises(dnn.NotSupportedError, match=rf"writes to {re.escape(name)}, which is not in its state dict"):
        convert(model, randn(2, 3))
    assert state() == UNTOUCHED


CACHES = {
    "a number": "return x * table.setdefault(0, 2.0)",
    "a dict": "return x + table.setdefault(x.shape[1], ramp(x.shape[1]))",
    "a fixed key": "table['ramp'] = table['ramp'] if 'ramp' in table else ramp(3); return x + table['ramp']",
    "a global": "lazy = ramp(3) if lazy is None else lazy; return x + lazy",
    "with its length": "lazy, length = (ramp(3), 3) if length < 3 else (lazy, length); return x + lazy",
    "a class": "Model.lazy = ramp(3) if Model.lazy is None else Model.lazy; return x + Model.lazy",
    "a cell": "cell = ramp(3) if cell is None else cell; return x + cell",
    "a cached function": "return x + cached(x.shape[1])",
    "a log": "seen.append(x); names.add('x'); return x * 2",
    "the last input": "lazy = x; return x * 2",
    "the last input by key": "table['x'] = x; return x * 2",
    "the last input in a class": "Model.lazy = x; return x * 2",
}


@pytest.mark.parametrize("name", CACHES)
def test_a_cache_or_a_log_converts_and_keeps_no_fake_tensor(name):
    (model, state), x = module_of(CACHES[name]), randn(2, 3)
    layer = convert(model, x)
    assert state() == UNTOUCHED
    expected = model(x)
    assert type(expected) is torch.Tensor
    assert_close(interpret(layer, x), expected)


def test_state_is_left_as_it_was_when_the_module_raises():
    model, state = module_of("seen.append(x); kept += 1; raise KeyError('no such layer')")
    with pytest.raises(KeyError, match="no such layer"):
        convert(model, randn(2, 3))
    assert state() == UNTOUCHED


def test_what_export_patches_for_a_while_is_not_put_back():
    before = [dict(vars(each)) for each in (builtins, math, torch.nn.Module)]
    convert(module_of("return x * math.pow(max(x.shape[1], 2), math.sqrt(4))")[0], randn(2, 3))
    assert before == [dict(vars(each)) for each in (builtins, math, torch.nn.Module)]
