"""Lets Hypothesis make the choices of a function that takes a random generator."""

import random

from hypothesis import given
from hypothesis import seed as seeded
from hypothesis import strategies as st
from support.calls.searching import SEED, searched


def drawn(function, examples, copies=0):
    """The results of `function` over the examples.

    Hypothesis favours edge cases, but each of its choices costs more than a call of cuDNN. So an example is followed
    by `copies` from a plain generator, for which Hypothesis chooses only the seed.
    """
    results = []

    @searched(examples, shrink=False)
    @given(st.integers(0, 2**32), st.randoms(use_true_random=False))
    def example(seed, rng):
        plain = random.Random(seed + len(results))
        results.extend(function(each) for each in [rng, *[plain] * copies])

    seeded(SEED or None)(example)()
    return results
