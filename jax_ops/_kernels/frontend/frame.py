"""The *frame* of a function: the axes that all its values broadcast into, with the row last.

Axes are matched by how the function uses them, not by position, so `scale[:, None]` and the
functions that vmap produces are read right. An axis that a reshape splits, as for groups, is as
many axes of the frame as it has parts. An axis whose parts a move takes one by one is not in it.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_ops._kernels.frontend.axes import Axes, Axis, classes, join, lengths, merge_reduced
from jax_ops._kernels.frontend.moves import MOST_PARTS
from jax_ops._kernels.ir.facts import Kind, Trait
from jax_ops._kernels.ir.program import row_last
from jax_ops._kernels.ir.steps import JobStep, Step, Value, inputs_of

# One thread, or one block of a GPU, takes all the groups of a row.
_MOST_GROUPED_ELEMENTS = 2**17
# So many rows must share a value for it to be hoisted.
_FEWEST_SHARING_ROWS = 4
# A shorter one, such as an image's colours, takes in the axis before it if both are reduced alike.
_SHORTEST_ROW = 16


class Obstacle(NamedTuple):
    """Something that keeps a function from being a row program, and the step that shows it."""

    text: str
    step: Step | None = None

    def __str__(self) -> str:
        return self.step.at_source(self.text) if self.step else self.text


NO_SUCH_ROW = Obstacle("no other axis that could be the row")


class Inexpressible(Exception):
    """The function is no row program. Each of `args` is an `Obstacle`."""


class Unrelated(Inexpressible):
    """Its values do not broadcast into one frame."""


def refuse(obstacles: Iterable[Obstacle], error: type[Inexpressible] = Inexpressible) -> None:
    if found := list(obstacles):
        raise error(*found)


class Frame:
    """What one `order` of the axes makes of linked steps. `parts` are the axes of parts.

    XLA computes the `early` values before the kernel, and the `late` ones after it, from its column
    reductions. Only `separable` values can be early, as XLA runs the steps as they were traced, and
    the `given` ones must be. Those `over_groups` come from a reduction of all the `groups` of a
    longer row. So many `inner` axes follow the row in memory.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        axes: Axes,
        parts: set[Axis],
        order: list[Axis],
        separable: Collection[Value],
        given: Collection[Value],
        inner: int = 0,
    ) -> None:
        self.axes, self.parts, self.order, self.inner = axes, parts, order, inner
        self.row, self.leading = order[-1], set(order[:-1])
        # A broadcast gives a value axes along which it does not vary.
        self.varies: dict[Value, set[Axis]] = defaultdict(set)
        self.early = set(given)
        self.late: set[Value] = set()
        self.groups: set[Axis] = set()
        self.over_groups: set[Value] = set()
        self.obstacles: list[Obstacle] = []
        self._follow(steps, separable)
        self._place_reductions(steps)

    def of(self, value: Value, positions: Iterable[int] | None = None) -> set[Axis]:
        """The axes of the frame that a value has."""
        return set(self.axes.of(value, positions)) - self.parts

    def parts_of(self, value: Value, positions: Iterable[int] | None = None) -> list[Axis]:
        return [axis for axis in self.axes.of(value, positions) if axis in self.parts]

    def reduced(self, step: Step) -> set[Axis]:
        return self.of(step.operands[0], step.reduced_axes) if step.reduces else set()

    def _follow(self, steps: Sequence[Step], separable: Collection[Value]) -> None:
        self.varies.update({x: self.of(x) for x in inputs_of(steps)})
        touched = defaultdict(set, self.varies)  # the axes of all that a value was made from
        for step in steps:
            along = set().union(*(self.varies[x] for x in step.operands))
            if step.kind is Kind.IOTA:
                along = self.of(step.result, [step.params["dimension"]])
            seen = along.union(*(touched[x] for x in step.operands))
            for value in step.results:
                own, touched[value] = self.of(value), seen
                sharing = math.prod(lengths(self.leading - seen - own))
                repeated = step.has(Trait.HOISTED) and self.row in along
                is_early = (repeated and sharing >= _FEWEST_SHARING_ROWS) or (
                    self.reduced(step) & self.leading and len(seen) < len(self.order)
                )
                if is_early and value in separable:
                    self.early.add(value)
                self.varies[value] = own if value in self.early else along & own

    def _place_reductions(self, steps: Sequence[Step]) -> None:
        """One over leading axes is a column reduction if nothing spreads its result over them."""
        later: dict[Value, set[Axis]] = defaultdict(set)
        for step in reversed(steps):
            spread = set().union(*(self.varies[x] | later[x] for x in step.results))
            for value in step.operands:
                later[value] |= spread
        for step in steps:
            across = self.reduced(step) & self.leading
            if self.early.issuperset(step.results):
                continue
            if any(across & (self.varies[x] | later[x]) for x in step.results):
                self._place_over_groups(step, across)
                self.over_groups.update(step.results)
            elif across or not self.late.isdisjoint(step.operands):
                self.late.update(step.results)
            elif not self.over_groups.isdisjoint(step.operands):
                self.over_groups.update(step.results)

    def _place_over_groups(self, step: Step, across: set[Axis]) -> None:
        longer_row = self.order[-1 - len(across) :]
        is_short = math.prod(lengths(longer_row)) <= _MOST_GROUPED_ELEMENTS
        if (
            across == set(longer_row[:-1]) == (self.groups or across)
            and self.row not in self.of(step.operands[0]) - self.reduced(step)
            and (len(across) <= self.inner if self.inner else is_short)
        ):
            self.groups = across
        else:
            text = f"{step.name} over other axes than the row, whose result the rows then use"
            self.obstacles.append(Obstacle(text, step))

    def keeps_job(self, step: JobStep) -> bool:
        """Whether a job reduces the row alone, and so can stay one step."""
        return self.axes.of(step.operands[0], step.reduced_axes) == [self.row]


