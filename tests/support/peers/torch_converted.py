"""Runs a converted layer without a GPU."""

import numpy as np
import torch
from support.peers import torch_backend

import cudnn_cy as dnn
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.dispatch import Ref


def host(array):
    return array if isinstance(array, np.ndarray) else array.numpy()


def interpret(function, *inputs):
    """The results of a layer, or of a function that calls one, as PyTorch's tensors. It updates the layer's arrays."""
    arrays = [x.numpy() for x in inputs]
    recording = dnn.fuse(lambda *xs: function(*xs))._record(tuple(arrays), {})
    outputs, _, stores = torch_backend.interpreted(recording, [*arrays, *map(host, recording.closed)], [])
    for (slot, _), values in zip(recording.program.stores, stores, strict=True):
        if isinstance(target := [*arrays, *recording.closed][slot], np.ndarray):
            target[...] = values
        else:
            dnn.clone(values, out=target)
    made = [
        torch.tensor(y).to(getattr(torch, v.dtype)) for y, v in zip(outputs, recording.program.outputs, strict=True)
    ]
    count = len(recording.program.inputs)
    return nests.map_leaves(lambda x: made[x.index - count] if isinstance(x, Ref) else x, recording.result)
