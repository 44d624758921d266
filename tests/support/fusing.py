"""What the tests of `fuse` share."""

import jax
import numpy as np
import pytest

from jax_ops._kernels.dispatch import routing
from jax_ops._kernels.frontend import reading
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.steps import value_of

f32 = np.float32
every_implementation = pytest.mark.parametrize(
    "implementation", [None, "xla", "native"], indirect=True
)
# The two that read the function as a row program. The named one cannot fall back to XLA.
as_one_job = pytest.mark.parametrize("implementation", [None, "native"], indirect=True)


def whole_numbers(rng, *shape):
    """Floats whose sums and products are exact in any order."""
    return rng.integers(-9, 10, shape).astype(f32)


def centre(x, gain):
    """Takes NumPy arrays too, and is then its own reference."""
    return (x - x.max(-1, keepdims=True)) * gain, x.sum(-1)


def jobs(function, *args):
    """The operators that the program of `function` binds as jobs, and the results."""
    with routing.watch() as routes:
        results = jax.jit(lambda *arrays: function(*arrays))(*args)
    return [route.operator for route in routes], results


def read(function, *arrays, strided=None):
    """The reading of a function as one row program, its inputs, and the program's operands."""
    jaxpr = jax.make_jaxpr(function)(*arrays)
    inputs = dict(zip(map(value_of, jaxpr.in_avals), arrays, strict=True))
    found = reading.read(*jaxprs.flatten(jaxpr, list(inputs)), "native", strided=strided)
    return found, inputs, found.prepare(inputs)
