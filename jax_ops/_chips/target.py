"""The product that operators obey while they are traced."""

import contextlib
from collections.abc import Iterator

import jax

from jax_ops._chips.product import Product

# It is part of JAX's cache keys, so a function that was traced under another value is traced again.
_product = jax.make_user_context(None)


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
