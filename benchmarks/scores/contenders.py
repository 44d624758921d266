"""Each contender takes a case and its arguments, and returns its `Way` to compute the results."""

import functools

import jax
import numpy as np

import jax_ops as ops
from benchmarks.pairs.contenders import Way
from benchmarks.timing import THREADS

INSIDE = "jit(grad(fuse))"


def _compiled(function, arguments):
    executable = function.lower(*arguments).compile()
    temporaries = executable.memory_analysis().temp_size_in_bytes
    return Way(functools.partial(executable, *arguments), temporaries)


def jit(case, arguments):
    return _compiled(jax.jit(case.transformed(case.function)), arguments)


def fuse(case, arguments):
    return _compiled(ops.fuse(case.transformed(case.function)), arguments)


def fuse_inside(case, arguments):
    return _compiled(jax.jit(case.transformed(ops.fuse(case.function))), arguments)


def eager_torch(case, arguments):
    import torch

    from benchmarks.scores import in_torch

    torch.set_num_threads(THREADS)
    function = getattr(in_torch, case.function.__name__)
    tensors = [torch.from_dlpack(x).clone() for x in arguments]
    operands = tensors[: len(case.inputs)]
    trained = [tensor.requires_grad_() for tensor in operands[: case.trained]]

    def call():
        value = function(*operands)
        gradients = torch.autograd.grad(value, trained, tensors[-1]) if trained else ()
        return value.detach(), *gradients

    return Way(call)


def in_numpy(result):
    """A result of any contender. NumPy cannot take PyTorch's bfloat16."""
    return np.asarray(result.float() if str(result.dtype) == "torch.bfloat16" else result)


PEERS = {"torch": eager_torch}
CONTENDERS = {"jit": jit, "fuse": fuse, INSIDE: fuse_inside, **PEERS}


def names(case, peers):
    return ["jit", "fuse", *[INSIDE] * case.both_ways, *peers]
