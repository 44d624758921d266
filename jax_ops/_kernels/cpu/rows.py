"""A row program as one FFI call of a generated kernel."""

from typing import Any

import jax
from jax import Array

from jax_ops._kernels.cpu import library
from jax_ops._kernels.cpu.compiler import image, steps, targets
from jax_ops._kernels.rows.program import RowProgram


def problem() -> str | None:
    """Why no kernel can be generated here, or None."""
    return library.problem() or targets.problem()


def refusal(program: RowProgram) -> str | None:
    """Why there is no kernel for an elementary program, with a line for each reason, or None."""
    found = (step.at_source(why) for step in program.steps if (why := steps.obstacle(step)))
    return "\n".join(dict.fromkeys(found)) or problem()


def drawback(program: RowProgram, *operands: Any) -> str | None:
    """Why XLA measures faster for an elementary program on such operands, or None."""
    return None


def run(program: RowProgram, *operands: Array) -> list[Array]:
    """The results of an elementary program that has no `refusal`."""
    shapes = program.result_shapes(*operands)
    target = targets.TARGETS[targets.architecture(), library.instruction_set()]
    kernel = image.build(program, [*(x.shape for x in operands), *shapes], target)
    flat = [x.ravel().astype(spec.dtype) for x, spec in zip(operands, kernel.inputs, strict=True)]
    results = jax.ffi.ffi_call("jax_ops_rows", kernel.results)(*flat, kernel=kernel.content)
    outputs = zip(results, shapes, program.outputs, strict=False)
    return [x.reshape(shape).astype(value.dtype) for x, shape, value in outputs]
