"""interop.torch.convert, of a module whose code keeps state outside it."""

import builtins
import collections
import functools
import math
import re
import sys
import threading
import types

import numpy as np
import pytest

import cudnn_cy as dnn

torch = pytest.importorskip("torch")

from support.peers.torch_backend import assert_close, randn  # noqa: E402
from support.peers.torch_converted import interpret  # noqa: E402

convert = dnn.interop.torch.convert
SOURCE = """
kept, lazy, length, seen, table, recent, names = 0, None, 0, [], {{}}, collections.deque(maxlen=2), set()
ramp = lambda n: torch.arange(n).double() * 2
cached, boxed = functools.cache(ramp), functools.cache(lambda n: types.SimpleNamespace(ramp=ramp(n)))
space, local, mapping, counts = types.SimpleNamespace(), threading.local(), collections.UserDict(), np.zeros(1)

class Strict(dict):
    update = clear = __delitem__ = None

strict = Strict()

def make():
    cell = None
    class Model(torch.nn.Module):
        kept, lazy = 0, None
        def forward(self, x):
            global kept, lazy, length
            nonlocal cell
            {}
    def state():
        tables = [table, mapping, strict, vars(space), vars(local), vars(ramp)]
        return [kept, lazy, length, seen, list(recent), names, cell, Model.kept, Model.lazy, *map(dict, tables)]
    return Model(), state
"""
UNTOUCHED = [0, None, 0, [], [], set(), None, 0, None, *[{}] * 6]


def module_of(body):
    """The module, and a function that lists the state around it."""
    scope = {"__name__": "models", "np": np} | {
        x.__name__: x for x in (torch, collections, functools, math, threading, types)
    }
    exec(SOURCE.format(body), scope)
    return scope["make"]()


def assert_refused(model, name):
    with pytest.raises(dnn.NotSupportedError, match=rf"writes to {re.escape(name)}, which is not in its state dict"):
        convert(model, randn(2, 3))


COUNTERS = [
    ("kept", "kept += 1; return x * kept"),
    ("kept", "kept += 1; return x * (kept > 100)"),
    ("kept", "kept = np.int64(kept + 1); return x * int(kept > 100)"),
    ("kept", "kept = not kept; return x * kept"),
    ("kept", "kept += 1; return x * (kept > 100) + table.setdefault(0, ramp(3))"),
    ("Model.kept", "Model.kept += 1; return x * Model.kept"),
    ("seen", "seen.append(1); return x * (len(seen) > 100)"),
    ("a NumPy array", "counts[0] += 1; return x * float(counts[0])"),
]


@pytest.mark.parametrize(("name", "body"), COUNTERS)
def test_a_counter_is_refused_by_name(name, body):
    assert_refused(module_of(body)[0], name)


STATES = [
    ("seen", "seen.append(x.sum(0)); return x * sum(seen)"),
    ("recent", "recent.append(x); return x + recent[0]"),
    ("table", "return x * table.setdefault(0, x.sum(0))"),
    ("cell", "cell = x if cell is None else cell + x; return cell"),
]


@pytest.mark.parametrize(("name", "body"), STATES)
def test_state_is_refused_by_name_and_left_as_it_was(name, body):
    model, state = module_of(body)
    assert_refused(model, name)
    assert state() == UNTOUCHED


CACHES = {
    "a dict": "return x + table.setdefault(x.shape[1], ramp(x.shape[1]))",
    "a fixed key": "table['ramp'] = table['ramp'] if 'ramp' in table else ramp(3); return x + table['ramp']",
    "a global": "lazy = ramp(3) if lazy is None else lazy; return x + lazy",
    "with its length": "lazy, length = (ramp(3), 3) if length < 3 else (lazy, length); return x + lazy",
    "a class": "Model.lazy = ramp(3) if Model.lazy is None else Model.lazy; return x + Model.lazy",
    "a cell": "cell = ramp(3) if cell is None else cell; return x + cell",
    "a cached function": "return x + cached(x.shape[1])",
    "a cached object": "return x + boxed(3).ramp",
    **{
        f"a new attribute of {x}": f"hasattr({x}, 'ramp') or setattr({x}, 'ramp', ramp(3)); return x + {x}.ramp"
        for x in ("space", "local", "ramp", "Model")
    },
    "a UserDict": "return x + mapping.setdefault(0, ramp(3))",
    "a dict that forbids deletion": "return x + strict.setdefault(0, ramp(3))",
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


@pytest.mark.parametrize("body", ["return x * table.setdefault(0, 2.0)", "first, kept = not kept, 1; return x + first"])
def test_what_a_first_call_sets_up_stays_and_the_layer_is_like_later_calls(body):
    (model, state), x = module_of(body), randn(2, 3)
    layer = convert(model, x)
    assert state() != UNTOUCHED
    assert_close(interpret(layer, x), model(x))


def test_what_an_import_registers_stays_beside_a_cache(tmp_path, monkeypatch):
    (tmp_path / "late_plugin.py").write_text("import registry\nregistry.functions['twice'] = lambda x: x * 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "registry", registry := types.ModuleType("registry"))
    registry.functions = {}
    body = "import late_plugin, registry; return registry.functions['twice'](x) + table.setdefault(0, ramp(3))"
    (model, state), x = module_of(body), randn(2, 3)
    layer = convert(model, x)
    assert state() == UNTOUCHED
    assert_close(interpret(layer, x), model(x))
    del sys.modules["late_plugin"]


def test_a_hook_s_log_is_undone_and_the_parameters_stay_real():
    model, outputs, x = torch.nn.Sequential(torch.nn.Linear(3, 3)).double(), {}, randn(2, 3)
    model[0].register_forward_hook(lambda module, inputs, y: outputs.update(last=y))
    weight, layer = model[0].weight, convert(model, x)
    assert not outputs and model[0].weight is weight
    assert_close(interpret(layer, x), model(x))


def test_a_container_of_the_module_is_still_the_same_object():
    model, shared = module_of("return x + self.shared.setdefault(0, ramp(3))")[0], {}
    model.shared = shared
    convert(model, randn(2, 3))
    assert model.shared is shared and not shared


def test_state_is_left_as_it_was_when_the_module_raises():
    model, state = module_of("seen.append(x); kept += 1; raise KeyError('no such layer')")
    with pytest.raises(KeyError, match="no such layer"):
        convert(model, randn(2, 3))
    assert state() == UNTOUCHED


def test_what_export_changes_for_a_while_is_not_put_back():
    before = [dict(vars(each)) for each in (builtins, math, torch.nn.Module, torch.compiler)]
    body = "return x * math.pow(max(x.shape[1], 2), torch.compiler.is_compiling()) + table.setdefault(0, ramp(3))"
    convert(module_of(body)[0], randn(2, 3))
    assert before == [dict(vars(each)) for each in (builtins, math, torch.nn.Module, torch.compiler)]
