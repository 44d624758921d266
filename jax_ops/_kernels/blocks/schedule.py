"""Sharing the roots out among as few loops as their order allows."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from jax_ops._kernels.blocks import sizes
from jax_ops._kernels.blocks.running import Link
from jax_ops._kernels.blocks.sizes import bytes_of
from jax_ops._kernels.blocks.survey import Survey
from jax_ops._kernels.ir.steps import Step, Value

# A value cut along an axis, and a step that makes such. With None they are whole.
Cut = tuple[Value, int | None]
Member = tuple[Step, Link | None]
# Blocks of a multiple of so many rows suit vector units.
_ALIGNED = 8


def taken(member: Member) -> list[Cut]:
    step, link = member
    return list(itertools.zip_longest(step.operands, link.operands if link else ()))


def given(member: Member) -> list[Cut]:
    step, link = member
    return list(itertools.zip_longest(step.results, link.results if link else ()))


@dataclass(eq=False)
class Loop:
    """Its `members` run for each block of `size` of its `rows`. Some of them are `roots`."""

    members: list[Member] = field(default_factory=list)
    roots: list[Member] = field(default_factory=list)
    rows: int = 0
    size: int = 0

    @property
    def largest(self) -> Cut:
        cuts = (cut for member in self.members for cut in given(member) if cut[1] is not None)
        return max(cuts, key=lambda cut: bytes_of(cut[0]))

    @property
    def peak(self) -> int:
        """The bytes of the largest value of which it takes blocks, be that stored or not."""
        cuts = (cut for member in self.members for cut in (*taken(member), *given(member)))
        return max(bytes_of(x) for x, axis in cuts if axis is not None)

    def making(self, wanted: Collection[Member]) -> list[Member]:
        """Some members, and those that they need."""
        needed, found = set[Cut](), []
        for member in reversed(self.members):
            if member in wanted or not needed.isdisjoint(given(member)):
                needed.update(taken(member))
                found.append(member)
        return found[::-1]


class _Growth:
    """A loop that starts with one root, and takes in the `later` steps that can join it.

    Steps on small values join on trial, and so do roots that share nothing with it yet. They stay
    if a later root needs their blocks.
    """

    def __init__(
        self, survey: Survey, first: Member, later: Sequence[Step], region: set[Step]
    ) -> None:
        self.survey, self.loop = survey, Loop()
        self._made, self._inside, self._peak = set[Cut](), set[Value](), 0
        self._late = {x for step in later for x in step.results}
        self._add(first, self._needs(first) or [], True)
        self._late.difference_update(x for x in first[0].results if x in survey.ways)
        for step in later:
            if step is first[0] or not self._late.isdisjoint(step.operands):
                continue
            is_root = survey.is_root(step)
            if step in region if is_root else step.results[0] not in survey.ways:
                self._offer(step, is_root)
            elif not is_root:
                self._late.difference_update(step.results)
                self._inside.update(step.results if self._uses_inside(step) else ())
        self.loop.members = self.loop.making(set(self.loop.roots))
        self.loop.rows = _rows(self.loop.members)

    def _uses_inside(self, step: Step) -> bool:
        return not self._inside.isdisjoint(step.operands)

    def _offer(self, step: Step, is_root: bool) -> None:
        enough = min(self.loop.rows, -(-self._peak // sizes.block_bytes(self.survey.limit)))
        options = []
        for link, _ in self.survey.usable(step):
            member = step, link
            if (is_root or not link.fold) and (new := self._needs(member)) is not None:
                cuts = (cut for own in (*new, member) for cut in taken(own) if cut[1] is not None)
                shares = any(cut in self._made and not self._is_view(cut[0]) for cut in cuts)
                fits = math.gcd(self.loop.rows, _rows([*new, member])) >= enough
                if fits and (shares or (is_root and not link.fold)):
                    options.append((member, new, is_root and shares))
        if options:
            self._add(*min(options, key=lambda option: (not option[2], len(option[1]))))

    def _is_view(self, x: Value) -> bool:
        return x in self.survey.ways and x not in self.survey.transient and x not in self._inside

    def _add(self, member: Member, new: Sequence[Member], stays: bool) -> None:
        step, link = member
        assert link
        self.loop.members += [*new, member]
        self.loop.roots += [member] * stays
        self.loop.rows = math.gcd(self.loop.rows, _rows([*new, member]))
        cuts = [cut for own in (new if link.fold else [*new, member]) for cut in given(own)]
        self._made.update(cuts)
        self._peak = max(self._peak, *(bytes_of(x) for x, _ in cuts), 0)
        if not link.fold:
            self._late.difference_update(step.results)
            self._inside.update(step.results)

    def _needs(self, last: Member) -> list[Member] | None:
        """The new members that make the operands of one, in order. None if they cannot be had."""
        found, made, pending = [], set[Cut](), [last]
        while pending:
            missing = (c for c in taken(pending[-1]) if c not in self._made and c not in made)
            if (cut := next(missing, None)) is None:
                found.append(pending.pop())
                made.update(given(found[-1]))
            elif maker := self._maker(*cut):
                pending.append(maker)
            elif cut[0] in self._inside:
                return None
            else:
                made.add(cut)
        return found[:-1]

    def _maker(self, x: Value, axis: int | None) -> Member | None:
        """None for a value that the loop reads from outside."""
        if (ways := self.survey.ways.get(x)) is None:
            return None
        step, way = self.survey.makers[x], None if axis is None else ways.get(axis)
        if axis is None:
            return step, None
        # A view that would allow fewer blocks is sliced, as a stored value is.
        if way is None or (self._is_view(x) and way.rows < x.shape[axis]):
            return None
        return step, way.link


def _rows(members: Sequence[Member]) -> int:
    return math.gcd(*(link.rows(step) for step, link in members if link))


def _merit(loop: Loop, limit: int) -> tuple[int, ...]:
    """Each further loop repeats work, and each block reads and writes the totals."""
    row = loop.peak // loop.rows
    totals = sum(bytes_of(step.results[0]) for step, link in loop.roots if link and link.fold)
    cuts = {cut for member in loop.members for cut in taken(member)}
    reread = sum(bytes_of(x) for x, axis in cuts if axis is None)
    fits = row <= limit, row <= sizes.block_bytes(limit)
    return len(loop.roots), *fits, -2 * totals - reread


def in_order(survey: Survey) -> Iterator[Step | Loop]:
    """The loops and all the steps that are no roots, in an order that can be run."""
    regions = {step: own for own in map(set, survey.regions()) for step in own}
    pending, done = list(survey.steps), set[Step]()
    while True:
        waiting, late = list[Step](), set[Value]()
        for step in (step for step in pending if step not in done):
            if survey.is_root(step) or not late.isdisjoint(step.operands):
                waiting.append(step)
                late.update(step.results)
            else:
                yield step
        if not (pending := waiting):
            return
        first, region = pending[0], regions[pending[0]]
        later = pending[: max(i for i, step in enumerate(pending) if step in region) + 1]
        grown = (_Growth(survey, (first, way.link), later, region) for way in survey.usable(first))
        loop = max((own.loop for own in grown), key=lambda loop: _merit(loop, survey.limit))
        done.update(step for step, _ in loop.members if _is_stored(survey, step))
        yield loop


def _is_stored(survey: Survey, step: Step) -> bool:
    return any(x not in survey.ways for x in step.results)


def set_sizes(loops: Sequence[Loop], fenced: Collection[Value], limit: int) -> None:
    """Loops that make the same fenced value get the same blocks."""
    groups: list[tuple[set[Value], list[Loop]]] = []
    for loop in loops:
        own = {x for step, _ in loop.members for x in step.results if x in fenced}
        joined = [group for group in groups if not own.isdisjoint(group[0])]
        groups = [group for group in groups if own.isdisjoint(group[0])]
        others = [other for _, group in joined for other in group]
        groups.append((own.union(*(values for values, _ in joined)), [*others, loop]))
    for _, group in groups:
        rows = math.gcd(*(loop.rows for loop in group))
        peak = max(loop.peak for loop in group)
        size = _size(rows, min(rows * sizes.block_bytes(limit) // peak, rows // 2))
        for loop in group:
            loop.rows, loop.size = rows, size


def _size(rows: int, most: int) -> int:
    """Over half of the `most` rows, and so many that few are left for a last, shorter block."""
    step = _ALIGNED if most >= 8 * _ALIGNED else 1
    options = range(most - most % step, most // 2, -step)[:4096]
    return min(options, key=lambda size: rows % size, default=1)
