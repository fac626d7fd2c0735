"""Calls as data, and the choice of their arguments and of where their arrays lie."""

from dataclasses import dataclass

import numpy as np
from support.calls.guarded import Placed
from support.calls.random_calls import Draw
from support.running import FLOATS, array, channels_last

INTEGERS = ("int8", "uint8", "int16", "int32", "int64")

# the name of a public function -> function(draw, f), which gives a Call; `f` is that public function of `recorder`
CALLS = {}


def calls(*names):
    def register(function):
        CALLS.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass
class Call:
    """Arguments may be Placed arrays, lists of them, and other calls."""

    name: str
    args: tuple
    kwargs: dict

    def __add__(self, other):
        return recorder.add(self, other)

    def __repr__(self):
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.name}({', '.join(arguments)})"

    def parts(self):
        """Itself, and the arguments of every call within it."""
        yield self
        for x in (*self.args, *self.kwargs.values()):
            yield from x.parts() if isinstance(x, Call) else x if isinstance(x, list) else [x]

    def apply(self, library, arrays, **more):
        """`arrays` maps each Placed to what `library` takes for it."""

        def given(x):
            if isinstance(x, list):
                return [given(each) for each in x]
            return x.apply(library, arrays) if isinstance(x, Call) else arrays[x] if isinstance(x, Placed) else x

        kwargs = {name: given(x) for name, x in self.kwargs.items()}
        return getattr(library, self.name)(*map(given, self.args), **kwargs | more)


class _Recorder:
    def __getattr__(self, name):
        return lambda *args, **kwargs: Call(name, args, kwargs)


recorder = _Recorder()


class SearchedDraw(Draw):
    """For a call to the function `name`. `choose(least, most)` makes every choice, and seeds the elements."""

    def __init__(self, name, choose, floats=FLOATS):
        self.name, self.choose = name, choose
        self.seed = self.size(0, 2**32 - 1)
        self.rng, self.dtype = np.random.default_rng(self.seed), self.one(*floats)
        self.is_large = self.rarely(3)  # enough for the engines that work in vectors and tiles
        self.is_tidy = self.rarely(4)  # dense and aligned throughout, so that cuDNN works on the arrays themselves
        self.prefers_channels_last = self.flag()
        self.gradients = True  # or which of the arguments may be differentiated by

    def size(self, least=1, most=6):
        return self.choose(least, most)

    def one(self, *choices):
        return choices[self.size(0, len(choices) - 1)]

    def rarely(self, one_in):
        return self.size(1, one_in) == one_in

    def function(self, *names):
        return self.name

    def length(self, least=1, most=6):
        return self.one(16, 24, 33, 64, 70) if self.is_large else self.size(least, most)

    def channels(self):
        return self.one(8, 16, 24, 64) if self.is_large else self.one(1, 2, 3, 4, 6, 8)

    def images(self, rank, least=1):
        if not self.is_large:
            return super().images(rank, least)
        return self.size(1, 3), self.channels(), *self.sizes(rank, least, least + 36 // max(rank, 1) ** 2)

    def shape(self, least_rank=0, may_be_empty=True):
        if self.is_large:
            others = self.sizes(self.size(max(least_rank - 2, 0), 2), 1, 3)
            return (*others, *self.one((self.length(), self.channels()), (self.channels(), self.length())))
        rank = max(self.one(2, 1, 3, 4, 0, 2, 3, 4, 5, 6), least_rank)
        return self.sizes(rank, int(not (may_be_empty and self.rarely(10))), 5 if rank < 5 else 3)

    def axis(self, rank):
        return self.size(-rank, rank - 1) if rank else self.one(0, -1)

    def order(self, rank):
        left = list(range(rank))
        return tuple(left.pop(self.size(0, len(left) - 1)) for _ in range(rank))

    def any_dtype(self, others=(*INTEGERS, "bool")):
        return self.one(*others) if self.rarely(3) else self.dtype

    def array(self, shape, dtype, coarse=False):
        """Coarse floats are halves of small integers: they meet in ties, and every float type holds them."""
        if "float" not in dtype:
            return self.stored(
                self.rng.integers(-9 * dtype.startswith("int"), 2 if dtype == "bool" else 10, shape), dtype
            )
        return self.stored(self.rng.integers(-6, 7, shape) / 2 if coarse else self.rng.standard_normal(shape), dtype)

    def stored(self, values, dtype, is_written=False):
        """Perhaps in another order of axes, off the alignment, with gaps, backwards, and if only read, repeated."""
        values = array(values, dtype).values
        rank, is_odd = values.ndim, not self.is_tidy and self.flag()
        order = channels_last(rank) if rank > 2 and self.prefers_channels_last else range(rank)
        if not self.is_tidy and self.rarely(3):
            order = self.one(range(rank), channels_last(rank) if rank > 2 else range(rank), self.order(rank))
        strides, step = [0] * rank, 1
        for axis in reversed(order):
            oddity = self.one(None, "gap", "aligned gap", "negative", "zero") if is_odd and self.flag() else None
            if oddity == "gap":
                step += self.one(1, step)
            elif oddity == "aligned gap" and step > 1:
                step += 16 - step % 16
            if oddity == "zero" and values.shape[axis] == 1:
                strides[axis] = self.one(0, 1, 999)
            elif oddity != "zero" or is_written:
                strides[axis] = -step if oddity == "negative" else step
                step *= max(values.shape[axis], 1)
        offset = self.one(1, 2, 3, 4, 8) if not self.is_tidy and self.rarely(3) else self.one(0, 16)
        return Placed(values, dtype, tuple(strides), offset, is_written).holding(values)
