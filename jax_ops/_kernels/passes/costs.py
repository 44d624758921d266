"""Estimates of what steps cost: to compile, in milliseconds, and to run, in nanoseconds.

All are for one core. XLA and the kernels share large work among the same threads.
"""

from collections.abc import Iterable

import jax.numpy as jnp

from jax_ops._kernels.ir.facts import Facts, Source, Time, letter, rule_for
from jax_ops._kernels.ir.primitives import BUFFER_COST
from jax_ops._kernels.ir.steps import JobStep, Step

KERNEL, STEP = 15.0, Facts.cost
_JOB = 25.0
# For each byte, of an array that stays in the caches and of one that does not.
_CACHED, _UNCACHED, _CACHE_BYTES = 0.02, 0.04, 4 * 2**20
# A store to memory reads the line first, unless it is streamed or the line was just read.
_FRESH_STORE = 1.7
# Each step on a narrow float rounds its result. XLA does so without the processor's help.
_ROUNDING = {2: Time(0.09, 0.2), 1: Time(0.15, 0.5)}
_INTEGER_DIVISION, _FLOAT64_IN_C = Time(0.45, 0.4), Time(12, 5)
# One term of a float32 matmul, and copying an element of a factor to where that reads it.
MULTIPLY_ADD, PACKING = 0.023, 0.2


def to_compile(steps: Iterable[Step], buffers: int) -> float:
    """The cost of a kernel of these steps, with so many inputs and outputs."""
    own = (_JOB if isinstance(step, JobStep) else step.facts.cost for step in steps)
    return KERNEL + BUFFER_COST * buffers + sum(own)


def to_read(size: int) -> float:
    """The time for an array of so many bytes."""
    return size * (_CACHED if size <= _CACHE_BYTES else _UNCACHED)


def in_bytes(time: float) -> int:
    """How many are read from memory in this time."""
    return int(time / _UNCACHED)


def to_write(size: int, is_fresh: bool = True) -> float:
    return to_read(size) * (_FRESH_STORE if is_fresh and size > _CACHE_BYTES else 1)


def for_each_element(step: Step) -> Time:
    """The arithmetic of a step that is not a job."""
    if not step.operands:
        return Time()
    time, first, dtype = step.facts.time, step.operands[0].dtype, step.results[0].dtype
    if step.name in ("div", "rem") and letter(first) in "iu":
        return _INTEGER_DIVISION
    if letter(first) == "d":
        is_scalar = rule_for(step.facts.cpu, first) is Source.LIBRARY and time.kernel < 10
        slow = Time(_FLOAT64_IN_C.kernel, max(_FLOAT64_IN_C.xla, time.xla * 1.5))
        return slow if is_scalar else Time(2.5 * time.kernel, 2.5 * time.xla)
    if jnp.issubdtype(dtype, jnp.floating) and (rounding := _ROUNDING.get(dtype.itemsize)):
        return Time(time.kernel + rounding.kernel, time.xla + rounding.xla)
    return time
