"""The logarithm of the gamma function, and its derivative, in float32 and float64.

A large argument takes Stirling's series. A smaller one is moved by whole steps to within a half of
2, where the Taylor series converges quickly and the two zeros of `lgamma` lose no digits. One below
-1/2 is reflected.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax_ops._kernels.maths.functions import L, log, polynomial
from jax_ops._kernels.maths.half_turns import cospi, sinpi

_EULER = 0.5772156649015329
# The Bernoulli numbers B(2), B(4) and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def _zeta_minus_1(k: int) -> float:
    """By the Euler-Maclaurin formula."""
    n = 300
    tail = n / (k - 1) + 1 / 2 + k / (12 * n) - k * (k + 1) * (k + 2) / (720 * n**3)
    return math.fsum([tail * n**-k, *(i**-k for i in range(2, n))])


# digamma(2 + t) in t
_TAYLOR = [1 - _EULER, *((-1) ** k * _zeta_minus_1(k) for k in range(2, 30))]


@dataclass(frozen=True)
class _Series:
    """As many terms as a precision needs. Stirling's serve from half below `first_large` on."""

    taylor: Sequence[float]
    first_large: int
    bernoulli: Sequence[float]


_SERIES = {4: _Series(_TAYLOR[:13], 6, _BERNOULLI[:3]), 8: _Series(_TAYLOR, 11, _BERNOULLI)}


def _in_steps(x: L) -> tuple[L, L, L, L]:
    """For `x = n + t` below the large ones: `t`, whether `n < 2`, a product and its derivative.

    gamma(x) is gamma(2 + t) divided by the product if `n < 2`, and else multiplied by it.
    """
    t = x - (x >= 0.5).select((x + 0.5).apply("floor"), 0)
    is_below = x < 1.5
    product = (x < 0.5).select(x * (x + 1), is_below.select(x, 1))
    slope = (x < 0.5).select(x + (x + 1), is_below.select(x.like(1), 0))
    for n in range(3, _SERIES[x.dtype.itemsize].first_large):
        has_factor, factor = x >= n - 0.5, t + (n - 1)
        slope = has_factor.select(slope.multiply_add(factor, product), slope)
        product = has_factor.select(product * factor, product)
    return t, is_below, product, slope


def _lgamma(x: L) -> L:
    series = _SERIES[x.dtype.itemsize]
    t, is_below, product, _ = _in_steps(x)
    is_large, inverse = x >= series.first_large - 0.5, 1 / x
    logarithm = log(is_large.select(x, abs(product)))
    near_2 = polynomial(t, [c / k for k, c in enumerate(series.taylor, 1)]) * t
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(series.bernoulli, 1)]
    rest = polynomial(inverse * inverse, terms).multiply_add(inverse, math.log(math.tau) / 2 - 0.5)
    stirling = (x - 0.5).multiply_add(logarithm - 1, rest)
    return is_large.select(stirling, near_2 + is_below.select(-logarithm, logarithm))


def _digamma(x: L) -> L:
    series = _SERIES[x.dtype.itemsize]
    t, is_below, product, slope = _in_steps(x)
    is_large = x >= series.first_large - 0.5
    ratio = is_large.select(1, slope) / is_large.select(x, product)
    terms = [b / (2 * k) for k, b in enumerate(series.bernoulli, 1)]
    stirling = log(x) - polynomial(ratio * ratio, terms).multiply_add(ratio, 0.5) * ratio
    near_2 = polynomial(t, series.taylor) + is_below.select(-ratio, ratio)
    return is_large.select(stirling, near_2)


def _reflected(x: L, function: Callable[[L], L], reflect: Callable[[L, L], L]) -> L:
    """`function(x)`. Below -1/2, `reflect` of `function(-x)` and `sin(pi x)`."""
    is_negative = x < -0.5
    usual = function(is_negative.select(-x, x))
    return usual.but_rarely(is_negative, lambda: reflect(usual, sinpi(x)))


def lgamma(x: L) -> L:
    def reflect(opposite: L, sine: L) -> L:
        inside = -log((x * sine * (1 / math.pi)).apply("abs")) - opposite
        return (abs(sine) > 0).select(inside, math.inf)

    return _reflected(x, _lgamma, reflect)


def digamma(x: L) -> L:
    def reflect(opposite: L, sine: L) -> L:
        return sine.equals(0).select(math.nan, opposite - 1 / x - cospi(x) * math.pi / sine)

    return _reflected(x, _digamma, reflect)
