"""LSTM, GRU and RNN against torch.nn in float64."""

import numpy as np
import pytest
from support import running
from support.calls.random_calls import Draw
from support.running import array, check, fetch, normal

import cudnn_cy as dnn
from cudnn_cy import layers
from cudnn_cy._ops.recurrent import recurrent
from cudnn_cy._tracing.nests import leaves

# Half types round the state at every step.
LIMITS = {"float16": 6e-3, "bfloat16": 5e-2, "float32": 1e-5, "float64": 1e-12}
TIME, BATCH, FEATURES, HIDDEN = 5, 3, 6, 8


class Case:
    """One of our layers, PyTorch's with the same weights, and operands for both."""

    def __init__(self, rng, kind, dtype="float32", lengths=None, batch=(BATCH,), sizes=(FEATURES, HIDDEN), **options):
        self.torch = torch = pytest.importorskip("torch")
        torch.manual_seed(0)
        self.theirs = getattr(torch.nn, kind)(*sizes, **options).to(getattr(torch, dtype)).double()
        self.ours = getattr(layers, kind)(*sizes, dtype=dtype, **options)
        self.ours.load_state_dict({key: value.numpy() for key, value in self.theirs.state_dict().items()})
        self.dtype, self.lengths, self.batch_first = dtype, lengths, options.get("batch_first", False)
        directions, width = 1 + self.theirs.bidirectional, self.theirs.proj_size or sizes[1]
        steps = (*batch, TIME) if self.batch_first else (TIME, *batch)
        widths = (width, sizes[1]) if kind == "LSTM" else (width,)
        states = [(self.theirs.num_layers * directions, *batch, each) for each in widths]
        self.inputs = [normal(rng, shape, dtype) for shape in [(*steps, sizes[0]), *states]]
        self.cotangents = [normal(rng, shape, dtype) for shape in [(*steps, directions * width), *states]]
        for index, length in enumerate(lengths or ()):
            for padded in (self.inputs[0], self.cotangents[0]):
                (padded.values.swapaxes(0, 1) if self.batch_first else padded.values)[length:, index] = np.nan

    def expected(self):
        """The results, then the gradients of the inputs and of the weights."""
        torch, rnn = self.torch, self.torch.nn.utils.rnn
        x, *states = inputs = [torch.tensor(each.values, requires_grad=True) for each in self.inputs]
        if self.lengths:
            x = rnn.pack_padded_sequence(x, self.lengths, self.batch_first, enforce_sorted=False)
        y, finals = self.theirs(x, nested(states))
        if self.lengths:
            y, _ = rnn.pad_packed_sequence(y, self.batch_first, total_length=TIME)
        results, given = [y, *leaves(finals)], [torch.tensor(each.values) for each in self.cotangents]
        gradients = torch.autograd.grad(results, [*inputs, *self.theirs.parameters()], given)
        return [each.detach().numpy() for each in (*results, *gradients)]

    def with_gradients(self, *arrays, lengths=None):
        (x, *states), (dy, *dstates) = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
        results, pullback = self.ours.vjp(x, nested(states), lengths=self.lengths if lengths is None else lengths)
        pullback((dy, nested(dstates)))  # the second call must not suffer from the first
        return leaves([results, pullback((dy, nested(dstates)))])

    def run(self, how, *extra):
        """In a graph. The weights are its inputs, since the interpreter cannot read the arrays that it closes over."""
        names, count = list(self.theirs.state_dict()), 2 * len(self.inputs)
        weights = [array(value.numpy(), self.dtype) for value in self.theirs.state_dict().values()]

        def function(*arrays):
            (x, *states), (dy, *dstates) = arrays[: count // 2], arrays[count // 2 : count]
            own, lengths = arrays[count : count + len(names)], arrays[-1] if extra else self.lengths
            options = lengths, self.batch_first, 0.0
            results, pullback = dnn.vjp(
                lambda *xs: recurrent("layer", self.ours._network(), *xs, *options), x, nested(states), own
            )
            return leaves([results, pullback((dy, nested(dstates)))])

        return how(function, *self.inputs, *self.cotangents, *weights, *extra)

    def check(self, actual):
        check(actual, self.expected(), self.dtype, tolerance=LIMITS[self.dtype])


def nested(states):
    return tuple(states) if len(states) > 1 else states[0]


CASES = [
    ("LSTM", {}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "lengths": (2, 5, 3), "dtype": "float64"}),
    ("LSTM", {"num_layers": 3, "proj_size": 3, "batch_first": True, "bidirectional": True, "lengths": (4, 1, 2)}),
    ("LSTM", {"num_layers": 2, "proj_size": 5, "bias": False, "dtype": "float16"}),
    ("LSTM", {"dtype": "bfloat16", "lengths": (5, 2, 3), "sizes": (7, 9)}),
    ("LSTM", {"batch": (), "num_layers": 2}),
    ("LSTM", {"sizes": (256, 256), "batch": (32,)}),  # large enough for TF32 to show
    ("GRU", {"num_layers": 2, "batch_first": True}),
    ("GRU", {"bidirectional": True, "lengths": (1, 5, 4), "dtype": "float16", "sizes": (3, 5)}),
    ("GRU", {"bias": False, "dtype": "float64", "num_layers": 2, "lengths": (3, 4, 2)}),
    ("GRU", {"dtype": "bfloat16", "num_layers": 2}),
    ("RNN", {"num_layers": 2, "bidirectional": True, "lengths": (3, 5, 1)}),
    ("RNN", {"nonlinearity": "relu", "dtype": "float64", "sizes": (1, 4), "batch": (1,)}),
]


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_what_is_traced(rng, kind, options):
    case = Case(rng, kind, **options)
    case.check(case.run(running.interpret))


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    draw = Draw(seed)
    kind, batch = draw.one("LSTM", "GRU", "RNN"), draw.sizes(draw.one(0, 1, 1), 1, 4)
    options = {name: draw.flag() for name in ("bias", "batch_first", "bidirectional")}
    options |= {"LSTM": {"proj_size": draw.size(0, 1)}, "RNN": {"nonlinearity": draw.one("tanh", "relu")}}.get(kind, {})
    options["batch_first"] &= bool(batch)
    lengths = draw.sizes(*batch, 1, TIME) if batch and draw.flag() else None
    sizes = draw.size(), draw.size(2)
    case = Case(draw.rng, kind, draw.dtype, lengths, batch, sizes, num_layers=draw.size(1, 2), **options)
    case.check(case.run(running.interpret))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_values_and_gradients(rng, kind, options):
    case = Case(rng, kind, **options)
    arrays = [x.on_gpu() for x in case.inputs + case.cotangents]
    lengths = case.lengths and np.array(case.lengths)
    case.check([fetch(each) for each in case.with_gradients(*arrays, lengths=lengths)])
    plan = dnn.fuse(case.with_gradients).compile(*arrays)
    assert "unrolled" not in plan.explain()
    case.check([fetch(each) for each in plan(*arrays)])