def find_frame(
    steps: Sequence[Step],
    odd: Mapping[Step | None, Obstacle],
    separable: Collection[Value],
    given: Collection[Value],
    strided: int | None = None,
) -> Frame:
    """The frame of decomposed steps, or raise `Inexpressible`. The `odd` ones are obstacles.

    Its row is the last axis of some value, or else the `strided` one, by its number among the
    other axes that would do.
    """
    axes = Axes([step for step in steps if step not in odd])
    found = (odd.get(step) or Obstacle(axes.link(step) or "", step) for step in steps)
    refuse(obstacle for obstacle in found if obstacle.text)
    # Each value, with the first step that uses or makes it.
    users = {x: step for step in reversed(steps) for x in step.values}
    values = list(dict.fromkeys([*inputs_of(steps), *(x for s in steps for x in s.results)]))
    parts = set(classes(axis for _, cut in axes.moves.values() for axis in cut))

    def whole(value: Value) -> list[Axis]:
        return [axis for axis in axes.of(value) if axis not in parts]

    largest = max(values, key=lambda x: (math.prod(lengths(whole(x))), len(whole(x))))
    for value in values:
        # Arrays of one shape that never meet can still share the kernel.
        own, frame = whole(value), whole(largest)
        if lengths(own) == lengths(frame):
            apart = [i for i in range(len(own)) if own[i] not in frame and frame[i] not in own]
            join([frame[i] for i in apart], [own[i] for i in apart])
    spanned = set(whole(largest))

    def misfit(x: Value) -> str | None:
        own = axes.of(x)
        if len(set(own)) < len(own) or not spanned.issuperset(whole(x)):
            return f"shapes {x.shape} and {largest.shape} on unrelated axes"
        if math.prod(lengths(parts.intersection(own))) > 2 * MOST_PARTS:
            return f"an array that is cut into more than {2 * MOST_PARTS} parts"
        return None

    refuse((Obstacle(why, users[x]) for x in values if (why := misfit(x))), Unrelated)
    # XLA transposes each array that has another order, so the most common one comes first.
    used = {x for step in steps for x in step.operands}
    made = {x for step in steps for x in step.results}
    counts = Counter[tuple[Axis, ...]]()
    for x in (x for x in values if len(whole(x)) == len(spanned)):
        counts[tuple(whole(x))] += x not in used or x not in made
    orders = [order for order, _ in counts.most_common()]
    if strided is not None:
        refuse([NO_SUCH_ROW] if axes.moves else [])
        order = merge_reduced(axes, steps, values, list(orders[0]))
        others = _strided_frames(steps, axes, order, separable, given)
        if chosen := next(itertools.islice(others, strided, None), None):
            return chosen
        raise Inexpressible(NO_SUCH_ROW)
    first = list(orders[0])
    while first and first[-1].length < _SHORTEST_ROW and not (orders[1:] or axes.moves):
        if (row := merge_reduced(axes, steps, values, first[-2:])) == first[-2:]:
            break
        first[-2:] = row
    frames = [
        Frame(steps, axes, parts, list(order) or [Axis(1)], separable, given)
        for order in (first, *orders[1:])
    ]
    best = next((frame for frame in frames if not frame.obstacles), frames[0])
    refuse(best.obstacles)
    return best


def _strided_frames(
    steps: Sequence[Step],
    axes: Axes,
    order: list[Axis],
    separable: Collection[Value],
    given: Collection[Value],
) -> Iterator[Frame]:
    """The frames whose row is another reduced axis than the last, the most reduced one first."""
    reductions = (step for step in steps if step.reduces)
    counts = Counter(a for s in reductions for a in axes.of(s.operands[0], s.reduced_axes))
    for row in sorted((axis for axis in order[:-1] if axis in counts), key=lambda a: -counts[a]):
        inner = set(order[order.index(row) + 1 :])
        moved = list(row_last(order, len(inner)))
        frame = Frame(steps, axes, set(), moved, separable, given, len(inner))
        stored = map(frame.of, (*inputs_of(steps), *frame.early, *frame.late))
        if not frame.obstacles and all(
            inner & own in (set(), inner) for own in stored if row in own
        ):
            yield frame
