"""The result of dynamic quantisation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_ops._errors import ShapeError
from jax_ops._kernels.formats import FORMATS
from jax_ops._kernels.xla import quantize as xla
from jax_ops._ops import arguments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedArray:
    """Codes and what turns them back into floats: `(values - offset) * scale`. A pytree.

    - `values` has the shape of the original, and is int8, uint8, float8_e4m3fn or float8_e5m2.
    - `scale` is float32 with the same rank. On each axis its length is that of `values`, 1 for a
      quantised axis, or the number of groups.
    - `offset` is like `scale`, or None when the quantisation is symmetric.
    """

    values: Array
    scale: Array
    offset: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def dequantize(self, dtype: DTypeLike | None = None) -> Array:
        """The floats that the codes stand for: computed in float32, and float32 by default."""
        operator = "QuantizedArray.dequantize"
        result = arguments.as_dtype(
            operator, jnp.float32 if dtype is None else dtype, arguments.FLOATS
        )
        return _dequantize(checked(operator, self), result)


# Exported functions store this name.
jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jax_ops.QuantizedArray",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def checked(operator: str, array: QuantizedArray) -> QuantizedArray:
    """`array`, once it is known to keep the invariants of its class.

    The constructor cannot check them: JAX also fills pytrees with axes, shardings and the like.
    """
    values = arguments.as_array(operator, "values", array.values, FORMATS)
    scale = arguments.as_array(operator, "scale", array.scale, arguments.FLOATS)
    if scale.ndim != values.ndim or any(
        groups != length and (groups == 0 or length % groups)
        for groups, length in zip(scale.shape, values.shape, strict=True)
    ):
        raise ShapeError(
            f"{operator}: a scale of shape {scale.shape} does not fit values of shape "
            f"{values.shape}. It must have the same rank, and lengths that divide theirs."
        )
    if array.offset is None:
        return QuantizedArray(values, scale)
    offset = arguments.as_array(operator, "offset", array.offset, arguments.NUMBERS)
    if offset.shape != scale.shape:
        raise ShapeError(
            f"{operator}: offset has shape {offset.shape}, but must have that of scale, "
            f"{scale.shape}."
        )
    return QuantizedArray(values, scale, offset)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(array: QuantizedArray, dtype: np.dtype) -> Array:
    split: list[int] = []
    within_groups = []
    for groups, length in zip(array.scale.shape, array.shape, strict=True):
        if groups in (1, length):
            split.append(length)
        else:
            split += [groups, length // groups]
            within_groups.append(len(split) - 1)
    scale, offset = jax.tree.map(
        lambda parameter: jnp.expand_dims(parameter, within_groups), (array.scale, array.offset)
    )
    return xla.dequantize(array.values.reshape(split), scale, offset, dtype).reshape(array.shape)
