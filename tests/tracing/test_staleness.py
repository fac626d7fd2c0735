"""A traced function follows the Python state that it reads."""

import argparse
import array
import collections
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import datetime
import functools
import logging
import operator
import os
import pathlib
import string
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
from support.traces import LARGE, X, counted

import cudnn_cy as dnn
from cudnn_cy import layers

RATE = 2.0


def of_a_cell():
    rate = 2.0

    def change():
        nonlocal rate
        rate = 5.0

    return lambda x: x * rate, change


def of_a_global():
    def helper(x):
        return x * RATE

    globals().update(RATE=2.0)
    return lambda x: helper(x), lambda: globals().update(RATE=5.0)


def of_the_environment():
    os.environ["CUDNN_CY_TEST_RATE"] = "2"
    return lambda x: x * float(os.environ["CUDNN_CY_TEST_RATE"]), lambda: os.environ.update(CUDNN_CY_TEST_RATE="5")


def held_by(make, read, write):
    def case():
        holder = make()
        return functools.partial(read, holder), lambda: write(holder)

    return case


class Model:
    shared = 2.0

    def __init__(self):
        self.scale, self.training, self.parts = 2.0, True, [types.SimpleNamespace(gain=2.0)]

    @property
    def doubled(self):
        return self.scale

    def __call__(self, x):
        return x * (2.0 if self.training else 5.0)

    @dnn.fuse
    def forward(self, x):
        return x * self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Gain(layers.Layer):
    def __init__(self):
        super().__init__()
        self.settings = {"gain": 2.0}

    def forward(self, x):
        return x * self.settings["gain"]


class Scaled(list):
    scale = 2.0

    def __float__(self):
        return self.scale

    def gain(self):
        return 2.0

    def add(self, x):
        return x * self[0]


class Adder:
    def __init__(self, times):
        self.times = times

    def add(self, x):
        return x + x * self.times


class Reader:
    def __init__(self, source):
        self.value = source.scale


def local():
    state = threading.local()
    state.scale = 2.0
    return state


def setting(name, value=5.0):
    return lambda holder: setattr(holder, name, value)


def in_a_package(*lines):
    """A function of the module rates.model with that body. RATE changes in the package, and in rates.config."""

    def case():
        package, config, model = map(types.ModuleType, ("rates", "rates.config", "rates.model"))
        sys.modules.update({"rates": package, "rates.config": config, "rates.model": model})
        package.__path__, package.config, model.__package__ = [], config, "rates"
        package.TOP = config.RATE = model.RATE_1 = 2.0
        os.environ["CUDNN_CY_TEST_RATE"] = "2"
        exec("import importlib, sys\ndef function(x):\n    " + "\n    ".join(lines), vars(model))

        def change():
            package.TOP = config.RATE = model.RATE_1 = model.LATE = 5.0
            os.environ["CUDNN_CY_TEST_RATE"] = "5"

        return model.function, change

    return case


def cached(size):
    """A cached function that reads a file, and a rate that is kept on the function."""

    @functools.lru_cache(size)
    def settings(key=None):
        pathlib.Path(__file__).read_text()
        return types.SimpleNamespace(scale=settings.rate)

    settings.rate = 2.0
    return settings


def clearing(settings):
    settings.rate = 5.0
    settings.cache_clear()
    settings()


def of_a_subclass(read, name, value, level=0):
    """`value` is set on the object's class, or on the base that many levels above it."""

    def make():
        members = {"rate": property(lambda _: 2.0), "fixed": staticmethod(lambda: 2.0), "gain": lambda _: 2.0}
        return type("Derived", (type("Base", (Model,), members),), {})()

    return held_by(make, read, lambda m: setattr(type(m).__mro__[level], name, value))


def of_a_metaclass():
    class Meta(type):
        rate = property(lambda kind: kind.hidden)

    return Meta("Kind", (), {"hidden": 2.0})


class Number(int):
    scale = 2.0


