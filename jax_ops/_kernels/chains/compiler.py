"""Running a jaxpr with a kernel for all of it, or for each of its chains that gains from one."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jax_ops._kernels import compat, x64
from jax_ops._kernels.chains import call, outline, partition, repeats
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.jobs.fusion import Fusion, Role
from jax_ops._kernels.rows import reading, source, traced
from jax_ops._kernels.rows.frame import Inexpressible, Obstacle
from jax_ops._kernels.rows.moves import MOVES
from jax_ops._kernels.rows.picks import PICKS
from jax_ops._kernels.rows.traced import JobStep, Step, Value, value_of

# With fewer elements a call takes as long either way.
FEWEST_ELEMENTS = 2**12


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
        steps, outputs = traced.flatten(plain, inputs, None, reading.joins(self.implementation))
        try:
            found = reading.read(steps, outputs, self.implementation)
        except Inexpressible as error:
            raise Inexpressible(*effects, *error.args) from None
        if obstacles := effects or self._no_gain(found.steps):
            raise Inexpressible(*obstacles)
        return self._bind(plain, self._fast(found, inputs), operands)

    def in_parts(self, plain: Any, *operands: Array) -> list[Array]:
        """The results of any closed jaxpr."""
        if plain.effects:
            return jaxpr_as_fun(plain)(*operands)
        inputs = list(map(value_of, plain.in_avals))
        steps, outputs = repeats.merged(*outline.of(plain, inputs, self.implementation))
        steps = traced.live_steps(steps, outputs)
        foreign = {step for step in steps if not outline.fits_chain(step, self.implementation)}
        arrays = dict(zip(inputs, operands, strict=True))
        self._run_regions(steps, outputs, arrays, foreign, set())
        return traced.run((), arrays, outputs)

    def __call__(self, jaxpr: Any, *operands: Array, role: Role | None = None) -> list[Array]:
        """What a transformation made of the function. Nothing in it is refused."""
        compiler = replace(self, role=role or self.role or "forward")
        try:
            return compiler.whole(jaxpr, *operands)
        except Inexpressible as error:
            # Tangents are mostly transposed, not run, and then a `custom_vjp` is no obstacle.
            if compiler.role != "tangents":
                self.log.obstacles += (f"{why} ({compiler.role})" for why in error.args)
        if jaxpr.effects:
            return jaxpr_as_fun(jaxpr)(*operands)
        # It stays one call, so that the next transformation sees all of it.
        fast = jax.make_jaxpr(functools.partial(compiler.in_parts, jaxpr))(*jaxpr.in_avals)
        return compiler._bind(jaxpr, fast, operands)

    def _bind(self, plain: Any, fast: Any, operands: Sequence[Array]) -> list[Array]:
        options = {"implementation": self.implementation, "again": self}
        return call.bind(*operands, plain=plain, fast=fast, **options)  # type: ignore[arg-type]

    def _fast(self, found: reading.Reading, inputs: Sequence[Value]) -> Any:
        job = Fusion(found.program, self.role)

        def run(*operands: Array) -> list[Array]:
            arrays = dict(zip(inputs, operands, strict=True))
            results = primitive.bind(job, self.implementation, *found.prepare(arrays))
            return found.finish(arrays, results)

        with _shardings_must_agree(), x64.mode_for(found.program.values):
            fast = jax.make_jaxpr(run)(*(x.aval for x in inputs))
        self.log.jobs.append(job)
        self.log.partial |= found.leaves_steps
        return fast

    def _no_gain(self, steps: Sequence[Step]) -> list[Obstacle]:
        """Why XLA, or an operator's own kernel, is the default for these steps, if it is."""
        if self.implementation:
            return []
        work = [s for s in steps if not s.rearranges and s.name not in (*MOVES, "iota")]
        if len(work) == 1 and isinstance(work[0], JobStep):
            return [Obstacle(f"nothing but a {work[0].name}, which has a faster kernel of its own")]
        largest = max(x.size for step in steps for x in step.values)
        if all(s.name in PICKS or max(x.size for x in s.values) * 8 <= largest for s in work):
            return [Obstacle("results that only copy, pick or repeat values")]
        return []

    def _run_regions(
        self,
        steps: Sequence[Step],
        outputs: Sequence[Value],
        arrays: dict[Value, Any],
        foreign: set[Step],
        final: set[Step],
    ) -> None:
        for region in partition.regions(steps, outputs, foreign, final):
            culprits = self._try_kernel(region, arrays) if region.is_chain else set()
            if not culprits:
                traced.run(region.steps, arrays, region.outputs)
                continue
            # A reduction may do as the end of one kernel, with its users in the next.
            ending = {step for step in culprits - final if self._reduces(step)}
            barred = set() if ending else culprits
            self._run_regions(region.steps, region.outputs, arrays, barred, final | ending)

    def _reduces(self, step: Step) -> bool:
        return any(part.reduces for part in outline.inside(step, self.implementation))

    def _try_kernel(self, region: partition.Region, arrays: dict[Value, Any]) -> set[Step]:
        """Run a region as a kernel if that gains, or give the steps that stand in the way."""
        owners = {part: s for s in region.steps for part in outline.inside(s, self.implementation)}
        if not _is_worth_a_kernel(owners, self.implementation) or self._no_gain(list(owners)):
            return set()
        inputs = [x for x in traced.inputs_of(region.steps) if x.constant is None]
        try:
            fast = self._fast(
                reading.read(list(owners), region.outputs, self.implementation), inputs
            )
        except Inexpressible as error:
            return {owners[obstacle.step] for obstacle in error.args if obstacle.step in owners}
        plain = traced.as_jaxpr(region.steps, inputs, region.outputs)
        results = self._bind(plain, fast, [arrays[x] for x in inputs])
        arrays.update(zip(region.outputs, results, strict=True))
        return set()


def _is_worth_a_kernel(steps: Collection[Step], implementation: Backend | None) -> bool:
    """XLA merges a single element-wise step into its neighbours, and a kernel cannot."""
    work = [step for step in steps if not step.rearranges]
    large = [step for step in work if max(x.size for x in step.values) >= FEWEST_ELEMENTS]
    return bool(implementation and work) or len(large) > 1 or any(step.reduces for step in large)


@contextlib.contextmanager
def _shardings_must_agree() -> Iterator[None]:
    """On an explicit mesh `(x + 1, y + 1)` takes any two shardings, and one job over both does not.

    JAX does not export the classes of the errors that say so.
    """
    try:
        yield
    except Exception as error:
        if type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError"):
            raise Inexpressible(reading.SHARDED_APART) from error
        raise
