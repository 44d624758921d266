"""What each product accepts, as data.

An operator takes the dtypes of its `ROWS`, less what `GAPS` withhold on a product, within `LIMITS`.
Operators go by the names of this package; "quant" is ATB's QUANT, which has no function here.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp

from jax_ops._chips.call import Call
from jax_ops._chips.product import Product


class Source(enum.StrEnum):
    MANUAL = "the vendor's manual"
    CHOICE = "the project's choice"


@dataclass(frozen=True)
class Row:
    """Dtypes of the first operand. For a cast they are pairs, for `dequantize` the result's."""

    operators: tuple[str, ...]
    dtypes: tuple[str, ...]
    source: Source


@dataclass(frozen=True)
class Gap:
    """Dtypes that some products lack. None is all of them, and so the operators themselves."""

    operators: tuple[str, ...]
    products: tuple[Product, ...]
    dtypes: tuple[str, ...] | None
    source: Source


@dataclass(frozen=True)
class Limit:
    """A condition on a call. It is tried only if the limits before it hold."""

    operators: tuple[str, ...]
    products: tuple[Product, ...]
    kind: Literal["rank", "length", "dtype", "option"]
    needs: str
    holds: Callable[[Call], bool]
    source: Source


@dataclass(frozen=True)
class Caution:
    """Where the manuals disagree. Such a call runs, and a report says what is in doubt."""

    operators: tuple[str, ...]
    products: tuple[Product, ...]
    says: str
    applies: Callable[[Call], bool] = lambda _: True


def pair(source: str, result: str) -> str:
    return f"{source} to {result}"


def _both_ways(first: str, second: str) -> tuple[str, str]:
    return pair(first, second), pair(second, first)


MANUAL, CHOICE = Source
A3, A2, TRAINING, INFERENCE, A2_200I_500 = ALL = tuple(Product)

_FLOATS = ("float16", "bfloat16", "float32")
_NUMBERS = (*_FLOATS, "int32", "int64")
_NEWER_CASTS = (*_both_ways("bfloat16", "float32"), *_both_ways("int32", "int64"))

ROWS = (
    Row(("reduce_max",), (*_NUMBERS, "float64", "int8", "int16", "uint8", "bool"), MANUAL),
    Row(("cast",), (*_both_ways("float16", "float32"), *_NEWER_CASTS), MANUAL),
    Row(("muls", "cos", "sin"), _FLOATS, MANUAL),
    Row(("neg",), ("float16", "bfloat16"), MANUAL),
    Row(("quant",), ("float16",), MANUAL),
    Row(("logical_not",), ("int8",), MANUAL),
    Row(("add", "mul", "sub", "less", "greater", "equal"), _NUMBERS, CHOICE),
    Row(("logical_and", "logical_or"), ("int8",), CHOICE),
    Row(("realdiv", "tanh", "quantize", "dequantize"), _FLOATS, CHOICE),
    Row(("dynamic_quantize",), ("float16", "bfloat16"), MANUAL),
    Row(("dynamic_quantize",), ("float32",), CHOICE),
)
OPERATORS = tuple(dict.fromkeys(operator for row in ROWS for operator in row.operators))
ELEWISE = tuple(operator for operator in OPERATORS if operator != "reduce_max")

_RENAMED = {
    "quantize": "QUANT_PER_CHANNEL",
    "dequantize": "DEQUANT_PER_CHANNEL",
    "dynamic_quantize": "DYNAMIC_QUANT",
}
VENDOR_NAMES = {"reduce_max": "MaxV2"} | {
    operator: f"ELEWISE_{_RENAMED.get(operator, operator.upper())}" for operator in ELEWISE
}

_NOT_ON_200I = tuple(name for name in OPERATORS if name not in ("cast", "muls", "add", "mul"))

GAPS = (
    Gap(_NOT_ON_200I, (A2_200I_500,), None, MANUAL),
    Gap(("muls", "add", "mul"), (A2_200I_500,), _NUMBERS[1:], MANUAL),
    Gap(("dequantize",), (TRAINING, INFERENCE), None, MANUAL),
    Gap(("quant",), (TRAINING, INFERENCE), None, MANUAL),
    Gap(("cast",), (INFERENCE,), _NEWER_CASTS, MANUAL),
    Gap(("cast",), (TRAINING, A2_200I_500), _NEWER_CASTS, CHOICE),
    Gap(("reduce_max",), (TRAINING, INFERENCE), ("bfloat16",), MANUAL),
    Gap(ELEWISE, (TRAINING, INFERENCE), ("bfloat16",), CHOICE),
)


def _rank(operators: tuple[str, ...], lowest: int, highest: int, source: Source) -> Limit:
    def holds(call: Call) -> bool:
        return all(lowest <= len(x.shape) <= highest for x in call.tensors)

    return Limit(operators, ALL, "rank", f"rank {lowest} to {highest}", holds, source)


