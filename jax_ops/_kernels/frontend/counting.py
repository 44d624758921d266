"""Telling that an index is 0, 1, 2 and so on, as the first one in `x[arange(n), labels]` is.

It is read from the steps that make it, as running them would take time with its length.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.frontend.axes import Axes
from jax_ops._kernels.ir.steps import Step, Value

# The operand that each of these leaves as it is, beside this number.
_NEUTRAL = {"add": 0, "mul": 1}


def counted_axis(indices: Value, component: int, makers: Mapping[Value, Step]) -> int | None:
    """The axis along which a component of joined indices counts, if there is one."""
    joined = makers.get(indices)
    while joined and joined.name == "copy":
        joined = makers.get(joined.operands[0])
    if not joined or joined.name != "concatenate":
        return None
    if any(x.shape != (*indices.shape[:-1], 1) for x in joined.operands):
        return None
    column = origin = joined.operands[component]
    axes, dtypes = Axes(()), [column.dtype]
    while (step := makers.get(origin)) and (before := _copied(step, makers)):
        if axes.link(step):
            return None
        origin = before
        dtypes.append(origin.dtype)
    along = _counts_along(origin, step)
    if along is None or not all(_holds(dtype, origin.shape[along] - 1) for dtype in dtypes):
        return None
    counted = axes.of(origin, [along])
    return next((i for i in range(len(column.shape) - 1) if axes.of(column, [i]) == counted), None)


def _holds(dtype: np.dtype, number: int) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) and number <= jnp.iinfo(dtype).max


def _counts_along(x: Value, maker: Step | None) -> int | None:
    if maker:
        return maker.params["dimension"] if maker.name == "iota" else None
    if not isinstance(x.constant, np.ndarray):
        return None
    counts = np.indices(x.shape, sparse=True)
    return next((i for i, own in enumerate(counts) if np.all(x.constant == own)), None)


def _is(x: Value, number: int) -> bool:
    return x.is_number and x.number == number


def _copied(step: Step, makers: Mapping[Value, Step]) -> Value | None:
    """The operand whose elements are the result's, if it counts."""
    if step.rearranges or step.name == "convert_element_type":
        return step.operands[0]
    if step.name in _NEUTRAL:
        others = [x for x in step.operands if not _is(x, _NEUTRAL[step.name])]
        return others[0] if len(others) == 1 else None
    if step.name == "select_n" and isinstance(which := step.operands[0].constant, np.ndarray):
        return None if which.any() else step.operands[1]  # NumPy found no negative index
    if step.name == "select_n" and (test := makers.get(step.operands[0])) and test.name == "lt":
        x, limit = test.operands  # this wraps a negative index
        return x if x is step.operands[1] and _is(limit, 0) else None
    return None
