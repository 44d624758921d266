"""What became of a fused function, for a plan to print."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from jax_ops._kernels.chains.kernel import Kernel
from jax_ops._kernels.formats import nbytes
from jax_ops._kernels.ir import jaxprs, source
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.printing import sized
from jax_ops._kernels.ir.steps import Step, Value, live_steps, value_of


@dataclass(eq=False)
class Log:
    """The kernels of a function and of its transformations, and what left any of it to XLA.

    An obstacle may only have cut it into several kernels. It `has_rest` if XLA computes a region.
    """

    kernels: list[Kernel] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    has_rest: bool = False


def beside(kernel: Kernel) -> tuple[list[str], list[str]]:
    """What XLA computes before a kernel and after it, with an entry for each line of the source."""
    steps, outputs = jaxprs.flatten(kernel.fast, list(map(value_of, kernel.fast.in_avals)))
    (call,) = (step for step in steps if step.params.get("job") is kernel.job)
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
