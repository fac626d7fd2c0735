"""Hands the cases to worker processes, and prints what they find."""

from __future__ import annotations

import json
import os
import queue
import random
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cudnn_cy as dnn
from cudnn_cy._compiler.cudnn import faults
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import driver, loader
from cudnn_cy._numerics.graphs import RandomGraph
from cudnn_cy._numerics.worker import ANSWER

MOST_WORKERS = 8
WORKER_BYTES = 2 << 30  # of the GPU's memory
PATIENCE = 120  # seconds for one case
Case = tuple[str, str | int]  # "with" or "without" and the name of a fault, or "graph" and its seed


def run(cases: Sequence[Case], workers: int) -> dict[Case, dict[str, Any]]:
    waiting: queue.SimpleQueue[Case | None] = queue.SimpleQueue()
    for case in [*cases, *[None] * workers]:
        waiting.put(case)
    answers: dict[Case, dict[str, Any]] = {}

    def serve(_: int) -> None:
        case = waiting.get()
        with tempfile.TemporaryDirectory() as folder:
            while case:
                with _worker(folder) as process:
                    is_alive = True
                    while case and is_alive:
                        answers[case] = _ask(process, case)
                        is_alive, case = "is_last" not in answers[case], waiting.get()

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(serve, range(workers)))
    return answers


def _worker(cache: str) -> subprocess.Popen[str]:
    command, pipe = [sys.executable, "-m", "cudnn_cy._numerics.worker"], subprocess.PIPE
    environment = os.environ | {"CUDNN_CY_CACHE_DIR": cache, "CUDNN_CY_LIBRARY": loader.load().path}
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)


def _ask(process: subprocess.Popen[str], case: Case) -> dict[str, Any]:
    assert process.stdin and process.stdout
    watchdog = threading.Timer(PATIENCE, process.kill)
    watchdog.start()
    try:
        print(json.dumps(case), file=process.stdin, flush=True)
        line = next((line for line in process.stdout if line.startswith(ANSWER)), None)
    finally:
        watchdog.cancel()
    ended = (
        {"wrong": f"it hung or ended the process, with status {process.wait()}", "is_last": True} if not line else {}
    )
    return ended or dict(json.loads(str(line).removeprefix(ANSWER)))


def _finding(remedied: dict[str, Any], bare: dict[str, Any] | None) -> str:
    if remedied["wrong"]:
        return f"WRONG: {remedied['wrong']}"
    if not (bare and bare["wrong"]):
        return "right; " + ("cuDNN does not show it here" if bare else "not tried without the remedy")
    engine = "" if bare.get("engine") is None else f" with engine {bare['engine']}"
    verdict = "catches it" if bare.get("is_caught") else f"misses it: {bare['wrong']}"
    return f"right; cuDNN shows it{engine}, and the check {verdict}"


def diagnose(graphs: int) -> bool:
    """Prints the report. False if a result under default options was wrong."""
    target = Target.local(driver.current_device())
    print(f"cudnn-cy {dnn.__version__}, cuDNN {loader.load().version_text}, driver for CUDA {driver.version()}")
    print(f"{target.name}, compute capability {target.capability[0]}.{target.capability[1]}\n", flush=True)
    first = random.randrange(10**9)
    known: list[Case] = [("with", fault.name) for fault in faults.known()]
    bare: list[Case] = [("without", fault.name) for fault in faults.known() if fault.is_switchable]
    drawn: list[Case] = [("graph", number) for number in range(first, first + graphs)]
    room = driver.total_memory(driver.current_device()) // (2 * WORKER_BYTES)
    answers = run(bare + known + drawn, max(min(len(os.sched_getaffinity(0)), MOST_WORKERS, room), 1))
    print("Known faults, each with its remedy and then without")
    for fault, case in zip(faults.known(), known, strict=True):
        print(f"  {fault.name:<44}{_finding(answers[case], answers.get(('without', fault.name)))}")
    failed = [case for case in drawn if answers[case]["wrong"]]
    print(f"\nRandom graphs against float64, from seed {first}: {len(failed)} of {graphs} are wrong")
    for case in failed:
        print(f"  seed {case[1]}: {answers[case]['wrong']}\n    {RandomGraph(case[1])}")
    is_right = not any(answers[case]["wrong"] for case in known + drawn)
    print("\nNo wrong result." if is_right else "\nerror: some results are wrong. Please send us this report.")
    return is_right
