"""Settings for the property tests. They are seeded, so a failure comes back on every run."""

import os
import zlib

from hypothesis import HealthCheck, Phase, settings

EFFORT = int(os.environ.get("CUDNN_CY_TEST_EFFORT", "1"))
SEED = os.environ.get("CUDNN_CY_TEST_SEED", "")


def seeds(count):
    """For the tests that draw from a seed of their own."""
    first = zlib.crc32(SEED.encode())
    return range(first, first + count * EFFORT)


def searched(examples, shrink=True):
    """`examples`, times CUDNN_CY_TEST_EFFORT. Shrinking is too slow where each example compiles for a GPU."""
    return settings(
        max_examples=examples * EFFORT,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.explicit, Phase.generate, *[Phase.shrink] * shrink],
    )