def test_lengths_that_are_known_only_at_run_time(run, rng):
    case = Case(rng, "GRU", "float64", lengths=(2, 5, 3), bidirectional=True)
    case.check(case.run(run, array(case.lengths, "int64")))
    with pytest.raises(IndexError, match="out of range"):
        case.run(run, array((2, TIME + 1, 3), "int64"))


@pytest.mark.gpu
def test_a_workspace_limit_unrolls_the_network(rng):
    case = Case(rng, "RNN", "float64")
    with dnn.options(workspace_limit=0):
        case.check(case.run(running.execute))


@pytest.mark.gpu
def test_replay_in_a_pipeline_from_zero_states(rng):
    case = Case(rng, "LSTM", num_layers=2, dropout=0.5)
    net = dnn.Pipeline(case.ours, layers.Function(lambda results: results[0])).eval()
    x, out = case.inputs[0].on_gpu(), case.cotangents[0].on_gpu()
    plan = net.compile(x)
    assert [step.operations for step in plan.steps] == [("lstm",)]
    plan.capture(x, out=out)()
    check(fetch(out), case.theirs.eval()(case.torch.tensor(case.inputs[0].values))[0].detach().numpy(), "float32")


@pytest.mark.gpu
def test_dropout_falls_between_layers_and_is_reused_by_the_pullback():
    layer = layers.RNN(16, 16, 2, "relu", bias=False, dropout=0.5)
    layer.load_state_dict({key: np.eye(16) * ("_ih" in key) for key in layer.state_dict()})
    x = np.ones((8, 8, 16), np.float32)
    (y, final), pullback = layer.vjp(x)
    assert set(np.unique(y)) == {0, 2}
    assert (final[0] == 1).all()
    np.testing.assert_array_equal(pullback((x, None))[0], y)
    assert not np.array_equal(layer(x)[0], y)
    np.testing.assert_array_equal(layer.eval()(x)[0], x)


@pytest.mark.gpu
def test_empty_batch():
    y, final = layers.GRU(3, 4, bidirectional=True)(np.zeros((5, 0, 3), np.float32))
    assert (y.shape, final.shape) == ((5, 0, 8), (2, 0, 4))


@pytest.mark.planning
def test_constant_weights_are_laid_out_once():
    plan = layers.LSTM(6, 8, 2, bidirectional=True).eval().compile(dnn.Spec((5, 3, 6), "float32"), target="h100")
    assert [step.operations for step in plan.steps] == [("lstm",)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.LSTM(3, 0), "hidden_size must be at least 1"),
        (lambda: layers.LSTM(3, 4, proj_size=4), "proj_size"),
        (lambda: layers.GRU(3, 4, proj_size=2), "only an LSTM"),
        (lambda: layers.GRU(3, 4, dropout=2), "dropout"),
        (lambda: layers.RNN(3, 4, nonlinearity="gelu"), "nonlinearity"),
    ],
)
def test_invalid_layers(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer, x: layer(x[..., :2]), ValueError, "input has 2 features, but input_size is 3"),
        (lambda layer, x: layer(x[:0]), ValueError, "at least one time step"),
        (lambda layer, x: layer(x.to("float16")), TypeError, "input is float16, but weight_ih_l0 is float32"),
        (lambda layer, x: layer(x, x), TypeError, "the pair"),
        (lambda layer, x: layer(x, (x, x)), ValueError, r"h_0 must have the shape \(1, 2, 4\)"),
        (lambda layer, x: layer(x, lengths=[5]), ValueError, "the batch has 2 sequences"),
        (lambda layer, x: layer(x, lengths=[5, 6]), ValueError, "between 1 and"),
    ],
)
def test_invalid_calls(rng, call, error, message):
    with pytest.raises(error, match=message):
        running.trace(lambda x: call(layers.LSTM(3, 4), x), [normal(rng, (5, 2, 3), "float32")])
