"""Where the axes of a function's arrays lie among those that all its operands and results share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jax import Array, lax

from jax_ops._kernels.frontend.axes import Axis, lengths
from jax_ops._kernels.frontend.frame import Frame
from jax_ops._kernels.ir.program import in_memory
from jax_ops._kernels.ir.steps import Value


@dataclass(frozen=True)
class Stored:
    """One array, whose `own` classes are shared out to the common axes as `held` says.

    In memory, so many `inner` axes of those follow the last.
    """

    own: list[Axis]
    held: list[list[Axis]]
    parts: list[Axis]
    inner: int

    @property
    def order(self) -> list[Axis]:
        return [axis for axes in in_memory(self.held, self.inner) for axis in axes]

    @property
    def counts(self) -> dict[int, int]:
        """How many parts lie along each common axis that has any."""
        found = (math.prod(a.length for a in axes if a in self.parts) for axes in self.held)
        return {position: count for position, count in enumerate(found) if count > 1}

    def position(self, axis: Axis) -> int:
        return next(i for i, axes in enumerate(self.held) if axis in axes)

    def to_common(self, x: Array, longer: Mapping[Axis, int]) -> Array:
        """The array on the common axes. It is `longer` than a window of it along some."""

        def shape(axes: Iterable[Axis]) -> list[int]:
            return [longer.get(axis, axis.length) for axis in axes]

        if self.own != self.order:
            x = lax.transpose(
                lax.reshape(x, shape(self.own)), list(map(self.own.index, self.order))
            )
        return lax.reshape(x, [math.prod(shape(axes)) for axes in in_memory(self.held, self.inner)])

    def from_common(self, x: Array, shape: tuple[int, ...]) -> Array:
        if self.own != self.order:
            x = lax.transpose(x.reshape(lengths(self.order)), list(map(self.order.index, self.own)))
        return x.reshape(shape)


class Storage:
    """The common axes: those of the frame, and before any of them one for parts that lie there.

    Parts that lie inside the row, as even and odd elements do, lengthen the last axis.
    """

    def __init__(self, frame: Frame, arrays: Iterable[Value]) -> None:
        self._frame = frame
        places = {place for value in arrays for place in self._places(value).values()}
        self._common = sorted(places | {2 * i + 1 for i in range(len(frame.order))})

    @property
    def ndim(self) -> int:
        return len(self._common)

    def position(self, axis: Axis) -> int:
        """The common axis that is this axis of the frame."""
        return self._common.index(2 * self._frame.order.index(axis) + 1)

    def _places(self, value: Value) -> dict[Axis, int]:
        """Odd numbers for the axes of the frame, and even ones for the gaps before them."""
        frame, places = self._frame, {}
        gap = 2 * len(frame.order) - (1 if frame.row in frame.of(value) else 2)
        for axis in reversed(frame.axes.of(value)):
            if axis not in frame.parts:
                gap = 2 * frame.order.index(axis)
            places[axis] = gap + (axis not in frame.parts)
        return places

    def of(self, value: Value) -> Stored:
        own, places = self._frame.axes.of(value), self._places(value)
        held = [[axis for axis in own if places[axis] == place] for place in self._common]
        parts = [axis for axes in held for axis in axes if axis in self._frame.parts]
        return Stored(own, held, parts, self._frame.inner)
