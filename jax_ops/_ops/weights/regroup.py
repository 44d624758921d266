"""Reshaping a `QuantizedArray`. Groups that the new axes cut across become smaller ones."""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._kernels.xla.coded import stretch
from jax_ops._kernels.xla.groups import count
from jax_ops._kernels.xla.quantize import whole_scale
from jax_ops._ops.quantized_array import QuantizedArray, blocks

Shape = Sequence[int]


def reshaped(array: QuantizedArray, shape: Shape) -> QuantizedArray:
    """The same elements in another shape. Codes stay where they lie."""
    if tuple(shape) == array.shape:
        return array
    scale, sizes = _reshaped(array.scale, array, shape)
    offset = None if array.offset is None else _reshaped(array.offset, array, shape)[0]
    divisor = None if array.divisor is None else _reshaped(array.divisor, array, shape)[0]
    lengths = zip(getattr(divisor, "shape", ()), scale.shape, strict=False)
    if any(own not in (1, n) for own, n in lengths):
        scale, divisor = _reshaped(whole_scale(array.scale, array.divisor), array, shape)[0], None
    values = array.values.reshape(shape)
    return QuantizedArray(values, scale, offset, group_size=sizes, divisor=divisor)


def in_parts(array: QuantizedArray, parts: Shape) -> QuantizedArray:
    """The same array, with whole groups in each of so many equal parts of each axis."""
    values, parameters = array.values, (array.scale, array.offset, array.divisor)
    sizes = list(blocks(array))
    for axis, (length, size) in enumerate(zip(array.shape, blocks(array), strict=True)):
        if size < length and parts[axis] > 1:
            sizes[axis] = math.gcd(size, length // parts[axis])

            def cut(p: Array, axis: int = axis, times: int = size // sizes[axis]) -> Array:
                groups = values.shape[axis] // sizes[axis]
                return p if p.shape[axis] == 1 else stretch(p, axis, times, groups)

            parameters = jax.tree.map(cut, parameters)
    return QuantizedArray(values, *parameters[:2], group_size=sizes, divisor=parameters[2])


def _reshaped(parameter: Array, array: QuantizedArray, shape: Shape) -> tuple[Array, list[int]]:
    """A parameter of `array` for the new shape, and the length of its blocks on each axis."""
    old = zip(array.shape, blocks(array), parameter.shape, strict=True)
    axes = iter([(n, n if groups == 1 else size) for n, size, groups in old if n != 1])
    parameter = parameter.squeeze(tuple(i for i, n in enumerate(array.shape) if n == 1))
    sizes: list[int] = []
    for joined, lengths in _runs(axes, shape):
        at, length, size = len(sizes), 1, 1
        parameter = jnp.expand_dims(parameter, at)
        for inner, own in joined:
            parameter, size = _join(parameter, at, length, size, inner, own)
            length *= inner
        for outer in lengths[:-1]:
            length //= outer
            parameter, first, size = _split(parameter, len(sizes), outer, length, size)
            sizes.append(first)
        sizes.append(size)
    return parameter, sizes


def _runs(
    axes: Iterator[tuple[int, int]], shape: Shape
) -> Iterator[tuple[list[tuple[int, int]], list[int]]]:
    """The shortest runs of old axes and of new lengths that hold the same elements."""
    joined, lengths = list[tuple[int, int]](), list[int]()
    for length in shape:
        lengths.append(length)
        while (have := math.prod(n for n, _ in joined)) < math.prod(lengths):
            joined.append(next(axes))
        if have == math.prod(lengths):
            yield joined, lengths
            joined, lengths = [], []


def _join(p: Array, at: int, outer: int, first: int, inner: int, size: int) -> tuple[Array, int]:
    """Two axes as one, given their lengths and those of their blocks."""
    if size >= inner:
        size = first * inner
    elif outer > 1:
        even = math.gcd(size, inner)
        p, size = stretch(stretch(p, at, first, outer), at + 1, size // even, inner // even), even
    return jax.lax.collapse(p, at, at + 2), size


def _split(p: Array, at: int, outer: int, inner: int, size: int) -> tuple[Array, int, int]:
    """One axis as two, and the lengths of their blocks."""
    if size % inner == 0:
        return jnp.expand_dims(p, at + 1), min(size // inner, outer), inner
    even = math.gcd(size, inner)
    p = stretch(p, at, size // even, count(outer * inner, even))
    return p.reshape(*p.shape[:at], outer, inner // even, *p.shape[at + 1 :]), 1, even
