"""Compares a result with its float64 reference, as closely as the result's type allows."""

import numpy as np

# A few roundings of each type. float32's is far below TF32's 5e-4, and float64's far below one float32 rounding.
TOLERANCES = {"bfloat16": 1.6e-2, "float16": 2e-3, "float32": 1e-5, "float64": 1e-12}

# The best that a float64 result can agree with `reference.gradients`.
NUMERICAL_GRADIENT = 1e-7


def assert_close(actual, expected, at_least=0.0):
    """No element may be further off than the tolerance times the largest finite expected value.

    `at_least` widens the tolerance, for a reference or an algorithm less exact than the type. NaNs never agree.
    """
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    limit = max(TOLERANCES[actual.dtype.name], at_least) * scale
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=limit, equal_nan=False)
