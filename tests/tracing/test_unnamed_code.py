"""Guards follow the code and the attributes that a function reaches without naming them, and no others."""

import contextlib
import dataclasses
import functools
import gc
import types
import weakref

import numpy.random as draws
import pytest
from support.traces import X, counted

import cudnn_cy as dnn

SETTINGS = types.SimpleNamespace(scale=2.0, first=2.0, first_rate=2.0)


class Scale:
    def __init__(self, *_):
        self.factor = SETTINGS.scale

    def again(self):
        return type(self)()

    @functools.singledispatchmethod
    def of(self, value):
        return SETTINGS.scale


@dataclasses.dataclass
class Derived:
    def __post_init__(self):
        self.factor = SETTINGS.scale


class Items(dict):
    __getattr__ = dict.__getitem__


class Holder:
    kind, items = "FIRST", Items(settings=SETTINGS)


def in_a_loop(mode="mean"):
    for name in ("first",):
        return getattr(SETTINGS, name) * (mode == "mean")


def put_together():
    name = f"{Holder.kind.lower()}_rate"
    return getattr(SETTINGS, name)


REGISTRY, MAKE, SCALE, DERIVED = {"a": Scale}, functools.partial(Scale, 1), Scale(), Derived()
READS = {
    "a registry": lambda: REGISTRY["a"]().factor,
    "a default": lambda kind=Scale: kind().factor,
    "a partial": lambda: MAKE().factor,
    "an object's type": lambda: SCALE.again().factor,
    "a replaced dataclass": lambda: dataclasses.replace(DERIVED).factor,
    "a dispatching method": lambda: SCALE.of(1),
    "a dict with attributes": lambda: Holder().items.settings.scale,
    "a name from a tuple": in_a_loop,
    "one that is put together": put_together,
    "one beside another string": lambda: getattr(SETTINGS, Holder.kind.lower(), "none"),
}


@pytest.mark.parametrize("name", READS)
def test_a_change_traces_again(name, monkeypatch):
    read = READS[name]
    call = counted(lambda x: x * read())
    settled = max(call(), call())
    assert call() == settled
    for setting in vars(SETTINGS):
        monkeypatch.setattr(SETTINGS, setting, 5.0)
    assert [call(), call()] == [settled + 1] * 2


def test_a_function_may_gain_an_attribute():
    def helper():
        pass

    call = counted(lambda x: x * getattr(helper, "scale", 2))
    assert [call(), call(), setattr(helper, "scale", 3), call()] == [1, 1, None, 2]


def test_numpy_s_generator_is_known_by_any_name():
    with pytest.raises(ValueError, match="draws a random number"):
        counted(lambda x: x * draws.uniform())()


def test_a_lookup_leads_to_no_other_attribute(tmp_path):
    class Trainer:
        def __call__(self, x):
            return getattr(dnn, self.activation)(x) * getattr(self, "s", 2)

        def save(self):
            self.log.write(str(self.steps))

    trainer = Trainer()
    with open(tmp_path / "log", "w") as trainer.log:
        trainer.activation, trainer.steps, call = "relu", 0, counted(trainer)
        assert [call(), setattr(trainer, "steps", 1), call(), setattr(trainer, "s", 1), call()] == [1, None, 1, None, 2]


def test_a_module_may_gain_its_first_part():
    torch = pytest.importorskip("torch")

    class Doubling(torch.nn.Module):
        def forward(self, x):
            return x * 2

    model = torch.nn.Module()
    model.adapters = torch.nn.ModuleList()
    call = counted(lambda x: functools.reduce(lambda y, layer: layer(y), model.adapters, x + 1))
    assert [call(), call(), model.adapters.append(Doubling()) and call(), call()] == [1, 1, 2, 2]
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, y: -y):
        assert [call(), call()] == [3, 3]
    call = counted(lambda x: x * hasattr(model, "mask"))
    assert [call(), call(), model.register_buffer("mask", torch.ones(1)), call()] == [1, 1, None, 2]


def test_pytorch_s_names_in_annotations_and_other_branches_trace_once():
    torch = pytest.importorskip("torch")
    checkpoint, group = pytest.importorskip("torch.utils.checkpoint").checkpoint, None

    def function(x):
        def inner(y: torch.Tensor):
            return y * (torch.distributed.get_world_size(group) if torch.distributed.is_initialized() else 1)

        return checkpoint(inner, x) if type(x) is torch.nn.Parameter else inner(x)

    call = counted(function)
    assert [call(), call()] == [1, 1]


def test_our_layers_own_tables_are_left_out():
    net = dnn.Pipeline(dnn.layers.ReLU(), dnn.layers.Dropout())
    call = counted(lambda x: net(x) * hasattr(net, "scale"))
    assert [call(), call()] == [1, 1]


def test_guards_keep_no_argument_alive():
    class Model:
        @dnn.fuse
        def forward(self, x):
            return x * self.weight

    model, net = Model(), dnn.Pipeline(dnn.layers.ReLU())
    model.weight = X.copy()
    for function in (model.forward, net, net.vjp):
        with contextlib.suppress(dnn.NoDeviceError):
            function(X)
    references = list(map(weakref.ref, (model, model.weight, net)))
    del model, net, function
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


class Preparing:
    def __init__(self, weight):
        self.weight, self.scaled, self.is_on = weight, None, False

    def prepare(self):
        self.scaled = self.weight * 2

    def apply(self, x):
        return x * self.scaled * self.weight

    def switched(self, x):
        self.is_on = True
        y = self.read(x)
        self.is_on = False
        return y

    def read(self, x):
        return x * self.is_on


class Slotted:
    __slots__ = ("is_on", "scaled", "weight")
    __init__, prepare, apply, switched, read = (
        vars(Preparing)[name] for name in ("__init__", "prepare", "apply", "switched", "read")
    )


@pytest.mark.parametrize("kind", [Preparing, Slotted])
def test_a_write_before_its_reader_starts_is_seen(kind):
    model = kind(X.copy())
    call = counted(lambda x: [model.prepare(), model.apply(x)][1])
    assert [call(), call()] == [1, 2]
    call = counted(model.switched)
    assert [call(), call()] == [1, 1]


def test_so_is_one_of_pytorch_s():
    torch = pytest.importorskip("torch")
    model = Preparing(torch.ones(4))
    with pytest.raises(ValueError, match="another library computes"):
        counted(lambda x: [model.prepare(), model.apply(x)][1])()
    call = counted(torch.no_grad()(lambda x: x * torch.is_grad_enabled()))
    assert [call(), call()] == [1, 1]


def test_freeze_finds_a_layer_inside_a_package_s_wrapper():
    package = {}
    exec(compile("def residual(f): return lambda x: x + f(x)", "/site-packages/wrappers.py", "exec"), package)

    class Block(dnn.layers.Layer):
        def forward(self, x):
            return self.wrapped(x)

    block = Block()
    block.inner = dnn.layers.Dropout()
    block.wrapped = package["residual"](block.inner)
    with pytest.raises(ValueError, match="reaches one of its layers"):
        block.freeze()
