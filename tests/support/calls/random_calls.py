"""Seeded random calls that are written for PyTorch and for us alike: shapes, arguments, layouts and dtypes."""

import numpy as np
from support.running import FLOATS, Array, array, channels_last

# name -> function(draw), which gives `call(library, *arrays)`, its arrays, and may list those to differentiate by
FAMILIES = {}


def family(function):
    FAMILIES[function.__name__] = function
    return function


def random_call(name, seed):
    """The call, its arrays, and `gradients` for `agree`."""
    return (*FAMILIES[name](Draw(seed)), True)[:3]


class Draw:
    def __init__(self, seed):
        self.rng, self.dtype = np.random.default_rng(seed), FLOATS[seed % 4]

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.one(False, True)

    def size(self, least=1, most=6):
        return int(self.rng.integers(least, most + 1))

    def sizes(self, count, least=1, most=6):
        return tuple(self.size(least, most) for _ in range(count))

    def function(self, *names):
        """Which of a family's functions to call."""
        return self.one(*names)

    def length(self, least=1, most=6):
        """A size that may also be long."""
        return self.size(least, most)

    def images(self, rank, least=1):
        """Some batches are empty, and some counts of channels suit the backend's engines."""
        return self.one(0, 1, 1, 2, 2, 3, 3, 4), self.one(1, 2, 3, 6, 8, 16), *self.sizes(rank, least, least + 4)

    def stored(self, values, dtype):
        """In any order of axes, or with a gap, a negative stride or a zero stride."""
        rank = np.ndim(values)
        if not rank or not values.size:
            return array(values, dtype)
        last = channels_last(rank) if rank > 2 else None
        x = array(values, dtype, self.one(None, None, last, last, self.rng.permutation(rank).tolist())).values
        axis = self.size(0, rank - 1)
        match self.size(0, 11):
            case 0:
                x = np.flip(x, axis)
            case 1:
                x = np.repeat(x, 2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]
            case 2 if axis == 0 and "float" in dtype:
                x = np.broadcast_to(x[:1], x.shape)
        return Array(x, dtype)

    def normal(self, *shape):
        return self.stored(self.rng.standard_normal(shape), self.dtype)

    def positive(self, *shape):
        return self.stored(self.rng.uniform(0.5, 2, shape), self.dtype)

    def labels(self, shape, least, below):
        return self.stored(self.rng.integers(least, below, shape), "int64")

    def parameters(self, shape, *names):
        """Each of them, or not."""
        return {name: self.normal(*shape) for name in names if self.size(0, 3)}


def _with_named(call, x, named):
    return lambda f, x, *others: call(f, x, **dict(zip(named, others, strict=True))), [x, *named.values()]


@family
def batch_norm(draw):
    batch, channels, *extent = draw.images(draw.size(0, 4))
    x = draw.normal(batch and batch + 2, channels, *extent)
    eps, after = draw.one(0.01, 0.3), draw.one("nothing", "relu", "add")

    def call(f, x, **named):
        y = f.batch_norm(x, None, None, training=True, eps=eps, **named)
        return y if after == "nothing" else f.relu(y + x if after == "add" else y)

    return _with_named(call, x, draw.parameters([channels], "weight", "bias"))


@family
def instance_norm(draw):
    batch, channels, *extent = draw.images(draw.size(0, 3))
    x, eps = draw.normal(batch or 1, channels, draw.size(3), *extent), draw.one(0.01, 0.3)
    named = draw.parameters([channels], "weight", "bias")
    return _with_named(lambda f, x, **named: f.instance_norm(x, eps=eps, **named), x, named)


@family
def group_norm(draw):
    batch, channels, *extent = draw.images(draw.size(0, 4))
    groups, eps = draw.size(1, 3), draw.one(0.01, 0.3)
    x = draw.normal(batch, groups * (channels + 2), *extent)
    named = draw.parameters(x.shape[1:2], *draw.one((), ("weight",), ("weight", "bias")))
    named = named if "weight" in named else {}  # PyTorch cannot differentiate by a bias alone
    return _with_named(lambda f, x, **named: f.group_norm(x, groups, eps=eps, **named), x, named)


