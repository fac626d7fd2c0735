"""A traced function that writes Python state loses no write, and is traced again while it reads what it changes."""

import itertools
import time
import types

import numpy as np
import pytest
from support.traces import LARGE, X, counted

import cudnn_cy as dnn


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_a_write_with_numpy_is_not_lost(size):
    total = np.zeros(size)
    call = counted(lambda x: [np.add(total, 1, out=total), x + 1][1])
    assert [call(), call(), call()] == [1, 2, 3] and total[0] == 3
    assert [total.fill(2), call(), total[0]] == [None, 4, 3]


def test_nor_is_one_that_has_stopped_changing_its_target():
    source, target = LARGE.copy(), np.zeros(4, "f")
    call = counted(lambda x: [np.copyto(target, source[:4]), x * target][1])
    assert [call(), call(), call(), source.fill(5), call(), target[0]] == [1, 2, 2, None, 3, 5]


def test_what_the_function_counts_itself_traces_nothing():
    state, counts = types.SimpleNamespace(count=0, seen={}, shapes=set()), [0]

    def function(x):
        state.count += 1
        counts[0] += 1
        time.sleep(0)
        state.seen[x.shape] = state.seen.get(x.shape, 0) + 1
        state.shapes.add(x.shape)
        return x + 1

    call = counted(function)
    assert [call(x) for x in (X, X[:2], X, X[:2])] == [1, 2, 2, 2]


class Stateful:
    def __init__(self):
        self.step, self.rate, self.is_odd, self.history, self.numbers = 0, 0.5, False, [], itertools.count(1)
        self.table = {"step": 0}

    def counting(self, x):
        self.step += 1
        return x * self.step

    def counting_an_item(self, x):
        self.table["step"] += 1
        return x * self.table["step"]

    def swapping(self, x):
        self.step, former = self.step + 1, self.step
        return x * (former + 1)

    def growing(self, x):
        self.rate = self.rate * 2 if self.rate < 2 else 3.0
        return x * self.rate

    def filling(self, x):
        self.history.append(x)
        return x * len(self.history)

    def iterating(self, x):
        return x * next(self.numbers)

    def starting(self, x):
        self.rate = max(self.rate, 2.0)
        return x * self.rate

    def keeping(self, x):
        self.history = [x + 1]
        return self.history[0] * 2


EVOLVING = ["counting", "counting_an_item", "swapping", "growing", "filling", "iterating"]


@pytest.mark.parametrize("name", [*EVOLVING, "starting", "keeping"])
def test_state_that_the_function_changes_and_reads_is_followed_until_it_rests(name):
    call = counted(getattr(Stateful(), name))
    assert [call() for _ in range(3)] == {"starting": [1, 2, 2], "keeping": [1, 1, 1]}.get(name, [1, 2, 3])


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVOLVING)
def test_each_call_has_its_own_state(name):
    fused = dnn.fuse(getattr(Stateful(), name))
    assert [fused(X)[0] for _ in range(3)] == [1, 2, 3]
