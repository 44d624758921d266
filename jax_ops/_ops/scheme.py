"""The options of a dynamic quantisation, checked and in one form."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._errors import ArgumentError, DTypeError, ShapeError
from jax_ops._kernels.dispatch.sharding import mesh_axes
from jax_ops._kernels.formats import CODES, FLOAT32, FORMATS, Format
from jax_ops._kernels.xla.quantize import Offset
from jax_ops._ops import arguments

Method = Literal["range", "mse"]
METHODS: tuple[Method, ...] = ("range", "mse")
SCALE_DTYPES = (np.dtype(np.float16), np.dtype(jnp.bfloat16), FLOAT32)


class Scheme(NamedTuple):
    """`sizes` has the length of a group on each of the `axes`, and is None for whole slices.

    `scale_dtype` counts only in a format that has no scales of its own.
    """

    axes: tuple[int, ...]
    form: Format
    offset: Offset
    sizes: tuple[int, ...] | None
    method: Method = "range"
    scale_dtype: np.dtype = FLOAT32

    @property
    def offset_dtype(self) -> np.dtype:
        """That of the scale, but beside 16 bits a whole offset is a byte, as in checkpoints."""
        if self.offset == "integer" and self.scale_dtype != FLOAT32:
            return np.dtype(np.int8 if self.form.low < 0 else np.uint8)
        return self.scale_dtype

    def blocks(self, shape: tuple[int, ...]) -> list[int]:
        """How many elements share a scale along each axis."""
        sizes = dict(zip(self.axes, self.sizes or (), strict=False))
        whole = [n if axis in self.axes else 1 for axis, n in enumerate(shape)]
        return [min(n, sizes[axis]) if axis in sizes else n for axis, n in enumerate(whole)]


def as_format(operator: str, dtype: Any) -> Format:
    """The format of a name, or of a code type in any form."""
    if isinstance(dtype, str) and dtype.lower() in FORMATS:
        return FORMATS[dtype.lower()]
    try:
        return CODES[arguments.as_dtype(operator, dtype, CODES)]
    except DTypeError as error:
        blocks = ", ".join(repr(name) for name, form in FORMATS.items() if form.block)
        raise DTypeError(f"{error} The formats with scales of their own are {blocks}.") from None


def as_offset(operator: str, form: Format, asymmetric: Any, integer_offset: Any) -> Offset:
    asymmetric = arguments.as_flag(operator, "asymmetric", asymmetric)
    integer_offset = arguments.as_flag(operator, "integer_offset", integer_offset)
    if (asymmetric or integer_offset) and not form.is_integer:
        option = "integer_offset" if integer_offset else "asymmetric"
        integers = ", ".join(name for name, other in FORMATS.items() if other.is_integer)
        raise ArgumentError(f"{operator}: {form} is symmetric only; {option} takes {integers}.")
    return "integer" if integer_offset else "fractional" if asymmetric else None


def as_method(operator: str, method: Any) -> Method:
    name = method.lower() if isinstance(method, str) else None
    for known in METHODS:
        if name == known:
            return known
    if name == "gptq":
        raise ArgumentError(
            f"{operator}: method 'gptq' needs a model and a calibration batch. Use "
            "quantize_weights, or method='mse'."
        )
    raise ArgumentError(
        f"{operator}: unknown method {method!r}; use {' or '.join(map(repr, METHODS))}."
    )


def as_scale_dtype(operator: str, form: Format, dtype: Any) -> np.dtype:
    if dtype is None:
        return FLOAT32
    if form.block:
        raise ArgumentError(
            f"{operator}: {form} has {form.scale} scales of its own, so it takes no scale_dtype. "
            f"Leave that out, or pass dtype='{form.codes}' and a group_size."
        )
    try:
        return arguments.as_dtype(operator, dtype, SCALE_DTYPES)
    except DTypeError:
        raise DTypeError(
            f"{operator}: scale_dtype is {dtype!r}, but must be one of "
            f"{', '.join(map(str, SCALE_DTYPES))}."
        ) from None


def as_scheme(
    operator: str, x: Any, axis: Any, form: Format, offset: Offset, group_size: Any
) -> Scheme:
    if not offset and form.top is None:
        raise ArgumentError(f"{operator}: {form} has no negative codes; pass asymmetric=True.")
    axes, sizes = as_groups(operator, x, axis, group_size, form)
    return Scheme(axes, form, offset, sizes)


def as_groups(
    operator: str, x: Any, axis: Any, group_size: Any, form: Format
) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The sorted axes, and the size of the groups on each if there are any."""
    named = arguments.axes_as_given(operator, axis, x.shape)
    axes = tuple(sorted(named))
    if form.block and len(axes) != 1:
        raise ArgumentError(f"{operator}: {form} needs a single axis, but got axes {axes}.")
    group_size = form.block if group_size is None else group_size
    if group_size is None:
        return axes, None
    if arguments.is_several(group_size):
        sizes = [as_size(operator, size) for size in group_size]
    else:
        sizes = [as_size(operator, group_size)] * len(axes)
    if not axes or len(sizes) != len(axes):
        raise ArgumentError(
            f"{operator}: group_size {group_size} needs one length for each quantised axis, but "
            f"those are {axes}. For blocks of a matrix pass axis=(0, 1)."
        )
    if form.block and sizes != [form.block]:
        raise ArgumentError(
            f"{operator}: {form} has groups of {form.block}, but group_size is {group_size}."
        )
    by_axis = dict(zip(named, sizes, strict=True))
    for number, size in by_axis.items():
        check_shards(operator, x, number, size)
    return axes, tuple(by_axis[number] for number in axes)


def as_size(operator: str, value: Any) -> int:
    size = arguments.as_integer(operator, "group_size", value)
    if size < 1:
        raise ArgumentError(f"{operator}: group_size must be positive, but got {size}.")
    return size


def check_shards(operator: str, x: Any, axis: int, size: int) -> None:
    sharding = jax.typeof(x).sharding  # its own `shard_shape` fails inside `shard_map`
    devices = math.prod(sharding.mesh.shape[name] for name in mesh_axes(sharding.spec[axis]))
    on_device = x.shape[axis] // devices
    if devices > 1 and size < x.shape[axis] and on_device % size:
        raise ShapeError(
            f"{operator}: group_size {size} does not divide the {on_device} elements of axis "
            f"{axis} that each device holds. On an explicit mesh, choose a size that does or "
            "shard another axis."
        )
