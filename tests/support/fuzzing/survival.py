"""Runs jobs that may kill the interpreter in a forked child, and starts another child after each death."""

import contextlib
import json
import os
import resource
import select
import signal
import traceback
from typing import NamedTuple

LONGEST_NOTE = 4000
# Fresh host memory is filled with a pattern, so that a read of what cuDNN left uninitialized shows on every run.
DIRTY = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"}


class Outcome(NamedTuple):
    result: object  # what the job returned
    death: str  # or why it did not, with its last note


def outcomes(jobs, patience=60, skip=lambda index: False):
    """Yields the index and the outcome of each job. The caller must not have used CUDA, which no fork survives.

    A job is called with a function by which it notes what it is about to do. It has died if it raises, if the process
    ends, or if it is silent for `patience` seconds. `skip` is asked anew after each death.
    """
    waiting = list(range(len(jobs)))
    while waiting := [index for index in waiting if not skip(index)]:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.close(reader)
            _serve([jobs[index] for index in waiting], writer)
        os.close(writer)
        noted, cause = "", ""
        try:
            for kind, content in _messages(reader, patience):
                if kind == "note":
                    noted = content
                elif kind == "result":
                    noted = ""
                    yield waiting.pop(0), Outcome(content, "")
                else:
                    cause = content
        finally:
            os.close(reader)
            os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if waiting:
            cause = cause or (signal.Signals(-status).name if status < 0 else f"exit status {status}")
            yield waiting.pop(0), Outcome(None, f"{cause}\n    in {noted}")


def report(jobs, patience=60):
    """Prints the results of all the jobs as JSON, or exits with a list of the deaths."""
    found = [outcome for _, outcome in outcomes(jobs, patience)]
    if deaths := [outcome.death for outcome in found if outcome.death]:
        raise SystemExit("\n".join(deaths))
    print(json.dumps([outcome.result for outcome in found]))


def _serve(jobs, writer):
    def send(kind, content):
        pipe.write(json.dumps([kind, content]) + "\n")
        pipe.flush()

    pipe = os.fdopen(writer, "w")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        for job in jobs:
            send("result", job(lambda text: send("note", text[:LONGEST_NOTE])))
    except BaseException as error:
        with contextlib.suppress(OSError):
            send("cause", "".join(traceback.format_exception_only(error)).strip()[:LONGEST_NOTE])
    finally:
        os._exit(0)


def _messages(reader, patience):
    pending = b""
    while select.select([reader], [], [], patience)[0]:
        if not (chunk := os.read(reader, 1 << 16)):
            return
        *lines, pending = (pending + chunk).split(b"\n")
        yield from map(json.loads, lines)
    yield "cause", f"no answer in {patience} s"
