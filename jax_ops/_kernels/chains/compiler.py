"""Running a jaxpr with a kernel for all of it, or for each of its chains that gains from one."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jax_ops._kernels import compat
from jax_ops._kernels.chains import call, kernel
from jax_ops._kernels.chains.allowance import Allowance, TooLong
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.pieces import Cutter
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend import reading
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle, refuse
from jax_ops._kernels.ir import jaxprs, source
from jax_ops._kernels.ir.steps import live_steps, value_of
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.passes.cse import cse


class Log(Protocol):
    """What became of a fused function. It is `partial` if XLA computes some of it."""

    jobs: list[Hashable]
    obstacles: list[str]
    partial: bool


@dataclass(frozen=True, eq=False, repr=False)
class Compiler:
    """For one fused function, or for what a transformation made of it, which has a `role`."""

    implementation: Backend | None
    log: Log
    role: Role | None = None

    def __repr__(self) -> str:
        return "Compiler()"

    def whole(self, plain: Any, *operands: Array) -> list[Array]:
        """The results of a closed jaxpr from one kernel, or raise `Inexpressible`."""
        equations = compat.open_jaxpr(plain)[0].eqns
        stacks = (equation.source_info.traceback for equation in equations if equation.effects)
        effects = [Obstacle(source.at("side effects", stack)) for stack in stacks]
        inputs = list(map(value_of, plain.in_avals))
        steps, outputs = jaxprs.flatten(plain, inputs, None, reading.joins(self.implementation))
        steps, backend = live_steps(steps, outputs), self.implementation
        allowance = Allowance(len(steps), backend)
        try:
            made = kernel.build(steps, inputs, outputs, backend, self.role, allowance)
        except TooLong as error:
            foreign = list(reading.foreign_steps(steps, backend))
            raise Inexpressible(*effects, *(foreign or error.args)) from None
        except Inexpressible as error:
            raise Inexpressible(*effects, *error.args) from None
        refuse(effects)
        self._note(made)
        return self._bind(plain, made.fast, *operands)

    def in_parts(self, plain: Any, *operands: Array) -> list[Array]:
        """The results of any closed jaxpr."""
        if plain.effects:
            return jaxpr_as_fun(plain)(*operands)
        inputs, outline = list(map(value_of, plain.in_avals)), Outline(self.implementation)
        steps, outputs = cse(outline.of(plain, inputs))
        steps = live_steps(steps, outputs)
        cutter = Cutter(outline, self.role, Allowance(len(steps), self.implementation))
        pieces = cutter.cut(steps, outputs)
        self._blame(list(cutter.obstacles))

        # Under `jit`, JAX transforms a kernel once for all the pieces that share it.
        calls: dict[Hashable, Callable[..., list[Array]]] = {}
        for compiled, count in Counter(p.compiled for p in pieces if p.compiled).items():
            bind = functools.partial(self._bind, compiled.plain, compiled.kernel.fast)
            calls[compiled] = jax.jit(bind) if count > 1 else bind
        arrays = dict(zip(inputs, operands, strict=True))
        for region, shared in pieces:
            if shared is None:
                jaxprs.run(region.steps, arrays, region.outputs)
                continue
            self._note(shared.kernel)
            results = calls[shared](*(arrays[x] for x in region.inputs))
            arrays.update(zip(region.outputs, results, strict=True))
        return jaxprs.run((), arrays, outputs)

    def __call__(self, jaxpr: Any, *operands: Array, role: Role | None = None) -> list[Array]:
        """What a transformation made of the function. Nothing in it is refused."""
        compiler = replace(self, role=role or self.role or "forward")
        try:
            return compiler.whole(jaxpr, *operands)
        except Inexpressible as error:
            compiler._blame(error.args)
        if jaxpr.effects:
            return jaxpr_as_fun(jaxpr)(*operands)
        # It stays one call, so that the next transformation sees all of it.
        fast = jax.make_jaxpr(functools.partial(compiler.in_parts, jaxpr))(*jaxpr.in_avals)
        return compiler._bind(jaxpr, fast, *operands)

    def _bind(self, plain: Any, fast: Any, *operands: Array) -> list[Array]:
        options = {"implementation": self.implementation, "recompile": self}
        return call.bind(*operands, plain=plain, fast=fast, **options)  # type: ignore[arg-type]

    def _note(self, made: kernel.Kernel) -> None:
        self.log.jobs.append(made.job)
        self.log.partial |= made.partial

    def _blame(self, obstacles: Sequence[Obstacle]) -> None:
        """Tangents are mostly transposed, not run, and then a `custom_vjp` is no obstacle."""
        if self.role != "tangents":
            self.log.obstacles += (f"{o} ({self.role})" if self.role else str(o) for o in obstacles)
