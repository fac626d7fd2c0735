"""A traced function follows the state that it reads through an installed package, a library or an extension."""

import argparse
import builtins
import cProfile
import ctypes
import decimal
import fractions
import functools
import importlib.util
import io
import json
import locale
import logging
import math
import mmap
import os
import pickle
import pstats
import queue
import re
import sqlite3
import string
import subprocess
import sys
import threading
import time
import types
import unittest.mock
import warnings
import weakref

import numpy as np
import pytest
from support.traces import X, counted

import cudnn_cy as dnn
from cudnn_cy._tracing.staleness import MANY_TRACES

PACKAGE = """
import time

RATE, calls = 2.0, 0

def rate():
    return RATE

def unused():
    return time.time() * OTHER

class Config:
    def __str__(self): return str(rate())
    def __repr__(self): return str(rate())
    def __hash__(self): return int(rate())
    def __array__(self, dtype=None, copy=None): return numpy.array(rate())
    def __getitem__(self, key): return rate()
    def __enter__(self): return self
    def __exit__(self, *error): self.result = rate()
    def forward(self): return unused()
    def linear(self): return rate()

    def count(self):
        global calls
        calls += 1
        return calls + 0

    def table(self): return TABLE * 2
    def write(self): numpy.add(TABLE, 1, out=TABLE)
    def draw(self): return GENERATOR.random()
"""


@pytest.fixture(params=["site-packages", "dist-packages"])
def package(request):
    module = types.ModuleType("rates")
    module.numpy, module.TABLE, module.GENERATOR = np, X.copy(), np.random.default_rng(0)
    exec(compile(PACKAGE, f"/lib/{request.param}/rates.py", "exec"), vars(module))
    return module


def after_a_block(kind):
    with kind() as block:
        pass
    return block.result


OF_A_PACKAGE = {
    "__str__": lambda config: float(str(config)),
    "__repr__": lambda config: float(f"{config!r}"),
    "a percent sign": lambda config: float("%s" % config),  # noqa: UP031
    "__hash__": hash,
    "__array__": lambda config: float(np.asarray(config)),
    "__getitem__": lambda config: config[0],
    "__exit__": lambda config: after_a_block(type(config)),
    "a computed name": lambda config, name="LINEAR": getattr(config, name.lower())(),
}


