"""The kernels that the loop IR cannot express. They have the frame and the arguments of the generated ones."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

from cudnn_cy._compiler import places
from cudnn_cy._compiler.kernels.calls import Job, KernelCall, text_of
from cudnn_cy._compiler.kernels.statements import TYPES
from cudnn_cy._compiler.places import Place
from cudnn_cy._ir.graph import Node

CTC_THREADS = 512
_RANDOM_KEY = """long long* const state = (long long*)data[2];
if (data[1]) {
    *(long long*)data[0] = *(long long*)data[1];
} else {
    const long long count = 2 * atomicAdd((unsigned long long*)state + 1, 1ULL);
    *(long long*)data[0] = op::random_bits(state[0], count) << 32 | op::random_bits(state[0], count + 1);
}"""


def defined(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def aliased(types: Mapping[str, str]) -> str:
    return "".join(f"using {name} = {kind};\n" for name, kind in types.items())


def call(
    node: Node, schedule: str, body: str, job: Job, threads: int, writes: Sequence[Place], numbers: str
) -> KernelCall:
    definitions = {"WIDE": 1, "THREADS": threads, "ARRAYS": len(job.arrays), "NUMBERS": numbers}
    return KernelCall(
        reads=[x for x in job.arrays if x and x not in writes and x.buffer.kind != "runtime"],
        writes=list(writes),
        nodes=[node],
        schedule=schedule,
        body=defined(definitions) + f"// BODY\n{body}",
        threads=(threads, 1),
        jobs=[job],
        is_batchable=False,
    )


def random_key(node: Node, result: Place) -> KernelCall:
    """The key that the caller's library has drawn, or else our generator's next. So each replay has a new one, too."""
    job = Job([result, places.GIVEN_KEY, places.GENERATOR], bytes(8), 1)
    return call(node, "scalar", _RANDOM_KEY, job, 1, [result], "long long unused;")


def ctc(node: Node, operands: Sequence[Place], loss: Place, gradient: Place | None) -> KernelCall:
    """Without a gradient, only two frames of the recursion are kept."""
    (frames, batch, classes), longest = operands[0].shape, operands[1].shape[1]
    rows = frames + 3 if gradient else 2
    table = places.new_place(loss.buffer.kind, (batch, rows, 2 * longest + 1), "float64")
    numbers = struct.pack("5q", rows, batch, classes, longest, node.params["blank"])
    job = Job([*operands, loss, gradient, table], numbers, batch)
    body = f"using Real = {TYPES[loss.dtype]};\n{text_of('ctc.cuh')}"
    writes = [x for x in (loss, gradient, table) if x]
    return call(node, "scan", body, job, CTC_THREADS, writes, "long long rows, batch, classes, longest, blank;")