def _longest_row(product: Product, dtype: str | None, length: int, source: Source) -> Limit:
    def holds(call: Call) -> bool:
        x = call.operands[0]
        return dtype not in (None, x.dtype) or x.shape[-1] <= length

    needs = f"a last axis of at most {length}" + (f" for {dtype}" if dtype else "")
    return Limit(("dynamic_quantize",), (product,), "length", needs, holds, source)


def _no_empty_tensor(call: Call) -> bool:
    return all(0 not in x.shape for x in call.operands)


def _rows_of_32(call: Call) -> bool:
    return call.operands[0].shape[-1] % 32 == 0


def _rows_of_words(call: Call) -> bool:
    x = call.operands[0]
    return x.shape[-1] * jnp.dtype(x.dtype).itemsize % 4 == 0


def _int8_result(call: Call) -> bool:
    return call.option("dtype", "int8") == "int8"


def _int8_values(call: Call) -> bool:
    return call.operands[0].dtype == "int8"


def _int8_offset(call: Call) -> bool:
    return all(x.dtype == "int8" for x in call.operands[2:] if x.shape)


def _scale_like_floats(call: Call) -> bool:
    x, scale = call.operands[:2]
    floats = x.dtype if call.operator == "quantize" else call.option("dtype")
    return not scale.shape or scale.dtype == floats


def _ungrouped(call: Call) -> bool:
    return call.option("group_size") is None


def _by_rows(call: Call) -> bool:
    last = (len(call.operands[0].shape) - 1,)
    return call.option("axes", last) == last and _ungrouped(call)


def _free_offset(call: Call) -> bool:
    return not call.option("integer_offset")


def _by_range(call: Call) -> bool:
    return call.option("method", "range") == "range"


def _float32_scale(call: Call) -> bool:
    return call.option("scale_dtype", "float32") == "float32"


_STATIC, _DYNAMIC = ("quantize", "dequantize"), ("dynamic_quantize",)
_CODING = ("quantize", "dynamic_quantize")

LIMITS = (
    _rank(("reduce_max",), 0, 8, CHOICE),
    _rank(ELEWISE, 1, 8, MANUAL),
    _rank(_DYNAMIC, 2, 8, CHOICE),
    Limit(ELEWISE, ALL, "length", "no axis of length 0", _no_empty_tensor, MANUAL),
    Limit(_DYNAMIC, (A3, A2), "dtype", "int8 codes", _int8_result, MANUAL),
    Limit(_CODING, ALL, "dtype", "int8 codes", _int8_result, CHOICE),
    Limit(("dequantize",), ALL, "dtype", "int8 values", _int8_values, CHOICE),
    Limit(_STATIC, ALL, "dtype", "a scale of the floats' dtype", _scale_like_floats, CHOICE),
    Limit(_STATIC, ALL, "dtype", "an int8 offset", _int8_offset, CHOICE),
    Limit(_DYNAMIC, ALL, "option", "the last axis alone, without groups", _by_rows, CHOICE),
    Limit(_DYNAMIC, ALL, "option", "an offset that is not rounded to a code", _free_offset, CHOICE),
    Limit(_DYNAMIC, ALL, "option", "scales from the range, with no search", _by_range, CHOICE),
    Limit(_DYNAMIC, ALL, "dtype", "float32 scales", _float32_scale, CHOICE),
    Limit(_STATIC, ALL, "option", "scales that broadcast, not groups", _ungrouped, CHOICE),
    Limit(("quant",), (A3, A2), "length", "a last axis that 32 divides", _rows_of_32, MANUAL),
    Limit(_CODING, (INFERENCE,), "length", "rows of a multiple of 4 bytes", _rows_of_words, CHOICE),
    _longest_row(A2, "float16", 26624, MANUAL),
    _longest_row(A2, "bfloat16", 7552, MANUAL),
    _longest_row(A3, "float16", 26624, CHOICE),
    _longest_row(A3, "bfloat16", 7552, CHOICE),
    _longest_row(INFERENCE, None, 4096, MANUAL),
)

CAUTIONS = (
    Caution(
        _DYNAMIC,
        (A2, INFERENCE),
        "one manual page allows only the symmetric mode on A2 and Inference, and another both",
        lambda call: bool(call.option("asymmetric")),
    ),
    Caution(
        ("quant",),
        (A3, A2),
        "QUANT multiplies by its scale here, as a production client expects, but the manuals call "
        "the scale a step and equate QUANT with QUANT_PER_CHANNEL, which divides",
    ),
)


def gap(operator: str, product: Product, dtype: str | None) -> Gap | None:
    """The gap that withholds `dtype` from the operator, or with None the operator itself."""
    for entry in GAPS:
        applies = operator in entry.operators and product in entry.products
        if applies and (entry.dtypes is None or dtype in entry.dtypes):
            return entry
    return None


def rows(operator: str) -> list[Row]:
    return [row for row in ROWS if operator in row.operators]


def dtypes(operator: str, product: Product) -> list[str]:
    """The dtypes that `product` takes for `operator`; none if it lacks the operator."""
    listed = (dtype for row in rows(operator) for dtype in row.dtypes)
    return [dtype for dtype in listed if not gap(operator, product, dtype)]
