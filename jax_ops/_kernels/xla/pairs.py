"""A pair program as ordinary JAX operations, where no kernel can run it."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ops._kernels import x64
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.ir.pairs import PairProgram, along
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.xla.replay import mapped, over, over_columns, viewed


def replay(program: PairProgram, place: Place, *operands: Array) -> list[Array]:
    frame = program.frame([x.shape for x in operands])
    arrays = {x: viewed(v, operands) for x, v in zip(program.inputs, program.views, strict=True)}

    def read(value: Value, *axes: int) -> Array:
        x = arrays[value] if value in arrays else jnp.asarray(value.constant, value.dtype)
        own = program.varies[value].union(axes)
        return jnp.broadcast_to(x, [n if axis in own else 1 for axis, n in enumerate(frame)])

    with x64.mode_for(program.values):
        for step in program.steps:
            if step.reduces:
                x = read(step.operands[0], along(step))
                arrays[step.result] = over(step.reducer, x, (along(step),), not place.max_keeps_nan)
            else:
                (arrays[step.result],) = mapped(step, list(map(read, step.operands)))
        parts: list[list[Array]] = [[] for _ in program.results]
        for value, (number, _) in zip(program.outputs, program.places, strict=True):
            result = program.results[number]
            x = read(value, *result.axes, *result.reduced)
            parts[number].append(over_columns(result, place, x, result.reduced))
        return [lax.concatenate(own, 0) for own in parts]
