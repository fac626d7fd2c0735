"""Every public function over shapes, strides, offsets, dtypes, NaN and infinities, against float64.

Each array lies inside a larger buffer, which must not change anywhere but in the elements of the results.
"""

import random

import pytest
from hypothesis import given, note, seed
from hypothesis import strategies as st
from support.calls import examples, verdicts
from support.calls.drawn_calls import CALLS, SearchedDraw
from support.calls.searching import SEED, searched
from support.running import FLOATS

from cudnn_cy._ops import exports

NAMES = sorted(CALLS)
# These read no array's elements; tests/ops/test_creation.py has them.
WITHOUT_OPERANDS = {"arange", "full", "ones", "zeros", "rand", "rand_like", "randn", "randn_like"}
# An infinite target has no meaning, and PyTorch lacks the others in float64. Each has tests of its own.
APART = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "dequantize", "grouped_mm", "varlen_attn"}
# These take or give positions; tests/ops/test_indexing.py and test_ordering.py have them, and cumsum.
APART |= {"embedding", "gather", "scatter", "scatter_add", "index_select", "index_add", "index_copy"}
APART |= {"cumsum", "sort", "argsort", "topk", "multinomial"}
# These have many engines and routes.
VARIED = {name for name in NAMES if name.startswith("conv") or name.endswith(("_norm", "attention"))}
VARIED = (VARIED | {"linear", "matmul"}) - {"conv_backward_bias", "local_response_norm", "vector_norm"}


@pytest.fixture(scope="module")
def in_pytorch():
    pytest.importorskip("torch")
    from support.calls import oracle

    return oracle.in_pytorch


def each_choice(name, data):
    """Hypothesis makes each choice. It favours edge cases, and can shrink a failure."""
    return lambda least, most: data.draw(st.integers(least, most))


def from_a_seed(name, data):
    """Hypothesis chooses only a seed. Its first few examples are much alike, and a GPU has time for no more."""
    return random.Random(f"{name}{data.draw(st.integers(0, 2**32))}").randint


def search(name, settings, chooser, run, reference, floats=FLOATS, integers=True):
    @seed(name + SEED)
    @settings
    @given(st.data())
    def agrees(data):
        example = examples.example(SearchedDraw(name, chooser(name, data), floats))
        note(repr(example))
        faults = "\n".join(verdicts.faults(example, run(example), reference(example), integers))
        assert not faults, f"{example}\n{faults}"

    agrees()


def test_every_function_is_covered():
    assert sorted(set(exports.__all__) - WITHOUT_OPERANDS - APART) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_the_interpreter_agrees_with_pytorch(name, in_pytorch):
    search(name, searched(20), each_choice, examples.in_the_interpreter, in_pytorch)


@pytest.mark.planning
@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_executor_agrees_with_the_interpreter(name):
    search(name, searched(6, shrink=False), from_a_seed, examples.on_the_cpu, examples.in_the_interpreter)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_the_gpu_agrees_with_pytorch(name, in_pytorch):
    search(name, searched(32 if name in VARIED else 14, shrink=False), from_a_seed, examples.on_the_gpu, in_pytorch)
