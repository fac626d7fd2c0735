"""`explain("passes")`: the program after each pass, as text."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Mapping

from cudnn_cy._compiler import planning
from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.passes.partition import Partition
from cudnn_cy._compiler.places import Place
from cudnn_cy._compiler.report import Report, printable
from cudnn_cy._ir.graph import Node, Program, Value
from cudnn_cy._runtime.building import Workshop

_IMPLIED = ("mode", "dtype", "compute", "weak", "shape", "data")  # parameters that a node's name and result tell


def of_passes(request: planning.Request, context: Context, report: Report) -> str:
    sections: dict[str, list[str]] = {}
    names: dict[Value, str] = {}

    def watch(title: str, result: Program | Partition, places: Mapping[Value, Place]) -> None:
        sections[title] = _program(result, places, names) if isinstance(result, Program) else _groups(result, names)

    device = context.target.device
    with contextlib.nullcontext() if device is None else Workshop(device):
        planning.plan(request, context, watch)
    sections["steps"] = report.text().splitlines()
    return "\n".join(f"{title}:\n" + "".join(f"  {printable(x)}\n" for x in lines) for title, lines in sections.items())


def _program(program: Program, places: Mapping[Value, Place], names: dict[Value, str]) -> list[str]:
    names.clear()
    lines = []
    for node in program.nodes():
        names.update({y: f"%{len(names) + number}" for number, y in enumerate(node.outputs)})
        results = (
            f"{names[y]}: {y!r}" + (f" strides {places[y].strides}" if places and y.ndim else "") for y in node.outputs
        )
        lines.append(f"{', '.join(results)} = {_call(node, names)}")
    return [*lines, f"results {', '.join(names[y] for y in program.results)}"]


def _call(node: Node, names: Mapping[Value, str]) -> str:
    settings = [f"{name}={reprlib.repr(value)}" for name, value in node.params.items() if name not in _IMPLIED]
    return f"{node.name}({', '.join([*(names[x] for x in node.inputs), *settings])})"


def _groups(partition: Partition, names: Mapping[Value, str]) -> list[str]:
    lines = []
    for group in partition.groups:
        route = "kernel" if group.fusion else group.epilogue.route if group.epilogue else group.nodes[0].name
        nodes = sorted(group.fusion.nodes, key=lambda node: node.serial) if group.fusion else group.nodes
        stored = [names[y] for node in group.nodes for y in node.outputs if y in partition.needed]
        lines.append(f"{route}: computes {' '.join(names[node.output] for node in nodes)}; stores {' '.join(stored)}")
    return lines
