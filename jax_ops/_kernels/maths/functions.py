"""Elementary functions of float32 and float64, without branches or tables.

Polynomials list the constant term first. Those for float32 minimise the largest relative error of
the function on the stated range; those for float64 are Taylor series. No step needs a fused
multiply-add to be right. Subnormal numbers count as zero.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from jax_ops._kernels.maths.lanes import Lanes

L = TypeVar("L", bound=Lanes)


@dataclass(frozen=True)
class _Precision:
    mantissa: int
    bias: int
    # A short part, whose product with any exponent is exact, and the rest.
    ln2: tuple[float, float]
    # (exp(r) - 1 - r) / r^2, for |r| up to ln(2) / 2
    exp: Sequence[float]
    # (2 atanh(s) / s - 2) / s^2 in s^2, for |s| up to 3 - sqrt(8)
    log: Sequence[float]

    @property
    def shifter(self) -> float:
        """A sum with this has the nearest integer in its low bits."""
        return 1.5 * 2.0**self.mantissa

    @property
    def negligible(self) -> float:
        """`exp(-x)` vanishes beside 1 from here on."""
        return 0.75 * self.mantissa + 2

    @property
    def beyond(self) -> float:
        """`exp(x) / 2` overflows from here on, and `exp(-x)` is no normal number."""
        return (self.bias + 3) * math.log(2)


_PRECISIONS = {
    4: _Precision(
        23,
        127,
        (0.693359375, -2.1219444005469057e-4),
        (0.49999997, 0.16666546, 0.041667435, 0.008366254, 0.0013870633),
        (0.66666776, 0.39977583, 0.29870808),
    ),
    8: _Precision(
        52,
        1023,
        (float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10),
        [1 / math.factorial(n) for n in range(2, 14)],
        [2 / n for n in range(3, 23, 2)],
    ),
}
# erf(x) / x - 1 in x^2, for x up to 1
_ERF = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 5.187162e-3, -7.997853e-4, 7.806903e-5)
# log(erfc(x)) in x - 1, for x from 1 to 4, weighted for erf
_LOG_ERFC = (-1.8496056, -2.6389604, -0.84321296, -0.041062687, 0.009063406, -0.0011629942)
# erfc(x) exp(x^2) (x + 2) in (x - 2) / (x + 2), for x up to 10.1
_ERFC = (
    *(1.0215827, -0.68716085, 0.2794714, -0.036436796, -0.021502344),
    *(6.4384476e-3, 3.042607e-3, -7.305534e-4, -5.296825e-4, -4.5503137e-5),
)
# sin(r) / r in r^2, for |r| up to pi / 2, to be evaluated in float64
_SINE = (1, -0.166666595497, 8.33306622661e-3, -1.98096014275e-4, 2.60577726656e-6)
# Pi as 31 bits and the rest. The first product with it is exact for arguments up to the limit.
_PI = (float.fromhex("0x1.921fb544p1"), 1.2154201013012384e-10)
SINE_LIMIT = 2.0**20
# The same for 16-bit floats, to be evaluated in float32. The first two parts have 11 bits.
_SHORT_SINE = (1, -0.16665848, 0.0083141908, -0.0001853941)
_SHORT_PI = (3.140625, 2029 / 2**21, 1.50995799e-07)
SHORT_SINE_LIMIT = 2.0**13
EXP_LIMIT = 88.0


def _precision(x: Lanes) -> _Precision:
    return _PRECISIONS[x.dtype.itemsize]


def polynomial(x: L, coefficients: Sequence[float]) -> L:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.multiply_add(x, coefficient)
    return total


def _nearest(x: L, factor: float, halvings: int = 0) -> tuple[L, L]:
    """The whole number `n` nearest to `x * factor`, and `2^(n - halvings)` if that is normal."""
    precision = _precision(x)
    shifter = precision.shifter + precision.bias - halvings
    shifted = x.multiply_add(factor, shifter)
    return shifted - shifter, (shifted.bits << precision.mantissa).view(x.dtype)


def _remainder(x: L, n: L) -> L:
    """`x - n ln(2)`."""
    high, low = _precision(x).ln2
    return n.multiply_add(-low, n.multiply_add(-high, x))


def _small_exp(r: L) -> L:
    return polynomial(r, (1, 1, *_precision(r).exp))


def exp(x: L, halvings: int = 0) -> L:
    """`e^x / 2^halvings`."""
    x = x.at_least(-_precision(x).beyond).at_most(_precision(x).beyond)
    n, _ = _nearest(x, 1 / math.log(2))
    return _small_exp(_remainder(x, n)).scaled(n - halvings if halvings else n)


def moderate_exp(x: L) -> L:
    """`exp` of float32 up to `EXP_LIMIT`, where one power of two is enough."""
    x = x.at_least(-EXP_LIMIT)
    n, scale = _nearest(x, 1 / math.log(2))
    return _small_exp(_remainder(x, n)) * scale


def exp2(x: L) -> L:
    x = x.at_least(-_precision(x).bias - 2).at_most(_precision(x).bias + 2)
    n, _ = _nearest(x, 1)
    return _small_exp((x - n) * math.log(2)).scaled(n)


def _expm1(x: L, halvings: int = 0) -> L:
    """`(e^x - 1) / 2^halvings`, where the power of two in that is a normal number."""
    n, scale = _nearest(x, 1 / math.log(2), halvings)
    r = _remainder(x, n)
    small = polynomial(r, _precision(x).exp).multiply_add(r * r, r)
    return small.multiply_add(scale, scale - 0.5**halvings)


def expm1(x: L) -> L:
    precision = _precision(x)
    clipped = x.at_least(-precision.negligible).at_most((precision.bias + 1.25) * math.log(2))
    return (abs(x) < 2.0**-60).select(x, _expm1(clipped, 1) * 2)


def logistic(x: L) -> L:
    return 1 / (exp(-x) + 1)


def tanh(x: L) -> L:
    grown = _expm1((x.apply("abs") * 2).at_most(_precision(x).negligible))
    return (grown / (grown + 2)).times_sign_of(x)


def sinh(x: L) -> L:
    size, grown = abs(x), _expm1(abs(x))
    near_zero = (grown + grown / (grown + 1)) * 0.5
    return (size < _precision(x).negligible).select(near_zero, exp(size, 1)).times_sign_of(x)


def cosh(x: L) -> L:
    half = exp(x.apply("abs"), 1)
    return half + 0.25 / half


def _split_log(x: L) -> tuple[L, L]:
    """`n` and `log(m)`, for a positive `x = 2^n m` with `m` between sqrt(1/2) and sqrt(2)."""
    precision = _precision(x)
    n = (x.bits - x.like(math.sqrt(0.5)).bits) >> precision.mantissa
    f = (x.bits - (n << precision.mantissa)).view(x.dtype) - 1
    s = f / (f + 2)
    correction = polynomial(s * s, precision.log).multiply_add(s * s, -f)
    return n.astype(np.int32).astype(x.dtype), s.multiply_add(correction, f)


def _at_ends_of_log(x: L, inside: L) -> L:
    at_zero = (x < 0).select(x.like(math.nan), -math.inf)
    return (x < float(np.finfo(x.dtype).tiny)).select(at_zero, (x < math.inf).select(inside, x))


def log(x: L, term: L | None = None) -> L:
    """`log(x) + term`, for a `term` that is a rounding error."""
    (n, rest), (high, low) = _split_log(x), _precision(x).ln2
    small = n * low if term is None else n.multiply_add(low, term)
    return _at_ends_of_log(x, n.multiply_add(high, rest + small))


def log2(x: L) -> L:
    n, rest = _split_log(x)
    return _at_ends_of_log(x, rest.multiply_add(1 / math.log(2), n))


def log1p(x: L) -> L:
    total = x + 1
    return (abs(x) < 2.0**-60).select(x, log(total, (x - (total - 1)) / total))


def _log1p_or_of_double(x: L, argument: L) -> L:
    """`log1p(argument)`, or where `x` is too large to be squared, `log(2 x)`."""
    is_huge = x > 2.0**60
    return log1p(is_huge.select(x, argument)) + is_huge.select(x.like(math.log(2)), 0)


def asinh(x: L) -> L:
    size, square = x.apply("abs"), x * x
    excess = size + square / ((square + 1).apply("sqrt") + 1)
    return _log1p_or_of_double(size, excess).times_sign_of(x)


def acosh(x: L) -> L:
    above = x - 1
    excess = above + (above * (x + 1)).apply("sqrt")
    return (x < 1).select(math.nan, _log1p_or_of_double(x, excess))


def atanh(x: L) -> L:
    size = x.apply("abs")
    return (log1p((size + size) / (1 - size)) * 0.5).times_sign_of(x)


def power(x: L, y: L) -> L:
    """`x^y` for a float32 `x`, with the special cases of C's `pow`."""
    base, y = x.astype(np.float64), y.astype(np.float64)
    size = exp(y * log(base.apply("abs")))
    size = (y.equals(0) | base.equals(1) | (base.equals(-1) & ~y.is_nan)).select(1, size)
    whole = y.apply("floor").equals(y)
    odd = whole & ~(y * 0.5).apply("floor").equals(y * 0.5)
    undefined = (base < 0) & (base > -math.inf) & ~whole
    return undefined.select(math.nan, odd.select(size.times_sign_of(base), size)).astype(x.dtype)


