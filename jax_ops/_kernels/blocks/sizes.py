"""Which values are too large to store."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jax_ops._kernels import compat
from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.steps import Step, Value

# A loop holds a few blocks at once. Past the second figure, larger ones would be no faster.
_BLOCKS_AT_ONCE, _LARGEST_BLOCK = 4, 2**30


def block_bytes(limit: int) -> int:
    """What one value of a block may take."""
    return max(1, min(limit // _BLOCKS_AT_ONCE, _LARGEST_BLOCK))


def _bytes_of(aval: Any) -> int:
    is_known = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.size, int)
    return nbytes(aval) if is_known else 0


def bytes_of(x: Value) -> int:
    """0 for a token, or for a symbolic shape."""
    return _bytes_of(x.aval)


@compat.weakref_lru_cache
def largest_in(jaxpr: Any) -> int:
    """The bytes of the largest value that a jaxpr makes, at any depth."""
    largest = 0
    for equation in compat.open_jaxpr(jaxpr)[0].eqns:
        is_hidden = equation.primitive.name == jaxprs.HI_CALL
        held = [jaxprs.body_of(equation)] if is_hidden else jaxprs_in_params(equation.params)
        made = (_bytes_of(x.aval) for x in equation.outvars)
        largest = max(largest, *made, *map(largest_in, held), 0)
    return largest


def too_large(steps: Sequence[Step], limit: int) -> set[Value]:
    """The results over the limit, and those of as many elements that lie next to them.

    Such a mask or 16-bit copy would otherwise be stored, and take a good part of the limit.
    """
    made = {x for step in steps for x in step.results}
    found = {x for x in made if bytes_of(x) > limit}
    beside = defaultdict(list)
    for step in steps if found else ():
        for x in made.intersection(step.values):
            beside[x].append(step)
    pending = list(found)
    while pending:
        x = pending.pop()
        others = (y for step in beside[x] for y in step.values if y in made and bytes_of(y))
        pending += (new := {y for y in others if y.size == x.size} - found)
        found |= new
    return found


def largest(values: Iterable[Value]) -> Value:
    return max(values, key=bytes_of)
