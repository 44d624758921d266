"""`method="mse"`: a search for each slice's scale and offset with the least squared error.

A loop makes one pass over the elements for each candidate: first a grid, then ever nearer to the
best so far. Each pass also gives the least-squares fit to its codes, which is what competes.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.formats import E8M0, FLOAT32, Format
from jax_ops._kernels.xla import least_squares, narrow
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.least_squares import Coded, Survey
from jax_ops._kernels.xla.rounding import convert, divide
from jax_ops._ops.fused_once import fused_once

_MOST_CLIPPING = 32  # the codes reach at least this fraction of the way to a slice's extreme
_GOLDEN = (math.sqrt(5) - 1) / 2


class _Fit(NamedTuple):
    """A step is a whole scale, as float32. The error is an upper bound."""

    error: Array
    step: Array
    offset: Any


class _Space(NamedTuple):
    """The slices, and the steps and offsets that they can have."""

    form: Format
    offset: xla.Offset
    scale_dtype: np.dtype
    divisor: Any
    total: Array  # of each slice's weights
    known: Survey

    def scale(self, step: Array) -> Array:
        """The nearest scale that can be stored, which is neither 0 nor infinite."""
        dtype = self.scale_dtype
        least = max(float(jnp.finfo(dtype).smallest_subnormal), float(jnp.finfo(FLOAT32).tiny))
        size = abs(step) if self.divisor is None else abs(step) * self.divisor
        size = jnp.clip(size, np.float32(least), narrow.largest(dtype))
        has_sign = self.form.is_integer and not self.offset  # other codes mirror themselves
        return convert(jnp.copysign(size, step) if has_sign else size, dtype)

    def stored(self, step: Array, centre: Any) -> tuple[Array, Any]:
        """The nearest step, and the offset with which the middle code is nearest to `centre`."""
        step = xla.whole_scale(self.scale(step), self.divisor)
        if not self.offset:
            return step, None
        offset = self.form.middle - centre / step
        if self.offset == "integer":
            return step, jnp.clip(xla.nearest(offset), self.form.low, self.form.high)
        return step, narrow.rounded_to(offset, self.scale_dtype)

    def centre(self, step: Array, offset: Any) -> Any:
        return None if offset is None else (self.form.middle - offset) * step

    def _reach(self, outer: Array, inner: Array, place: Array) -> Array:
        """From beyond the `outer` distance at `place` 0, to the `inner` one at 1.

        Longer steps can win by luck, the more so in a short slice. Float codes repeat by octaves.
        """
        most = 1 + jnp.minimum(1.0, lax.rsqrt(self.total)) if self.form.is_integer else 2.0
        least = jnp.clip(jnp.where(outer > 0, inner / outer, 1.0), 1 / _MOST_CLIPPING, 1.0)
        return outer * most * jnp.exp(place * jnp.log(least / most))

    def on_grid(self, u: Array, v: Array) -> tuple[Array, Any]:
        """The step and the centre at a point of the unit square."""
        known, form = self.known, self.form
        if not self.offset:
            reach = self._reach(known.largest, jnp.maximum(known.inner_hi, -known.inner_lo), u)
            # The extreme goes to either end of the codes.
            end = jnp.where(v < 0.5, form.low, form.high)
            return jnp.where(known.hi > -known.lo, reach, -reach) / end, None
        pivot = known.mean if self.offset == "fractional" else 0.0
        above = self._reach(jnp.maximum(known.hi - pivot, 0.0), known.inner_hi - pivot, u)
        below = self._reach(jnp.maximum(pivot - known.lo, 0.0), pivot - known.inner_lo, v)
        return (above + below) / (form.high - form.low), pivot + (above - below) / 2

    def near(self, best: _Fit, u: Array, v: Array) -> tuple[Array, Any]:
        """The same at a point of the square from -1 to 1, about the best fit."""
        known, form = self.known, self.form
        # About how far the grid's ends lie apart, as a fraction of the codes' range.
        width = jnp.minimum(0.5, 0.5 * lax.rsqrt(self.total) + jnp.sqrt(known.error))
        step, centre = best.step * jnp.exp(u * width), self.centre(best.step, best.offset)
        if centre is None:
            return step, None
        return step, centre + v * width * (form.high - form.low) / 2 * step

    def fit(self, step: Array, offset: Any, sums: list[Array]) -> _Fit:
        """The storable step and offset that best fit the codes with these `moments`."""
        rr, rk, kk, *free = sums
        if free:
            r, k = free
            spread = kk - k * k / self.total
            change = jnp.where(spread > 1e-6 * kk, (rk - r * k / self.total) / spread, 0.0)
            centre = self.centre(step, offset) + step * (r - change * k) / self.total
            new_step, new_offset = self.stored(step * (1 + change), centre)
        else:
            change = jnp.where(kk > 0, rk / kk, 0.0)
            new_step, new_offset = self.stored(step * (1 + change), 0.0)[0], offset
        change = (new_step - step) / step
        error = rr + change * (change * kk - 2 * rk)
        if free:
            shift = (offset - new_offset) + change * (self.form.middle - new_offset)
            error += shift * (shift * self.total + 2 * (change * k - r))
        return _Fit(error * jnp.square(step / self.known.largest), new_step, new_offset)


@functools.cache
def _schedule(offset: xla.Offset, scale_dtype: np.dtype) -> np.ndarray:
    """For each pass, whether it is on the grid, and its point."""
    grid, nearby, refits = (
        (8, 0, 0) if scale_dtype == E8M0 else (32, 16, 2) if offset else (24, 6, 2)
    )
    points = [
        (1, (i + 0.5) / grid, (i * _GOLDEN + 0.5) % 1 if offset else i % 2) for i in range(grid)
    ]
    for i in range(nearby):
        radius, angle = 0.4 * 0.15 ** (i / nearby), 2 * math.pi * _GOLDEN * i
        u, v = (math.cos(angle), math.sin(angle)) if offset else ((-1) ** i / 2, 0)
        points.append((0, radius * u, radius * v))
    return np.array(points + [(0, 0, 0)] * refits, np.float32)


def improve(
    x: Array,
    weight: Any,
    coded: Coded,
    axes: tuple[int, ...],
    form: Format,
    offset: xla.Offset,
    backend: Backend | None,
) -> Coded:
    """`coded`, but for the slices over `axes` that another scale and offset fit better."""
    if x.size == 0:
        return coded
    last = tuple(range(x.ndim - len(axes), x.ndim))
    x, weight, coded = jax.tree.map(lambda a: jnp.moveaxis(a, axes, last), (x, weight, coded))
    found = _in_rows(x, weight, coded, last, form, offset, backend)
    return jax.tree.map(lambda a: jnp.moveaxis(a, last, axes), found)


def _in_rows(
    x: Array,
    weight: Any,
    coded: Coded,
    axes: tuple[int, ...],
    form: Format,
    kind: xla.Offset,
    backend: Backend | None,
) -> Coded:
    rank, (weight, count) = len(axes), _normalised(weight, x.shape, axes)
    known = fused_once(least_squares.survey, backend, 4)(x, weight, count, coded, rank)
    spread = jnp.where((kind == "fractional") & (known.hi > known.lo), known.hi - known.lo, np.inf)
    is_open = jnp.minimum(spread, known.largest) >= xla.SMALLEST_SPREAD
    known = known._replace(error=jnp.where(is_open, known.error, 0.0))  # which nothing beats
    space = _Space(form, kind, coded.scale.dtype, coded.divisor, count, known)
    moments = fused_once(least_squares.moments, backend, 4, 5, 6)

    def attempt(best: _Fit, point: Any) -> tuple[_Fit, None]:
        is_on_grid, u, v = point
        choose = functools.partial(jnp.where, is_on_grid > 0)
        tried = space.stored(*jax.tree.map(choose, space.on_grid(u, v), space.near(best, u, v)))
        new = space.fit(*tried, moments(x, weight, *tried, form, kind == "fractional", rank))
        return jax.tree.map(functools.partial(jnp.where, new.error < best.error), new, best), None

    start = xla.whole_scale(coded.scale, coded.divisor), kind and convert(coded.offset, FLOAT32)
    first = _Fit(known.error, *jax.tree.map(lambda p: jnp.where(known.error > 0, p, 0.0), start))
    best, _ = lax.scan(attempt, first, _schedule(kind, space.scale_dtype))
    scale, offset = space.scale(best.step), kind and convert(best.offset, coded.offset.dtype)
    codes, wins = fused_once(least_squares.settle, backend, 6)(
        x, weight, coded, scale, offset, known, rank
    )
    scale, offset = jax.tree.map(functools.partial(jnp.where, wins), (scale, offset), coded[1:3])
    return Coded(codes, scale, offset, coded.divisor)


def _normalised(weight: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[Any, Array]:
    """Weights of which each slice's largest is 1, and their sum over each slice."""
    own = (1,) * len(shape) if weight is None else weight.shape
    repeats = jnp.asarray(math.prod(shape[axis] for axis in axes if own[axis] == 1), FLOAT32)
    if weight is None:
        return None, repeats
    weight = divide(weight, weight.max(axes, keepdims=True))
    return weight, weight.sum(axes, keepdims=True) * repeats
