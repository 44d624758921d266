"""How each real dtype is held in registers and in memory, and converted to the others.

In registers a float of under 32 bits is a float32 with the same value, and an integer of under 8
bits is a byte. Every conversion gives what XLA's gives.
"""

import functools
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.cpu.llvm.packing import high_halves
from jax_ops._kernels.cpu.llvm.vector import BOOL, Vector
from jax_ops._kernels.formats import E8M0, working_dtype
from jax_ops._kernels.ir.intervals import UNBOUNDED, Bounds

F32, WORD = np.dtype(np.float32), np.dtype(np.int32)
HALVES = np.dtype(np.float16), np.dtype(jnp.bfloat16)
# In a sum with this, a small number is rounded to the integer that the low bits then hold.
_SHIFTER = 1.5 * 2**23
_SMALLEST_E8M0 = 1 << 22  # the bits of 2^-127, a subnormal float32


@functools.cache
def is_real(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


@functools.cache
def bit_width(dtype: np.dtype) -> int:
    return 8 if dtype == BOOL else (jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype).bits


@functools.cache
def in_registers(dtype: np.dtype) -> np.dtype:
    if is_float(dtype):
        return working_dtype(dtype)
    if bit_width(dtype) < 8:
        return np.dtype(np.int8 if jnp.iinfo(dtype).min else np.uint8)
    return dtype


def raw(dtype: np.dtype) -> np.dtype:
    """The type in which elements of a buffer are loaded and stored."""
    exact = in_registers(dtype) == dtype != BOOL
    return dtype if exact else np.dtype(f"uint{8 * dtype.itemsize}")


@dataclass(frozen=True)
class _Minifloat:
    """A float of 16 bits or fewer. The last three fields are codes."""

    mantissa: int
    lowest_exponent: int
    sign: int
    largest: int
    overflow: int  # infinity, NaN or the largest number
    nan: int

    @property
    def dropped(self) -> int:
        return 23 - self.mantissa

    @property
    def rebias(self) -> int:
        return (126 + self.lowest_exponent) << 23


@functools.cache
def _minifloat(dtype: np.dtype) -> _Minifloat:
    info = jnp.finfo(dtype)
    codes = np.array([info.max, math.inf, math.nan], F32).astype(dtype).view(f"u{dtype.itemsize}")
    return _Minifloat(info.nmant, info.minexp, 1 << (info.bits - 1), *codes.tolist())


def _fits(within: Bounds, dtype: np.dtype) -> bool:
    top = float(jnp.finfo(dtype).max)
    return within.lies_within(-top, top)


def _round_minifloat(x: Vector, dtype: np.dtype) -> Vector:
    """The nearest value to one that `_fits`, in half the steps of coding and decoding it."""
    form = _minifloat(dtype)
    exponent = (x.bits & 0x7F800000).apply("max", form.rebias + (1 << 23))
    shifter = (exponent + ((form.dropped << 23) + (1 << 22))).view(F32)
    nearest = (x + shifter) - shifter
    return nearest if form.overflow == form.sign else (nearest.bits | (x.bits & -(2**31))).view(F32)


def _encode_minifloat(x: Vector, dtype: np.dtype, within: Bounds) -> Vector:
    form, size = _minifloat(dtype), abs(x).bits
    if within.may_be_nan or not _fits(within, dtype):
        size = size.apply("min", (form.overflow << form.dropped) + form.rebias)
    exponent = (size & 0x7F800000).apply("max", form.rebias + (1 << 23))
    # In a sum with this, the last bit of a float32 is the last bit of the code. Its own low bits
    # take the bias off the exponent.
    mask = 2 * form.sign - 1
    shifter = exponent + (
        (form.dropped << 23) + (-((form.rebias + (1 << 23)) >> form.dropped) & mask)
    )
    code = ((size.view(F32) + shifter.view(F32)).bits + (exponent >> form.dropped)) & mask
    if form.nan != form.overflow and within.may_be_nan:
        code = x.is_nan.select(form.nan, code)
    signed = code | ((x.bits >> (32 - bit_width(dtype))) & form.sign)
    # Where the code of -0 means NaN, there is only one zero.
    return code.equals(0).select(0, signed) if form.overflow == form.sign else signed


def _decode_minifloat(code: Vector, dtype: np.dtype) -> Vector:
    form = _minifloat(dtype)
    size = code & (form.sign - 1)
    normal = ((size << form.dropped) + form.rebias).view(F32)
    subnormal = size.astype(F32) * 2.0 ** (form.lowest_exponent - form.mantissa)
    x = (size < (1 << form.mantissa)).select(subnormal, normal)
    if form.overflow == form.sign:
        x = code.equals(form.sign).select(math.nan, x)
    elif form.overflow != form.largest:
        x = (size > form.largest).select(math.nan, x)
        if form.overflow != form.nan:
            x = size.equals(form.overflow).select(math.inf, x)
    return x.times_sign_of((code << (32 - bit_width(dtype))).view(F32))


class Converter:
    """The conversions of one kernel. `has_float16` says that the processor converts that type."""

    def __init__(self, has_float16: bool) -> None:
        self._has_float16 = has_float16
        # The code that each float32 was made from, which spares a store a second rounding.
        self._codes: dict[tuple[str, np.dtype], Vector] = {}
        # The float32 of each small integer that was made from one.
        self._floats: dict[tuple[str, np.dtype], Vector] = {}

    def _encode(self, x: Vector, dtype: np.dtype, within: Bounds = UNBOUNDED) -> Vector:
        """The nearest code to a float32, in the low bits of an integer."""
        if code := self._codes.get((x.name, dtype)):
            return code
        if dtype == np.float16 and self._has_float16:
            return x.astype(dtype).view(np.uint16)
        if dtype == E8M0:
            code = (x.bits > _SMALLEST_E8M0).select((x.bits + (1 << 22)) >> 23, 0)
            return ((x.bits > 0) & ~x.is_nan).select(code, 255)
        return _encode_minifloat(x, dtype, within)

    def _decode(self, code: Vector, dtype: np.dtype) -> Vector:
        if dtype == np.float16 and self._has_float16:
            x = code.astype(np.uint16).view(dtype).astype(F32)
        elif dtype == jnp.bfloat16:
            x = (code.astype(WORD) << 16).view(F32)
        elif dtype == E8M0:
            bits = (code.astype(WORD) << 23).apply("max", _SMALLEST_E8M0)
            x = code.equals(255).select(math.nan, bits.view(F32))
        else:
            x = _decode_minifloat(code.astype(WORD), dtype)
        self._codes[x.name, dtype] = code
        return x

    def from_bits(self, bits: Vector, dtype: np.dtype) -> Vector:
        """The value of `dtype` with these bits."""
        held = in_registers(dtype)
        if held == dtype:
            return bits.astype(BOOL) if dtype == BOOL else bits.view(dtype)
        return self._decode(bits, dtype) if held == F32 else self.narrow(bits.view(held), dtype)

    def to_bits(self, x: Vector, dtype: np.dtype) -> Vector:
        """A value of `dtype` as its `raw` type."""
        if dtype == jnp.bfloat16:
            return self._codes.get((x.name, dtype)) or high_halves(x)
        if x.dtype == F32 != dtype:
            return self._encode(x, dtype).astype(raw(dtype))
        x = x.astype(raw(dtype))
        return x & ((1 << bit_width(dtype)) - 1) if bit_width(dtype) < 8 else x

    def magnitude(self, x: Vector, dtype: np.dtype) -> Vector:
        """`abs` of a 16-bit float, which keeps its code if it has one."""
        result = abs(x)
        if code := self._codes.get((x.name, dtype)):
            self._codes[result.name, dtype] = code & 0x7FFF
        return result

    def narrow(self, x: Vector, dtype: np.dtype, within: Bounds = UNBOUNDED) -> Vector:
        """Round or wrap the result of a step to the dtype that its register stands for."""
        if x.dtype == dtype:
            return x
        if dtype == jnp.bfloat16:
            bits = x.view(np.uint32)
            nearest = bits + ((bits >> 16) & 1) + 0x7FFF
            if within.has_payload:  # which could carry into the sign
                nearest = x.is_nan.select(0x7FC00000, nearest)
            return (nearest & 0xFFFF0000).view(F32)
        if x.dtype != F32:
            spare = 8 - bit_width(dtype)
            return (x << spare) >> spare
        code = self._encode(x, dtype, within)
        if within.may_be_nan or dtype in (np.float16, E8M0) or not _fits(within, dtype):
            return self._decode(code, dtype)
        nearest = _round_minifloat(x, dtype)
        self._codes[nearest.name, dtype] = code
        return nearest

    def convert(self, x: Vector, dtype: np.dtype, within: Bounds = UNBOUNDED) -> Vector:
        """`x` as `dtype`, given that it lies `within` these bounds. As an integer, NaN is 0."""
        if x.dtype.kind == "f" and not is_float(dtype) and dtype != BOOL:
            return self._to_integer(x, dtype, within)
        if x.dtype.itemsize < 4 and is_float(dtype):
            x = self._floats.get((x.name, x.dtype)) or x.astype(WORD)
        if x.dtype == np.float64 and is_float(dtype) and dtype.itemsize < 4:
            x = _round_to_odd(x)
        return self.narrow(x.astype(in_registers(dtype)), dtype, within)

    def _to_integer(self, x: Vector, dtype: np.dtype, within: Bounds) -> Vector:
        limits = jnp.iinfo(dtype)
        is_small = (
            x.dtype == F32 and dtype.itemsize < 4 and within.lies_within(limits.min, limits.max)
        )
        if not (x.unrounded and is_small) or within.may_be_nan:
            return _saturated(x.is_nan.select(0, x) if within.may_be_nan else x, dtype, within)
        shifted = x.unrounded + _SHIFTER
        whole = shifted.bits.astype(in_registers(dtype))
        self._floats[whole.name, whole.dtype] = shifted - _SHIFTER
        return whole


def _round_to_odd(x: Vector) -> Vector:
    """Keep what float32 would drop as its last bit, so 1 + 2**-4 + 2**-40 is no tie in fp8."""
    dropped = (1 << 29) - 1
    return ((x.bits | ((x.bits & dropped) + dropped)) & ~dropped).view(x.dtype)


def _saturated(x: Vector, dtype: np.dtype, within: Bounds) -> Vector:
    """Truncate and saturate. LLVM's own such conversion goes lane by lane."""
    limits = jnp.iinfo(dtype)
    low, high = int(limits.min), int(limits.max)
    beyond = x.dtype.type(high + 1)
    highest = np.nextafter(beyond, x.dtype.type(0))
    clipped = x if within.low >= low else x.at_least(low)
    clipped = clipped if within.high <= highest else clipped.at_most(float(highest))
    whole = clipped.astype(dtype if dtype.itemsize >= 4 else WORD)
    if int(highest) != high:  # no float32 lies between 2**31 - 128 and 2**31
        whole = (x >= float(beyond)).select(high, whole)
    return whole.astype(in_registers(dtype))
