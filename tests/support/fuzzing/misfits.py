"""Values of the wrong type for nearly any parameter, and the exceptions with which a wrapper may refuse a call."""

import decimal
import fractions
import math

import numpy as np

from cudnn_cy import bindings as b

REFUSALS = (b.CudnnError, TypeError, ValueError, OverflowError, MemoryError)

# None is an integer that could be taken for an address.
MISFITS = [
    *(None, True, 1.5, math.nan, 1j, 2**64, -(2**70), 10**400, fractions.Fraction(3, 2), decimal.Decimal("1.5")),
    *("", "text", "a\0b", "\ud800", b"bytes", bytearray(8), object(), int, print, ..., b.Status.BAD_PARAM),
    *([], [None], [[1]], ["1"], [1.5, 2], (2**64,), range(3), {1: 2}, {1}),
    *(np.float32(1.5), np.bool_(True), np.array(1.5), np.ones(1), np.ones(4, np.int32), np.ones((2, 2)), np.array("a")),
]
