"""The whole way from readings to a figure and its margin. `benchmarks/margins.py` runs many more."""

import numpy as np
import pytest

from traces import held


@pytest.mark.parametrize(("source", "count"), [("counter", 40), ("power_samples", 10)])
def test_margins_hold_the_truth(source, count):
    found = [each for seed in range(count) if (each := held(seed, source)) is not None]
    assert len(found) >= 0.9 * count
    assert np.mean(found) >= 0.9
