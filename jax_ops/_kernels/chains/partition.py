"""Cutting a function that is only partly a chain into chains and steps for XLA."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from jax_ops._kernels.ir.steps import Step, Value, inputs_of, live_steps, making
from jax_ops._kernels.passes import inexact

# A value is computed again, not stored, if what it comes from has under this many times its bytes.
_REREAD = 1.5
# An inexact one must also take under so many nanoseconds for each element.
_LONGEST_REPEAT = 1.0


class Region(NamedTuple):
    """Steps that make `outputs`. If `is_chain`, they might be one kernel.

    An earlier region has the `repeated` ones too, and a later one those that are `lent`.
    """

    steps: list[Step]
    outputs: list[Value]
    is_chain: bool
    repeated: frozenset[Step] = frozenset()
    lent: frozenset[Step] = frozenset()

    def within(self, whole: "Region") -> "Region":
        """The same region as a part of another, whose steps others repeat too."""
        repeated = self.repeated | whole.repeated.intersection(self.steps)
        lent = self.lent | whole.lent.intersection(self.steps)
        return self._replace(repeated=repeated, lent=lent - repeated)

    @property
    def inputs(self) -> list[Value]:
        return [x for x in inputs_of(self.steps) if x.constant is None]


def regions(
    steps: Sequence[Step],
    outputs: Sequence[Value],
    foreign: Collection[Step],
    final: Collection[Step],
    may_repeat: Callable[[Step], bool] = inexact.all_agree,
    apart: bool = False,
) -> Iterator[Region]:
    """Regions in an order that can be run. No `foreign` step is in a chain, and no chain uses the
    results of its own `final` steps. Chains that share only an input are one, unless `apart`.

    A step's *stage* counts the steps of these two kinds before it. A chain's step moves on to the
    first stage that needs it, so that it shares a kernel with its users. Later stages repeat
    it if that is cheap, and it is exact or `may_repeat`.
    """
    ready: dict[Value, int] = defaultdict(int)
    earliest: dict[Step, int] = {}
    for step in steps:
        earliest[step] = max((ready[x] for x in step.operands), default=0)
        ready.update(
            dict.fromkeys(step.results, earliest[step] + (step in foreign or step in final))
        )
    stored = {*outputs, *(x for step in steps if step in foreign for x in step.operands)}
    movable = [step for step in steps if step not in foreign and step not in final]
    origins = _origins(movable, stored, may_repeat)

    wanted: dict[Value, set[int]] = defaultdict(set)
    placed: dict[int, list[Step]] = defaultdict(list)
    homes: dict[Step, int] = {}
    shared: set[Step] = set()
    for step in reversed(steps):
        stages = set().union(*(wanted[x] for x in step.results))
        if step in foreign or step in final or not stored.isdisjoint(step.results):
            stages.add(earliest[step])
        homes[step] = min(stages)
        if not all(x in origins for x in step.results):
            stored.update(x for x in step.results if wanted[x] - {homes[step]})
            stages = {homes[step]}
        shared.update([step] if len(stages) > 1 else ())
        for stage in stages:
            placed[stage].append(step)
        if step not in foreign:
            for value in step.operands:
                wanted[value] |= stages

    for stage, found in sorted(placed.items()):
        chained = [step for step in reversed(found) if step not in foreign]
        scalars = _shared_scalars(chained)
        yield Region(live_steps(chained, scalars), list(scalars), False)
        chained = [step for step in chained if step.results[0] not in scalars]
        ends = [x for s in chained if homes[s] == stage for x in s.results if x in stored]
        positions = {x: i for i, step in enumerate(chained) for x in step.results}
        for related in _related(chained, ends, origins, apart):
            own = making(chained, positions, related)
            repeated = frozenset(step for step in own if homes[step] != stage)
            yield Region(
                own, related, True, repeated, frozenset(shared.intersection(own)) - repeated
            )
        others = [step for step in reversed(found) if step in foreign]
        yield Region(others, [x for step in others for x in step.results], False)


def _shared_scalars(steps: Sequence[Step]) -> dict[Value, None]:
    """The inexact numbers that need no chain, such as a step size. XLA makes them for all."""
    waiting, found = set[Value](), dict[Value, None]()
    for step in steps:
        if any(x.size != 1 or x in waiting for x in step.values):
            waiting.update(step.results)
        elif not inexact.is_exact(step):
            found.update(dict.fromkeys(step.results))
    return found


def _bytes(values: Collection[Value]) -> int:
    return sum(x.size * x.dtype.itemsize for x in values)


def _origins(
    steps: Sequence[Step], stored: set[Value], may_repeat: Callable[[Step], bool]
) -> dict[Value, set[Value]]:
    """For each value that is as cheap and as safe to compute as to read, what it comes from."""
    origins: dict[Value, set[Value]] = {}
    times: dict[Value, float] = defaultdict(float)
    for step in steps:
        used = set().union(*(origins.get(x, {x}) for x in step.operands if not x.is_number))
        is_scalar = all(x.size == 1 for x in step.values)
        is_cheap = not step.reduces and _bytes(used) < _REREAD * _bytes(step.results)
        time = step.facts.time.kernel + max((times[x] for x in step.operands), default=0)
        if inexact.is_exact(step):
            repeats = is_scalar or is_cheap
        else:
            is_short = is_cheap and time < _LONGEST_REPEAT and stored.isdisjoint(step.results)
            repeats = is_short and not is_scalar and may_repeat(step)
        if repeats:
            origins.update(dict.fromkeys(step.results, used))
            times.update(dict.fromkeys(step.results, time))
    return origins


def _related(
    steps: Sequence[Step], ends: Sequence[Value], origins: dict[Value, set[Value]], apart: bool
) -> list[list[Value]]:
    """`ends` in sets that share work or a large input. A gain or a learning rate relates none."""
    made, is_end = {x for step in steps for x in step.results}, set(ends).__contains__
    parents: dict[Value, Value] = {}

    def root(value: Value) -> Value:
        while (parent := parents.get(value, value)) is not value:
            parents[value] = parents.get(parent, parent)  # halves the path
            value = parents[value]
        return value

    for step in steps:
        first = step.results[0]
        used = set().union(*(origins.get(x, {x}) for x in step.operands))
        if first in origins and not any(map(is_end, step.results)):
            continue
        for value in (*step.results, *used):
            if value in made or (not apart and 1 < value.size >= first.size):
                parents[root(value)] = root(first)
    sets: dict[Value, list[Value]] = defaultdict(list)
    for value in ends:
        sets[root(value)].append(value)
    return list(sets.values())
