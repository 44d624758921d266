"""Sharing out the roots of a cloud of scores among as few kernels as their order allows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from jax import lax

from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle
from jax_ops._kernels.frontend.pairs.clouds import Cloud
from jax_ops._kernels.frontend.pairs.indices import Cut
from jax_ops._kernels.frontend.pairs.reader import Formula
from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.frontend.scores import frames
from jax_ops._kernels.frontend.scores.assembly import ScoreAssembly, assemble
from jax_ops._kernels.frontend.scores.frames import Placed
from jax_ops._kernels.frontend.scores.reader import Elsewhere, Loops, ScoreReader
from jax_ops._kernels.ir.steps import Step, Value, making_in_order

# Each kernel repeats the matmuls that make its scores.
_MOST_KERNELS = 12


class Sharing:
    """For the clouds of one survey. `makers` has a step for each kernel that is settled."""

    def __init__(self, survey: Survey, outputs: Sequence[Value]) -> None:
        self.survey, self.makers = survey, dict(survey.makers)
        self._users: dict[Value, list[Step | None]] = defaultdict(list)
        for user in (*survey.steps, None):
            for x in user.operands if user else outputs:
                self._users[x].append(user)

    def kernels(
        self, cloud: Cloud, time: Callable[[ScoreAssembly], float]
    ) -> tuple[list[ScoreAssembly], dict[Value, Step]]:
        """Those of a cloud, and the `makers` with them. This may raise `Inexpressible`."""
        matmuls = [step for step in cloud.steps if step.name == "dot_general"]
        pending = {x: frames.place(self.survey, cloud.given, x, matmuls) for x in cloud.roots}
        found, makers = list[ScoreAssembly](), dict(self.makers)
        while pending:
            steps = making_in_order(makers, list(pending))
            first = next(x for step in steps for x in step.results if x in pending)
            frame, last = pending[first].frame, self.survey.makers[first]
            alike = {x: own for x, own in pending.items() if own.frame == frame}
            ways = frames.ways(frame, list(alike.values()))
            options = [x for loops in ways for x in self._kernel(cloud, steps, alike, loops)]
            if not options or len(found) == _MOST_KERNELS:
                raise Inexpressible(Obstacle("scores that have no common rows", last))
            most = max(len(taken) for taken, _ in options)
            taken, best = min((x for x in options if len(x[0]) == most), key=lambda x: time(x[1]))
            roots = tuple(formula.root for formula in best.formulas)
            makers.update(dict.fromkeys(roots, Step(lax.copy_p, {}, (*best.inputs,), roots, None)))
            pending = {x: own for x, own in pending.items() if x not in taken}
            found.append(best)
        return found, makers

    def _kernel(
        self, cloud: Cloud, steps: Sequence[Step], roots: Mapping[Value, Placed], loops: Loops
    ) -> Iterator[tuple[set[Value], ScoreAssembly]]:
        """The one that takes each of the roots that it can, in their order, and those roots."""
        reader, formulas = ScoreReader(self.survey, cloud.given, loops), list[Formula]()
        for step in steps:
            is_tainted = not reader.tainted.isdisjoint(step.operands)
            if is_tainted and step is not self.survey.makers[step.results[0]]:
                reader.foreign.update(step.results)
            for root in (x for x in step.results if x in roots):
                try:
                    formulas.append(reader.read(root, roots[root].digits))
                    reader.tainted.add(root)
                except (Elsewhere, Cut):
                    pass
            reader.tainted.update(step.results if is_tainted else ())
        formulas += reader.exports.values()
        made = {formula.root for formula in formulas}
        if formulas := [own for own in formulas if self._is_needed(own.root, made, cloud)]:
            transposes = [self._transposed(formula.root) for formula in formulas]
            yield made.intersection(roots), assemble(reader, formulas, transposes)

    def _is_needed(self, root: Value, made: Collection[Value], cloud: Cloud) -> bool:
        """Whether it leads to anything but the other values that its kernel has `made`."""
        pending, seen = [root], set[Value]()
        while pending:
            for user in self._users[pending.pop()]:
                results = {x for x in user.results if x not in made} if user else {root}
                if results and (user not in self.survey.maps or results & {*cloud.roots}):
                    return True
                pending += results - seen
                seen |= results
        return False

    def _transposed(self, root: Value) -> list[int]:
        """The order of a root's axes after the transposes that are its only use."""
        order = list(range(len(root.shape)))
        while len(users := self._users[root]) == 1 and (step := users[0]):
            if step.name == "transpose":
                order = [order[axis] for axis in step.params["permutation"]]
            elif step.name not in ("copy", "convert_element_type"):
                break
            root = step.result
        return order
