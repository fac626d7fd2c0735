"""Every wrapper, over wrong arguments: it returns or raises, and the interpreter and the CUDA context live on."""

import json
import re

import pytest
from support.fuzzing import backend_fuzz, valid_calls, wrapper_fuzz
from support.fuzzing.survival import DIRTY
from support.project import ROOT, run_python

from cudnn_cy import bindings as b

GROUPS = 14


def search(module, *arguments, **environment):
    code = f"from support.fuzzing.{module} import fuzz; fuzz(*{arguments})"
    return json.loads(run_python(code, ROOT / "tests", **environment).splitlines()[-1])


def test_every_wrapper_is_searched():
    wrappers = {name for name in b.__all__ if name.islower() and callable(getattr(b, name))}
    assert len(wrappers) >= 218
    assert wrappers == {*wrapper_fuzz.FUZZED, *valid_calls.FUNCTIONS, *backend_fuzz.FUZZED} & set(b.__all__)


@pytest.mark.parametrize("style", valid_calls.STYLES, ids=lambda style: style.data_type.name)
def test_every_function_that_takes_a_handle_has_a_call_to_start_from(style):
    for function in valid_calls.FUNCTIONS:
        assert list(valid_calls.valid_call(function, style)) == list(wrapper_fuzz.SIGNATURES[function])


def test_random_arguments_never_crash(library):
    accepted = search("wrapper_fuzz", CUDA_VISIBLE_DEVICES="", CUDNN_CY_LIBRARY=library, **DIRTY)
    assert sum(map(bool, accepted)) > 110


@pytest.mark.since("9.8")
def test_random_attributes_never_crash(library):
    assert sum(search("backend_fuzz", CUDA_VISIBLE_DEVICES="", CUDNN_CY_LIBRARY=library, **DIRTY)) > 100


@pytest.mark.gpu
@pytest.mark.parametrize("group", range(GROUPS))
def test_damaged_calls_with_a_handle_never_crash(group):
    functions = valid_calls.FUNCTIONS[group::GROUPS]
    for refusal in search("handle_fuzz", functions):
        # The search gets past the first check only from a call that works.
        assert not refusal or re.search("does not have this function|CUDA_GRAPH_NATIVE_API", refusal)


def test_each_death_is_listed_with_its_note():
    code = """
        import ctypes, time
        from support.fuzzing.survival import outcomes

        deaths = [lambda: ctypes.string_at(0), lambda: 1 / 0, lambda: time.sleep(60), lambda: "lived"]
        jobs = [lambda note, index=index: note(f"job {index}") or deaths[index]() for index in range(4)]
        for _, outcome in outcomes(jobs, patience=2):
            print(outcome.result or outcome.death.replace("\\n   ", ""))
    """
    assert run_python(code, ROOT / "tests").splitlines() == [
        "SIGSEGV in job 0",
        "ZeroDivisionError: division by zero in job 1",
        "no answer in 2 s in job 2",
        "lived",
    ]
