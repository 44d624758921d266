"""What became of a fused function, for a plan to print."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_ops._kernels.chains.kernel import Kernel
from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.ir import source
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.printing import sized
from jax_ops._kernels.ir.steps import Step, Value, live_steps


class Decision(NamedTuple):
    """The kernels of some code, and what left any of it to XLA.

    An obstacle may only have cut it into several kernels. It `has_rest` if XLA computes a region.
    """

    kernels: tuple[Kernel, ...]
    obstacles: tuple[str, ...]
    has_rest: bool


@dataclass(eq=False)
class Log:
    """The distinct decisions for a function, its transformations and its loops.

    `blocks` says what became of each value over its `max_temporary`.
    """

    decisions: dict[Decision, None] = field(default_factory=dict)
    blocks: dict[str, None] = field(default_factory=dict)

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for decision in self.decisions for kernel in decision.kernels]

    @property
    def obstacles(self) -> list[str]:
        return [text for decision in self.decisions for text in decision.obstacles]

    @property
    def has_rest(self) -> bool:
        return any(decision.has_rest for decision in self.decisions)

    def leave_to_xla(self, reason: str) -> None:
        self.decisions[Decision((), (reason,), True)] = None


def beside(kernel: Kernel) -> tuple[list[str], list[str]]:
    """What XLA computes before a kernel and after it, with an entry for each line of the source."""
    (steps, outputs), call = kernel.alone
    before, after = live_steps(steps, call.operands), live_steps(steps, outputs, call.results)
    return list(_by_line(before, set())), list(_by_line(after, set(outputs)))


def _by_line(steps: Iterable[Step], outputs: set[Value]) -> Iterator[str]:
    lines = defaultdict(list)
    for step in steps:
        if takes_time(step, outputs):
            lines[source.line_of(step.source)].append(step)
    for own in lines.values():
        largest = max((x for step in own for x in _touched(step)), key=nbytes)
        names = ", ".join(dict.fromkeys(step.name for step in own))
        yield own[0].at_source(f"{names} of {sized(largest)}")


def _touched(step: Step) -> tuple[Value, ...]:
    """A slice reads no more of its operand than it gives."""
    return step.results if step.kind is Kind.MOVE or step.name == "gather" else step.values


def takes_time(step: Step, outputs: set[Value]) -> bool:
    """A broadcast or an iota does only if it is stored, and a transpose if it moves anything."""
    if step.name == "transpose":
        order = [axis for axis in step.params["permutation"] if step.operands[0].shape[axis] > 1]
        return order != sorted(order)
    if step.rearranges or step.kind is Kind.IOTA:
        return step.result in outputs and step.result.size > sum(x.size for x in step.operands)
    return step.name != "convert_element_type" or step.result.dtype != step.operands[0].dtype