@pytest.mark.parametrize("name", OF_A_PACKAGE)
def test_what_runs_of_an_installed_package_is_followed(package, name):
    config, read = package.Config(), OF_A_PACKAGE[name]
    call = counted(lambda x: x * read(config))
    assert [call(), call(), setattr(package, "RATE", 5.0), call(), call()] == [1, 1, None, 2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("name", OF_A_PACKAGE)
def test_its_new_value_is_used(package, name):
    config, read = package.Config(), OF_A_PACKAGE[name]
    fused = dnn.fuse(lambda x: x * read(config))
    assert [fused(X)[0], setattr(package, "RATE", 5.0), fused(X)[0]] == [2, None, 5]


def test_what_does_not_run_is_not(package):
    config = package.Config()
    call = counted(lambda x: x * (config.linear() if x.ndim == 1 else config.forward()))
    assert [call(), setattr(package, "OTHER", 1), call()] == [1, None, 1]
    assert [call(X[None]), call(X[None]), call()] == [2, 3, 3]


def test_a_package_s_writes_and_arrays_are_seen(package):
    config = package.Config()
    counting, writing = counted(lambda x: x * config.count()), counted(lambda x: [config.write(), x + 1][1])
    assert [counting(), counting(), writing(), writing()] == [1, 2, 1, 2]
    reading = counted(lambda x: x * config.table())
    assert [reading(), reading(), package.TABLE.fill(7), reading()] == [1, 1, None, 2]
    drawing = counted(lambda x: x * config.draw())
    assert [drawing(), drawing()] == [1, 2]


def test_a_profiler_keeps_running(package):
    config = package.Config()
    call = counted(lambda x: x * config.linear())
    with cProfile.Profile() as profile:
        assert [call(), setattr(package, "RATE", 5.0), call()] == [1, None, 2]
        package.rate()
    assert [figures[0] for (*_, name), figures in pstats.Stats(profile).stats.items() if name == "rate"] == [3]


def test_a_call_from_a_debugger_s_hook_is_not_kept(package):
    """No other hook runs meanwhile."""
    config, counts = package.Config(), []
    call, former = counted(lambda x: x * config.linear()), sys.gettrace()
    sys.settrace(lambda *_: None if counts else counts.append(call()))
    try:
        package.rate()
    finally:
        sys.settrace(former)
    assert [*counts, call(), call()] == [1, 2, 2]


class Scaled:
    scale = 2


def holding(make, read):
    return lambda: functools.partial(lambda holder, x: x * read(holder), make())


def filled_queue():
    items = queue.Queue()
    for item in range(3):
        items.put(item)
    return items


UNGUARDED = {
    "a C function": holding(lambda: ctypes.CDLL(None).rand, lambda rand: rand()),
    "a C variable": holding(lambda: ctypes.c_float(2), lambda number: number.value),
    "mapped memory": holding(lambda: mmap.mmap(-1, 8), lambda memory: memory[0]),
    "a database": holding(lambda: sqlite3.connect(":memory:"), lambda db: db.execute("select 2").fetchone()[0]),
    "a buffer": holding(lambda: io.StringIO("2"), lambda text: int(text.getvalue())),
    "a queue": holding(filled_queue, lambda items: items.get_nowait()),
    "an event's bound method": holding(lambda: threading.Event().is_set, lambda is_set: is_set()),
    "a module as a value": holding(lambda: types.SimpleNamespace(clock=time), lambda m: m.clock.monotonic()),
    "a module's member by name": holding(lambda: "monotonic", lambda name: getattr(time, name)()),
    "a weak proxy": holding(lambda: weakref.proxy(Scaled), lambda kind: kind.scale),
    "a context of decimal": holding(list, lambda _: decimal.getcontext().prec),
    "the locale": holding(list, lambda _: len(locale.localeconv())),
    "a pickled copy": holding(lambda: argparse.Namespace(a=2), lambda a: len(pickle.dumps(a))),
    "equal namespaces": holding(lambda: argparse.Namespace(a=2), lambda a: a == argparse.Namespace(a=2)),
    "a registry of subclasses": holding(lambda: Scaled, lambda kind: len(kind.__subclasses__())),
    "a mock": holding(lambda: unittest.mock.MagicMock(scale=2), lambda mock: mock.scale),
    "the load": holding(list, lambda _: os.getloadavg()[0]),
    "NumPy's options": holding(list, lambda _: np.get_printoptions()["precision"]),
    "a polynomial": holding(lambda: np.poly1d([1, 2]), lambda p: float(p(1))),
}


@pytest.mark.parametrize("name", UNGUARDED)
def test_what_no_guard_can_hold_is_read_at_each_call(name, caplog):
    call = counted(UNGUARDED[name]())
    with caplog.at_level(logging.DEBUG, "cudnn_cy"):
        assert [call(), call(), call()] == [1, 2, 3]
    assert "is traced again" in caplog.text


EXTENSION = """
cdef double rate = 2

def scaled(x):
    return x * rate

class Plain:
    def read(self):
        return rate

cdef class Compiled:
    def __float__(self):
        return rate
"""


def test_so_is_what_an_extension_holds(tmp_path):
    (source := tmp_path / "compiled_rate.pyx").write_text(EXTENSION)
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-qi3", source]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"CFLAGS": "-O0"})
    spec = importlib.util.spec_from_file_location(source.stem, *tmp_path.glob("*.so"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    plain, compiled, kinds = module.Plain(), module.Compiled(), {"a": module.Compiled}
    for function in (
        module.scaled,
        lambda x: module.scaled(x),
        lambda x: x * plain.read(),
        lambda x: x * float(compiled),
        lambda x: x * float(kinds["a"]()),
    ):
        call = counted(function)
        assert [call(), call()] == [1, 2]
    call = counted(lambda x: x * isinstance(x, module.Compiled))
    assert [call(), call()] == [1, 1]


GUARDED = {
    "a view of memory": (lambda: memoryview(bytearray(1)), lambda m: m[0], lambda m: m.__setitem__(0, 5)),
    "a bound slot": (lambda: [2].__getitem__, lambda get: get(0), lambda get: get.__self__.insert(0, 5)),
    "a template": (
        lambda: string.Template("2"),
        lambda text: int(text.substitute()),
        lambda text: setattr(text, "template", "5"),
    ),
    "the text of a namespace": (lambda: argparse.Namespace(a=2), lambda a: len(str(a)), lambda a: setattr(a, "a", 50)),
    "simple namespaces that are compared": (
        lambda: (types.SimpleNamespace(gain=2), types.SimpleNamespace(gain=2)),
        lambda pair: pair[0] == pair[1],
        lambda pair: setattr(pair[0], "gain", 5),
    ),
    "one that is sought among new ones": (
        lambda: types.SimpleNamespace(gain=2),
        lambda one: one in [types.SimpleNamespace(gain=2)],
        lambda one: setattr(one, "gain", 5),
    ),
    "the environment as a value": (
        lambda: types.SimpleNamespace(settings=os.environ),
        lambda m: len(m.settings.get("CUDNN_CY_TEST_TEXT", "")),
        lambda m: m.settings.update(CUDNN_CY_TEST_TEXT="a"),
    ),
    "a getter": (list, lambda _: sys.getrecursionlimit(), lambda _: sys.setrecursionlimit(sys.getrecursionlimit() + 1)),
    "a new builtin": (
        lambda: setattr(builtins, "TEST_RATE", 2),
        lambda _: TEST_RATE,  # noqa: F821
        lambda _: setattr(builtins, "TEST_RATE", 5),
    ),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_library_s_state_is_guarded(name, monkeypatch):
    monkeypatch.setenv("CUDNN_CY_TEST_TEXT", "")
    monkeypatch.setattr(builtins, "TEST_RATE", 0, raising=False)
    make, read, write = GUARDED[name]
    holder = make()
    call = counted(lambda x: x * read(holder))
    assert [call(), call(), write(holder), call(), call()] == [1, 1, None, 2, 2]


def test_the_logger_warns_once_of_a_trace_at_every_call(caplog):
    call = counted(lambda x: x * time.process_time_ns())
    assert [call() for _ in range(2 * MANY_TRACES)][-1] == 2 * MANY_TRACES
    assert caplog.messages == ["<lambda> is traced at every call: time.process_time_ns may differ"]


def test_a_function_that_does_not_run_changes_nothing():
    def function(x):
        if x.ndim > 1:
            subprocess.run("true", check=True)
        return x + 1

    call = counted(function)
    assert [call(), call()] == [1, 1]


def test_what_answers_from_its_arguments_or_only_reports_traces_once():
    lock, held = threading.Lock(), types.SimpleNamespace(kind=queue.Queue, items=queue.Queue())

    def function(x):
        with lock, warnings.catch_warnings():
            print(os.path.basename("a/b"), file=sys.stderr)
            logging.getLogger(__name__).info("tracing")
        if isinstance(x, queue.Queue) or held.items is None or sys.version_info < (3,):
            sys.exit("not an array")
        scale = math.prod(json.loads("[1, 2]")) * float(fractions.Fraction(1, 2)) * len(re.findall("a", "aa"))
        return x * scale * np.hanning(4).astype(np.float32)

    call = counted(function)
    assert [call(), call()] == [1, 1]


def test_pytorch_s_getters_are_guarded_with_their_arguments():
    torch = pytest.importorskip("torch")

    def function(x, device="cpu"):
        size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        bits = torch.finfo(torch.get_autocast_dtype("cpu")).bits
        return (
            x
            * size
            * bits
            * torch.is_autocast_enabled(device)
            * (torch.initial_seed() % 9)
            * torch.backends.cudnn.is_available()
        )

    call = counted(function)
    assert [call(), call(), torch.manual_seed(torch.initial_seed() // 2 + 7) and call(), call()] == [1, 1, 2, 2]
    with torch.autocast("cpu"):
        assert [call(), call()] == [3, 3]
    generator = torch.Generator()
    call = counted(lambda x: x * (generator.initial_seed() % 9))
    assert [call(), call()] == [1, 2]


@pytest.mark.parametrize("family", ["Llama", "GPT2", "Bert"])
def test_a_closure_over_a_whole_model_traces_once(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 8}
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes))
    call = counted(lambda x: x * model.get_input_embeddings().weight.shape[1] * model.config.initializer_range)
    assert [call(), call(), setattr(model.config, "initializer_range", 1.0), call(), call()] == [1, 1, None, 2, 2]


def test_an_interpreter_of_an_exported_program_follows_its_graph():
    torch = pytest.importorskip("torch")
    program = torch.export.export(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), (torch.ones(4),))

    class Interpreter(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            return getattr(dnn, target.__name__.partition(".")[0])(*args) * len(target._schema.arguments)

    call = counted(lambda x: Interpreter(program.graph_module).run(x)[0])
    assert [call(), call()] == [1, 1]
    [*program.graph.nodes][1].target = torch.ops.aten.sin.default
    assert [call(), call()] == [2, 2]
