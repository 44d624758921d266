"""Each contender takes a case and its arguments, and returns its ways to compute the results."""

import dataclasses
import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jax_ops as ops
from benchmarks.timing import THREADS

# The most temporaries of one call. XLA's libraries may allocate as much again, uncounted.
MEMORY_BUDGET = 0.3 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
OTT_BATCH_SIZES = (64, 512)


@dataclasses.dataclass(frozen=True)
class Way:
    """A call without arguments, and its temporaries if XLA compiled it."""

    call: Callable
    temporary_bytes: int | None = None


def _on_xla(wrap, function, case, arguments):
    wrapped, arrays = wrap(case.transformed(function)), [jnp.asarray(x) for x in arguments]
    memory = wrapped.lower(*arrays).compile().memory_analysis()
    return Way(functools.partial(wrapped, *arrays), memory.temp_size_in_bytes)


def _on_torch(function, case, arguments):
    import torch

    torch.set_num_threads(THREADS)  # KeOps has the same OpenMP threads.
    tensors = [torch.tensor(x) for x in arguments]
    if not case.gradients:
        return Way(lambda: [function(*tensors)])
    operands = [tensor.requires_grad_() for tensor in tensors[:-1]]

    def call():
        value = function(*operands)
        return [value.detach(), *torch.autograd.grad(value, operands, tensors[-1])]

    return Way(call)


def jit(case, arguments):
    return [_on_xla(jax.jit, case.problem.function, case, arguments)]


def fuse(case, arguments):
    return [_on_xla(ops.fuse, case.problem.function, case, arguments)]


def pykeops(case, arguments):
    # It would report each compilation among the tables.
    os.environ.setdefault("KEOPS_VERBOSE", "0")
    os.environ.setdefault("PYKEOPS_VERBOSE", "0")
    from benchmarks.pairs import in_keops

    return [_on_torch(getattr(in_keops, case.problem.name), case, arguments)]


def torch_compile(case, arguments):
    import torch

    from benchmarks.pairs import in_torch

    torch.compiler.reset()
    function = torch.compile(getattr(in_torch, case.problem.name), dynamic=False, fullgraph=True)
    return [_on_torch(function, case, arguments)]


def ott(case, arguments):
    from benchmarks.pairs import in_ott

    if not (function := getattr(in_ott, case.problem.name, None)):
        return []
    return [
        _on_xla(jax.jit, functools.partial(function, batch_size=size), case, arguments)
        for size in OTT_BATCH_SIZES
    ]


# Up to a dot, a peer's name is that of its module.
PEERS = {"pykeops": pykeops, "torch.compile": torch_compile, "ott": ott}
CONTENDERS = {"jit": jit, "fuse": fuse, **PEERS}