@family
def over_last_axes(draw):
    name, eps = draw.function("layer_norm", "rms_norm"), draw.one(0.01, 0.3)
    shape = (*draw.sizes(draw.size(0, 2), 1, 3), draw.one(3, 5, 8, 16, draw.length(3)))
    x = draw.normal(*draw.sizes(draw.size(0, 3), draw.one(0, 1, 1, 1), 3), *shape)
    named = draw.parameters(shape, "weight", *["bias"] * (name == "layer_norm"))
    return _with_named(lambda f, x, **named: getattr(f, name)(x, shape, eps=eps, **named), x, named)


@family
def local_response_norm(draw):
    arguments = draw.one(1, 2, 3, 4, 5, 17), draw.one(1e-4, 0.5), draw.one(0.001, 0.75, 2), draw.one(1, 2.5)
    return lambda f, x: f.local_response_norm(x, *arguments), [draw.normal(*draw.images(draw.size(1, 4)))]


@family
def pooling(draw):
    name = draw.function(*(f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)))
    kind, rank = name[:3], int(name[-2])
    size = draw.sizes(rank, 1, 3)
    batch, channels, *extent = draw.images(rank, 5 if kind == "max" else 3)
    x = draw.normal(*draw.one([], [batch], [batch]), channels, *extent)
    arguments = [size, draw.one(None, draw.sizes(rank, 1, 3)), tuple(draw.size(0, each // 2) for each in size)]
    if kind == "max":
        arguments += [draw.sizes(rank, 1, draw.size(1, 2)), draw.flag()]
    else:
        arguments += [draw.flag(), draw.flag(), *[draw.one(None, None, 5)] * (rank > 1)]
    return lambda f, x: getattr(f, name)(x, *arguments), [x]


@family
def adaptive_pooling(draw):
    name = draw.function(*(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)))
    rank = int(name[-2])
    x, size = draw.normal(*draw.images(rank)[draw.size(0, 1) :]), draw.one(1, draw.size(), draw.sizes(rank))
    return lambda f, x: getattr(f, name)(x, size), [x]


@family
def softmax(draw):
    name, rank = draw.function("softmax", "log_softmax"), draw.size(0, 6)
    dim = draw.size(-rank, rank - 1) if rank else 0
    shape = list(draw.sizes(rank, draw.one(0, 1, 2, 2), 4))
    if rank:
        shape[draw.one(dim, -1)] = draw.length(0, 4)
    return lambda f, x: getattr(f, name)(x, dim), [draw.normal(*shape)]


@family
def pad(draw):
    mode, rank = draw.one("constant", "reflect", "replicate", "circular"), draw.size(1, 3)
    x = draw.normal(*draw.images(rank, 4)[draw.size(0, 1) :])
    amounts, value = draw.sizes(2 * rank, -1, 2), draw.one(None, 1.5) if mode == "constant" else None
    return lambda f, x: f.pad(x, amounts, mode, value), [x]


@family
def interpolate(draw):
    rank = draw.size(1, 3)
    smooth = [["linear"], ["bilinear", "bilinear", "bicubic"], ["trilinear"]][rank - 1]
    options = {"mode": draw.one("nearest", "nearest-exact", "area", *smooth, *smooth)}
    if options["mode"] in smooth:
        options |= {"align_corners": draw.flag(), "antialias": rank == 2 and draw.flag()}
    if draw.flag():
        options["size"] = draw.sizes(rank, 1 + options.get("antialias", 0), 9)  # PyTorch garbles a single column
    else:
        # PyTorch's kernels disagree with each other if a factor gives the length, or twice it, only by rounding down.
        options["scale_factor"] = tuple(draw.one(0.5, 0.75, 1.0, 1.5, 2.0, 3.25) for _ in range(rank))
        options["recompute_scale_factor"] = draw.one(None, True)
    return lambda f, x: f.interpolate(x, **options), [draw.normal(*draw.images(rank, 4))]


@family
def affine_grid(draw):
    rank, align_corners = draw.size(2, 3), draw.flag()
    size = draw.sizes(rank + 2, 1 + align_corners, 4)
    return lambda f, theta: f.affine_grid(theta, size, align_corners), [draw.normal(size[0], rank, rank + 1)]


@family
def grid_sample(draw):
    rank = draw.one(2, 2, 3)
    mode = draw.one("bilinear", "bilinear", "nearest", *["bicubic"] * (rank == 2))
    arguments = mode, draw.one("zeros", "border", "reflection"), draw.flag()
    x = draw.normal(*draw.images(rank))
    # Odd multiples of 1/64 lie on no pixel's centre or edge, where the gradient would be a matter of rounding.
    points = (2 * draw.rng.integers(-50, 50, (x.shape[0], *draw.sizes(rank, 1, 3), rank)) + 1) / 64
    return lambda f, x, grid: f.grid_sample(x, grid, *arguments), [x, draw.stored(points, draw.dtype)]


@family
def classification(draw):
    name, classes = draw.function("cross_entropy", "nll_loss"), draw.length(2)
    others = draw.sizes(draw.size(0, 3), draw.one(0, 1, 1, 1, 1), 4)
    x = draw.normal(*others[:1], classes, *others[1:])
    options = {"reduction": draw.one("none", "mean", "sum")}
    if name == "cross_entropy":
        options["label_smoothing"] = draw.one(0.0, 0.25)
    if name == "cross_entropy" and draw.flag():
        target = draw.positive(*x.shape)
    else:
        target, options["ignore_index"] = draw.labels(others, 0, classes), draw.one(-100, 1)
    weights = [draw.positive(classes)] * draw.flag()
    return lambda f, *xs: getattr(f, name)(*xs, **options), [x, target, *weights], [0]


@family
def ctc_loss(draw):
    frames, batch, classes, longest = draw.size(1, 7), draw.size(1, 3), draw.size(2, 5), draw.size(1, 3)
    blank, lengths = draw.one(0, classes - 1), draw.sizes(batch, 0, longest)
    labels = draw.labels(draw.one((batch, longest), sum(lengths)), blank == 0, classes - (blank > 0))
    arguments = draw.sizes(batch, 1, frames), lengths, blank, draw.one("none", "mean", "sum"), True
    x = draw.normal(frames, batch, classes)
    return lambda f, x, labels: f.ctc_loss(f.log_softmax(x, 2), labels, *arguments), [x, labels]


@family
def attention(draw):
    batch, groups, repeats = draw.sizes(draw.size(0, 2), 1, 2), draw.size(1, 2), draw.size(1, 2)
    queries, keys = draw.length(1, 9), draw.length(1, 9)
    width, value_width = (draw.one(3, 8, 8, 16, draw.length(8, 8)) for _ in range(2))
    shapes = (groups * repeats, queries, width), (groups, keys, width), (groups, keys, value_width)
    arrays = [draw.normal(*batch, *shape) for shape in shapes]
    masked = draw.one(None, "causal", "bool", "float")
    rows = [draw.one(1, size) for size in (*batch, groups * repeats, queries)]
    shape = (*rows[draw.size(0, len(batch) + 1) :], keys)
    if masked in ("bool", "float"):
        arrays.append(draw.normal(*shape) if masked == "float" else draw.stored(draw.rng.random(shape) < 0.7, "bool"))
    options = {"is_causal": masked == "causal", "scale": draw.one(None, 0.25), "enable_gqa": repeats > 1}
    return lambda f, *xs: f.scaled_dot_product_attention(*xs, **options), arrays
