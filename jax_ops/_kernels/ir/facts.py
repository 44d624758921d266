"""What the compiler can know of a primitive: the columns of the table in `primitives.py`."""

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.ir import intervals
from jax_ops._kernels.ir.reducers import Reducer


class Kind(enum.Enum):
    """How the front end reads a primitive."""

    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    # It only rearranges or retypes, so a row program has no need of it.
    RESHAPE = enum.auto()
    IOTA = enum.auto()
    # These four are decomposed into those above, and into moves of equal parts.
    MOVE = enum.auto()
    PICK = enum.auto()
    ARG_REDUCTION = enum.auto()
    POLYNOMIAL = enum.auto()
    # It ends a chain.
    FOREIGN = enum.auto()


class Trait(enum.Flag):
    """What a pass may assume or should do. Only `COMPARES` is unsafe to leave out."""

    NONE = 0
    # Every compiler gives the same bits.
    EXACT = enum.auto()
    # The result is one of the operands, and needs no rounding.
    CHOOSES = enum.auto()
    # Nor does that of a 16-bit float. Narrower floats may lack -0, or a sign altogether.
    STAYS_IN_16_BITS = enum.auto()
    COMPARES = enum.auto()
    # Its result is never one of its operands' elements, as a maximum's is.
    BLENDS = enum.auto()
    # The result is NaN if an operand is.
    PASSES_NAN = enum.auto()
    # A NaN from it is an operand's, or the processor's own.
    KEEPS_PAYLOAD = enum.auto()
    # Where the rows share its result, XLA computes that once before the kernel.
    HOISTED = enum.auto()
    # XLA's vector library has it, and so runs it in tiles with a reduction beside it.
    TILED = enum.auto()


class Source(enum.Enum):
    """Where a back end finds a primitive that has no shared formula."""

    # In its `steps.py`: a rule under the primitive's name, or else the instruction of that name.
    OWN = enum.auto()
    # In `cpu/src/library.cc`, for one float64 at a time.
    LIBRARY = enum.auto()


# A formula takes and gives the `Lanes` of `maths/`.
Rule = Source | Callable[..., Any]
# A key has a letter for each class of operand that the rule takes, as `letter` gives them.
Rules = Mapping[str, Rule]


@dataclass(frozen=True)
class Time:
    """About the nanoseconds for one float32 element in the cache, on one x86 core."""

    kernel: float = 0.015
    xla: float = 0.02


_ONE_INSTRUCTION = Time()


@dataclass(frozen=True)
class Facts:
    """One primitive. `cost` is about the milliseconds that it adds to compiling a kernel."""

    kind: Kind
    traits: Trait = Trait.NONE
    cost: float = 0.9
    cpu: Rules = field(default_factory=dict)
    gpu: Rules = field(default_factory=dict)
    bounds: intervals.Rule = intervals.unknown
    reducer: Reducer | None = None
    time: Time = _ONE_INSTRUCTION


@functools.cache
def letter(dtype: np.dtype) -> str:
    """b for bool, i and u for integers, d for float64, f for other floats, and c for the rest."""
    if jnp.issubdtype(dtype, jnp.floating):
        return "d" if dtype.itemsize == 8 else "f"
    kinds = {jnp.bool_: "b", jnp.signedinteger: "i", jnp.unsignedinteger: "u"}
    return next((own for kind, own in kinds.items() if jnp.issubdtype(dtype, kind)), "c")


def rule_for(rules: Rules, dtype: np.dtype) -> Rule | None:
    """The rule for a first operand of this dtype, if there is one."""
    return next((rule for letters, rule in rules.items() if letter(dtype) in letters), None)
