"""Which axes of which values run together, going by how a function's steps use them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax_ops._kernels.frontend.moves import MOST_PARTS, Move
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.steps import Step, Value


def is_basic(step: Step) -> bool:
    """Whether a step needs no decomposing to be part of a row program."""
    return step.kind in (Kind.ELEMENTWISE, Kind.RESHAPE, Kind.IOTA) or step.reduces


def not_basic(step: Step) -> str:
    return f"{step.name}, which is neither element-wise nor a reduction of rows"


@dataclass(eq=False)
class Axis:
    """An axis that is the `same` as some others, outermost first, or else stands for a class."""

    length: int
    same: "list[Axis] | None" = None


def classes(axes: Iterable[Axis]) -> list[Axis]:
    """The classes that these axes are made of. One of length 1 has none."""
    found, pending = [], list(axes)[::-1]
    while pending:
        axis = pending.pop()
        if axis.same is None:
            found += [axis] if axis.length != 1 else []
            continue
        if len(axis.same) == 1 and axis.same[0].same:
            axis.same = axis.same[0].same  # halves the path
        pending += axis.same[::-1]
    return found


def lengths(axes: Iterable[Axis]) -> list[int]:
    return [axis.length for axis in axes]


def join(first: Sequence[Axis], second: Sequence[Axis]) -> bool:
    """Make two runs of axes the same, splitting classes where they differ, if that can be done.

    So [64] and [2, 32] and [32, 2] all become [2, 16, 2], and [2, 3] and [3, 2] do not join.
    """
    while (first := classes(first)) and (second := classes(second)):
        one, other = first[0], second[0]
        if one.length == other.length:
            other.same = None if other is one else [one]
            first, second = first[1:], second[1:]
            continue
        short, long = sorted((one, other), key=lambda axis: axis.length)
        if long.length % short.length:
            return False
        long.same = [Axis(short.length), Axis(long.length // short.length)]
    return True


class Axes:
    """The axes of the values of some steps.

    A move splits its axis into one of equal parts and one within a part. `moves` has, for each,
    the length of a part and the axes of parts of its operands and its result.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._axes: dict[Value, list[Axis]] = {}
        self.moves: dict[Step, tuple[int, list[Axis]]] = {}
        # Halves of 96 out of 128 need parts of 16 in both moves, where each would take longer ones.
        units = (step.unit for step in steps if isinstance(step, Move) and step.stride == 1)
        self._common_unit = math.gcd(*(unit for unit in units if unit > 1)) or 1

    def at(self, value: Value, positions: Iterable[int] | None = None) -> list[Axis]:
        if value not in self._axes:
            self._axes[value] = list(map(Axis, value.shape))
        axes = self._axes[value]
        return axes if positions is None else [axes[i] for i in positions]

    def of(self, value: Value, positions: Iterable[int] | None = None) -> list[Axis]:
        """The classes of a value, or of the axes at some positions of it."""
        return classes(self.at(value, positions))

    def link(self, step: Step) -> str | None:
        """Join the axes of a step's operands to those of its results, or say why not."""
        name = step.name
        if isinstance(step, Move):
            return self._link_move(step)
        if not is_basic(step):
            return not_basic(step)
        for x, result in itertools.product(step.operands, step.results):
            own = [i for i, length in enumerate(x.shape) if length != 1]
            targets = None
            if name == "broadcast_in_dim":
                targets = [step.params["broadcast_dimensions"][i] for i in own]
            elif name == "bitcast_convert_type" and x.shape != result.shape:
                return f"a bitcast from {x.dtype} to {result.dtype}"
            elif step.kind is Kind.ELEMENTWISE:
                targets = own
            elif name in ("transpose", "reshape"):
                own = step.params.get("permutation") or step.params.get("dimensions") or own
            elif x.shape != result.shape:
                own = [i for i in own if i not in step.reduced_axes]
            if not join(self.at(x, own), self.at(result, targets)):
                return (
                    f"a {name} from {x.shape} to {result.shape}, which splits an axis in two ways"
                )
        return None

    def _link_move(self, move: Move) -> str | None:
        unit = move.unit
        if not move.fits(unit):
            return f"a {move.name} that cuts an axis into more than {MOST_PARTS} equal parts"
        if move.stride == 1 and unit > 1 and move.fits(self._common_unit):
            unit = self._common_unit
        within, parts = Axis(unit), []
        for x in move.values:
            parts.append(Axis(x.shape[move.axis] // unit if x.shape else 1))
            split = [within, parts[-1]] if move.stride > 1 else [parts[-1], within]
            for i, axis in enumerate(self.at(x)):
                if not join(split if i == move.axis else self.at(move.result, [i]), [axis]):
                    return f"a {move.name} of an axis of {axis.length} that is split in two ways"
        self.moves[move] = unit, parts
        return None


def merge_reduced(
    axes: Axes, steps: Sequence[Step], values: Iterable[Value], order: Sequence[Axis]
) -> list[Axis]:
    """Make one class of neighbours in `order` that nothing tells apart, such as an image's height
    and width, if they are reduced. Gives the new order.
    """
    reduced = [axes.of(s.operands[0], s.reduced_axes) for s in steps if s.reduces]
    iotas = (step for step in steps if step.kind is Kind.IOTA)
    counted = {axis for s in iotas for axis in axes.of(s.result, [s.params["dimension"]])}
    runs = {*map(tuple, reduced), *(tuple(axes.of(x)) for x in values)}
    candidates = {axis for run in reduced for axis in run} - counted

    def go_together(pair: tuple[Axis, Axis]) -> bool:
        touched = (run for run in runs if pair[0] in run or pair[1] in run)
        return candidates.issuperset(pair) and all(pair in itertools.pairwise(r) for r in touched)

    merged = list(order[:1])
    for pair in itertools.pairwise(order):
        if go_together(pair):
            both = Axis(merged[-1].length * pair[1].length)
            merged[-1].same, pair[1].same, merged[-1] = [both], [], both
        else:
            merged.append(pair[1])
    return merged
