"""The steps at which a kernel might end, so that the next one takes their results."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from jax_ops._kernels.chains.fusions import is_view
from jax_ops._kernels.frontend import moves
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.steps import Step, Value


def inner(steps: Sequence[Step]) -> list[Step]:
    """The steps whose results others use, and that make a good end for a kernel: a reduction, or
    one that would be repeated for each of several slices.
    """
    users: dict[Value, list[Step]] = {}
    for step in steps:
        for value in set(step.operands):
            users.setdefault(value, []).append(step)

    def is_end(step: Step) -> bool:
        own = [user for x in step.results for user in users.get(x, ())]
        is_reread = own[1:] and any(user.kind is Kind.MOVE for user in own)
        return bool(own and (step.reduces or (is_reread and step.kind is Kind.ELEMENTWISE)))

    return [step for step in steps if not is_view(step) and is_end(step)]


def totals(steps: Sequence[Step]) -> Iterator[Step]:
    """The reductions that lead only to smaller arrays, as those of a loss do. They may be all that
    joins arrays of unrelated shapes, and a cut there costs nothing.
    """
    largest: dict[Value, int] = {}
    for step in reversed(steps):
        later = max(largest.get(x, 0) for x in step.results)
        if step.reduces and 0 < later < step.operands[0].size:
            yield step
        size = max(later, *(x.size for x in step.results))
        largest.update((x, max(size, largest.get(x, 0))) for x in step.operands)


def turns(steps: Sequence[Step]) -> Iterator[Step]:
    """The last reductions along some axes before reductions along others, as from a matrix's rows
    to its columns.
    """
    following: dict[Value, set[tuple[int, Hashable]]] = defaultdict(set)
    for step in reversed(steps):
        later = set().union(*(following[x] for x in step.results))
        if step.reduces and not step.rearranges:
            own = step.operands[0].size, tuple(step.axes)
            if own not in later and any(size == own[0] for size, _ in later):
                yield step
            later = {own}
        for value in step.operands:
            following[value] |= later


def between_stencils(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps that come from uneven slices and are sliced so again. A kernel across one would
    repeat each earlier slice for each later one.
    """
    shifted: set[Value] = set()
    makers: dict[Value, Step] = {}
    for step in steps:
        if step.name == "slice" and _is_uneven(step):
            maker = makers.get(step.operands[0])
            yield from [maker] if maker and step.operands[0] in shifted else []
            shifted.update(step.results)
        elif step.kind is not Kind.FOREIGN and not shifted.isdisjoint(step.operands):
            shifted.update(step.results)
            if step.kind is Kind.ELEMENTWISE:
                makers[step.result] = step
            elif step.name == "pad" or step.rearranges:
                makers.update(
                    (x, makers[y]) for x in step.results for y in step.operands[:1] if y in makers
                )


def _is_uneven(step: Step) -> bool:
    if not all(isinstance(n, int) and n for x in step.values for n in x.shape):
        return False
    found = (part for part in moves.as_moves(step).steps if isinstance(part, moves.Move))
    return not all(move.fits(move.unit) for move in found)
