"""The product that operators obey while they are traced."""

from typing import Any

import jax

_observer = jax.make_user_context(None)


def admit(operator: str, *operands: Any, **options: Any) -> None:
    """Show one operator call, already well formed, to the active target or report."""
    if _observer.value is not None:
        _observer.value(operator, operands, options)
