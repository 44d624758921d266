"""The numbers that the formulas compute with, whatever a back end makes of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np


class Lanes(ABC):
    """Some numbers of one dtype. Beside them, a Python number takes that dtype."""

    dtype: np.dtype

    @abstractmethod
    def like(self, number: Any, dtype: Any = None) -> Self:
        """As many lanes, each holding `number`."""

    @abstractmethod
    def apply(self, name: str, *others: Self | float) -> Self:
        """The `lax` primitive of this name. A shift's count must lie within the width."""

    @abstractmethod
    def multiply_add(self, factor: Self | float, term: Self | float) -> Self:
        """`self * factor + term`, rounded once or twice, whichever is faster."""

    @abstractmethod
    def select(self, yes: Any, no: Any) -> Any:
        """`where(self, yes, no)`. One of the two may be a Python number."""

    @abstractmethod
    def astype(self, dtype: Any) -> Self:
        """The same numbers. Floats that become integers must be in range."""

    @abstractmethod
    def view(self, dtype: Any) -> Self:
        """The same bits."""

    @property
    def bits(self) -> Self:
        return self.view(f"int{8 * self.dtype.itemsize}")

    @property
    def is_nan(self) -> Self:
        return self.apply("ne", self)

    def equals(self, other: Self | float) -> Self:
        return self.apply("eq", other)

    def but_rarely(self, where: Self, other: Callable[[], Self]) -> Self:
        """`where.select(other(), self)`. A back end may skip `other` if no lane needs it."""
        return where.select(other(), self)

    def at_least(self, other: Self | float) -> Self:
        """The larger one, and `self` if either is NaN."""
        return (self < other).select(other, self)

    def at_most(self, other: Self | float) -> Self:
        return (self > other).select(other, self)

    def times_sign_of(self, other: Self) -> Self:
        sign = other.bits & -(1 << (8 * self.dtype.itemsize - 1))
        return (self.bits ^ sign).view(self.dtype)

    def scaled(self, exponent: Self) -> Self:
        """`self * 2^exponent`, for a whole number of up to twice the largest exponent.

        It takes two factors, as 2^128 is no float32 but 0.8 times that is.
        """
        info = np.finfo(self.dtype)
        twice_biased = (exponent + (1.5 * 2.0**info.nmant + 2 * (info.maxexp - 1))).bits
        half = twice_biased >> 1
        first, second = ((n << info.nmant).view(self.dtype) for n in (half, twice_biased - half))
        return self * first * second

    def __add__(self, other: Self | float) -> Self:
        return self.apply("add", other)

    def __sub__(self, other: Self | float) -> Self:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Self:
        return self.like(other) - self

    def __mul__(self, other: Self | float) -> Self:
        return self.apply("mul", other)

    def __truediv__(self, other: Self | float) -> Self:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Self:
        return self.like(other) / self

    def __neg__(self) -> Self:
        return self.apply("neg")

    def __abs__(self) -> Self:
        return self.apply("abs")

    def __lt__(self, other: Self | float) -> Self:
        return self.apply("lt", other)

    def __gt__(self, other: Self | float) -> Self:
        return self.apply("gt", other)

    def __ge__(self, other: Self | float) -> Self:
        return self.apply("ge", other)

    def __and__(self, other: Self | int) -> Self:
        return self.apply("and", other)

    def __or__(self, other: Self | int) -> Self:
        return self.apply("or", other)

    def __xor__(self, other: Self | int) -> Self:
        return self.apply("xor", other)

    def __invert__(self) -> Self:
        return self.apply("not")

    def __lshift__(self, count: int) -> Self:
        return self.apply("shift_left", count)

    def __rshift__(self, count: int) -> Self:
        kind = "arithmetic" if self.dtype.kind == "i" else "logical"
        return self.apply(f"shift_right_{kind}", count)
