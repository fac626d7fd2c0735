"""Counts how often a fused function is traced."""

import contextlib

import numpy as np

import cudnn_cy as dnn

X, LARGE = np.ones(4, np.float32), np.ones(1 << 19, np.float32)


def counted(function):
    """A call of the fused function, as far as a machine without a GPU gets. It returns the number of traces so far."""
    traces = []
    fused = dnn.fuse(lambda x: [traces.append(1), function(x)][1])

    def call(x=X):
        with contextlib.suppress(dnn.NoDeviceError):
            fused(x)
        return len(traces)

    return call