def of_a_protocol(name, use, convert=float):
    """An object whose only method, of that name, gives the scale of a model."""

    def case():
        model = Model()
        kind = type("Kind", (), {name: lambda *_: convert(model.scale)})
        holder = kind if name == "__new__" else type("Owner", (), {"rate": kind()})() if name == "__get__" else kind()
        return lambda x: x * use(holder), lambda: setattr(model, "scale", 5.0)

    return case


def trying(holder, x):
    try:
        return x * holder.gain
    except AttributeError:
        return x * 2


def suppressing(holder, x):
    with contextlib.suppress(Exception):
        return x * holder.gain
    return x * 2


def weakly(make):
    """A model, and a weak container or reference that is made of it."""
    model = Model()
    return types.SimpleNamespace(owner=model, weak=make(model))


def quiet_logger():
    logger = logging.getLogger("rates.model")
    logger.setLevel(logging.NOTSET)
    logging.getLogger("rates").setLevel(logging.ERROR)
    return logger


class Block:
    scale = 2.0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.result = self.scale


def leaving(kind, x):
    with kind() as block:
        pass
    return x * block.result


def of_a_setter(name, wrap=lambda write: write, store=lambda m: setattr(m, "gain", 1.0)):
    """An object whose member of that name multiplies what is stored by the scale of a model."""

    def case():
        model, kept = Model(), {"gain": 2.0}
        holder = type("Kind", (), {name: wrap(lambda *args: kept.update(gain=args[-1] * model.scale))})()
        return lambda x: [store(holder), x * kept["gain"]][1], lambda: setattr(model, "scale", 5.0)

    return case


def storing(holder):
    holder.gain = 1.0


def storing_an_item(holder):
    holder["gain"] = 1.0


def of_a_patch():
    string.rate = abs
    return lambda x: x * string.rate(-2), lambda: setattr(string, "rate", lambda _: 5.0)


def of_a_library_s_list():
    string.rates = [2.0]
    return lambda x: x * string.rates[0], lambda: string.rates.insert(0, 5.0)


def of_a_library_s_function():
    model = Model()
    string.rate = lambda: model.scale
    return lambda x: x * string.rate(), lambda: setattr(model, "scale", 5.0)


@pytest.fixture(autouse=True)
def unpatched():
    yield
    for name in ("rate", "rates"):
        vars(string).pop(name, None)


