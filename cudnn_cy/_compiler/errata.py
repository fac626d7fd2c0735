"""Engines that are known to be wrong, as data that users can add to. The package's own are in cudnn/faults."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cudnn_cy import bindings as b
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import dtypes
from cudnn_cy._ir import pointwise
from cudnn_cy._ir.graph import MAX_RANK, Node
from cudnn_cy.bindings import capi

FORMAT = 1
_WITH_BACKWARD = """attention avg_pool batch_norm grid_sample gru instance_norm layer_norm
    log_softmax lstm max_pool rms_norm rnn softmax"""
_OTHERS = """conv conv_backward_data conv_backward_filter matmul batch_norm_relu batch_norm_add_relu sign_bits
    relu_batch_norm_backward attention_kept dropout packed_ctc_loss sum mean prod amax amin abs_max norm1 norm2
    expert_matmul quantized_matmul"""
# What a step's `operations` may hold, apart from copies and fills.
OPERATIONS = {name + suffix for name in _WITH_BACKWARD.split() for suffix in ("", "_backward")}
OPERATIONS |= {*_OTHERS.split(), *pointwise.GRADIENTS, *pointwise.COMPARISONS, *pointwise.LOGICAL}

_NUMBER = re.compile(r"\d+(\.\d+){0,2}", re.ASCII)
added: list[Erratum] = []


@dataclasses.dataclass(frozen=True)
class Erratum:
    """Which engines to avoid, and where. A field that is left empty stands for all.

    reason: what goes wrong; `explain()` and errors repeat it.
    operations: it applies to a step that has any of these among its `operations`.
    beside, unless: the step must also have one of the first, and none of the second.
    engines: what `step.engine` would be: a backend engine's global index, or the name of a fixed-function call.
    cudnn: a release or a range of them: "9.23", "9.8..9.14", "..9.10.1".
    gpus: compute capabilities ("8.6", or "10" for every 10.x), or parts of a GPU's name ("H100").
    dtypes: of the operation's first operand.
    shapes: a pattern for each of its first operands, and then results, such as "*, 3, 100..200, *".
    elements: a range for the size of its largest operand or result, such as "1000000..".
    """

    reason: str
    operations: Sequence[str]
    _: dataclasses.KW_ONLY
    beside: Sequence[str] = ()
    unless: Sequence[str] = ()
    engines: Sequence[int | str] = ()
    cudnn: str = ""
    gpus: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    shapes: Sequence[str] = ()
    elements: str = ""

    def __post_init__(self) -> None:
        for name in ("reason", "cudnn", "elements"):
            if not isinstance(getattr(self, name), str):
                raise TypeError(f"Erratum: {name} must be a string, not {getattr(self, name)!r}.")
        for name in ("operations", "beside", "unless", "engines", "gpus", "dtypes", "shapes"):
            object.__setattr__(self, name, _items(name, getattr(self, name)))
        if not self.reason or not self.operations:
            raise ValueError("Erratum: it needs a reason, and at least one operation.")
        for name in (*self.operations, *self.beside, *self.unless):
            if name not in OPERATIONS:
                near = " or ".join(map(repr, difflib.get_close_matches(name, OPERATIONS, 2)))
                hint = f"Did you mean {near}?" if near else "It takes the names in a step's `operations`."
                raise ValueError(f"Erratum: no engine computes {name!r}. {hint}")
        for engine in self.engines:
            functions = (*vars(capi)["__pyx_capi__"], "cublasLtMatmul")
            if engine.partition(" ")[0] not in functions if isinstance(engine, str) else engine < 0:
                raise ValueError(f"Erratum: {engine!r} is neither an engine's index nor the name of a cuDNN function.")
        for gpu in self.gpus:
            if re.fullmatch(r"(?i)(sm|compute)_?\d+\w?|[3-9]\d|\d{3}|", gpu):
                raise ValueError(f"Erratum: write a compute capability as '9.0' or '9', not {gpu!r}.")
        object.__setattr__(self, "dtypes", tuple(map(dtypes.canonical, self.dtypes)))
        if any(end and end[0] != 9 for end in _ends("cudnn", self.cudnn)):
            raise ValueError(f"Erratum: cudnn must name releases of cuDNN 9, as '9.8..9.14' does, not {self.cudnn!r}.")
        _ends("elements", self.elements)
        for pattern in self.shapes:
            if len([_ends("shapes", size) for size in pattern.split(",")]) > MAX_RANK:
                raise ValueError(f"Erratum: the shape {pattern!r} has more than {MAX_RANK} dimensions.")


Erratum.__module__ = "cudnn_cy.errata"


def _items(name: str, given: Any) -> tuple[Any, ...]:
    items = tuple(given) if isinstance(given, list | tuple) else (given,)
    for item in items:
        if name != "dtypes" and not isinstance(item, str) and not (name == "engines" and type(item) is int):
            raise TypeError(f"Erratum: {name} must be strings{' or ints' * (name == 'engines')}, not {given!r}.")
    return items


def _ends(name: str, text: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The lowest and the highest of a range, as the parts of a dotted number. An open end has no parts."""
    texts = [end.strip() for end in ("" if text.strip() == "*" else text).split("..")]
    if len(texts) > 2 or not all(
        _NUMBER.fullmatch(end) and (name == "cudnn" or "." not in end) for end in texts if end
    ):
        raise ValueError(f"Erratum: {name} takes a number, a range such as 'a..b' or 'a..', or '*', not {text!r}.")
    low, high = (tuple(map(int, end.split("."))) if end else () for end in (texts[0], texts[-1]))
    if low[: len(high)] > high:
        raise ValueError(f"Erratum: the range {text!r} of {name} is empty.")
    return low, high


