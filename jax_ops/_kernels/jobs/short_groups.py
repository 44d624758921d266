"""The jobs for arrays whose last groups are short."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_ops._kernels.cpu import library
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.cpu.rows import ragged
from jax_ops._kernels.dispatch.job import (
    Backend,
    Kernel,
    Place,
    defined_tangents,
    moving_tangents,
    shift_axes,
    traced_types,
    untimed,
)
from jax_ops._kernels.dispatch.routing import run_on
from jax_ops._kernels.jobs.matrix import TWO_PASSES
from jax_ops._kernels.jobs.quantization import Quantization, refuse_gradient, second_pass_refusal
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.groups import Grouping
from jax_ops._kernels.xla.reduce import plain

# With fewer elements XLA takes less time than the calls of the kernels.
_FEWEST_ELEMENTS = 2**12
_KERNELS = "native, a generated kernel each for whole and short groups"


@dataclasses.dataclass(frozen=True)
class _ShortGroups:
    """The first operand and the first result are in groups of `sizes`, on the axes that have one.

    Any others have a number for each group, or one for all.
    """

    sizes: tuple[int | None, ...]

    composite = False
    counts_positions = False
    ignores_repeats = True

    @property
    def cut_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.sizes) if size)

    def grouping(self, x: Any) -> Grouping:
        return Grouping(x.shape, self.sizes)

    def over_rows(self, ndim: int) -> NoReturn:
        raise AssertionError("a chain takes in the definition of a job with cut axes")

    def stacked(self) -> Self:
        """The job for operands with a new first axis."""
        return dataclasses.replace(self, sizes=(None, *self.sizes))

    def batched(
        self, operands: Sequence[Array], axes: Sequence[int | None]
    ) -> tuple[Self, Sequence[Array], int]:
        pairs = zip(operands, axes, strict=True)
        x, *others = (x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
        if axes[0] is None:
            batch = next(
                own for own, axis in zip(others, axes[1:], strict=True) if axis is not None
            )
            spec = jax.P(*jax.typeof(batch).sharding.spec[:1], *jax.typeof(x).sharding.spec[1:])
            sharding = jax.typeof(batch).sharding.update(spec=spec)
            x = jnp.broadcast_to(x, (batch.shape[0], *x.shape[1:]), out_sharding=sharding)
        return self.stacked(), [x, *others], 0


def _formula_refusal(job: "ShortFormula", place: Place, *operands: Array) -> str | None:
    return host.obstacle(place) or ragged.refusal(job.applied, job.grouping(operands[0]), operands)


def _formula_drawback(_job: "ShortFormula", _place: Place, x: Array, *_: Array) -> str | None:
    return "the array is small" if math.prod(x.shape) < _FEWEST_ELEMENTS else None


def _formula_natively(job: "ShortFormula", _place: Place, *operands: Array) -> list[Array]:
    return ragged.run(job.applied, job.grouping(operands[0]), operands)


@dataclasses.dataclass(frozen=True)
class ShortFormula(_ShortGroups):
    """An element-wise `formula(*options, x, *parameters)`. Here `parameters` is their pytree."""

    name: str
    formula: Callable[..., Array]
    options: tuple[Any, ...]
    parameters: Any

    kernels = (
        Kernel("native", _KERNELS, _formula_natively, _formula_refusal, _formula_drawback),
        Kernel("xla", "xla", lambda job, _, *operands: job.definition(*operands)),
    )

    def applied(self, x: Array, *leaves: Array) -> list[Array]:
        return [self.formula(*self.options, x, *self.parameters.unflatten(leaves))]

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return ()

    def definition(self, *operands: Array) -> list[Array]:
        x, *leaves = operands
        return self.applied(x, *map(self.grouping(x).spread, leaves))

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return traced_types(self.definition, *operands)

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Any], results: Sequence[Array]
    ) -> list[Array]:
        return defined_tangents(self, operands, moving_tangents(tangents))


def _on_a_copy(
    backend: Backend, job: "ShortQuantization", place: Place, *operands: Array
) -> list[Array]:
    whole = job.on_split(operands[0])
    return job.padded(functools.partial(run_on, backend, whole, place), *operands)


def _two_passes_refusal(job: "ShortQuantization", place: Place, x: Array, *_: Array) -> str | None:
    split = jax.eval_shape(job.grouping(x).split, jax.ShapeDtypeStruct(x.shape, x.dtype))
    return second_pass_refusal(job.on_split(x), place, split)


def _one_pass_refusal(job: "ShortQuantization", place: Place, x: Array, *_: Array) -> str | None:
    are_rows = job.quantization.axes == (x.ndim - 1,)
    return _two_passes_refusal(job, place, x) if are_rows else TWO_PASSES


def _in_one_pass(job: "ShortQuantization", _place: Place, *operands: Array) -> list[Array]:
    return ragged.run(job.on_split(operands[0]).definition, job.grouping(operands[0]), operands)


def _statistics(job: "ShortQuantization", place: Place, x: Array) -> list[Array]:
    """The longest groups are reduced first, so that only what is left of `x` is padded."""
    axes, kinds = job.quantization.axes, xla.statistics(job.quantization.offset)
    first = max(axes, key=lambda axis: (job.sizes[axis] or x.shape[axis], axis))
    if job.sizes[first]:
        alone = tuple(size if axis == first else None for axis, size in enumerate(job.sizes))

        def extremes(x: Array) -> list[Array]:
            return [plain(x, kind, (x.ndim - 1,)) for kind in kinds]

        partials = ragged.run(extremes, Grouping(x.shape, alone), [x], first)
    else:
        partials = [run_on("native", Reduction(kind, (first,)), place, x)[0] for kind in kinds]
    if len(axes) == 1:
        return partials
    others = tuple(None if axis == first else size for axis, size in enumerate(job.sizes))
    rest = Grouping(partials[0].shape, others)
    within = tuple(rest.within(axis) for axis in axes if axis != first)
    return [
        rest.apart(*run_on("native", Reduction(kind, within), place, rest.split(partial)))
        for kind, partial in zip(kinds, partials, strict=True)
    ]


def _in_two_passes(job: "ShortQuantization", place: Place, x: Array, *outer: Array) -> list[Array]:
    stats, each = _statistics(job, place, x), job.quantization.from_statistics

    def codes(x: Array, *others: Array) -> list[Array]:
        return each(x, others[: len(stats)], others[len(stats) :])[:1]

    parameters = each(stats[0], stats, outer)[1:]
    return [*ragged.run(codes, job.grouping(x), [x, *stats, *outer]), *parameters]


@dataclasses.dataclass(frozen=True)
class ShortQuantization(_ShortGroups):
    """A `quantization` whose axes with a size have a scale for each group."""

    quantization: Quantization

    name = Quantization.name
    kernels = (
        Kernel("native", _KERNELS, _in_one_pass, _one_pass_refusal),
        Kernel("native", f"{_KERNELS}, in two passes", _in_two_passes, _two_passes_refusal),
        Kernel(
            "native",
            "native, on a padded copy",
            functools.partial(_on_a_copy, "native"),
            lambda *_: library.problem(),
        ),
        Kernel("pallas", "pallas", functools.partial(_on_a_copy, "pallas"), drawback=untimed),
        Kernel("xla", "xla", functools.partial(_on_a_copy, "xla")),
    )

    def padded(self, function: ragged.Function, x: Array, *parameters: Array) -> list[Array]:
        grouping = self.grouping(x)
        first, *others = function(grouping.split(x), *map(grouping.beside, parameters))
        return [grouping.join(first), *map(grouping.apart, others)]

    def on_split(self, x: Any) -> Quantization:
        axes = tuple(map(self.grouping(x).within, self.quantization.axes))
        return dataclasses.replace(self.quantization, axes=axes)

    def stacked(self) -> Self:
        own = dataclasses.replace(self.quantization, axes=shift_axes(self.quantization.axes, 0))
        return dataclasses.replace(super().stacked(), quantization=own)

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        """But for those in groups, which no device shares with another."""
        return tuple(axis for axis in self.quantization.axes if not self.sizes[axis])

    def definition(self, *operands: Array) -> list[Array]:
        return self.padded(self.on_split(operands[0]).definition, *operands)

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        return traced_types(self.definition, *operands)

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        refuse_gradient(self.name)
