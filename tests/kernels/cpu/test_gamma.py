"""`lgamma` and `digamma` keep the bounds of docs/numerics.md."""

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from scipy import special

from benchmarks.reference import oracle
from tests.support import guarded

pytestmark = pytest.mark.usefixtures("x64")
f32, f64 = np.float32, np.float64
# In float64, in any precision, and the most ULP.
FUNCTIONS = {
    "lgamma": (special.gammaln, lambda x: mpmath.loggamma(x).real, 9),
    "digamma": (special.digamma, mpmath.digamma, 8),
}


def arguments(rng, dtype, count):
    """All sizes, and the neighbours of the zeros, of the poles and of each change of formula."""
    seams = np.arange(-40, 41).astype(dtype) / 2
    near = rng.choice(seams, count) + rng.standard_normal(count) * 10 ** rng.uniform(-7, -1, count)
    sizes = np.exp(np.hstack([rng.uniform(-80, 80, count), rng.uniform(-3, 5, 2 * count)]))
    beside = [np.nextafter(seams[seams != 0], dtype(end)) for end in (-99, 99)]
    x = np.hstack([seams, *beside, near, sizes, -sizes, rng.uniform(1, 2, count)]).astype(dtype)
    return x[(x > 0) | ((x != np.floor(x)) & (abs(x) > 1e-37))]


def units(name, x, exact, dtype):
    """The ULP of the result, or of the terms whose difference it is."""
    size = abs(exact) if name == "lgamma" else np.maximum(abs(exact), 1)
    reflected = np.maximum(abs(FUNCTIONS[name][0](1 - x.astype(f64))), 1)
    size = np.where(x < -0.5, np.maximum(size, reflected), size)
    info = jnp.finfo(dtype)
    return np.ldexp(1.0, np.maximum(np.frexp(size)[1] - 1, info.minexp) - info.nmant)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize("name", FUNCTIONS)
@oracle.quietly
def test_error_bounds(rng, target, name, dtype):
    in_float64, precise, bound = FUNCTIONS[name]
    x = arguments(rng, dtype, 30_000 if dtype == f32 else 300)
    actual = np.asarray(guarded.run(getattr(lax, name), [x], target)[0])
    if dtype == f32:
        errors = abs(actual - in_float64(x.astype(f64)))
    else:
        with mpmath.workprec(120):
            pairs = zip(x.tolist(), actual.tolist(), strict=True)
            errors = np.array([float(abs(y - precise(v))) for v, y in pairs])
    assert np.max(errors / units(name, x, in_float64(x.astype(f64)), dtype)) <= bound


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", FUNCTIONS)
@oracle.quietly
def test_every_16_bit_argument(target, name, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    exact = FUNCTIONS[name][0](x.astype(f64))
    chosen = (abs(x.astype(f32)) >= 2.0**-126) & np.isfinite(exact.astype(dtype).astype(f32))
    x, exact = x[chosen], exact[chosen]
    actual = np.asarray(guarded.run(getattr(lax, name), [x], target)[0]).astype(f64)
    assert np.max(abs(actual - exact) / units(name, x, exact, dtype)) <= 0.51


@pytest.mark.parametrize("dtype", [f32, f64])
def test_poles_and_ends_are_as_in_xla(target, dtype):
    x = np.array([-1, -2, -(2.0**60), np.inf, -np.inf, np.nan, np.finfo(dtype).max], dtype)

    def both(x):
        return lax.lgamma(x), lax.digamma(x)

    np.testing.assert_allclose(guarded.run(both, [x], target), both(x), 1e-6)
    # For the digamma of -0, XLA has NaN on jax 0.10.2 and -inf on 0.11.2.
    lgamma, digamma = guarded.run(both, [dtype([0, -0.0, 1, 2])], target)
    assert (lgamma.tolist(), digamma[:2].tolist()) == ([np.inf, np.inf, 0, 0], [-np.inf, np.inf])
