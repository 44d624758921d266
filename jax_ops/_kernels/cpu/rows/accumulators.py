"""The partial results of a reduction, and how they become one number for each row."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.dtypes import Converter
from jax_ops._kernels.cpu.llvm.vector import BOOL, Vector
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.reducers import PROD, Reducer
from jax_ops._kernels.ir.steps import Step, Value

_KEY, _MAGNITUDE = np.dtype(np.int16), 0x7FFF
# The factors that are multiplied as a tree. Every target's vectors hold as many.
_RUN = 8


class Accumulator:
    """The partial results of one reduction. `of_magnitudes` says that no element has a sign."""

    def __init__(self, reducer: Reducer, dtype: np.dtype, of_magnitudes: bool = False) -> None:
        # The only NaN of some 8-bit floats has a sign.
        self._of_magnitudes = of_magnitudes and dtype.itemsize > 1
        self._combine, self._result = reducer.combine.name, dtype
        self.dtype = np.dtype(np.uint8) if dtype == BOOL else dtypes.in_registers(dtype)
        self.is_ordered = self._combine == "add" and self.dtype.kind == "f"
        self._rounds = self._combine in ("add", "mul") and self.dtype.kind == "f"
        # The results of whole segments are combined in this.
        self.total_dtype = np.dtype(np.float64) if self._rounds else self.dtype
        self.identity = reducer.identity
        if self.dtype.kind != "f" and math.isinf(self.identity):
            limits = (0, 1) if dtype == BOOL else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
            self.identity = min(max(self.identity, limits[0]), limits[1])

    def element(self, x: Vector, _converter: Converter) -> Vector:
        """Elements of the row as partial results."""
        return x.astype(self.dtype)

    def result(self, total: Vector, converter: Converter) -> Vector:
        """The opposite."""
        return converter.convert(total, self._result)

    def combine(self, partial: Vector, x: Vector) -> Vector:
        if self._rounds or x.dtype.kind != "f":
            return partial.apply(self._combine, x)
        if self._of_magnitudes and self._combine == "max":
            return partial.bits.apply("max", x.bits).view(x.dtype)  # NaN has the largest bits
        # Unlike `lax.max`, this does not order the zeros, and takes two instructions for five.
        extreme = partial.at_least(x) if self._combine == "max" else partial.at_most(x)
        return x.is_nan.select(x, extreme)

    def advance(self, partial: Vector, x: Vector) -> Vector:
        """The partial results with the row's next elements."""
        return self.combine(partial, x)

    def finish(self, partials: Sequence[Vector], lanes: int = 1) -> Vector:
        """So many lanes from more, by halves. Rotating the lanes or the list changes no bit."""
        while len(partials) > 1:
            half = len(partials) // 2
            partials = list(map(self.combine, partials[:half], partials[half:]))
        (x,) = partials
        return x.halved(self.combine, lanes)

    def finish_together(self, rows: Sequence[Vector]) -> Vector:
        """A lane for each row, given as many lanes from each. It combines what `finish` would.

        Each round halves two rows' lanes in one vector, so a row costs one step and not several.
        """
        count = len(rows)
        while half := len(rows) // 2:
            low = [lane - half + count if lane & half else lane for lane in range(count)]
            high = [lane + half for lane in low]
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self.combine(x.shuffle(low, y), x.shuffle(high, y)) for x, y in pairs]
        return rows[0]


class _OfKeys(Accumulator):
    """The extreme of 16-bit floats, as integers of the same order. A vector holds twice as many.

    Keys are turned so that NaN of either sign lies beyond the infinity that is sought.
    """

    def __init__(self, reducer: Reducer, dtype: np.dtype, of_magnitudes: bool) -> None:
        super().__init__(reducer, _KEY)
        self._float, self._has_sign = dtype, not (of_magnitudes and self._combine == "max")
        nans = _MAGNITUDE - int(np.array(np.inf, dtype).view(_KEY))
        self._turn = -nans if self._combine == "max" else nans

    def element(self, x: Vector, converter: Converter) -> Vector:
        bits = converter.to_bits(x, self._float).view(_KEY)
        return _mirrored(bits) + self._turn if self._has_sign else bits

    def result(self, total: Vector, converter: Converter) -> Vector:
        bits = _mirrored(total - self._turn) if self._has_sign else total
        return converter.from_bits(bits.view(np.uint16), self._float)


class _OfFactors(Accumulator):
    """A float product, in float64 and in the first lane. It multiplies neighbours first.

    With a partial product in each lane, [2, 0.5, 2, 0.5, ...] would give infinity times 0.
    """

    def __init__(self, reducer: Reducer, dtype: np.dtype) -> None:
        super().__init__(reducer, dtype)
        self.dtype = self.total_dtype

    def advance(self, partial: Vector, x: Vector) -> Vector:
        runs = max(partial.count // _RUN, 1)
        while x.count > runs:
            x = x.shuffle(range(0, x.count, 2)) * x.shuffle(range(1, x.count, 2))
        total = partial.shuffle([0])
        for lane in range(runs):
            total *= x.shuffle([lane])
        return total.resized(partial.count, 1)


def _mirrored(bits: Vector) -> Vector:
    return bits ^ ((bits >> 15) & _MAGNITUDE)


def for_step(step: Step, program: RowProgram) -> Accumulator:
    """The accumulator of a reduction along the row. Keys pay where the row is read as it lies."""
    (x,), dtype = step.operands, step.result.dtype
    if step.reducer is PROD and dtypes.is_float(dtype):
        return _OfFactors(PROD, dtype)
    maker = program.steps[program.positions[x]] if x in program.positions else None
    of_magnitudes = maker is not None and maker.name == "abs"
    source: Value = maker.operands[0] if maker and of_magnitudes else x
    has_keys = dtype in dtypes.HALVES and source in program.inputs and step.reducer.ignores_repeats
    return (_OfKeys if has_keys else Accumulator)(step.reducer, dtype, of_magnitudes)
