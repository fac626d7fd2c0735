"""Lengths and a page table for the check of an attention step, where random integers would point anywhere."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._compiler import primitives
from cudnn_cy._compiler.places import Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir.attention import Operands
from cudnn_cy._ir.graph import Node, Value


def contents(node: Node, places: Mapping[Value, Place]) -> Iterator[tuple[Place, bytes]]:
    """What to write over the random data. The last sequence and head, which are compared, get NaN in their padding."""
    if node.op not in primitives.ATTENTIONS or not node.params["settings"].has_lengths:
        return
    x = Operands.of(node.inputs, node.params["settings"])
    if x.longest:
        yield from _of_packed(x, node, places)
        return
    (batch, _, queries, keys), (pages, _, page_size, _) = x.scores_shape, x.k.shape
    table = np.arange(batch * keys // page_size).reshape(batch, -1)[::-1, ::-1] % pages
    if x.page_table and x.page_table in places:
        yield _stored(places[x.page_table], table)
    by_query = [x.q, *node.inputs[len(x.present) :]]
    sides = (x.query_lengths, queries, by_query), (x.key_lengths, min(keys, pages * page_size), [x.k, x.v])
    for lengths, capacity, arrays in sides:
        if lengths is None or lengths not in places:
            continue
        length = capacity - min(5, capacity // 2)
        yield _stored(places[lengths], length - 37 * np.arange(batch)[::-1] % length)
        if length == capacity or node.params["settings"].has_clean_padding:
            continue
        is_paged = x.page_table and arrays is not by_query
        outer, row = (int(table[-1, length // page_size]), length % page_size) if is_paged else (batch - 1, length)
        for place in (places[each] for each in arrays if each in places and places[each].strides[3] in (0, 1)):
            padding = place.slice((outer, place.shape[1] - 1, row, 0), (1, 1, 1, place.shape[3]), (1,) * 4).compact()
            yield padding, b"\xff" * (padding.size * dtypes.itemsize(place.dtype))


def _of_packed(x: Operands, node: Node, places: Mapping[Value, Place]) -> Iterator[tuple[Place, bytes]]:
    """The last sequence is about the longest that there can be, and the token after it is NaN."""
    batch, by_query = x.scores_shape[0], [x.q, *node.inputs[len(x.present) :: 2]]
    sides = zip(x.edges, (x.query_lengths, x.key_lengths), x.scores_shape[2:], (by_query, [x.k, x.v]), strict=True)
    for edges, lengths, longest, arrays in sides:
        tokens, last = arrays[0].shape[2], longest - min(5, longest // 2)
        usual = min(max(tokens - last - 1, 0) // max(batch - 1, 1), longest)
        counts = np.array([*(usual - 37 * np.arange(batch - 1) % max(usual, 1)), last])
        for value, content in ((edges, np.cumsum([0, *counts])), (lengths, counts)):
            if value is not None and value in places:
                yield _stored(places[value], content)
        for place in (places[each] for each in arrays if each in places and counts.sum() < tokens):
            if place.strides[3] == 1:
                after = place.slice((0, place.shape[1] - 1, int(counts.sum()), 0), (1, 1, 1, place.shape[3]), (1,) * 4)
                yield after, b"\xff" * (after.size * dtypes.itemsize(place.dtype))


def last_statistics(place: Place, content: bytearray) -> tuple[Place, bytes]:
    """What to write for the log-sum-exp of the last heads, which `content` holds in row-major order."""
    batch, heads, queries, _ = place.shape
    values = np.frombuffer(content, place.dtype).reshape(1, -1, queries, 1)
    return _stored(place.slice((batch - 1, heads - values.shape[1], 0, 0), values.shape, (1,) * 4), values)


def _stored(place: Place, values: NDArray[Any]) -> tuple[Place, bytes]:
    memory = np.zeros(place.span, place.dtype)
    strides = [stride * memory.itemsize for stride in place.strides]
    np.ndarray(place.shape, place.dtype, memory, 0, strides)[...] = values.reshape(place.shape)
    return place, memory.tobytes()
