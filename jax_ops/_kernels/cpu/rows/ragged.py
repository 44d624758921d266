"""A function of groups, on arrays whose last groups are short, with no padded copy.

The whole groups of an axis are one rectangle and the short one another. Each gets a kernel, which
reads the operands where they lie and writes its own part of the results.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jax_ops._kernels.cpu import calls
from jax_ops._kernels.cpu.llvm import dtypes, host
from jax_ops._kernels.cpu.rows import call
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.ir.program import RowProgram, Shape, in_memory, row_last
from jax_ops._kernels.passes.elementary import trace_rows
from jax_ops._kernels.passes.shapes import Geometry, Placement
from jax_ops._kernels.passes.simplify import without_guards, without_opaque
from jax_ops._kernels.xla.groups import Grouping, count

Function = Callable[..., Sequence[Array]]


class _Span(NamedTuple):
    """So many `groups` of one `length` along an axis, from the `first` on."""

    first: int
    groups: int
    length: int


def _rectangles(grouping: Grouping) -> Iterator[tuple[_Span | None, ...]]:
    """That of the whole groups comes first."""
    pairs = zip(grouping.shape, grouping.sizes, strict=True)
    return itertools.product(
        *(
            (_Span(0, n // size, size), _Span(n // size, 1, n % size)) if size else (None,)
            for n, size in pairs
        )
    )


def _part(
    grouping: Grouping, spans: Sequence[_Span | None], shape: Shape, inner: int
) -> tuple[Shape, Placement]:
    """The split shape of an array's part in a rectangle, and where it lies, with the row last."""
    axes, offset = [], 0
    for axis, (n, size, span) in enumerate(zip(shape, grouping.sizes, spans, strict=True)):
        stride = math.prod(shape[axis + 1 :])
        if not (size and span):
            axes.append((n, stride))
        elif n == 1:
            axes += [(1, stride)] * 2
        else:
            pitch, length = (size, span.length) if n == grouping.shape[axis] else (1, 1)
            axes += [(span.groups, pitch * stride), (length, stride)]
            offset += span.first * pitch * stride
    lengths, strides = zip(*row_last(axes, inner), strict=True)
    return lengths, Placement(tuple(n for n in shape if n != 1), offset, strides)


def _program(function: Function, *operands: Any) -> RowProgram:
    return without_guards(without_opaque(trace_rows(function, *operands)))


def _types(parts: Sequence[tuple[Shape, Placement]], operands: Sequence[Any]) -> list[Any]:
    return [jax.ShapeDtypeStruct(own, x.dtype) for (own, _), x in zip(parts, operands, strict=True)]


def refusal(function: Function, grouping: Grouping, operands: Sequence[Any]) -> str | None:
    """Why an element-wise function has no kernel, or None."""
    if not math.prod(grouping.shape):
        return "an array is empty"
    parts = [_part(grouping, next(_rectangles(grouping)), x.shape, 0) for x in operands]
    return call.refusal(_program(function, *_types(parts, operands)))


def run(
    function: Function, grouping: Grouping, operands: Sequence[Array], row: int = -1
) -> list[Array]:
    """The results of a `function` of split arrays, with an element or a number for each group.

    It may reduce its last axis, which is that within the groups of the axis `row`.
    """
    inner = len(grouping.shape) - 1 - row % len(grouping.shape)
    cuts = grouping.shape[-1], grouping.sizes[-1] or 0
    if any(n % 2 for n in cuts):
        return _in_bytes(function, grouping, operands, inner)
    return _run(function, grouping, operands, inner)


def _run(
    function: Function, grouping: Grouping, operands: Sequence[Array], inner: int
) -> list[Array]:
    shapes, results = [x.shape for x in operands], list[Array]()
    for spans in _rectangles(grouping):
        parts = [_part(grouping, spans, x.shape, inner) for x in operands]
        program = replace(_program(function, *_types(parts, operands)), inner=inner)
        if not results:
            frame = parts[0][0]
            shapes += (_whole(grouping, in_memory(r.shape(frame), inner)) for r in program.results)
        places = [_part(grouping, spans, shape, inner)[1] for shape in shapes]
        geometry = Geometry(program, [own for own, _ in parts], placements=places)
        kernel = call.build(geometry, host.target(), continues=bool(results))
        read = [operands[i] for i in kernel.inputs if i < len(operands)]
        results = calls.call(
            "jax_ops_rows",
            [*read, *results],
            [(spec.shape, spec.dtype) for spec in kernel.results],
            {len(read) + i: i for i in range(len(results))},
            kernel=kernel.content,
        )[: len(program.results)]
    return [x.reshape(shape) for x, shape in zip(results, shapes[len(operands) :], strict=True)]


def _whole(grouping: Grouping, split: Shape) -> Shape:
    """The shape of a result whose part in the whole groups has this one."""
    lengths = (split[grouping.within(axis)] for axis in range(len(grouping.shape)))
    return tuple(
        own if not size else n if own > 1 else count(n, size)
        for own, n, size in zip(lengths, grouping.shape, grouping.sizes, strict=True)
    )


def _in_bytes(
    function: Function, grouping: Grouping, operands: Sequence[Array], inner: int
) -> list[Array]:
    """Where a group may begin within a byte, 4-bit codes pass through a byte each."""
    made: list[np.dtype] = []

    def on_bytes(*arrays: Array) -> list[Array]:
        results = function(
            *(_narrowed(x, own.dtype) for x, own in zip(arrays, operands, strict=True))
        )
        made[:] = (x.dtype for x in results)
        return list(map(_widened, results))

    wide = [_flat(_widened, x) if _is_packed(x.dtype) else x for x in operands]
    results = _run(on_bytes, grouping, wide, inner)
    return [
        _flat(_narrowed, x, dtype) if _is_packed(dtype) else x
        for x, dtype in zip(results, made, strict=True)
    ]


def _is_packed(dtype: np.dtype) -> bool:
    return dtypes.bit_width(dtype) == 4


def _widened(x: Array) -> Array:
    is_packed = _is_packed(x.dtype)
    return lax.bitcast_convert_type(x, jax.numpy.uint4).astype(np.uint8) if is_packed else x


def _narrowed(x: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(x.astype(jax.numpy.uint4), dtype) if _is_packed(dtype) else x


def _flat(function: Callable[..., Array], x: Array, *options: Any) -> Array:
    row = x.reshape(1, -1)
    program = trace_rows(lambda row: function(row, *options), row)
    return call.run(program, Place(None), row)[0].reshape(x.shape)
