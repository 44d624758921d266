"""The scheme that each leaf gets from the options of `quantize_weights` and from its uses."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ops._errors import ArgumentError
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._ops import arguments, dynamic
from jax_ops._ops.scheme import METHODS, Scheme, as_format, as_size
from jax_ops._ops.weights.survey import Uses

Options = Mapping[str, Any]


class Choice(NamedTuple):
    """A leaf that `is_calibrated` is rounded by GPTQ."""

    scheme: Scheme
    backend: Backend | None
    is_calibrated: bool


def choose(operator: str, leaf: Any, uses: Uses, options: Options, ruled: Options) -> Choice:
    """What the rule gave for a leaf is laid over the `options` for all."""
    if not isinstance(ruled, Mapping):
        raise ArgumentError(
            f"{operator}: rule must give a dict of options or None, but gave {ruled!r}."
        )
    form = as_format(operator, ruled.get("dtype", options.get("dtype", np.int8)))
    own = dict(options)
    if uses.rows and "dtype" not in ruled and jax.dtypes.itemsize_bits(form.codes) < 8:
        own = _without(own, "axis", "group_size") | {"dtype": np.int8}
    elif "dtype" in ruled:
        own = own if form.is_integer else _without(own, "asymmetric", "integer_offset")
        own = _without(own, "group_size", "scale_dtype") if form.block else own
    own |= ruled

    method = own.pop("method", "range")
    name = method.lower() if isinstance(method, str) else None
    if name not in (*METHODS, "gptq"):
        raise ArgumentError(
            f"{operator}: unknown method {method!r}; use {', '.join(map(repr, METHODS))} or 'gptq'."
        )
    backend = arguments.as_implementation(operator, own.pop("implementation", None))
    if "axis" not in own:
        own |= _along(operator, leaf.shape, most_used(uses), own)
    scheme = dynamic.as_options(operator, leaf, method="mse" if name == "gptq" else name, **own)
    # A table's errors would be moved to where its products ignore them, but its lookups do not.
    return Choice(scheme, backend, name == "gptq" and not uses.rows)


def most_used(uses: Uses) -> tuple[int, ...]:
    return Counter([*uses.contracted, *uses.rows]).most_common(1)[0][0]


def _without(options: Options, *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _along(operator: str, shape: tuple[int, ...], axes: tuple[int, ...], own: Options) -> Options:
    """Several contracted axes count as one, so a group is a run of neighbours in their order."""
    group_size = own.get("group_size")
    if as_format(operator, own.get("dtype", np.int8)).block:
        return {"axis": axes[-1]}
    if group_size is None or arguments.is_several(group_size):
        return {"axis": axes}
    sizes, rest = [], as_size(operator, group_size)
    for axis in reversed(axes):
        sizes.append(rest if axis == axes[0] else min(rest, shape[axis]))
        rest = max(rest // shape[axis], 1)
    return {"axis": axes, "group_size": sizes[::-1]}
