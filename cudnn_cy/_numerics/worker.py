"""A process that takes cases on its input, and answers each with a line of JSON. A crash ends only this process."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

import cudnn_cy as dnn
from cudnn_cy._compiler.cudnn import faults
from cudnn_cy._compiler.cudnn.faults.record import Experiment, Fault, Reproducer, experiment
from cudnn_cy._numerics import comparing
from cudnn_cy._numerics.graphs import RandomGraph

MOST_ENGINES = 3  # of each kind, precompiled or not, that a reproducer is tried on
ANSWER = "answer: "
_TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}


def _trial(reproducer: Reproducer) -> Callable[..., str | None]:
    """A function of an experiment's settings that tells what is then wrong with the results."""
    function, operands, tolerance = reproducer
    values, names = comparing.drawn(operands), [operand.dtype for operand in operands]
    _set(Experiment())
    expected = comparing.in_float64(function, values)

    def wrong(**settings: Any) -> str | None:
        _set(Experiment(**settings))
        actual = comparing.results_of(function, values, names)
        pairs = [(comparing.numbers(y), tolerance or _TOLERANCES.get(y.dtype, 0.07)) for y in actual]
        found = (comparing.difference(y, right, limit, 0.05) for (y, limit), right in zip(pairs, expected, strict=True))
        return next(filter(None, found), None)

    return wrong


def with_remedy(fault: Fault) -> dict[str, Any]:
    wrong = _trial(fault.reproducer)
    return {"wrong": wrong() or wrong(fuses=True)}


def without_remedy(fault: Fault) -> dict[str, Any]:
    """On which engine the fault shows, if on any, and whether the check then catches it."""
    trial = _trial(fault.reproducer)

    def wrong(engine: int | None, checks: bool) -> str | None:
        try:
            return trial(avoids=False, fuses=True, checks=checks, preferred=engine)
        except dnn.NotSupportedError:
            return None
        except dnn.CudnnError as error:
            return str(error)

    tried: list[Any] = [*(fault.as_erratum().engines if fault.erratum else ())] or [None]
    for engine in tried:
        if symptom := wrong(engine, False):
            return {"wrong": symptom, "engine": engine, "is_caught": wrong(engine, True) is None}
        for kind in (True, False) if engine is None else ():
            tried += [index for index, compiles in experiment.offered.items() if compiles == kind][:MOST_ENGINES]
    return {"wrong": None}


def _set(settings: Experiment) -> None:
    """Every choice of an engine is forgotten with it. Generated kernels stay."""
    vars(experiment).update(vars(settings))
    dnn.cache.clear(disk=False)
    for entry in dnn.cache.entries():
        if entry.kind != "kernel":
            entry.path.unlink()


def main() -> None:
    for line in sys.stdin:
        kind, key = json.loads(line)
        try:
            if kind == "graph":
                answer = {"wrong": comparing.fault_of(RandomGraph(key))}
            else:
                fault = next(fault for fault in faults.known() if fault.name == key)
                answer = with_remedy(fault) if kind == "with" else without_remedy(fault)
                _set(Experiment())
        except Exception as error:  # the GPU's context may be lost, so a new process takes over
            print(ANSWER + json.dumps({"wrong": f"{type(error).__name__}: {error}", "is_last": True}), flush=True)
            return
        print(ANSWER + json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
