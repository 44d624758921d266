"""What the kernel primitive needs to know about an operator."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from jax import Array

Backend = Literal["xla", "native", "pallas"]


@dataclass(frozen=True)
class Place:
    """Where a job runs.

    `platform` is None when the job sees whole arrays that XLA will still partition, or an unknown
    platform. `across` names the mesh axes over which the reduced axes are split.
    """

    platform: str | None
    across: tuple[Hashable, ...] = ()


class Job(Protocol):
    """An operator with its static options.

    Operands and results all have one rank. On each axis their length is the full one or 1, so that
    one rule shards every job.
    """

    @property
    def name(self) -> str:
        """The public operator, for messages."""

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        """The axes along which a result depends on more than one position."""

    def typed_results(self, *operands: Array) -> list[Array]:
        """Arrays with the types of the results. This is only traced, never run."""

    def refusal(self, backend: Backend, *operands: Any) -> str | None:
        """Why an available back end cannot serve operands of these shapes and dtypes, or None."""

    def gains_from_native(self, *operands: Any) -> bool:
        """Whether the native back end measures faster than XLA for such operands."""

    def run(self, backend: Backend, place: Place, *operands: Array) -> list[Array]:
        """Compute the results for one shard."""

    def batched(
        self, operands: Sequence[Array], axes: Sequence[int | None]
    ) -> tuple["Job", Sequence[Array], int]:
        """The job and operands that do the work of a vmap, and the batch axis of its results."""

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        """The tangents of the results, in plain `jnp` so that reverse mode follows."""


def shift_axes(axes: tuple[int, ...], inserted: int) -> tuple[int, ...]:
    """The numbers of `axes` once a new axis stands at position `inserted`."""
    return tuple(axis + (axis >= inserted) for axis in axes)
