"""What the forward pass saves, and what the backward pass computes again.

The two passes may round an inexact value differently. That is harmless as long as the copies never
meet, as they would in `z == top` or `exp(z - top)` with a new `z` and its saved maximum.
"""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.transients import Transients
from jax_ops._kernels.frontend.axes import is_basic
from jax_ops._kernels.ir.facts import Kind, Trait
from jax_ops._kernels.ir.steps import Step, Value, live_steps
from jax_ops._kernels.passes import inexact


def saved(
    outline: Outline,
    forward: Sequence[Step],
    linear: Sequence[Step],
    outputs: Sequence[Value],
    given: Collection[Value],
    transients: Transients,
    blocked: Sequence[set[Value]],
) -> set[Value]:
    """The values of `forward` that the `linear` steps, which make `outputs`, do not repeat.

    The `given` ones are among them, unless they are `transients` or come straight from those. The
    same goes for the `blocked` values that are too large, and for those picked from them.
    """
    numbers = outline.numbered(forward)
    work = {
        step: _union(1 << numbers[part] for part in outline.inside(step) if part in numbers)
        for step in forward
    }
    casts = _union(1 << number for part, number in numbers.items() if inexact.widens(part))
    # Saved apart, `w.sum()` and `w[:, None].sum(0)` would no longer be known to be one value.
    counts = Counter(work[step] for step in forward if step.reduces)
    twins = (step for step in forward if step.reduces and work[step] and counts[work[step]] > 1)
    repeated, kept = {x for step in twins for x in step.results}, set(given)
    unsaved, picked = blocked
    if transients.pairs:
        unsaved, picked = unsaved | transients.values, picked | transients.sums
    over_pairs = unsaved | picked
    parts = ((step, part) for step in forward if not step.acts for part in outline.inside(step))
    of_pairs = {step for step, part in parts if not over_pairs.isdisjoint(part.results)}
    kept -= over_pairs

    def fits(step: Step) -> bool:
        return outline.fits_chain(step) or step in of_pairs

    def may_repeat(picker: Step) -> bool:
        return picker in of_pairs or _stays_in_rows(outline, picker)

    while True:
        stored = kept | (_costly(fits, forward, repeated) - unsaved)
        backward = live_steps([*forward, *linear], outputs, stored)
        meetings = list(_Copies(work, stored).meetings(backward, casts))
        if not meetings:
            return stored
        for step, operands, pickers in meetings:
            if all(kept.isdisjoint(s.results) and may_repeat(s) for s in pickers):
                repeated.update(x for picker in pickers for x in picker.results)
            else:
                kept.update(step.results if step.has(Trait.COMPARES) else operands)


def _costly(
    fits: Callable[[Step], bool], steps: Sequence[Step], repeated: set[Value]
) -> set[Value]:
    """The results of foreign steps, and of reductions that do not depend on `repeated` values."""
    repeated, stored = set(repeated), set[Value]()
    for step in steps:
        if not fits(step):
            stored.update(step.results)
        elif not repeated.isdisjoint(step.values):
            repeated.update(step.results)
        elif step.kind is not Kind.MOVE:
            largest = max((x.size for x in step.operands), default=0)
            stored.update(x for x in step.results if x.size < largest)
    return stored


def _stays_in_rows(outline: Outline, step: Step) -> bool:
    """A kernel that holds the row can find such a value again, from its own copy."""
    reductions = (part for part in outline.inside(step) if part.reduces and part.reduced_axes)
    return outline.fits_chain(step) and all(
        length == 1 or axis in part.axes
        for part in reductions
        for axis, length in enumerate(part.operands[0].shape)
        if axis > min(part.reduced_axes)
    )


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


class _Copies:
    """Follows the two copies of the inexact `work` of each forward step. Sets of work are bits.

    A value has `fresh` work if the backward pass would do that again to get it. It holds the
    forward pass's copy through saved values, which have either `picked` elements or `blended` them.
    """

    def __init__(self, work: Mapping[Step, int], stored: Collection[Value]) -> None:
        self.work, self.stored = work, stored
        self.makers = {x: step for step in work for x in step.results}
        self.fresh, self.picked, self.blended = (defaultdict[Value, int](int) for _ in range(3))

    def meetings(
        self, backward: Sequence[Step], casts: int
    ) -> Iterator[tuple[Step, list[Value], set[Step]]]:
        """Each step that has both copies, its fresh operands, and the steps that saved the other.

        A blend is no nearer to the elements than their rounding, so only a comparison can tell.
        That goes for widening `casts` too, whose copies differ only between XLA and a kernel.
        """
        recomputed = set(backward)
        # A custom rule or a loop may do anything with its residuals. Other steps scale a tangent.
        later = (step for step in backward if step not in self.work)
        opaque = [step for step in later if not is_basic(step) or step.has(Trait.COMPARES)]
        for step in (*self.work, *opaque):
            fresh, picked, blended = (
                _union(of[x] for x in step.operands)
                for of in (self.fresh, self.picked, self.blended)
            )
            held = picked | blended if step.has(Trait.COMPARES) else picked & ~casts
            if step in recomputed and (both := fresh & held):
                operands = [x for x in step.operands if self.fresh[x] & both]
                yield step, operands, self._savers(step, both)
                picked &= ~both
            if step in self.work:
                self._follow(step, fresh, picked, blended)

    def _follow(self, step: Step, fresh: int, picked: int, blended: int) -> None:
        dtypes = [x.dtype for x in step.operands[:1]]
        for value in step.results:
            if value not in self.stored:
                self.fresh[value] = fresh | self.work[step]
                self.picked[value], self.blended[value] = picked, blended & ~fresh
            elif step.has(Trait.BLENDS) or (step.kind is Kind.ELEMENTWISE and self.work[step]):
                self.picked[value], self.blended[value] = self._masked(step), fresh
            elif inexact.is_float(value) or value.dtype in dtypes:  # no index
                self.picked[value] = fresh | picked | self.work[step]

    def _masked(self, step: Step) -> int:
        """The work that a sum such as `(z * one_hot).sum()` may only pick from."""
        mask = self.makers.get(step.operands[0]) if step.reduces else None
        if mask is None or mask.name not in ("mul", "select_n"):
            return 0
        fresh = [self.fresh[x] for x in mask.operands if self.fresh[x] and inexact.is_float(x)]
        return fresh[0] if len(fresh) == 1 else 0

    def _savers(self, step: Step, work: int) -> set[Step]:
        found, pending, seen = set(), list(step.operands), set[Value]()
        while pending:
            value = pending.pop()
            if value not in seen and (self.picked[value] | self.blended[value]) & work:
                seen.add(value)
                if value in self.stored:
                    found.add(self.makers[value])
                else:
                    pending += self.makers[value].operands
        return found
