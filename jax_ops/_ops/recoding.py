"""Quantising floats in the format of an array that exists."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._errors import UnsupportedError
from jax_ops._kernels.formats import CODES, E4M3, FLOAT32, FORMATS, Format
from jax_ops._kernels.jobs.quantization import refuse_gradient
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.groups import Grouping
from jax_ops._kernels.xla.reduce import keeping_nan
from jax_ops._kernels.xla.rounding import convert, divide
from jax_ops._ops import arguments, dynamic
from jax_ops._ops.fused_once import fused_once
from jax_ops._ops.quantized_array import QuantizedArray, blocks
from jax_ops._ops.regions import NAME
from jax_ops._ops.scheme import Scheme


def in_format_of(array: QuantizedArray, x: Array, divisor: Array | None) -> list[Any]:
    """The codes, scale and offset of `x`, which has a first axis more, in the dtypes of `array`.

    `divisor` is that of each of its groups.
    """
    x, scheme = _without_gradient(x), _scheme_of(array)
    dynamic.admit_scheme(x, scheme)
    if scheme.form.has_two_levels:
        assert divisor is not None
        return [*fused_once(_under_divisor, None, 2)(x, divisor, scheme), None]
    new = dynamic.quantized(x, scheme, None)
    scale = new.scale.astype(array.scale.dtype)
    return [
        new.values,
        scale,
        jax.tree.map(lambda a, b: a.astype(b.dtype), new.offset, array.offset),
    ]


@jax.custom_jvp
def _without_gradient(x: Array) -> Array:
    return x


_without_gradient.defjvp(lambda *_: refuse_gradient(NAME))


def _scheme_of(array: QuantizedArray) -> Scheme:
    """Its dtypes are all that an array knows of how it was made."""
    scale = array.scale.dtype
    is_float = scale in arguments.FLOATS
    own = (form for form in FORMATS.values() if (form.codes, form.scale) == (array.dtype, scale))
    form = CODES[array.dtype] if is_float else next(own, None)
    if form is None or form.has_two_levels != (array.divisor is not None):
        _refuse(array, "no format has those")
    scale_dtype = scale if scale.itemsize == 2 else FLOAT32
    offset = _kind_of_offset(array, form, scale_dtype)
    if not offset and form.top is None:
        _refuse(array, "unsigned codes need an offset")
    grouped = {1 + axis: size for axis, size in enumerate(blocks(array)) if size != 1}
    is_whole = all(array.shape[axis - 1] == size for axis, size in grouped.items())
    sizes = None if is_whole else tuple(grouped.values())
    return Scheme(tuple(grouped), form, offset, sizes, scale_dtype=scale_dtype)


def _kind_of_offset(array: QuantizedArray, form: Format, scale_dtype: np.dtype) -> xla.Offset:
    if array.offset is None:
        return None
    if not form.is_integer:
        _refuse(array, "float codes are symmetric only")
    dtype = array.offset.dtype
    if dtype in arguments.FLOATS:
        # Any float holds a code, but a narrow one would round a fraction again.
        return "fractional" if dtype == scale_dtype or dtype.itemsize >= 4 else "integer"
    if jnp.iinfo(dtype).min > form.low or jnp.iinfo(dtype).max < form.high:
        _refuse(array, "the offset must be able to hold every code")
    return "integer"


def _refuse(array: QuantizedArray, reason: str) -> NoReturn:
    raise UnsupportedError(f"{NAME}: floats cannot be quantised like {array!r}: {reason}.")


def _under_divisor(x: Array, divisor: Array, scheme: Scheme) -> list[Array]:
    """NVFP4's codes and scale, with a divisor that was not made for `x`.

    So an ordinary group may have a subnormal scale. That rounds up, or the group could be lost.
    """
    sizes = scheme.blocks(x.shape)
    grouping = Grouping.of(x.shape, sizes)
    axes = tuple(grouping.within(axis) for axis in scheme.axes if sizes[axis] != 1)
    x, factor = (
        grouping.split(x),
        divide(jnp.float32(1), convert(grouping.beside(divisor), FLOAT32)),
    )
    largest, info = convert(keeping_nan(x, "absmax", axes), FLOAT32), jnp.finfo(E4M3)
    least = factor * np.float32(scheme.form.high * float(info.smallest_subnormal))
    steps = jnp.ceil(divide(largest, least))
    largest = jnp.where(steps < 2**info.nmant, steps * least, largest)
    codes, scale = xla.dynamic_quantize(x, [largest, factor], scheme.form, None)
    return [grouping.join(codes), grouping.apart(scale)]
