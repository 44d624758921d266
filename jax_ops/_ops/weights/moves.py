"""The primitives that give a view of a view. A rule gives None where the floats are needed."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_ops._ops.arguments import FLOATS
from jax_ops._ops.weights.regroup import reshaped
from jax_ops._ops.weights.view import Dim, View

# A rule takes the equation, the view and the other operands. Its results have the old type still.
Move = Callable[..., View | list[View] | None]


def _with_axes(view: View, sources: Sequence[int | None], shape: Sequence[int]) -> View:
    """Each new axis is one of the old ones, or repeats them. Those that go have length 1."""
    axes = tuple(() if old is None else view.axes[old] for old in sources)
    picks = view.picks
    if picks is not None:
        kept = [old for old in sources if old is not None]
        lengths = [1 if old is None else picks.shape[old] for old in sources]
        gone = [old for old in range(picks.ndim) if old not in kept]
        picks = picks.transpose([*kept, *gone]).reshape(lengths)
    return replace(view, axes=axes, picks=picks, aval=_shaped(view, shape))


def _shaped(view: View, shape: Sequence[int]) -> Any:
    """A type for a view in the middle of a rule, of which only the shape is read."""
    return jax.core.ShapedArray(tuple(shape), view.aval.dtype)


def _transpose(equation: Any, view: View, key: str = "permutation") -> View:
    order = equation.params[key]
    return _with_axes(view, order, [view.shape[axis] for axis in order])


def _broadcast(equation: Any, view: View) -> View:
    shape, old = equation.params["shape"], list(equation.params["broadcast_dimensions"])
    return _with_axes(view, [old.index(i) if i in old else None for i in range(len(shape))], shape)


def _reshape(equation: Any, view: View) -> View | None:
    if equation.primitive is lax.reshape_p and equation.params["dimensions"] is not None:
        view = _transpose(equation, view, "dimensions")
    return _in_shape(view, equation.outvars[0].aval.shape)


def _in_shape(view: View, shape: Sequence[int]) -> View | None:
    if moved := _without_copy(view, shape):
        return moved
    if view.fill:  # only picks can have holes
        return None
    if moved := _without_copy(view.taken(), shape):
        return moved
    view = view.settled()
    unknown = replace(view, axes=((),) * len(shape))
    return unknown.of_array(reshaped(view.array, shape), _shaped(view, shape))


def _without_copy(view: View, shape: Sequence[int]) -> View | None:
    """None if a new axis would have both picks and dims, or would cut across a dim."""
    pending: list[Dim | int] = [
        part
        for axis, dims in enumerate(view.axes)
        for part in ([view.shape[axis]] if axis in view.picking_axes else dims)
    ]
    axes = []
    for length in shape:
        own: list[Any] = []
        while length > 1:
            part = pending.pop(0)
            size = len(part.kept) if isinstance(part, Dim) else part
            if length % size:
                if size % length or not (halves := _split(part, size // length)):
                    return None
                part, size = halves[0], length
                pending.insert(0, halves[1])
            own.append(part)
            length //= size
        if len(set(map(type, own))) > 1:
            return None
        axes.append(tuple(part for part in own if isinstance(part, Dim)))
    picks = view.picks
    if picks is not None:
        lengths = [1 if dims else n for dims, n in zip(axes, shape, strict=True)]
        picks = view.picking(()).picks.reshape(lengths)
    return replace(view, axes=tuple(axes), picks=picks, aval=_shaped(view, shape))


def _split(part: Dim | int, inner: int) -> tuple[Any, Any] | None:
    if not isinstance(part, Dim):
        return part // inner, inner
    if part.kept.step != 1 or part.length % inner or part.kept.start % inner:
        return None
    first = part.kept.start // inner
    kept = range(first, first + len(part.kept) // inner)
    outer = Dim(part.stride * inner, part.length // inner, kept, part.origin)
    return outer, Dim(part.stride, inner, range(inner), part.origin)


def _sliced(view: View, axis: int, kept: range) -> View:
    if len(kept) == view.shape[axis]:
        return view
    part, shape = slice(kept.start, kept.stop, kept.step), list(view.shape)
    shape[axis] = len(kept)
    if len(view.axes[axis]) == 1 and len(kept) > 1:
        (dim,) = view.axes[axis]
        axes = (*view.axes[:axis], (dim._replace(kept=dim.kept[part]),), *view.axes[axis + 1 :])
        return replace(view, axes=axes, aval=_shaped(view, shape))
    view = view.picking([axis])
    picks = lax.slice_in_dim(view.picks, kept.start, kept.stop, kept.step, axis)
    return replace(view, picks=picks, aval=_shaped(view, shape))


def _slice(equation: Any, view: View) -> View:
    starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
    steps = equation.params["strides"] or [1] * len(starts)
    for axis, kept in enumerate(map(range, starts, limits, steps)):
        view = _sliced(view, axis, kept)
    return view


def _split_in_pieces(equation: Any, view: View) -> list[View]:
    bounds = itertools.pairwise(itertools.accumulate(equation.params["sizes"], initial=0))
    return [_sliced(view, equation.params["axis"], range(*own)) for own in bounds]


def _unstack(equation: Any, view: View) -> list[View]:
    axis = equation.params["axis"]
    view, rest = view.picking([axis]), [i for i in range(len(view.shape)) if i != axis]
    pieces = (_sliced(view, axis, range(i, i + 1)) for i in range(view.shape[axis]))
    return [_with_axes(piece, rest, equation.outvars[0].aval.shape) for piece in pieces]


def _indexed(equation: Any, view: View, sources: Sequence[int | None], index: Any) -> View:
    """`index` takes the picks and its slices' sizes, and gives an axis for each of `sources`."""
    sizes = equation.params["slice_sizes"]
    view = view.picking(axis for axis, n in enumerate(view.shape) if sizes[axis] != n)
    axes = tuple(() if old is None else view.axes[old] for old in sources)
    sizes = [1 if dims else n for dims, n in zip(view.axes, sizes, strict=True)]
    return replace(view, picks=index(view.picks, sizes), axes=axes, is_looked_up=True)


