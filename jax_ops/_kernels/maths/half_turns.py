"""`sin(pi x)` and `cos(pi x)`. Their period is a float, so any argument is reduced without loss."""

import math

from jax_ops._kernels.maths.functions import L, polynomial

# How many terms of each Taylor series an argument of up to 1/4 needs, by the size of the float.
_TERMS = {4: 6, 8: 9}


def _series(square: L, lowest_power: int) -> L:
    powers = range(lowest_power, 2 * _TERMS[square.dtype.itemsize], 2)
    return polynomial(square, [(-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in powers])


def _sine(size: L, quarters_ahead: int) -> L:
    """`sin(pi (size + quarters_ahead / 2))`. Every zero is positive, as IEEE 754 has it."""
    in_turn = size - (size * 0.5).apply("floor") * 2
    nearest = (in_turn * 2 + 0.5).apply("floor") * 0.5
    rest, axis = in_turn - nearest, nearest + quarters_ahead / 2
    square = rest * rest
    value = (axis > axis.apply("floor")).select(_series(square, 0), _series(square, 1) * rest)
    return ((axis >= 1) & (axis < 2)).select(0 - value, value)


def sinpi(x: L) -> L:
    return _sine(x.apply("abs"), 0).times_sign_of(x)


def cospi(x: L) -> L:
    return _sine(x.apply("abs"), 1)
