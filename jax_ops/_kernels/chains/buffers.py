"""Which buffers a function's kernels overwrite, and how much memory it then needs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jax_ops._kernels.chains.fusions import Fusions, bytes_of
from jax_ops._kernels.chains.kernel import Kernel
from jax_ops._kernels.cpu.rows.call import Reuse
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value

# These give a new buffer, where control flow or a barrier may hand back its operand's.
_FRESH = ("dot_general", "conv_general_dilated", "dynamic_slice", "fuse", "quantized_matmul")
# These write to the buffer of an operand that they are the last to use.
_UPDATING = ("scan", "while", "scatter", "scatter-add", "optimization_barrier")
# Partial sums of this share of an operand are not held against a kernel. XLA's library has its own,
# which it does not count, and a norm's gradient would otherwise lose its kernel to a few kilobytes.
_FREE_SHARE = 1 / 25


def _workspace(call: Step, kernel: Kernel) -> Value:
    free = int(_FREE_SHARE * max(map(bytes_of, call.operands)))
    return Value(np.dtype(np.uint8), (max(kernel.workspace - free, 0),))


class Boundary(NamedTuple):
    """Some outputs of a function must end up in their `homes`, which are inputs: a donated
    argument, or what a loop carries. In a loop other inputs are `invariant`.
    """

    homes: Mapping[Value, Value]
    invariant: Collection[Value] | None


class Buffers:
    """For code whose `calls` run kernels.

    XLA copies an operand that a kernel is told to overwrite unless all its other readers have to
    run first. So a mistake here costs time, and changes no result.
    """

    def __init__(self, code: Code, calls: Mapping[Step, Kernel], boundary: Boundary) -> None:
        self.fusions = fusions = Fusions(*code, boundary.invariant)
        self.homes = {fusions.owner(output): home for output, home in boundary.homes.items()}
        self._positions = {root: i for i, root in enumerate(fusions.roots)}
        self._makers = {x: root for root in fusions.roots for x in root.results}
        self._readers: dict[Value, set[Step]] = defaultdict(set)
        for root, fusion in fusions.roots.items():
            for value in fusion.reads:
                self._readers[value].add(root)
        # Each call has one more value, which lives only while it runs.
        self._workspaces = {call: _workspace(call, kernel) for call, kernel in calls.items()}
        self._swapped = {step.operands[0] for step in fusions.folded}
        self.reuse: dict[Step, tuple[Reuse, ...]] = {}
        for call, kernel in calls.items():
            self.reuse[call] = tuple(self._pairs(call, kernel))

    def _pairs(self, call: Step, kernel: Kernel) -> Iterator[Reuse]:
        operands, taken = list(map(self.fusions.owner, call.operands)), set[Value]()
        for operand, number in kernel.may_overwrite:
            x, result = operands[operand], call.results[number]
            maker = self._makers.get(x)
            is_own = maker and (maker.kind is not Kind.FOREIGN or maker.name in _FRESH)
            fits = x is self.homes[result] if result in self.homes else is_own
            is_free = taken.isdisjoint((x, result)) and x not in self.fusions.outputs
            if fits and is_free and operands.count(x) == 1 and self._comes_last(call, x):
                taken.update((x, result))
                yield Reuse(operand, number, self._shape_in_xla(x))

    def _shape_in_xla(self, value: Value) -> tuple[int, ...]:
        """XLA flattens a matmul's free axes, and a kernel's result has no axes of length 1."""
        maker = self._makers.get(value)
        if maker in self.reuse:
            number = maker.results.index(value)
            own = [shape for _, result, shape in self.reuse[maker] if result == number]
            return own[0] if own else tuple(n for n in value.shape if n != 1)
        if not maker or maker.name != "dot_general":
            return value.shape
        (contracted, _), (batch, _) = maker.params["dimension_numbers"]
        split = len(maker.operands[0].shape) - len(contracted)
        free = [math.prod(value.shape[len(batch) : split]), math.prod(value.shape[split:])]
        free = free[::-1] if value in self._swapped else free
        return tuple(n for n in (*value.shape[: len(batch)], *free) if n != 1)

    def _comes_last(self, call: Step, value: Value) -> bool:
        """Whether a call depends on every other reader of a value."""
        waiting = self._readers[value] - {call}
        first = min((self._positions[root] for root in waiting), default=0)
        pending, seen = [call], set[Step | None]((None,))
        while pending and waiting:
            for root in {
                self._makers.get(x) for x in self.fusions.roots[pending.pop()].reads
            } - seen:
                seen.add(root)
                if root and self._positions[root] >= first:
                    waiting.discard(root)
                    pending.append(root)
        return not waiting

    def with_reuse(self, step: Step) -> Step:
        """A step whose job, if it is one of the calls, knows what it may overwrite."""
        if not self.reuse.get(step):
            return step
        params = {**step.params, "job": replace(step.params["job"], reuse=self.reuse[step])}
        return replace(step, params=params, equation=step.equation.replace(params=params))

    def lifetimes(self) -> dict[Value, range]:
        """When each value takes memory of its own, in positions among the fusions."""
        fusions, found = self.fusions, {}
        last = {
            x: max(map(self._positions.__getitem__, own)) for x, own in self._readers.items() if own
        }
        handed_on: set[Value] = set()
        for position, (root, fusion) in enumerate(fusions.roots.items()):
            if root in self._workspaces:
                found[self._workspaces[root]] = range(position, position + 1)
            dying = [x for x in fusion.reads if last[x] == position and x not in fusions.outputs]
            for number, result in enumerate(root.results):
                sources = self._overwritten(root, number, [x for x in dying if x not in handed_on])
                home = self.homes.get(result)
                if home and (home in sources or last.get(home, -1) < position):
                    continue
                handed_on.update(list(itertools.islice((x for x in sources if x in found), 1)))
                end = (
                    len(fusions.roots) if result in fusions.outputs else last.get(result, position)
                )
                found[result] = range(position, end + 1)
        return {x: range(own.start, own.stop - (x in handed_on)) for x, own in found.items()}

    def _overwritten(self, root: Step, number: int, dying: Sequence[Value]) -> Sequence[Value]:
        """The values of which a result may take one's place."""
        if root in self.reuse:
            own = (root.operands[i] for i, n, _ in self.reuse[root] if n == number)
            return list(map(self.fusions.owner, own))
        fusion = self.fusions.roots[root]
        updates = root.name in _UPDATING or root.name == "dynamic_update_slice"
        if not updates and (fusion.kind != "loop" or fusion.shifts):
            return ()
        alike = (x for x in dying if bytes_of(x) == bytes_of(root.results[number]))
        # XLA's own loops take no buffer that comes out of a tuple.
        return [x for x in alike if updates or len(self._makers.get(x, root).results) == 1]

    def temporaries(self, lifetimes: Mapping[Value, range]) -> list[int]:
        """The bytes at each position. A large output holds other values until it is made."""
        changes = [0] * (len(self.fusions.roots) + 2)
        largest = max(map(bytes_of, lifetimes), default=0)
        for value, own in lifetimes.items():
            size = bytes_of(value)
            if value in self.fusions.hoisted:
                own = range(own.stop)
            elif value in self.fusions.outputs and value not in self.homes:
                own, size = range(own.start), -size if 4 * size >= largest else 0
            changes[own.start] += size
            changes[own.stop] -= size
        return list(itertools.accumulate(changes))

    def beside(self, call: Step) -> Collection[Value]:
        """The values that a call reads and writes, and its workspace."""
        return [*self.fusions.roots[call].reads, *call.results, self._workspaces[call]]