CASES = {
    "a cell": of_a_cell,
    "a global of a helper": of_a_global,
    "an attribute": held_by(Model, lambda m, x: x * m.scale, setting("scale")),
    "a property": held_by(Model, lambda m, x: x * m.doubled, setting("scale")),
    "a mode": held_by(Model, lambda m, x: m(x), setting("training", False)),
    "a fused method": held_by(Model, lambda m, x: m.forward(x), setting("scale")),
    "a class's attribute": held_by(
        lambda: type("Kind", (Model,), {})(), lambda m, x: x * m.shared, lambda m: setattr(type(m), "shared", 5.0)
    ),
    "one that is shadowed": held_by(Model, lambda m, x: x * m.shared, setting("shared")),
    "a computed name": held_by(Model, lambda m, x, part="le": x * getattr(m, f"sca{part}"), setting("scale")),
    "an item's attribute": held_by(
        Model, lambda m, x: sum(x * p.gain for p in m.parts), lambda m: setattr(m.parts[0], "gain", 5.0)
    ),
    "a longer list": held_by(lambda: [2.0], lambda rates, x: x * sum(rates), lambda rates: rates.append(3.0)),
    "a dict": held_by(lambda: {"a": 2.0}, lambda d, x: x * d["a"], lambda d: d.update(a=5.0)),
    "a new key": held_by(dict, lambda d, x: x * d.get("a", 2.0), lambda d: d.update(a=5.0)),
    "a set": held_by(set, lambda s, x: x * (5.0 if 1 in s else 2.0), lambda s: s.add(1)),
    "a slot": held_by(Slotted, lambda s, x: x * s.scale, setting("scale")),
    "a layer's dict": held_by(Gain, lambda g, x: g(x), lambda g: g.settings.update(gain=5.0)),
    "a rebound array": held_by(lambda: [X * 2], lambda w, x: x * w[0], lambda w: w.__setitem__(0, X * 5)),
    "an element on the host": held_by(lambda: X * 2, lambda w, x: x * w[0], lambda w: w.fill(5)),
    "NumPy's arithmetic": held_by(X.copy, lambda w, x: x * (w * 2), lambda w: w.fill(2.5)),
    "that on a large array": held_by(
        lambda: np.ones(1 << 19, "f"), lambda w, x: x * (w[:4] * 2), lambda w: w.fill(2.5)
    ),
    "a number from an operand": held_by(X.copy, lambda w, x: x * w * (1 + 1 / w.max()), lambda w: w.fill(4)),
    "an absent attribute": held_by(Model, lambda m, x: x * getattr(m, "gain", 2.0), setting("gain")),
    "a name in a variable": held_by(
        Model, lambda m, x, name="scale": x * getattr(m, name) * len("a"), setting("scale")
    ),
    "a protocol of a list's subclass": held_by(Scaled, lambda s, x: x * float(s), setting("scale")),
    "a replaced method": held_by(Scaled, lambda s, x: x * s.gain(), setting("gain", lambda: 5.0)),
    "a constructor": held_by(Model, lambda m, x: x * Reader(m).value, setting("scale")),
    "a deque": held_by(lambda: collections.deque([2.0], 1), lambda q, x: x * q[-1], lambda q: q.append(5.0)),
    "a UserDict": held_by(lambda: collections.UserDict(a=2.0), lambda d, x: x * d["a"], lambda d: d.update(a=5.0)),
    "a bound builtin": held_by(
        lambda: {}.get, lambda get, x: x * get(1, 2.0), lambda get: get.__self__.update({1: 5.0})
    ),
    "a thread's state": held_by(local, lambda t, x: x * t.scale, setting("scale")),
    "a context's": held_by(
        lambda: contextvars.ContextVar("v"), lambda v, x: x * v.get(2.0), lambda v: v.set(5.0) and None
    ),
    "all fields": held_by(Slotted, lambda s, x: x * dataclasses.astuple(s)[0], setting("scale")),
    "a branch on an operand": held_by(X.copy, lambda w, x: x * w * (2 if w[0] < 3 else 1), lambda w: w.fill(5)),
    "one on a large array": held_by(LARGE.copy, lambda w, x: x * (2 if w.max() < 3 else 5), lambda w: w.fill(5)),
    "an item that it picks": held_by(LARGE.copy, lambda w, x: x * (2, 5)[w.argmax()], lambda w: w.put(1, 5)),
    "an object with a method add": held_by(
        lambda: types.SimpleNamespace(part=Adder(1.0)), lambda m, x: m.part.add(x), setting("part", Adder(4.0))
    ),
    "a field of a format": held_by(Model, lambda m, x: x * float("{0.scale}".format(m)), setting("scale")),  # noqa: UP030, UP032
    "an array of the standard library": held_by(
        lambda: array.array("f", [2]), lambda a, x: x * a[0], lambda a: a.insert(0, 5)
    ),
    "a relative import": in_a_package("from .config import RATE", "return x * RATE"),
    "one of a module": in_a_package("from . import config", "return x * config.RATE"),
    "the package of an import": in_a_package("import rates.config", "return x * rates.TOP"),
    "an import with a new name": in_a_package("import rates.config as c", "return x * c.RATE"),
    "an imported getter": in_a_package(
        "from os import sep, getenv as get", "return x * int(get('CUDNN_CY_TEST_RATE'))"
    ),
    "a cached result": held_by(lambda: cached(None), lambda f, x: x * f().scale, lambda f: setattr(f(), "scale", 5.0)),
    "one of a bounded cache": held_by(
        lambda: cached(8), lambda f, x: x * f().scale, lambda f: setattr(f(), "scale", 5.0)
    ),
    "a cleared cache": held_by(lambda: cached(None), lambda f, x: x * f().scale, clearing),
    "a bounded one": held_by(lambda: cached(8), lambda f, x: x * f().scale, clearing),
    "an inherited attribute": held_by(
        lambda: type("Kind", (Model,), {}), lambda kind, x: x * kind.shared, setting("shared")
    ),
    "an overridden method": of_a_subclass(lambda m, x: x * m.gain(), "gain", lambda _: 5.0),
    "a replaced property": of_a_subclass(lambda m, x: x * m.rate, "rate", property(lambda _: 5.0), 1),
    "a replaced static method": of_a_subclass(lambda m, x: x * m.fixed(), "fixed", staticmethod(lambda: 5.0), 1),
    "a metaclass": held_by(of_a_metaclass, lambda kind, x: x * kind.rate, setting("hidden")),
    "a number's subclass": held_by(Number, lambda n, x: x * n.scale, setting("scale")),
    "replaced code": held_by(lambda: lambda: 2.0, lambda f, x: x * f(), setting("__code__", (lambda: 5.0).__code__)),
    "replaced defaults": held_by(lambda: lambda v=2.0: v, lambda f, x: x * f(), setting("__defaults__", (5.0,))),
    "a descriptor": of_a_protocol("__get__", lambda m: m.rate),
    "a comparison": of_a_protocol("__ge__", lambda m: m >= 1),
    "an operator": of_a_protocol("__floordiv__", lambda m: m // 1),
    "a reflected one": of_a_protocol("__ror__", lambda m: 1 | m),
    "a conversion to text": of_a_protocol("__str__", lambda m: float(str(m)), str),
    "one in an f-string": of_a_protocol("__repr__", lambda m: float(f"{m}"), str),
    "a class's __new__": of_a_protocol("__new__", lambda kind: kind()),
    "an attribute that is tried": held_by(types.SimpleNamespace, trying, setting("gain")),
    "one of a class": held_by(lambda: type("Kind", (), {}), suppressing, setting("gain")),
    "an option that is added": held_by(argparse.Namespace, lambda a, x: x * (5 if "gain" in a else 2), setting("gain")),
    "a global that is added": in_a_package("return x * globals().get('LATE', 2)"),
    "a view of a dict": held_by(
        lambda: types.SimpleNamespace(owner=(d := {"a": 2.0}), view=d.values()),
        lambda m, x: x * sum(m.view),
        lambda m: m.owner.update(a=5.0),
    ),
    "a key's attribute": held_by(
        lambda: {Model(): 1}, lambda d, x: x * sum(k.scale for k in d), lambda d: setattr(*d, "scale", 5.0)
    ),
    "the order of keys": held_by(
        lambda: {2: 0, 5: 0}, lambda d, x: x * next(iter(d)), lambda d: d.update({2: d.pop(2)})
    ),
    "a weak key's value": held_by(
        lambda: weakly(lambda m: weakref.WeakKeyDictionary({m: 2.0})),
        lambda m, x: x * sum(m.weak.values()),
        lambda m: m.weak.update({m.owner: 5.0}),
    ),
    "a weak value": held_by(
        lambda: weakly(lambda m: weakref.WeakValueDictionary(a=m)),
        lambda m, x: x * m.weak["a"].scale,
        lambda m: setattr(m.owner, "scale", 5.0),
    ),
    "an item of sys.modules": in_a_package("return x * sys.modules['rates.config'].RATE"),
    "import_module": in_a_package("return x * importlib.import_module('rates.config').RATE"),
    "a logger's level": held_by(
        quiet_logger, lambda log, x: x * (5 if log.isEnabledFor(10) else 2), lambda log: log.parent.setLevel(10)
    ),
    "that of one found by name": held_by(
        lambda: quiet_logger().name,
        lambda name, x: x * (5 if logging.getLogger(name).isEnabledFor(10) else 2),
        lambda name: logging.getLogger(name).setLevel(10),
    ),
    "the end of a with block": held_by(lambda: type("Kind", (Block,), {}), leaving, setting("scale")),
    "a global of a computed name": in_a_package("return x * globals()[f'RATE_{x.ndim}']"),
    "a methodcaller": held_by(
        lambda: types.SimpleNamespace(part=Adder(1.0), call=operator.methodcaller("add", 1.0)),
        lambda m, x: x * m.call(m.part),
        lambda m: setattr(m.part, "times", 4.0),
    ),
    "a list's subclass with a method add": held_by(
        lambda: types.SimpleNamespace(part=Scaled([2.0])), lambda m, x: m.part.add(x), lambda m: m.part.insert(0, 5.0)
    ),
    "a new class": held_by(
        lambda: type("Kind", (), {"gain": 2.0})(),
        lambda m, x: x * m.gain,
        setting("__class__", type("Other", (), {"gain": 5.0})),
    ),
    "a new __dict__": held_by(Model, lambda m, x: x * m.scale, setting("__dict__", {"scale": 5.0})),
    "an object in an array": held_by(
        lambda: np.array([Model()]), lambda a, x: x * a[0].scale, lambda a: setattr(a[0], "scale", 5.0)
    ),
    "a patch to a library": of_a_patch,
    "what a patch reads": of_a_library_s_function,
    "a library's list, as sys.argv": of_a_library_s_list,
    "the environment": of_the_environment,
}


@pytest.mark.parametrize("name", CASES)
def test_a_change_traces_again(name):
    function, change = CASES[name]()
    call = counted(function)
    assert [call(), call(), change(), call(), call()] == [1, 1, None, 2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_new_value_is_used(name):
    function, change = CASES[name]()
    fused = dnn.fuse(function)
    for expected in (2, 5):
        assert fused(X).tolist() == dnn.vjp(function, X)[1](1.0)[0].tolist() == [expected] * 4
        change()


SETTERS = {
    "a property's setter": of_a_setter("gain", lambda write: property(fset=write), storing),
    "a descriptor's": of_a_setter("gain", lambda write: type("Field", (), {"__set__": write})(), storing),
    "a __setattr__": of_a_setter("__setattr__", store=storing),
    "one through setattr": of_a_setter("__setattr__"),
    "a setter through setattr": of_a_setter("gain", lambda write: property(fset=write)),
    "a __setitem__": of_a_setter("__setitem__", store=storing_an_item),
}


@pytest.mark.parametrize("name", SETTERS)
def test_what_a_setter_reads_is_followed(name):
    """The trace after the change writes a new value, so it serves only once."""
    function, change = SETTERS[name]()
    call = counted(function)
    assert [call(), call(), change(), call(), call(), call()] == [1, 1, None, 2, 3, 3]


def test_what_is_not_read_or_stays_equal_traces_nothing():
    model = Model()
    call = counted(lambda x: x * model.scale)
    call()
    model.parts, model.scale, model.steps = [], float("2"), 1
    assert call() == 1


def test_only_the_keys_that_are_read_count():
    state = {"rate": 0.1, "step": 0}
    call = counted(lambda x: x * state["rate"])
    assert [call(), state.update(step=1), call(), state.update(rate=0.2), call()] == [1, None, 1, None, 2]


@pytest.mark.parametrize("size", [None, 1])
def test_other_entries_of_a_cache_trace_nothing(size):
    settings = cached(size)
    call = counted(lambda x: x * settings(x.shape).scale)
    assert [call(x) for x in (X, X[:2], X, X[:2])] == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("size", "dtype", "function"),
    [
        (1 << 19, "i8", lambda a, x: x[: a[0]]),
        (4, "i8", lambda a, x: (x * a)[: a[0]]),
        (4, "i8", lambda a, x: (x * a)[None, a.max() :]),
        (4, "f4", lambda a, x: (x * a)[a.argmin() :]),
        (4, "f4", lambda a, x: (x * a)[: (a < 2).sum()]),
    ],
)
def test_the_bound_of_a_slice_follows_its_array(size, dtype, function):
    array = np.ones(size, dtype)
    call = counted(functools.partial(function, array))
    assert [call(), call(), array.put(0, 2), call(), call()] == [1, 1, None, 2, 2]


@pytest.mark.parametrize(
    ("dtype", "function"), [("i8", lambda a, x: (x * a)[None, 1:]), ("f4", lambda a, x: (x * a)[: x.shape[0] // 2])]
)
def test_an_operand_that_gives_no_bound_may_change(dtype, function):
    array = np.ones(4, dtype)
    call = counted(functools.partial(function, array))
    assert [call(), array.fill(2), call()] == [1, None, 1]


def test_what_only_a_message_shows_traces_nothing():
    class Trainer(Model):
        def __repr__(self):
            return f"at step {self.step}"

        def __call__(self, x):
            if isinstance(x, str):
                raise TypeError(f"{self} needs an array")
            print(f"tracing {self}")
            return x * self.scale

    trainer = Trainer()
    trainer.step, call = 0, counted(trainer)
    assert [call(), setattr(trainer, "step", 1), call()] == [1, None, 1]


def test_a_module_with_a_standard_name_is_followed(monkeypatch):
    module = types.ModuleType("profile")
    exec("__file__, RATE = '/project/profile.py', 2\ndef function(x): return x * RATE", vars(module))
    monkeypatch.setitem(sys.modules, "profile", module)
    call = counted(module.function)
    assert [call(), call(), setattr(module, "RATE", 5), call()] == [1, 1, None, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * time.time(),
        lambda x, now=time.perf_counter: x * now(),
        lambda x: x * datetime.datetime.now().second,
        lambda x: x * np.random.default_rng().random(),
        lambda x: x * len(pathlib.Path(__file__).read_text()),
        lambda x: x * os.urandom(1)[0],
        lambda x: x * eval("RATE"),
        functools.partial(lambda future, x: x * future.done(), concurrent.futures.Future()),
        functools.partial(lambda lock, x: x * lock.locked(), threading.Lock()),
    ],
)
def test_the_clock_files_and_new_generators_are_read_at_each_call(function):
    call = counted(function)
    assert [call(), call(), call()] == [1, 2, 3]


def test_so_are_a_scheduler_and_a_tensor_s_attributes():
    torch = pytest.importorskip("torch")
    w = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([w], 1.0)
    schedule, w.gain = torch.optim.lr_scheduler.StepLR(optimizer, 1), 2
    call = counted(lambda x: x * schedule.get_last_lr()[0] * w.gain * (w.grad is None))
    assert [call(), call(), optimizer.step(), schedule.step(), call(), call()] == [1, 1, None, None, 2, 2]
    assert [setattr(w, "gain", 3), call(), w.sum().backward(), call(), call()] == [None, 3, None, 4, 4]


def test_the_configuration_of_a_large_package_is_guarded_quickly():
    config = pytest.importorskip("transformers").LlamaConfig()
    call = counted(lambda x: x * config.rms_norm_eps * len(f"{x.ndim}"))
    assert [call(), call(), setattr(config, "rms_norm_eps", 1.0), call()] == [1, 1, None, 2]


def test_a_replaced_method_and_a_computed_name_are_followed():
    class Chooser:
        kind = "FIRST"

        @dnn.fuse
        def inner(self, x):
            return x

        def first(self, x):
            return self.inner(x) * settings.scale

    chooser, settings = Chooser(), Model()
    call = counted(lambda x: getattr(chooser, chooser.kind.lower())(x))
    settled = max(call(), call())
    assert [call(), setattr(settings, "scale", 9), call()] == [settled, None, settled + 1]
    assert [setattr(Chooser, "inner", dnn.fuse(lambda self, x: -x)), call()] == [None, settled + 2]


def test_pytorch_s_switches_are_guarded(monkeypatch):
    torch = pytest.importorskip("torch")
    call = counted(lambda x: x * torch.is_grad_enabled() + torch.backends.cudnn.benchmark)
    assert [call(), call()] == [1, 1]
    with torch.no_grad():
        assert [call(), call()] == [2, 2]
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", not torch.backends.cudnn.benchmark)
        assert [call(), call()] == [3, 3]
