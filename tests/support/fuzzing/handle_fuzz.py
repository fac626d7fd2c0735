"""Calls the wrappers that take a handle on the GPU, with valid calls in which a few things have been damaged."""

import functools
import re

from support.calls.drawing import drawn
from support.fuzzing.misfits import MISFITS, REFUSALS
from support.fuzzing.recipes import MOST_BYTES, Kitchen, Made, damages, show, size_of
from support.fuzzing.survival import report
from support.fuzzing.valid_calls import STYLES, Style, valid_call
from support.fuzzing.wrapper_fuzz import SIGNATURES

from cudnn_cy import bindings as b
from cudnn_cy._core import driver

# The mistakes that docs/bindings.md lists under "What cannot be checked", as "function parameter kind recipe".
UNCHECKED = re.compile(
    r"""
    \w+ \s (work_?space|reserve_space|states) \s odd
    | \w+ \s \w+_desc \s [\d. ]+ odd  # the states of a dropout
    | \w+ \s (var|variant)_pack \s [\d. ]+ (odd|short)
    | fused_ops_execute \s plan \s [\d. ]+ (number|strides)  # larger than the pack's arrays
    | ctc_loss_v8 \s (every \s)? (ctc_loss_desc \s (unset|0.3) | probs_desc \s 0.2)  # at odds with the labels
    | pooling_\w+ \s pooling_desc \s 0.2 .* \d{5}  # a vast window takes as long as it says
    """,
    re.VERBOSE,
)
SHAPES = [(2, 8, 6, 4), (1, 1, 1, 1), (3, 4, 2, 5, 3), (2, 4, 6), (2, 32, 4, 4), (70000, 1, 2, 1), (1, 70000, 1, 2)]
SHAPES += [(2, 2, 1, 70000), (2,) * 6, (2,) * 8]


@functools.cache
def handle():
    return b.Handle()


def mistakes(function, call):
    """Each change of one recipe, by kind: for one parameter, or for all that share it."""
    found = {}
    for name, recipe in call.items():
        sharing = [other for other in call if call[other] is recipe and isinstance(recipe, Made)]
        for kind, damaged in damages(recipe):
            changes = {f"{name} {kind}": {name: damaged}}
            if sharing[1:] and name == sharing[0]:
                changes[f"every {name} {kind}"] = dict.fromkeys(sharing, damaged)
            for label, change in changes.items():
                if not UNCHECKED.match(f"{function} {label} {damaged if 'pooling' in name else ''}"):
                    found.setdefault(label, []).append(change)
    return found


@functools.cache
def starting_point(function, style):
    call = valid_call(function, style)
    return call, list(mistakes(function, call).values())


def damaged_call(function, rng):
    style = rng.choice(STYLES)
    if rng.random() > 0.8:
        style = Style(rng.choice(list(b.DataType)[:12]), rng.choice(list(b.TensorFormat)), style.shape, style.variant)
    if rng.random() > 0.8:
        style = style._replace(shape=rng.choice(SHAPES))
    call, kinds = starting_point(function, style)
    for _ in range(rng.choice([1, 1, 1, 2, 2, 3, 0]) if kinds else 0):
        call = call | rng.choice(rng.choice(kinds))
    if rng.random() > 0.9:
        call = call | {rng.choice(list(call)): rng.choice(MISFITS)}
    return call


def attempt(function, call, note):
    """Makes the call and waits for the GPU. Returns why it was refused, or ''."""
    text = f"{function}({', '.join(f'{name}={show(recipe)}' for name, recipe in call.items())})"
    note(text)
    kitchen, refusal = Kitchen(handle(), SIGNATURES, lambda step: note(f"{step}, for {text}")), ""
    try:
        arguments = kitchen.cook(call)
        descriptors = [value for value in arguments.values() if isinstance(value, b.Descriptor)]
        if function.startswith("find") and max(map(size_of, descriptors), default=0) > MOST_BYTES // 32:
            return "too large for a search, which allocates what it likes"
        note(text)
        if function == "backend_update_cuda_graph":
            b.backend_populate_cuda_graph(**arguments)
        repr(getattr(b, function)(**arguments))
    except REFUSALS as error:
        refusal = f"{type(error).__name__}: {error}"
    driver.synchronize()
    return refusal


def search(function, note):
    """Returns the refusal of the valid call, if any. A death hides only the later calls of the same function."""
    refusal = attempt(function, valid_call(function, STYLES[0]), note)
    copies = 0 if re.match("find|build", function) else 10
    for call in drawn(functools.partial(damaged_call, function), 8, copies):
        attempt(function, call, note)
    return refusal


def fuzz(functions):
    report([functools.partial(search, function) for function in functions])
