"""The table of the axes along which each primitive can be cut. One that has no row stays whole."""

import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp

from jax_ops._kernels.blocks import indexing
from jax_ops._kernels.blocks.running import CONTRACT, REDUCE, Link, counting
from jax_ops._kernels.frontend.pairs.indices import runs
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.steps import JobStep, Step, Value

_Rule = Callable[[Step], Iterable[Link]]


def _all_but(busy: Callable[[Step], Iterable[int]], step: Step) -> Iterator[Link]:
    """For a step whose values have one rank or none, and that mixes only along `busy` axes."""
    shape = step.results[0].shape
    if not shape or any(len(x.shape) not in (0, len(shape)) for x in step.values):
        return
    skipped = {axis % len(shape) for axis in busy(step)}
    for axis, length in enumerate(shape):
        lengths = [x.shape[axis] if x.shape else 1 for x in step.operands]
        is_even = all(x.shape[axis] == length for x in step.results) and {*lengths} <= {1, length}
        if is_even and length > 1 and length in lengths and axis not in skipped:
            operands = tuple(axis if own == length else None for own in lengths)
            yield Link(operands, (axis,) * len(step.results))


def _along(busy: Callable[[Step], Iterable[int]]) -> _Rule:
    return functools.partial(_all_but, busy)


def _one_axis(key: str) -> _Rule:
    return _along(lambda step: [step.params.get(key, -1)])


def _changed(step: Step) -> Iterator[int]:
    """The axes on which a result is not as long as the first operand."""
    shapes = zip(*(x.shape for x in (step.operands[0], *step.results)), strict=True)
    return (axis for axis, lengths in enumerate(shapes) if len({*lengths}) > 1)


def _padded(step: Step) -> Iterator[int]:
    return (axis for axis, own in enumerate(step.params["padding_config"]) if any(own))


def _updated(step: Step) -> Iterator[int]:
    x, update = step.operands[:2]
    return (axis for axis, length in enumerate(x.shape) if update.shape[axis] != length)


def _in_windows(step: Step) -> Iterator[int]:
    keys = "window_dimensions", "window_strides", "base_dilation", "padding"
    each = zip(*(step.params.get(key, [1] * len(step.result.shape)) for key in keys), strict=True)
    return (axis for axis, (*sizes, pads) in enumerate(each) if max(sizes) > 1 or any(pads))


def _rearranged(step: Step) -> Iterator[Link]:
    """A fraction of the first of some merged axes is that fraction of their elements."""
    if len(step.operands) == 1:
        found = runs(step, step.operands[0], step.result)
        yield from (Link((own[0],), (other[0],)) for own, other in found)


def _broadcast(step: Step) -> Iterator[Link]:
    kept = {link.results[0]: link for link in _rearranged(step)}
    return (kept.get(axis, Link((None,), (axis,))) for axis in range(len(step.result.shape)))


def _iota(step: Step) -> Iterator[Link]:
    for axis in range(len(step.result.shape)):
        yield Link((), (axis,), run=counting if axis == step.params["dimension"] else None)


def _stacked(step: Step) -> Iterator[Link]:
    for (own,), (other,) in runs(step, step.operands[0], step.results[0]):
        yield Link((own,) * len(step.operands), (other,) * len(step.results))


def _reduced(step: Step) -> Iterator[Link]:
    axes = step.params["axes"]
    kept = [axis for axis in range(len(step.operands[0].shape)) if axis not in axes]
    yield from (Link((own,), (axis,)) for axis, own in enumerate(kept))
    has_identity = step.name == "reduce_sum" or step.result.dtype.kind != "c"
    if step.facts.reducer and step.reducer.in_chunks and has_identity:
        yield from (Link((own,), (None,), REDUCE) for own in axes)


