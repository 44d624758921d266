"""The values that can be made block by block, and along which of their axes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_ops._kernels.blocks import sizes
from jax_ops._kernels.blocks.links import is_map, links
from jax_ops._kernels.blocks.running import Link
from jax_ops._kernels.blocks.sizes import bytes_of
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.steps import Step, Value


class Way(NamedTuple):
    """A link, and the most blocks that it and the steps before it allow."""

    link: Link
    rows: int


class Survey:
    """Those of the `wanted` values that are `transient` have `ways`, by axis. They are not stored.

    A *view* is a broadcast, an iota or a rearrangement of stored values. It has ways too, but may
    also be used whole. A *root* takes a transient value and gives a stored one. A value that is
    `pinned` has only the one axis. `stuck` has the step that forces each other value to be stored.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        wanted: Collection[Value],
        limit: int,
        pinned: Mapping[Value, int],
        foreign: Collection[Step],
    ) -> None:
        self.steps, self.limit = steps, limit
        self.makers = {x: step for step in steps for x in step.results}
        self.transient, self.stuck = set[Value](), dict[Value, Step]()
        self.ways: dict[Value, dict[int, Way]] = {}
        self._pinned, self._foreign, self._links = pinned, foreign, dict[Step, list[Link]]()
        while True:
            count = len(self.stuck)
            self.transient.clear()
            self.ways.clear()
            for step in steps:
                self._follow(step, wanted)
            if len(self.stuck) == count:
                break

    def links(self, step: Step) -> list[Link]:
        if step not in self._links:
            # XLA updates a loop's carry or a donated array in place. Blocks would copy it.
            in_place = step.name == "dynamic_update_slice" and step.operands[0] not in self.makers
            self._links[step] = [] if in_place or step in self._foreign else links(step)
        return self._links[step]

    def usable(self, step: Step) -> list[Way]:
        """The links of a step along which its transient operands can be made."""
        found = (Way(link, self._rows(step, link)) for link in self.links(step))
        return [way for way in found if way.rows > 1]

    def is_root(self, step: Step) -> bool:
        takes = not self.transient.isdisjoint(step.operands)
        return takes and not self.transient.issuperset(step.results)

    def _rows(self, step: Step, link: Link) -> int:
        taken = zip(step.operands, link.operands, strict=True)
        ways = (self.ways[x].get(axis) for x, axis in taken if x in self.transient)  # type: ignore[arg-type]
        return math.gcd(link.rows(step), *(way.rows if way else 1 for way in ways))

    def _follow(self, step: Step, wanted: Collection[Value]) -> None:
        taken = [x for x in step.operands if x in self.transient]
        if taken and not self.usable(step):
            self._store(self._least_to_store(step, taken), step)
            taken = [x for x in taken if x in self.transient]
        results = [x for x in step.results if x in wanted and x not in self.stuck]
        if not taken and (step.rearranges or step.kind is Kind.IOTA):
            if bytes_of(step.result) > sizes.block_bytes(self.limit):
                self.ways[step.result] = self._by_axis(step, 0)
            return
        runs_whole = not taken and len(results) < len(step.results)
        for x in results:
            if not runs_whole and (ways := self._by_axis(step, step.results.index(x))):
                self.ways[x] = ways
                self.transient.add(x)
            else:
                self._store([x], step)

    def _by_axis(self, step: Step, number: int) -> dict[int, Way]:
        """The ways of one result. Of two along one axis, the later is taken."""
        found = ((way.link.results[number], way) for way in self.usable(step))
        only = self._pinned.get(step.results[number])
        return {axis: way for axis, way in found if axis is not None and only in (None, axis)}

    def _least_to_store(self, step: Step, taken: Sequence[Value]) -> list[Value]:
        def lacking(link: Link) -> list[Value]:
            own = zip(step.operands, link.operands, strict=True)
            return [x for x, axis in own if x in taken and axis not in self.ways[x]] or [*taken]

        options = map(lacking, self.links(step))
        return min(options, key=lambda own: sum(map(bytes_of, own)), default=[*taken])

    def _store(self, values: Sequence[Value], step: Step) -> None:
        for x in values:
            self.stuck[x] = step
            self.transient.discard(x)
            self.ways.pop(x, None)

    def regions(self) -> list[list[Step]]:
        """The steps with transient values, in sets that share none."""
        touching = defaultdict(list)
        for step in self.steps:
            for x in self.transient.intersection(step.values):
                touching[x].append(step)
        numbers: dict[Step, int] = {}
        for first in (step for own in touching.values() for step in own):
            number, pending = len(numbers), [first]
            while pending:
                if (step := pending.pop()) not in numbers:
                    numbers[step] = number
                    pending += (other for x in step.values for other in touching.get(x, ()))
        found = defaultdict(list)
        for step in filter(numbers.__contains__, self.steps):
            found[numbers[step]].append(step)
        return list(found.values())

    def harmless(self, unstored: Collection[Value]) -> Iterator[Value]:
        """The transient values of regions that would take no less memory in blocks.

        XLA stores nothing between element-wise steps, and lets a result overwrite its operand.
        Kernels keep the `unstored` values to themselves.
        """
        for steps in self.regions():
            own = {x for step in steps for x in step.results if x in self.transient}
            stored = (x for step in steps for x in step.results if x not in own)
            room = max(map(bytes_of, stored), default=0)
            others = [step for step in steps if not is_map(step)]
            made = [bytes_of(x) for step in others for x in step.results if x in own]
            is_read = any(not own.isdisjoint(step.operands) for step in others)
            is_large = any(bytes_of(x) > self.limit for x in own if x not in unstored)
            if not (is_large and (is_read or sum(made) > room)):
                yield from own
