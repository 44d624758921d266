"""Values, the steps that make them, and searches through a list of steps."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_ops._kernels import compat
from jax_ops._kernels.dispatch.job import Backend, RowJob
from jax_ops._kernels.dispatch.primitive import kernel_p
from jax_ops._kernels.ir import source
from jax_ops._kernels.ir.facts import Facts, Kind, Trait
from jax_ops._kernels.ir.primitives import FOREIGN, PRIMITIVES
from jax_ops._kernels.ir.reducers import FOR_BOOL, Reducer


@dataclass(frozen=True, eq=False)
class Value:
    """An input, a step's result, or a `constant`. `shape` and `aval` are as it was traced."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    constant: Any = None
    aval: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_number(self) -> bool:
        """Whether it is a constant that a kernel holds in its code."""
        return not self.shape and isinstance(self.constant, np.ndarray | np.generic | int | float)

    @property
    def identity(self) -> Hashable:
        """What equal values share. Each use of a number is a `Value` of its own."""
        return (self.dtype, self.number.tobytes()) if self.is_number else self

    @property
    def number(self) -> np.ndarray:
        """A constant in its own dtype. JAX leaves some as Python numbers."""
        with np.errstate(over="ignore"):
            return np.asarray(self.constant).astype(self.dtype)


@dataclass(frozen=True, eq=False)
class Step:
    """One primitive. `source` is the stack that traced it.

    A maximum or minimum that `keeps_nan` comes from one of our operators, and must keep it in XLA
    too. A reduction `over_groups` combines the numbers of all the groups of a longer row.
    """

    primitive: Primitive
    params: Mapping[str, Any]
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    source: Any
    _: KW_ONLY
    equation: Any = None
    keeps_nan: bool = False
    over_groups: bool = False

    @property
    def name(self) -> str:
        return self.params["job"].name if self.primitive is kernel_p else self.primitive.name

    @property
    def facts(self) -> Facts:
        return PRIMITIVES.get(self.name, FOREIGN)

    @property
    def kind(self) -> Kind:
        return self.facts.kind

    def has(self, trait: Trait) -> bool:
        return trait in self.facts.traits

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.operands, *self.results

    @property
    def operation(self) -> tuple[Hashable, ...]:
        """The primitive and its parameters. JAX lets some be lists, as those of `custom_lin`."""
        operation = self.primitive, *self.params.items()
        try:
            hash(operation)
        except TypeError:
            return (self,)
        return operation

    @property
    def acts(self) -> bool:
        """Whether it has a side effect."""
        return self.equation is not None and compat.acts(self.equation.effects)

    @property
    def reduces(self) -> bool:
        return self.kind is Kind.REDUCTION

    @property
    def reducer(self) -> Reducer:
        own = self.facts.reducer
        assert own
        return FOR_BOOL.get(own, own) if self.result.dtype == np.bool_ else own

    @property
    def axes(self) -> Sequence[int]:
        return self.params["axes"] if self.reduces else ()

    @property
    def reduced_axes(self) -> list[int]:
        """The axes longer than 1 that the step reduces, while its operand is the traced one."""
        return [axis for axis in sorted(self.axes) if self.operands[0].shape[axis] != 1]

    @property
    def rearranges(self) -> bool:
        """Whether the traced step computes nothing, as a sum over an axis of length 1."""
        return self.kind is Kind.RESHAPE or (self.kind is Kind.REDUCTION and not self.reduced_axes)

    def at_source(self, text: str) -> str:
        """`text`, followed by the line of the user's code that this step comes from."""
        return source.at(text, self.source)

    def substitute(self, same: Mapping[Value, Value]) -> Self:
        """The step with each operand that is in `same` replaced by the value it stands for."""
        operands = tuple(same.get(x, x) for x in self.operands)
        return self if operands == self.operands else replace(self, operands=operands)


@dataclass(frozen=True, eq=False)
class JobStep(Step):
    """One of our operators that has kernels of its own."""

    job: RowJob
    implementation: Backend | None

    @property
    def reduces(self) -> bool:
        return True

    @property
    def axes(self) -> Sequence[int]:
        return self.job.reduced_axes(len(self.operands[0].shape))


def value_of(aval: Any, constant: Any = None) -> Value:
    return Value(getattr(aval, "dtype", None), getattr(aval, "shape", ()), constant, aval)  # type: ignore[arg-type]


def instead_of(step: Step, steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """`steps`, and then copies of their `outputs` that are the results of `step`."""
    pairs = zip(outputs, step.results, strict=True)
    return [*steps, *(Step(lax.copy_p, {}, (x,), (result,), step.source) for x, result in pairs)]


def live_steps(
    steps: Sequence[Step], outputs: Iterable[Value], given: Collection[Value] = ()
) -> list[Step]:
    """Those of `steps` that make `outputs` from the inputs and the `given` values."""
    needed, live = set(outputs), []
    for step in reversed(steps):
        if any(x in needed and x not in given for x in step.results):
            needed.update(step.operands)
            live.append(step)
    return live[::-1]


def making(
    steps: Sequence[Step], positions: Mapping[Value, int], outputs: Iterable[Value]
) -> list[Step]:
    """The `live_steps`, in time for those alone. `positions` has the step that makes each value."""
    found, pending = set(), list(outputs)
    while pending:
        value = pending.pop()
        if value in positions and positions[value] not in found:
            found.add(positions[value])
            pending += steps[positions[value]].operands
    return [steps[position] for position in sorted(found)]


def making_in_order(makers: Mapping[Value, Step], wanted: Sequence[Value]) -> list[Step]:
    """The steps that make the values in this order, each as late as it can be."""
    ordered: dict[Step, None] = {}
    pending, begun = [makers[x] for x in reversed(wanted) if x in makers], set[Step]()
    while pending:
        needed = (makers[x] for x in reversed(pending[-1].operands) if x in makers)
        if missing := [step for step in needed if step not in ordered]:
            assert pending[-1] not in begun, "pieces wait for each other"
            begun.add(pending[-1])
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def inputs_of(steps: Sequence[Step], outputs: Iterable[Value] = ()) -> list[Value]:
    """The values that are used and that no step makes, apart from numbers."""
    made = {x for step in steps for x in step.results}
    used = dict.fromkeys([*(x for step in steps for x in step.operands), *outputs])
    return [x for x in used if x not in made and not x.is_number]
