"""The product that operators obey while they are traced."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_ops._products import mark
from jax_ops._products.call import Call, Operand
from jax_ops._products.product import Product
from jax_ops._products.record import Record

# Both are part of JAX's cache keys, so a function that was traced under other values is traced
# again, and its calls are seen.
_product = jax.make_user_context(None)
_record = jax.make_user_context(None)


@contextlib.contextmanager
def target(product: Product | str | None) -> Iterator[None]:
    """Make the operators that this thread calls or traces inside obey an Ascend product's tables.

    What the product lacks raises `UnsupportedError`. The innermost target counts.

    Args:
        product: A `Product` or its name. None lifts the target.

    >>> with target("200I/500"):
    ...     sin(jnp.ones(4, "float16"))
    Traceback (most recent call last):
    jax_ops._errors.UnsupportedError: sin(float16[4]) as ELEWISE_SIN: product 200I/500 lacks ...
    """
    with _product(None if product is None else Product(product)):
        yield


def current() -> Product | None:
    return _product.value


@contextlib.contextmanager
def recording(for_report: bool = False) -> Iterator[Record]:
    """Collect what is traced inside. A record is hashed by identity, so no cache hides a call."""
    record = Record(for_report=for_report)
    with _record(record):
        yield record


@contextlib.contextmanager
def chain(title: str) -> Iterator[Record]:
    """The record of a fused function, as part of the active one if there is any."""
    record, outer = Record(title), _record.value
    if outer is not None:
        outer.entries[record], record.for_report = None, outer.for_report
    with _record(outer and record):
        yield record


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the operators that make up a call which was admitted as a whole."""
    with _product(None), _record(None):
        yield


def admit(operator: str, *operands: Any, literal: bool = False, **options: Any) -> None:
    """Show one operator call, already well formed, to the active target and record."""
    product, record = _product.value, _record.value
    if product is None and record is None:
        return
    arrays = [x for x in operands if x is not None]
    call = Call(
        operator,
        tuple(Operand(str(x.dtype), x.shape) for x in arrays),
        tuple((k, str(v) if isinstance(v, np.dtype) else v) for k, v in options.items()),
        literal,
    )
    if record is not None:
        record.entries[call] = None
    mark.require_so_far(call, product)
    if record is not None or any(isinstance(x, jax.core.Tracer) for x in arrays):
        mark.bind(call, product, arrays)
