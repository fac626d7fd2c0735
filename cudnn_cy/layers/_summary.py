"""Lays out the summary of a layer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnn_cy._api.plan import Plan
from cudnn_cy._compiler.report import printable
from cudnn_cy._tracing import Traced, nests


class Row(NamedTuple):
    name: str
    description: str
    result: Any  # its traced tensors, or None
    parameters: list[tuple[int, ...]]  # their shapes


def table(rows: Sequence[Row], training: bool, plan: Plan | None) -> str:
    """The first row is the whole, and the others are the layers within it."""
    counts = [sum(map(math.prod, row.parameters)) for row in rows]
    cells = [("Name", "Parameters", "Result" if plan else "", "Layer")]
    for row, count in zip(rows, counts, strict=True):
        tensors = [leaf for leaf in nests.leaves(row.result) if isinstance(leaf, Traced)]
        result = ", ".join(f"{tensor.shape} {tensor.dtype}" for tensor in tensors)
        cells.append((printable(row.name), f"{count:,}" if count else "", result, row.description.removesuffix("()")))
    widths = [max(len(line[column]) for line in cells) for column in range(3)]
    lines = [f"{a:<{widths[0]}}  {b:>{widths[1]}}  {c:<{widths[2] + 2 * bool(plan)}}{d}" for a, b, c, d in cells]
    total = f"{counts[0]:,} parameters; {'training' if training else 'eval'} mode"
    if plan is not None:
        count = len(plan.steps)
        total += f"; {count} step{'s' * (count != 1)}; {plan.memory:,} bytes of temporaries and workspace"
    return "\n".join([*lines, total])
