"""`run` as a layer in float32: 1,000 inner problems of each kind, against closed forms in float64."""

import numpy as np
import pytest

from benchmarks.layers import LAYERS, measure
from jaxlbfgs import Status


@pytest.mark.x32
@pytest.mark.rank_promotion
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_no_gradient_is_nan_or_off_by_one_percent(name):
    rows = measure(name)
    assert np.mean(rows["budget"][1] == Status.MAX_ITERATIONS) > 0.5
    for errors, _ in rows.values():
        assert errors.max() <= 0.01