def element(view: View, position: Array) -> View:
    """`view[position]`, for a position that is in range."""
    view = view.picking([0])
    picks = lax.dynamic_index_in_dim(view.picks, position, 0, False, allow_negative_indices=False)
    return replace(view, picks=picks, axes=view.axes[1:], aval=_shaped(view, view.shape[1:]))


def _dynamic_slice(equation: Any, view: View, *starts: Array) -> View:
    def index(picks: Array, sizes: Sequence[int]) -> Array:
        return lax.dynamic_slice(picks, starts, sizes, allow_negative_indices=False)

    return _indexed(equation, view, range(len(view.shape)), index)


def _gather(equation: Any, view: View, indices: Array) -> View | None:
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    fill = str(float(equation.params["fill_value"])) if fills else view.fill
    if view.fill not in (None, fill):
        return None
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(len(view.shape)) if axis not in gone)
    rank = equation.outvars[0].aval.ndim
    sources = [next(kept) if axis in numbers.offset_dims else None for axis in range(rank)]

    def index(picks: Array, sizes: Sequence[int]) -> Array:
        return lax.gather(picks, indices, numbers, sizes, mode=mode, fill_value=-1)

    view = _indexed(equation, view, sources, index)
    return replace(view, fill=fill)


def _convert(equation: Any, view: View) -> View | None:
    dtype = np.dtype(equation.params["new_dtype"])
    return replace(view, casts=(*view.casts, dtype)) if dtype in FLOATS else None


def _on_the_codes(equation: Any, view: View) -> View:
    array = view.array
    values = equation.primitive.bind(array.values, **equation.params)
    return replace(view, array=jax.tree.map(lambda x: values if x is array.values else x, array))


def _constrain(equation: Any, view: View) -> View:
    """It changes no value, and says nothing of an array in another shape."""
    is_explicit = view.aval.sharding.mesh.explicit_axes
    return _on_the_codes(equation, view) if view.is_plain and not is_explicit else view


def _device_put(equation: Any, view: View, *others: Any) -> View | None:
    """With no device, as in `jnp.asarray`, it moves nothing."""
    return None if others or any(equation.params["devices"]) else view


def _same(_equation: Any, view: View) -> View:
    return view


MOVES: dict[str, Move] = {
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "split": _split_in_pieces,
    "unstack": _unstack,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "convert_element_type": _convert,
    "device_put": _device_put,
    "copy": _same,
    "name": _same,
    "reshard": _same,
    "stop_gradient": lambda _, view: lax.stop_gradient(view),
    "pvary": _on_the_codes,
    "sharding_constraint": _constrain,
}
