"""What the kernel primitive needs to know about an operator."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

Backend = Literal["xla", "native", "pallas"]
PLATFORMS: dict[Backend, str] = {"native": "cpu", "pallas": "cuda"}


@dataclass(frozen=True)
class Place:
    """Where a job runs.

    `platform` is None when the job sees whole arrays that XLA will still partition, or an unknown
    platform. `across` names the mesh axes over which the reduced axes are split. An `exported`
    job is lowered for `jax.export`, and may run on another machine. On a shard, `layout` has the
    mesh axes that split each axis.
    """

    platform: str | None
    across: tuple[Hashable, ...] = ()
    exported: bool = False
    layout: tuple[tuple[Hashable, ...], ...] = ()

    @property
    def max_keeps_nan(self) -> bool:
        """Whether XLA's own maximum does so within one device."""
        return self.platform == PLATFORMS["pallas"]

    @property
    def may_hold_default_kernels(self) -> bool:
        """Whether other parts of the program may have got kernels that nobody named."""
        return self.platform in (PLATFORMS["native"], None) and not self.exported

    def splitting(self, axes: Iterable[int]) -> tuple[Hashable, ...]:
        """The mesh axes that split any of these axes."""
        return tuple(name for axis in axes for name in self.layout[axis]) if self.layout else ()


def _no_reason(*_: Any) -> None:
    return None


@dataclass(frozen=True)
class Kernel:
    """One way to compute a job. Each function takes the job, a `Place` and the operands.

    `run` gives the results for one shard. `refusal` says why it cannot, and `drawback` why it is
    not the default, with a line for each reason. `name` is what a plan prints.
    """

    backend: Backend
    name: str
    run: Callable[..., list[Array]]
    refusal: Callable[..., str | None] = _no_reason
    drawback: Callable[..., str | None] = _no_reason


def untimed(*_: Any) -> str:
    """The drawback of every GPU kernel."""
    return "the GPU kernel has not been timed on hardware, so it runs only by name"


class Job(Protocol):
    """An operator with its static options.

    Operands and results all have one rank. On each axis their length is the full one, or 1, or that
    of equal groups, so that one rule shards every job. Only along its `cut_axes` may they have any
    length. Groups that straddle devices come whole to each.
    """

    @property
    def name(self) -> str:
        """The public operator, for messages."""

    @property
    def kernels(self) -> Sequence[Kernel]:
        """The ways to compute it, best first. The last is XLA's, and refuses nothing."""

    @property
    def composite(self) -> bool:
        """Whether it is a chain of operators, which an enclosing chain takes in one by one."""

    @property
    def ignores_repeats(self) -> bool:
        """Whether seeing an element of a reduced slice twice changes nothing."""

    @property
    def cut_axes(self) -> tuple[int, ...]:
        """The axes that it slices or joins along, which a device must have whole."""

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        """The axes along which a result depends on more than one position."""

    def definition(self, *operands: Array) -> list[Array]:
        """The results in plain `jnp`, for a compiler whose maximum keeps NaN."""

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        """The types of the results, with their explicit shardings and varying mesh axes."""


@runtime_checkable
class RowJob(Job, Protocol):
    """A job that a chain can take in. To a chain any other is like a `dot`."""

    @property
    def counts_positions(self) -> bool:
        """Whether its definition has an iota, which a chain must see to provide it."""

    def over_rows(self, ndim: int) -> "RowJob":
        """The same job, reducing only the last of `ndim` axes."""


class Transformable(Job, Protocol):
    """A job that may meet a vmap or a differentiation. Any other is bound inside a fused call."""

    def batched(
        self, operands: Sequence[Array], axes: Sequence[int | None]
    ) -> tuple[Job, Sequence[Array], int]:
        """The job and operands that do the work of a vmap, and the batch axis of its results."""

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        """The tangents of the results, from steps that JAX can transpose for reverse mode."""


def traced_types(function: Callable[..., list[Array]], *operands: ShapedArray) -> list[ShapedArray]:
    """The types of what `function` returns, none of them weak."""
    traced = jax.make_jaxpr(lambda *arrays: function(*arrays))(*operands)
    return [aval.update(weak_type=False) for aval in traced.out_avals]


def moving_tangents(tangents: Sequence[Any]) -> dict[int, Array]:
    """Those that are not symbolic zeros, by the numbers of their operands."""
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}


def defined_tangents(job: Job, operands: Sequence[Array], moving: dict[int, Array]) -> list[Array]:
    """The tangents of a job's definition, with the other operands held."""

    def of_moving(arrays: dict[int, Array]) -> list[Array]:
        return job.definition(*(arrays.get(i, x) for i, x in enumerate(operands)))

    return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))[1]


def shift_axes(axes: tuple[int, ...], inserted: int) -> tuple[int, ...]:
    """The numbers of `axes` once a new axis stands at position `inserted`."""
    return tuple(axis + (axis >= inserted) for axis in axes)
