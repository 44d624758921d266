"""Running a jaxpr with a kernel for all of it, or for each of its chains that gains from one."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jax_ops._kernels import compat
from jax_ops._kernels.chains import call, kernel
from jax_ops._kernels.chains.allowance import Allowance, TooLong
from jax_ops._kernels.chains.log import Log, takes_time
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.pieces import Cutter
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend import reading
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle, refuse
from jax_ops._kernels.ir import jaxprs, source
from jax_ops._kernels.ir.steps import live_steps, value_of
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.passes.cse import cse


@dataclass(frozen=True, eq=False, repr=False)
class Compiler:
    """For one fused function, or for what a transformation made of it, which has a `role`."""

    implementation: Backend | None
    log: Log
    role: Role | None = None
    _if_run: list[str] = field(default_factory=list, init=False)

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
        self.log.kernels.append(made)
        return self._bind(plain, made.fast, *operands)

    def in_parts(self, plain: Any, *operands: Array) -> list[Array]:
        """The results of any closed jaxpr."""
        if plain.effects:
            self.log.has_rest = True
            return jaxpr_as_fun(plain)(*operands)
        inputs, outline = list(map(value_of, plain.in_avals)), Outline(self.implementation)
        steps, outputs = cse(outline.of(plain, inputs))
        steps = live_steps(steps, outputs)
        cutter = Cutter(outline, self.role, Allowance(len(steps), self.implementation))
        pieces = cutter.cut(steps, outputs)
        self._blame(cutter.obstacles)

        # Under `jit`, JAX transforms a kernel once for all the pieces that share it.
        calls: dict[Hashable, Callable[..., list[Array]]] = {}
        for compiled, count in Counter(p.compiled for p in pieces if p.compiled).items():
            bind = functools.partial(self._bind, compiled.plain, compiled.kernel.fast)
            calls[compiled] = jax.jit(bind) if count > 1 else bind
        arrays, results = dict(zip(inputs, operands, strict=True)), set(outputs)
        for region, shared in pieces:
            if shared is None:
                self.log.has_rest |= any(takes_time(step, results) for step in region.steps)
                jaxprs.run(region.steps, arrays, region.outputs)
                continue
            self.log.kernels.append(shared.kernel)
            made = calls[shared](*(arrays[x] for x in region.inputs))
            arrays.update(zip(region.outputs, made, strict=True))
        return jaxprs.run((), arrays, outputs)

    def __call__(self, jaxpr: Any, *operands: Array, role: Role | None = None) -> list[Array]:
        """What a transformation made of the function. Nothing in it is refused."""
        compiler = replace(self, role=role or self.role or "forward")
        try:
            return compiler.whole(jaxpr, *operands)
        except Inexpressible as error:
            compiler._blame(error.args)
        if jaxpr.effects:
            return compiler.in_parts(jaxpr, *operands)
        # It stays one call, so that the next transformation sees all of it.
        fast = jax.make_jaxpr(functools.partial(compiler.in_parts, jaxpr))(*jaxpr.in_avals)
        return compiler._bind(jaxpr, fast, *operands)

    def _bind(self, plain: Any, fast: Any, *operands: Array) -> list[Array]:
        own = self.implementation
        return call.bind(*operands, plain=plain, fast=fast, implementation=own, recompile=self)

    def _blame(self, obstacles: Iterable[Obstacle]) -> None:
        """Tangents are mostly transposed, not run, and then a `custom_vjp` is no obstacle."""
        texts = (f"{o} ({self.role})" if self.role else str(o) for o in obstacles)
        (self._if_run if self.role == "tangents" else self.log.obstacles).extend(texts)

    def lowered(self) -> None:
        self.log.obstacles += self._if_run
        self._if_run.clear()

    def bypassed(self, transformation: str) -> None:
        self.log.has_rest = True
        self._blame([Obstacle(f"{transformation}, which takes the function as it was written")])