def erf(x: L) -> L:
    """For float32."""
    size = abs(x).at_most(4)
    lifted = size * 2.0**32  # or an eighth of 2e-38 would count as zero
    near_zero = polynomial(size * size, _ERF).multiply_add(lifted, lifted) * 2.0**-32
    logarithm = polynomial(size - 1, _LOG_ERFC)
    n, scale = _nearest(logarithm, 1 / math.log(2))
    far = _small_exp(_remainder(logarithm, n)).multiply_add(-scale, 1)
    return (size < 1).select(near_zero, far).times_sign_of(x)


def erfc(x: L) -> L:
    """For float32. The rounding of `x * x` would cost 50 ULP, so the square has two parts."""
    size = abs(x).at_most(10.1)
    high = (size.bits & -(1 << 12)).view(x.dtype)
    low = (high - size) * (high + size)
    (n, _), (ln2_high, ln2_low) = _nearest(size * size, -1 / math.log(2)), _precision(x).ln2
    r = n.multiply_add(-ln2_high, -(high * high)) + n.multiply_add(-ln2_low, low)
    slow_part = polynomial((size - 2) / (size + 2), _ERFC) / (size + 2)
    tail = _small_exp(r).scaled(n) * slow_part
    return (x < 0).select(2 - tail, tail)


def _sine(x: L, half_turns: float, pi: Sequence[float], coefficients: Sequence[float]) -> L:
    shifter = _precision(x).shifter
    if half_turns:
        shifted = x.multiply_add(1 / math.pi, half_turns) + shifter
        n = shifted - shifter - half_turns
    else:
        shifted = x.multiply_add(1 / math.pi, shifter)
        n = shifted - shifter
    for part in pi:
        x = n.multiply_add(-part, x)
    signed = (x.bits ^ (shifted.bits << (8 * x.dtype.itemsize - 1))).view(x.dtype)
    return polynomial(x * x, coefficients) * signed


def sine(x: L, half_turns: float) -> L:
    """`sin(x + half_turns * pi)`, for float32 up to `SINE_LIMIT`. It works in float64."""
    return _sine(x.astype(np.float64), half_turns, _PI, _SINE).astype(x.dtype)


def short_sine(x: L, half_turns: float) -> L:
    """`sine` in half the time, for an argument and a result of 16 bits, up to its own limit."""
    return _sine(x, half_turns, _SHORT_PI, _SHORT_SINE)
