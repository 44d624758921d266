import numpy as np
import pytest

from benchmarks.reference.arrays import sample

f32 = np.float32


@pytest.fixture
def x(rng):
    return sample(rng, (4, 16), f32)


@pytest.fixture
def weights(rng):
    return sample(rng, (16, 16), f32)


@pytest.fixture
def bias(rng):
    return sample(rng, 16, f32)
