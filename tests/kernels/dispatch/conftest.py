import numpy as np
import pytest

from benchmarks.reference.arrays import sample
from tests.support.meshes import SHAPE


@pytest.fixture
def x(rng):
    return sample(rng, SHAPE, np.float32)


@pytest.fixture
def faulty(x):
    """A NaN of either sign in each quarter of the columns, and rows that are hard to compare."""
    x[range(4), range(3, 64, 16)] = np.nan, -np.nan, np.nan, -np.nan
    x[4, 40], x[5], x[6] = np.inf, -abs(x[5]), abs(x[6])
    return x
