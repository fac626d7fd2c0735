"""One network through `torch.compile(backend="cudnn_cy")`, beside plain `fuse`. The argument is as for network.py."""

import sys
from functools import partial
from typing import Any

from network import error, prepare
from timing import alone, captured, microseconds, report, seconds

import cudnn_cy as dnn


def main(name: str) -> None:
    contest = prepare(name, backend="cudnn_cy", options={"freeze": True})
    calls: list[Any] = [contest.peers[1], partial(dnn.fuse(contest.function), *contest.arguments)]
    ready = [round(seconds(call), 2) for call in calls][:1]
    errors = [error(call, contest.expected) for call in calls]
    with alone():
        report(case=name, times=microseconds(*map(captured, calls), calls=3), ready=ready, errors=errors)


if __name__ == "__main__":
    main(sys.argv[1])
