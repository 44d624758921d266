"""Code in which loops over blocks stand for the values that are too large to store."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jax_ops._kernels.blocks import choice, loops, schedule, sizes
from jax_ops._kernels.blocks.links import links
from jax_ops._kernels.blocks.schedule import Loop
from jax_ops._kernels.ir.facts import Trait
from jax_ops._kernels.ir.printing import sized
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value

# The loops may hold so many times the steps of the code, and so many more. Each computes its values
# from stored ones, so their length can grow with the square of the code's.
_GROWTH, _SLACK = 8, 4000


class Blocked(NamedTuple):
    """The steps of some code or None if they stay, and what a plan says of it."""

    steps: list[Step] | None
    notes: list[str]


def in_blocks(
    code: Code, limit: int, foreign: Collection[Step], unstored: Collection[Value]
) -> Blocked:
    """The `foreign` steps stay as they are, and kernels would not store the `unstored` values."""
    survey, fenced, stuck = choice.choose(code, limit, foreign, unstored)
    notes = list(_why_stored(stuck, limit, foreign))
    if not survey.transient:
        return Blocked(None, notes)
    order, room = list[Step | Loop](), _GROWTH * len(code.steps) + _SLACK
    for item in schedule.in_order(survey):
        order.append(item)
        room -= len(item.members) if isinstance(item, Loop) else 0
        if room < 0:
            return left_whole(code, limit, unstored, "the loops would repeat too many steps")
    found = [item for item in order if isinstance(item, Loop)]
    schedule.set_sizes(found, fenced, limit)
    steps, needed = list[Step](), set(code.outputs)
    for item in reversed(order):
        if isinstance(item, Loop):
            made = {x for step, _ in item.members for x in step.results if x not in survey.ways}
            own = loops.steps_of(item, needed & made, survey.transient, fenced)
        else:
            own = [] if needed.isdisjoint(item.results) else [item]
        needed.update(x for step in own for x in step.operands)
        steps += reversed(own)
    return Blocked(steps[::-1], [*(_described(loop, survey.makers) for loop in found), *notes])


def left_whole(code: Code, limit: int, unstored: Collection[Value], reason: str) -> Blocked:
    """The code as it is, with a reason if it stores more than the limit."""
    makers = {x: s for s in code.steps if not s.rearranges for x in s.results if x not in unstored}
    large = [x for x in makers if sizes.bytes_of(x) > limit and x not in code.outputs]
    return Blocked(None, [_stored(x := sizes.largest(large), makers[x], reason)] if large else [])


def _described(loop: Loop, makers: dict[Value, Step]) -> str:
    x, axis = loop.largest
    count = -(-loop.rows // loop.size)
    return makers[x].at_source(f"in blocks: {sized(x)}, as {count} along axis {axis}")


def _stored(x: Value, step: Step, reason: str) -> str:
    return step.at_source(f"over max_temporary: {sized(x)}, as {reason}")


def _why_stored(stuck: dict[Value, Step], limit: int, foreign: Collection[Step]) -> Iterator[str]:
    for x, step in stuck.items():
        if sizes.bytes_of(x) <= limit:
            continue
        if x in step.results:
            yield _stored(x, step, f"{step.name} makes it whole")
        elif step in foreign or not links(step):
            yield _stored(x, step, f"{step.name} takes it whole")
        elif step.has(Trait.COMPARES):
            yield _stored(x, step, "it is compared with its own extremes along more than one axis")
        else:
            yield _stored(x, step, f"{step.name} and the steps before it share no free axis")