def _dot(step: Step) -> Iterator[Link]:
    contracted, batch = step.params["dimension_numbers"]
    left, right = (
        [axis for axis in range(len(x.shape)) if axis not in (*own, *shared)]
        for x, own, shared in zip(step.operands, contracted, batch, strict=True)
    )
    kept = [*zip(*batch, strict=True), *((i, None) for i in left), *((None, i) for i in right)]
    yield from (Link(own, (axis,)) for axis, own in enumerate(kept))
    yield from (Link(own, (None,), CONTRACT) for own in zip(*contracted, strict=True))


def _convolved(step: Step) -> Iterator[Link]:
    numbers = step.params["dimension_numbers"]
    if step.params["batch_group_count"] == 1:
        yield Link((numbers.lhs_spec[0], None), (numbers.out_spec[0],))


def _solved(step: Step) -> Iterator[Link]:
    rank = len(step.result.shape)
    yield from (Link((axis, axis), (axis,)) for axis in range(rank - 2))
    free = rank - 1 if step.params["left_side"] else rank - 2
    yield Link((None, free), (free,))


def _operator(step: Step) -> Iterable[Link]:
    assert isinstance(step, JobStep)
    return () if step.job.composite else _all_but(lambda _: (*step.axes, *step.job.cut_axes), step)


_MAP = _along(lambda _: ())
_BY_KIND: dict[Kind, _Rule] = {
    Kind.ELEMENTWISE: _MAP,
    Kind.REDUCTION: _reduced,
    Kind.ARG_REDUCTION: _reduced,
    Kind.RESHAPE: _rearranged,
    Kind.IOTA: _iota,
}
_MAPS = (
    *("reduce_precision", "nextafter", "population_count", "clz", "eq_to", "le_to", "lt_to"),
    *("igamma", "igammac", "polygamma", "zeta", "bessel_i0e", "bessel_i1e"),
)
_BY_NAME: dict[str, _Rule] = {
    **dict.fromkeys((*_MAPS, "polynomial", "fmuladd"), _MAP),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "conv_general_dilated": _convolved,
    "triangular_solve": _solved,
    "cholesky": _along(lambda _: (-2, -1)),
    "fft": _along(lambda step: range(-len(step.params["fft_lengths"]), 0)),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), _one_axis("axis")),
    **dict.fromkeys(("top_k", "split"), _one_axis("axis")),
    **dict.fromkeys(("sort", "concatenate"), _one_axis("dimension")),
    "approx_top_k": _one_axis("reduction_dimension"),
    **dict.fromkeys(("slice", "tile"), _along(_changed)),
    "dynamic_slice": lambda step: (*_all_but(_changed, step), *indexing.of_stored_slice(step)),
    "dynamic_update_slice": _along(_updated),
    "pad": _along(_padded),
    "rev": _along(lambda step: step.params["dimensions"]),
    **dict.fromkeys(("stack", "unstack"), _stacked),
    **{f"reduce_window_{name}": _along(_in_windows) for name in ("sum", "max", "min")},
    "gather": indexing.of_gather,
    **{f"scatter{name}": indexing.of_scatter for name in ("", "-add", "-mul", "-min", "-max")},
}


def is_map(step: Step) -> bool:
    """Whether XLA computes it element by element, inside whatever reads its result."""
    is_cheap = step.kind in (Kind.ELEMENTWISE, Kind.POLYNOMIAL, Kind.MOVE, Kind.IOTA)
    return is_cheap or step.rearranges or step.name in (*_MAPS, "dynamic_slice")


def _is_plain(x: Value) -> bool:
    if not isinstance(x.aval, jax.core.ShapedArray) or any(x.aval.sharding.spec):
        return False
    is_number = jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool
    return is_number and isinstance(x.size, int) and x.size > 0


def links(step: Step) -> list[Link]:
    """The ways to cut a step into two blocks or more."""
    is_operator = isinstance(step, JobStep)
    rule = _operator if is_operator else _BY_NAME.get(step.name) or _BY_KIND.get(step.kind)
    if rule is None or step.acts or not all(map(_is_plain, step.values)):
        return []
    return [link for link in rule(step) if link.rows(step) > 1]