def _is_within(name: str, text: str, *number: int) -> bool:
    low, high = _ends(name, text)
    return low <= number and number[: len(high)] <= high


def concerns(erratum: Erratum, target: Target) -> bool:
    return is_in_scope(erratum.cudnn, erratum.gpus, target)


def is_in_scope(cudnn: str, gpus: Sequence[str], target: Target | None) -> bool:
    """Whether these releases include the loaded cuDNN, and these GPUs the target."""
    version = b.get_version()

    def names_it(gpu: str) -> bool:
        assert target is not None
        (major, minor), is_capability = target.capability, re.fullmatch(r"\d\d?(\.\d)?", gpu)
        return gpu in (f"{major}", f"{major}.{minor}") if is_capability else gpu.lower() in target.name.lower()

    is_release = _is_within("cudnn", cudnn, version // 10000, version // 100 % 100, version % 100)
    return is_release and (not gpus or any(map(names_it, gpus)))


def matches(erratum: Erratum, step: Sequence[Node]) -> bool:
    names = {node.name for node in step}
    if names & set(erratum.unless) or (erratum.beside and names.isdisjoint(erratum.beside)):
        return False
    return any(_is_about(erratum, node) for node in step)


def _is_about(erratum: Erratum, node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    if node.name not in erratum.operations or len(erratum.shapes) > len(values):
        return False
    if erratum.dtypes and next((value for value in values if not value.weak), values[0]).dtype not in erratum.dtypes:
        return False
    for pattern, value in zip(erratum.shapes, values, strict=False):
        sizes = pattern.split(",") if pattern else []
        if len(sizes) != value.ndim or not all(map(functools.partial(_is_within, "shapes"), sizes, value.shape)):
            return False
    return _is_within("elements", erratum.elements, max(value.size for value in values))


def of_the_user() -> list[Erratum]:
    """Those of the file that CUDNN_CY_ERRATA names, and those that were added."""
    return [*_of_file(os.environ.get("CUDNN_CY_ERRATA", "")), *added]


@functools.lru_cache(maxsize=1)
def _of_file(path: str) -> list[Erratum]:
    try:
        return _parsed(Path(path).expanduser().read_text(encoding="utf-8-sig")) if path else []
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"CUDNN_CY_ERRATA names {path!r}, which cannot be used: {error}") from None


def _parsed(text: str) -> list[Erratum]:
    content = tomllib.loads(text)
    if (version := content.pop("format", FORMAT)) != FORMAT:
        raise ValueError(f"its format is {version!r}, and this release of cudnn-cy reads {FORMAT}")
    tables = content.pop("erratum", [])
    if content or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError("it must hold nothing but `format` and [[erratum]] tables")
    found = []
    for number, table in enumerate(tables, 1):
        try:
            found.append(Erratum(**table))
        except (TypeError, ValueError) as error:
            raise ValueError(f"erratum {number}: {error}") from None
    return found
