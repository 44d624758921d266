"""Holding a call against the product tables."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from jax_ops._chips import tables
from jax_ops._chips.call import Call
from jax_ops._chips.product import Product
from jax_ops._errors import DTypeError, ShapeError, UnsupportedError


class DTypeRefusal(UnsupportedError, DTypeError):
    """A product does not take a dtype."""


class LengthRefusal(UnsupportedError, ShapeError):
    """A product does not take the length of an axis."""


class RankRefusal(UnsupportedError, ShapeError):
    """A product does not take the rank of an operand."""


_ERRORS: dict[str, type[UnsupportedError]] = {
    "dtype": DTypeRefusal,
    "length": LengthRefusal,
    "rank": RankRefusal,
    "option": UnsupportedError,
}


class Refusal(NamedTuple):
    """Why a product refuses a call. `reason` continues a sentence that the product begins."""

    error: type[UnsupportedError]
    reason: str
    source: tables.Source

    def __str__(self) -> str:
        return f"{self.reason} ({self.source})"


def covered(call: Call) -> bool:
    return call.operator in tables.OPERATORS


def refusal(call: Call, product: Product) -> Refusal | None:
    """Why `product` refuses `call`, or None. An operator with no table is never refused."""
    if not covered(call):
        return None
    operator = call.operator
    if absent := _absence(operator, product):
        return absent
    dtype, accepted = _listed_dtype(call), tables.dtypes(operator, product)
    stands_for_int8 = dtype == "bool" and not call.literal and "int8" in accepted
    if dtype not in accepted and not stands_for_int8:
        entry = tables.gap(operator, product, dtype) or tables.rows(operator)[0]
        reason = f"does not take {dtype}, only {', '.join(accepted)}"
        return Refusal(DTypeRefusal, reason, entry.source)
    for limit in tables.LIMITS:
        if operator in limit.operators and product in limit.products and not limit.holds(call):
            return Refusal(_ERRORS[limit.kind], f"needs {limit.needs}", limit.source)
    return None


def cautions(call: Call, product: Product) -> list[tables.Caution]:
    """Where the manuals disagree about a call that `product` accepts."""
    own = (c for c in tables.CAUTIONS if call.operator in c.operators and product in c.products)
    return [] if refusal(call, product) else [caution for caution in own if caution.applies(call)]


def require(call: Call, product: Product, spare_axes: int = 0) -> None:
    """Raise unless `product` accepts `call`, or would with up to so many more leading axes."""
    found = refusal(call, product)
    if found and found.error is RankRefusal and spare_axes:
        wider = call
        for place in range(len(call.operands)):
            wider = wider.with_axis(place, 0, 1) if place == 0 or call.literal else wider
        with contextlib.suppress(RankRefusal):
            return require(wider, product, spare_axes - 1)
    if found:
        _refuse(call.operator, str(call), product, found, lambda other: refusal(call, other))


def require_operator(operator: str, product: Product) -> None:
    """Raise unless `product` has `operator` for some dtype."""
    if found := _absence(operator, product):
        _refuse(operator, operator, product, found, lambda other: _absence(operator, other))


def _absence(operator: str, product: Product) -> Refusal | None:
    gap = tables.gap(operator, product, None)
    return Refusal(UnsupportedError, "lacks this operation", gap.source) if gap else None


def _listed_dtype(call: Call) -> str:
    """What the rows of the tables list for such a call."""
    first = call.operands[0].dtype
    if call.operator == "cast":
        return tables.pair(first, call.option("dtype"))
    # A binary operator passes the dtype of its pair, whose first member may be a scalar.
    coding = call.operator in ("quantize", "dynamic_quantize")
    return first if coding else call.option("dtype", first)


def _refuse(
    operator: str,
    subject: str,
    product: Product,
    found: Refusal,
    refusal_on: Callable[[Product], Refusal | None],
) -> NoReturn:
    others = ", ".join(other for other in Product if not refusal_on(other))
    raise found.error(
        f"{subject} as {tables.VENDOR_NAMES[operator]}: product {product} {found}. "
        + (f"Products that accept it: {others}." if others else "No product accepts it.")
    )
