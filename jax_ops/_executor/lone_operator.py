"""Giving a kernel to a traced function that is one element-wise operator and nothing else."""

import dataclasses

import jax

from jax_ops._chips.call import Call
from jax_ops._executor.trace import Trace
from jax_ops._kernels import compat, x64
from jax_ops._kernels.ir import source
from jax_ops._kernels.ir.jaxprs import flatten
from jax_ops._kernels.ir.steps import value_of
from jax_ops._ops.eager import worth_a_kernel
from jax_ops._ops.fuse import fuse
from jax_ops._record import Record, recording


def fused_if_alone(trace: Trace) -> Trace:
    """The trace as a fused function if it is such an operator on large arrays, else itself."""
    entries = list(trace.record.entries)
    if len(entries) != 1 or not isinstance(entries[0], Call):
        return trace
    if not worth_a_kernel(jax.tree.leaves(trace.outputs)):
        return trace
    with x64.mode(trace.wide), recording() as record:
        closed = jax.make_jaxpr(lambda *args: trace.evaluate(*args))(*trace.inputs)
        steps, _ = flatten(closed, list(map(value_of, closed.in_avals)))
        if not steps or any(s.reduces or not source.called_by_us(s.source) for s in steps):
            return trace
        closed = jax.make_jaxpr(fuse(trace.evaluate))(*trace.inputs)
    (chain,) = record.entries
    assert isinstance(chain, Record)
    chain.title = str(entries[0])
    jaxpr, constants = compat.open_jaxpr(closed)
    return dataclasses.replace(trace, jaxpr=jaxpr, constants=constants, record=record)
