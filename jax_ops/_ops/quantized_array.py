"""Codes with their scales, as a pytree that behaves like an array."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike

from jax_ops._errors import ShapeError
from jax_ops._kernels.formats import CODES, E4M3, E8M0, nbytes, type_name
from jax_ops._kernels.xla import quantize as xla
from jax_ops._ops import arguments, block_sizes, eager, indexing
from jax_ops._ops.array_protocols import ArrayProtocols
from jax_ops._ops.in_groups import in_groups
from jax_ops._record import admit

if TYPE_CHECKING:
    from jax_ops._ops.updates import At

SCALES = (*arguments.FLOATS, E4M3, E8M0)


@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class QuantizedArray(ArrayProtocols):
    """Codes and what turns them back into floats: `(values - offset) * (scale / divisor)`.

    - `values` has the shape of the original, and is a code type of 8 or 4 bits.
    - `scale` has the same rank, and on each axis a number for each block. It is float32, E8M0 in
      the MX formats, or E4M3 in NVFP4.
    - `offset` has the shape of `scale`, or is None when the quantisation is symmetric.
    - `group_size` is the length of a block on each axis, of which the last may be short. Equal
      blocks follow from the shapes, and then it is None.
    - `divisor` is None, or in NVFP4 one float32 for the whole array, also of the same rank. It is
      repeated for each matrix of a stack, so that vmap and scan can take the stack apart.

    It is a pytree. Indexing, `T` and `mT` give the `QuantizedArray` of those elements. `x @ q` and
    `q @ x` multiply floats by the codes, and `q.at[index].set(floats)` replaces whole groups.
    """

    values: Array
    scale: Array
    offset: Array | None = None
    group_size: Any = dataclasses.field(default=None, kw_only=True)
    divisor: Array | None = dataclasses.field(default=None, kw_only=True)

    # An array holds these and `divisor` only if they are set.
    _stated: ClassVar[block_sizes.Stated] = None
    # The name of the dtype of the leaf that `quantize_weights` replaced by it.
    _floats: ClassVar[str | None] = None
    # While it is traced, the array and the axes of which it is the transpose. XLA would copy it.
    _source: ClassVar[tuple["QuantizedArray", tuple[int, ...]] | None] = None

    def __init__(
        self,
        values: Array,
        scale: Array,
        offset: Array | None = None,
        *,
        group_size: Any = None,
        divisor: Array | None = None,
    ) -> None:
        vars(self).update(values=values, scale=scale, offset=offset)
        if divisor is not None:
            vars(self)["divisor"] = _for_each_matrix(divisor, scale)
        if stated := block_sizes.stated(values, scale, group_size):
            vars(self)["_stated"] = stated

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """That of the codes."""
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The memory that JAX takes for codes and scales. A 4-bit code is half a byte."""
        return sum(map(nbytes, jax.tree.leaves(self)))

    @property
    def T(self) -> "QuantizedArray":
        return transposed("QuantizedArray.T", self, range(self.ndim)[::-1])

    @property
    def mT(self) -> "QuantizedArray":
        if self.ndim < 2:
            raise ShapeError(f"QuantizedArray.mT: it needs two axes, but has shape {self.shape}.")
        *stack, rows, columns = range(self.ndim)
        return transposed("QuantizedArray.mT", self, (*stack, columns, rows))

    @property
    def at(self) -> "At":
        """`q.at[index].set(floats)` is `q` with those floats quantised in its format."""
        from jax_ops._ops.updates import At  # it is built on this class

        return At(self)

    def __getitem__(self, index: Any) -> "QuantizedArray":
        array = checked("QuantizedArray[...]", self)
        (values, scale, offset, divisor), sizes = indexing.take(parts(array), blocks(array), index)
        short = block_sizes.of_grouped_axes(values.shape, scale.shape, sizes)
        return like(self, QuantizedArray(values, scale, offset, group_size=short, divisor=divisor))

    def __iter__(self) -> Iterator["QuantizedArray"]:
        # Python would go on indexing for ever, as JAX clamps an index that is too large.
        return (self[i] for i in range(self.shape[0]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Through the constructor, which completes what an earlier version pickled."""
        fields = dict(state)
        standing_for(fields.pop("_floats", None), self)
        QuantizedArray.__init__(self, group_size=fields.pop("_stated", None), **fields)

    def __repr__(self) -> str:
        shown = {name: x for name, x in vars(self).items() if x is not None and name[0] != "_"}
        fields = [f"{name}={_short(x)}" for name, x in shown.items()]
        fields += [f"groups of {size}" for size in self._stated or ()]
        return f"QuantizedArray({', '.join(fields)})"

    def dequantize(self, dtype: DTypeLike | None = None) -> Array:
        """The floats that the codes stand for: computed in float32, and float32 by default."""
        operator = "QuantizedArray.dequantize"
        result = arguments.as_dtype(
            operator, jnp.float32 if dtype is None else dtype, arguments.FLOATS
        )
        array = checked(operator, self)
        admit(operator, array.values, array.scale, array.offset, dtype=result)
        return _dequantize(*parts(array), blocks(array), result)


def _for_each_matrix(divisor: Any, scale: Any) -> Any:
    is_array = isinstance(divisor, Array | np.ndarray | np.generic)
    if not is_array or not isinstance(scale, Array | np.ndarray):
        return divisor  # axes, shardings and the like
    stack = scale.shape[:-2]
    if divisor.size != 1 or divisor.ndim > scale.ndim or math.prod(stack) == 1:
        return divisor
    return block_sizes.filled_like(scale, divisor, (*stack, 1, 1))


def _group_size(array: QuantizedArray) -> tuple[int, ...] | None:
    return blocks(array) if array._stated else None


# The axes of an array change under vmap, so this is worked out from the shapes when it is read.
QuantizedArray.group_size = property(_group_size)


def _short(x: Any) -> str:
    is_array = hasattr(x, "shape") and hasattr(x, "dtype")
    return type_name(x) if is_array else repr(x)


def parts(array: QuantizedArray) -> tuple[Any, Any, Any, Any]:
    return array.values, array.scale, array.offset, array.divisor


def standing_for(floats: str | None, new: QuantizedArray) -> QuantizedArray:
    """An array that was just made, with a record of the dtype that it stands for."""
    if floats:
        vars(new)["_floats"] = floats
    return new


def like(original: QuantizedArray, new: QuantizedArray) -> QuantizedArray:
    return standing_for(original._floats, new)


def transposed(operator: str, original: QuantizedArray, axes: Sequence[int]) -> QuantizedArray:
    array = checked(operator, original)
    values, scale, offset, divisor = jax.tree.map(lambda x: jnp.transpose(x, axes), parts(array))
    sizes = [blocks(array)[axis] for axis in axes]
    result = QuantizedArray(values, scale, offset, group_size=sizes, divisor=divisor)
    if isinstance(values, jax.core.Tracer):
        vars(result)["_source"] = original, tuple(axes)
    return like(original, result)


def blocks(array: QuantizedArray) -> tuple[int, ...]:
    """How many elements share a scale along each axis."""
    return block_sizes.resolve("QuantizedArray", array.shape, array.scale.shape, array._stated)


# The pytree has a child for `divisor` and `group_size` only if they are set, because programs pass
# `QuantizedArray(0, 0)` as the axes or the shardings of any other array. Its static data are the
# keys of those children, and then `_floats` if that is set.
_ALWAYS = ("values", "scale", "offset")
_ATTRIBUTES = {"divisor": "divisor", "group_size": "_stated"}


def _flatten(array: QuantizedArray) -> tuple[list[Any], tuple[str, ...]]:
    held = vars(array)
    if len(held) == len(_ALWAYS):  # every call of a model flattens each of its matrices
        return [array.values, array.scale, array.offset], ()
    extra = tuple(key for key, name in _ATTRIBUTES.items() if name in held)
    children = [held[name] for name in (*_ALWAYS, *map(_ATTRIBUTES.__getitem__, extra))]
    return children, (*extra, array._floats) if array._floats else extra


def _flatten_with_keys(array: QuantizedArray) -> tuple[list[Any], tuple[str, ...]]:
    children, extra = _flatten(array)
    return list(zip(map(GetAttrKey, (*_ALWAYS, *extra)), children, strict=False)), extra


def _unflatten(extra: tuple[str, ...], children: Any) -> QuantizedArray:
    array = object.__new__(QuantizedArray)
    names = (_ATTRIBUTES.get(key, "_floats") for key in extra)
    vars(array).update(zip((*_ALWAYS, *names), (*children, *extra[-1:]), strict=False))
    return array


jax.tree_util.register_pytree_with_keys(QuantizedArray, _flatten_with_keys, _unflatten, _flatten)
# Exported functions store this name.
jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jax_ops.QuantizedArray",
    serialize_auxdata=lambda extra: " ".join(extra).encode(),
    deserialize_auxdata=lambda text: tuple(bytes(text).decode().split()),
)


def checked(operator: str, array: QuantizedArray) -> QuantizedArray:
    """`array`, once it is known to keep the invariants of its class.

    The constructor cannot check them: JAX also fills pytrees with axes, shardings and the like.
    """
    values = arguments.as_array(operator, "values", array.values, CODES)
    scale = arguments.as_array(operator, "scale", array.scale, SCALES)
    sizes = block_sizes.resolve(operator, values.shape, scale.shape, array._stated)
    offset, divisor = array.offset, array.divisor
    if offset is not None:
        offset = arguments.as_array(operator, "offset", offset, arguments.OFFSETS)
        if offset.shape != scale.shape:
            raise ShapeError(
                f"{operator}: offset has shape {offset.shape}, but must have that of scale, "
                f"{scale.shape}."
            )
    if divisor is not None:
        divisor = arguments.as_array(operator, "divisor", divisor, arguments.FLOATS)
        divisor = divisor.reshape((1,) * (values.ndim - divisor.ndim) + divisor.shape)
        lengths = zip(divisor.shape, scale.shape, strict=False)
        if divisor.ndim != values.ndim or any(own not in (1, n) for own, n in lengths):
            raise ShapeError(
                f"{operator}: divisor has shape {divisor.shape}, but must broadcast to that of "
                f"scale, {scale.shape}."
            )
    group_size = sizes if array._stated else None
    return QuantizedArray(values, scale, offset, group_size=group_size, divisor=divisor)


@eager.jit(4, 5, 6, tells=True)
def _dequantize(
    values: Array,
    scale: Array,
    offset: Any,
    divisor: Any,
    sizes: tuple[int, ...],
    dtype: np.dtype,
    alone: bool,
) -> Array:
    parameters = scale, offset, divisor
    return in_groups("dequantize", _formula, (dtype,), values, parameters, sizes, alone)


def _formula(dtype: np.dtype, values: Array, scale: Array, offset: Any, divisor: Any) -> Array:
    return xla.dequantize(values, scale, offset, dtype, divisor)
