"""What a plan does, for people: its steps, as text, as Graphviz DOT and as a drawing."""

from __future__ import annotations

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass

from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.places import Buffer, Place, channels_last, row_major
from cudnn_cy._ir.graph import Program

_LONGEST_LABEL = 1000  # Graphviz refuses a string of 16 kB


def printable(text: str) -> str:
    """With Python's escapes for what would break a line, steer a terminal, or be illegal in XML or UTF-8."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Step:
    """One call of a Plan."""

    kind: str  # "backend" for an engine of cuDNN, "fixed" for a library's function, "generic" for a generated kernel
    operations: tuple[str, ...]  # "copy" and "fill" move data and compute nothing
    engine: int | str | None  # a backend engine's global index, or the C name of a fixed-function call
    engine_kind: str
    workspace: int  # bytes
    dtypes: frozenset[str]  # that it computes in
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reasons: tuple[str, ...]  # why it is not fused with the steps that it reads, and which errata changed its engine

    __module__ = "cudnn_cy"

    @property
    def title(self) -> str:
        return " + ".join(self.operations)

    @property
    def route(self) -> str:
        if self.kind == "backend":
            return f"engine {self.engine}, {self.engine_kind}"
        return f"{self.engine}, {self.engine_kind}" if self.engine else self.engine_kind


class Report:
    def __init__(self, program: Program, calls: Sequence[Call], homes: dict[Buffer, Buffer], summary: str) -> None:
        self.summary = printable(summary)
        self._input_names = [
            printable(value.node.params["name"]) or f"input{i}" for i, value in enumerate(program.inputs)
        ]
        self._homes = homes
        self._names: dict[Buffer, str] = {}
        self.steps = tuple(map(self._step, calls))
        self._edges: list[tuple[str | int, int]] = []  # from an input's identifier or a step, to a step
        writers: dict[Buffer, list[int]] = {}
        for index, call in enumerate(calls):
            for buffer in dict.fromkeys(place.buffer for place in call.reads):
                sources = [f"input{buffer.index}"] if buffer.kind == "input" else writers.get(buffer, [])
                self._edges += [(source, index) for source in sources]
            for place in call.writes:
                writers.setdefault(place.buffer, []).append(index)

    def _step(self, call: Call) -> Step:
        types = [node.params.get("compute") or node.inputs[0].dtype for node in call.nodes if node.inputs]
        return Step(
            call.kind,
            call.operations,
            call.engine,
            call.engine_kind,
            call.scratch.size,
            frozenset(types or [call.writes[0].dtype]),
            tuple(self._array(place) for place in self._own_shapes(call, call.reads) if not place.buffer.on_host),
            tuple(map(self._array, self._own_shapes(call, call.writes))),
            tuple(map(printable, dict.fromkeys(call.reasons))),
        )

    @staticmethod
    def _own_shapes(call: Call, places: Sequence[Place]) -> list[Place]:
        """cuDNN may be shown an array in another shape than the user knows."""
        known = {place.buffer: place for place in call.values.values()}
        return list({place.buffer: known.get(place.buffer, place) for place in places}.values())

    def _array(self, place: Place) -> str:
        buffer = self._homes.get(place.buffer, place.buffer)
        buffer = place.buffer if buffer.kind == "temporary" else buffer
        if buffer.kind == "input":
            name = self._input_names[buffer.index]
        elif buffer.kind == "output":
            name = f"output{buffer.index}"
        else:
            name = self._names.setdefault(buffer, f"{buffer.kind[0]}{len(self._names)}")
        layout = "" if place.compact().is_dense(row_major(len(place.shape))) else f" strides {place.strides}"
        if place.is_channels_last and place.is_dense(channels_last(len(place.shape))):
            layout = " channels_last"
        return f"{name} {place.dtype}[{','.join(map(str, place.shape))}]{layout}"

    def text(self) -> str:
        lines = [self.summary]
        for number, step in enumerate(self.steps, 1):
            lines.append(f"{number}. {step.title}: {step.route}; workspace {step.workspace} bytes")
            lines += [f"     reads  {'; '.join(step.inputs)}"] if step.inputs else []
            lines += [f"     writes {'; '.join(step.outputs)}", *(f"     {reason}" for reason in step.reasons)]
        return "\n".join(lines)

    def json(self) -> str:
        steps = [vars(step) | {"dtypes": sorted(step.dtypes)} for step in self.steps]
        return json.dumps({"summary": self.summary, "steps": steps}, indent=2)

    def dot(self) -> str:
        def quoted(*lines: str) -> str:
            escaped = (
                line[:_LONGEST_LABEL].replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
            )
            return '"' + "\\n".join(escaped) + '"'

        lines = [f"input{i} [shape=ellipse, label={quoted(name)}];" for i, name in enumerate(self._input_names)]
        lines += [f"step{i} [label={quoted(s.title, s.route, *s.outputs)}];" for i, s in enumerate(self.steps)]
        lines += [f"{a if isinstance(a, str) else f'step{a}'} -> step{z};" for a, z in self._edges]
        return "\n  ".join(["digraph plan {", "node [shape=box];", *lines]) + "\n}\n"

    def svg(self) -> str:
        """The steps from top to bottom, with an arc for each that reads another. It needs no Graphviz."""
        pitch, left = 84, 90
        texts = [
            (s.title, s.route, "reads " + "; ".join(s.inputs), "writes " + "; ".join(s.outputs)) for s in self.steps
        ]
        width = 20 + 7.3 * max((len(line[:140]) for lines in texts for line in lines), default=0)
        shapes = []
        for index, lines in enumerate(texts):
            top = index * pitch + 4
            shapes.append(
                f'<rect x="{left}" y="{top}" width="{width:.0f}" height="72" rx="6" fill="#eef4fb" stroke="#567"/>'
            )
            for row, line in enumerate(lines):
                weight = "normal" if row else "bold"
                position = f'x="{left + 8}" y="{top + 17 + 16 * row}"'
                shapes.append(f'<text {position} font-weight="{weight}">{html.escape(line[:140])}</text>')
        for source, reader in self._edges:
            if isinstance(source, int):
                start, end, bulge = source * pitch + 60, reader * pitch + 20, left - min(20 * (reader - source), left)
                shapes.append(
                    f'<path d="M{left} {start} C{bulge} {start} {bulge} {end} {left} {end}" fill="none" stroke="#567"/>'
                )
        size = f'width="{left + width + 4:.0f}" height="{len(texts) * pitch + 4}"'
        font = 'font-family="monospace" font-size="12"'
        return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(shapes)}</svg>'
