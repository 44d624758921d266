"""Compiling a jaxpr when it is lowered: a kernel for each of its chains that gains from one."""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jax_ops._kernels import compat
from jax_ops._kernels.blocks import sizes
from jax_ops._kernels.chains import assembly, blocking, bodies, kernel, pairs, thresholds, verdicts
from jax_ops._kernels.chains.allowance import Allowance
from jax_ops._kernels.chains.assembly import Piece
from jax_ops._kernels.chains.buffers import Boundary
from jax_ops._kernels.chains.crossings import Crossings
from jax_ops._kernels.chains.log import Decision, Log, takes_time
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.chains.pieces import Cutter
from jax_ops._kernels.chains.site import Site
from jax_ops._kernels.chains.transients import Transients
from jax_ops._kernels.dispatch.job import PLATFORMS, Backend
from jax_ops._kernels.frontend import reading
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle, refuse
from jax_ops._kernels.ir import jaxprs, source
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, live_steps
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.passes.cse import cse

# Gives a jaxpr like the first, which is one call that the compiler will compile.
Wrap = Callable[..., Any]


@dataclass(frozen=True, repr=False)
class Compiler:
    """For one fused function, or for what a transformation made of it, which has a `role`.

    A derivative that is not yet split remembers the role and the arithmetic from `before`. One that
    `is_body` is all of a branch or the like, and XLA runs the `pinned` equations in it. With
    `thresholds`, it is one of two passes that may compare values which both compute. If one
    surely compares arrays, it `is_compared`, and gets no blocks. One `in_xla` gets nothing else.
    """

    implementation: Backend | None
    log: Log
    role: Role | None = None
    before: tuple[Role, frozenset[str]] | None = None
    is_body: bool = False
    pinned: frozenset[Any] = frozenset()
    thresholds: bool = False
    is_compared: bool = False
    max_temporary: int | None = None
    in_xla: bool = False
    readings: verdicts.Readings = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        return f"Compiler({self.implementation!r})"

    def limit(self, jaxpr: Any, site: Site | None = None) -> int | None:
        return None if self.implementation else blocking.limit(self.max_temporary, jaxpr, site)

    def record(
        self, pieces: Sequence[Piece], obstacles: Sequence[Obstacle], has_rest: bool
    ) -> None:
        texts = (f"{o} ({self.role})" if self.role else str(o) for o in obstacles)
        kernels = tuple(piece.kernel for piece in pieces if piece.kernel)
        self.log.decisions[Decision(kernels, tuple(dict.fromkeys(texts)), has_rest)] = None

    def whole(self, code: Code) -> Piece:
        """All of a function as one kernel of the named implementation, or raise `Inexpressible`."""
        made = {x for step in code.steps for x in step.results}
        outputs = [x for x in dict.fromkeys(code.outputs[:-1]) if x in made]
        acting = (step for step in code.steps if step.acts)
        effects = [Obstacle(source.at("side effects", step.source)) for step in acting]
        region = Region(live_steps(code.steps, outputs), outputs, True)
        key = verdicts.form(region), self.implementation, self.role
        if not isinstance(found := self.readings.get(key), kernel.Kernel):
            options = self.implementation, self.role, Allowance(self.implementation)
            strides: kernel.Strides = "if needed" if self.implementation == "native" else "never"
            try:
                found = kernel.build(region.steps, region.inputs, outputs, *options, strides)
            except Inexpressible as error:
                raise Inexpressible(*effects, *error.args) from None
        refuse(effects)
        self.readings[key] = found
        return Piece(region, found)

    def check(self, jaxpr: Any) -> None:
        """Raise `Inexpressible` unless a closed jaxpr is one kernel, or reduces over all pairs."""
        inputs = jaxprs.inputs_for(jaxpr)
        outline = Outline(self.implementation, lowered=True)
        code, owners = _read(jaxpr, inputs, self, outline)
        try:
            self.whole(code)
        except Inexpressible as error:
            site = Site(PLATFORMS[self.implementation or "native"], False, False, False)
            judge = verdicts.Judge(
                code, Boundary({}, None), site, self.implementation, self.readings
            )
            paired = _paired(code, owners, outline, judge, set(), False, 0)
            rest = [step for step in paired.code.steps if step in owners]
            refuse(obstacle for piece in paired.pieces for obstacle in piece.obstacles)
            if not paired.has_kernels:
                raise
            foreign = [step for step in rest if not outline.fits_chain(step)]
            if foreign:
                own = reading.foreign_steps(foreign, self.implementation)
                raise Inexpressible(*own or error.args) from None


def _read(
    jaxpr: Any, inputs: Sequence[Value], own: Compiler | None, outline: Outline
) -> tuple[Code, dict[Step, Compiler]]:
    """The live code of a jaxpr, and the compiler of each step that lies in a fused function."""
    owners: dict[Any, Compiler] = {}

    def opens(step: Step) -> bool:
        if not outline.opens(step):
            return False
        if own is None and step.name == jaxprs.FUSED_CALL:
            for equation in jaxprs.equations_in(step.params["call_jaxpr"]):
                owners.setdefault(equation, step.params["compiler"])
        return True

    steps, outputs = cse(jaxprs.in_order(jaxprs.flatten(jaxpr, inputs, None, opens)))
    steps = live_steps(steps, outputs)
    found = ((step, own or owners.get(step.equation)) for step in steps)
    return Code(steps, outputs), {step: compiler for step, compiler in found if compiler}


@compat.weakref_lru_cache
def compiled(jaxpr: Any, own: Compiler | None, site: Site, wrap: Wrap) -> Any:
    """A closed jaxpr with the same results and kernels in it, or None to lower it as it is.

    Without a compiler of its `own` it is the body of a user's loop. Then only the fused functions
    in it get kernels, and the other steps show what XLA would do beside them.
    """
    implementation = own.implementation if own else None
    inputs, outline = jaxprs.inputs_for(jaxpr), Outline(implementation, lowered=True)
    code, owners = _read(jaxpr, inputs, own, outline)
    compilers = dict.fromkeys([own] if own else owners.values())
    why = None if implementation else site.why_no_kernels()
    why = "implementation is 'xla'" if any(c.in_xla for c in compilers) else why
    why = why if owners else "a function that computes nothing"
    for compiler in compilers if why else ():
        compiler.log.leave_to_xla(str(why))
    limit = next(iter(compilers)).limit(jaxpr, site) if owners else None
    if why and not (own and limit):
        return None
    looped = Crossings(code, outline, owners.__contains__)
    parts = {s: looped.steps.get(s) or blocking.chosen(s, site, limit) for s in owners}
    owners.update({part: owners[step] for step in parts for part in parts[step]})
    steps: Sequence[Step] = [part for step in code.steps for part in parts.get(step, [step])]
    code = Code(live_steps(steps, code.outputs), code.outputs)
    homes = {code.outputs[output]: inputs[home] for output, home in site.homes}
    boundary = Boundary(homes, inputs[: site.invariant] if site.scope == "loop" else None)
    readings = next(iter(compilers)).readings
    compares = looped.thresholds or any(c.thresholds for c in compilers)
    compares = compares or (
        thresholds.may_recompute(jaxpr) and thresholds.are_handed_on(code.steps)
    )
    shared = bodies.shared(code.steps, owners, outline)
    is_compared = any(c.is_compared for c in compilers)
    if limit and (compares or any(sizes.bytes_of(s.results[0]) > limit for s in shared)):
        is_compared = is_compared or blocking.compares_arrays(code.steps, outline)
    enter = functools.partial(_entered, owners, outline, wrap, shared, compares, is_compared)
    in_blocks = functools.partial(_in_blocks, site, owners, {*code.steps} - {*owners}, is_compared)
    if why and limit:
        blocked = in_blocks(code, limit, ())
        steps, outputs = blocked or code
        entered = dict(enter(s for s in steps if blocking.may_need_blocks(s, limit, site, outline)))
        if not (blocked or entered):
            return None
        return jaxprs.as_jaxpr([entered.get(step, step) for step in steps], inputs, outputs)
    large = Transients(outline, code.steps, compares=True).inexact if compares else ()
    required = set(thresholds.sources(code.steps, large) if compares else ())
    judge = verdicts.Judge(code, boundary, site, implementation, readings)
    with_pairs = functools.partial(_paired, code, owners, outline, judge, shared, compares)
    paired = with_pairs(fewest := pairs.fewest_for(implementation))
    if limit and not (site.is_sharded or is_compared):
        paired = blocking.storing_less(paired, functools.partial(with_pairs, fewest), code, limit)
    pieces, obstacles = list[Piece](), list[Obstacle]()
    if own and implementation and not paired.has_kernels:
        try:
            pieces = [own.whole(code)]
        except Inexpressible as error:
            paired = with_pairs(0)
            obstacles = [] if paired.has_kernels else list(error.args)
    if paired.has_kernels:
        code = paired.code
        judge = verdicts.Judge(code, boundary, site, implementation, readings)
        if implementation == "pallas":
            pieces = [Piece(Region([*code.steps], [*code.outputs], False))]
    pieces = pieces or Cutter(code, outline, judge, _roles(owners), required).cut()
    if limit and (blocked := in_blocks(code, limit, pieces)):
        code, judge = blocked, verdicts.Judge(blocked, boundary, site, implementation, readings)
        pieces = Cutter(code, outline, judge, _roles(owners), required).cut()
    entered = dict(enter(code.steps))
    for compiler in compilers:
        _record(compiler, code, [*paired.pieces, *pieces], obstacles, owners, entered)
    if own and not (entered or paired.has_kernels or any(piece.kernel for piece in pieces)):
        return None
    steps, outputs = assembly.assemble(code, pieces, boundary)
    return jaxprs.as_jaxpr([entered.get(step, step) for step in steps], inputs, outputs)


def _roles(owners: Mapping[Step, Compiler]) -> dict[Step, Role | None]:
    return {step: c.role for step, c in owners.items() if step.equation not in c.pinned}


def _in_blocks(
    site: Site,
    owners: dict[Step, Compiler],
    foreign: set[Step],
    is_compared: bool,
    code: Code,
    limit: int,
    pieces: Sequence[Piece],
) -> Code | None:
    """The code with its loops over blocks if it gets any, whose steps are added to `owners`."""
    logs = {compiler.log for compiler in owners.values()}
    blocked = blocking.in_blocks(code, limit, site, foreign, is_compared, logs, pieces)
    new = set(blocked.steps) - set(code.steps) if blocked else ()
    owners.update(dict.fromkeys(new, next(iter(owners.values()))))
    return blocked


def _paired(
    code: Code,
    owners: Mapping[Step, Compiler],
    outline: Outline,
    judge: verdicts.Judge,
    shared: set[Step],
    compares: bool,
    fewest: int,
    barred: Container[Step] = (),
) -> pairs.Found:
    """The code with kernels for its reductions over all pairs."""

    def repeated(large: set[Value]) -> Iterator[Step]:
        yield from (s for s, own in owners.items() if s in shared or s.equation in own.pinned)
        yield from thresholds.sources(code.steps, large) if compares else ()

    def fits(step: Step) -> bool:
        return step in owners and step not in barred and outline.fits_pairs(step)

    roles = {step: compiler.role for step, compiler in owners.items()}
    return pairs.with_kernels(code, fits, judge, roles, repeated, fewest)


def _record(
    compiler: Compiler,
    code: Code,
    pieces: Sequence[Piece],
    obstacles: Sequence[Obstacle],
    owners: Mapping[Step, Compiler],
    entered: Mapping[Step, Step],
) -> None:
    def is_own(step: Step) -> bool:
        return owners.get(step) == compiler

    rest = [
        s for p in pieces if not p.kernel for s in p.region.steps if is_own(s) and s not in entered
    ]
    found = (o for piece in pieces for o in piece.obstacles if not o.step or is_own(o.step))
    foreign = reading.foreign_steps(rest, compiler.implementation)
    own = [piece for piece in pieces if piece.kernel and is_own(piece.region.steps[-1])]
    outputs = set(code.outputs)
    compiler.record(own, [*obstacles, *foreign, *found], any(takes_time(s, outputs) for s in rest))


def _entered(
    owners: Mapping[Step, Compiler],
    outline: Outline,
    wrap: Wrap,
    shared: set[Step],
    compares: bool,
    is_compared: bool,
    steps: Iterable[Step],
) -> Iterator[tuple[Step, Step]]:
    """Each step that holds code, such as a loop, and the same with its bodies as fused calls.

    Each body is compiled apart. So XLA keeps any inexact value that one has `shared` with other
    steps, unless pair kernels make it.
    """
    for step in filter(functools.partial(bodies.is_entered, owners), steps):
        pinned = owners[step].pinned | {
            s.equation for s in outline.with_bodies(step) if s in shared
        }
        compiler = replace(owners[step], is_body=True, pinned=pinned, thresholds=compares)
        compiler = replace(compiler, is_compared=is_compared)
        yield step, bodies.with_each(step, functools.partial(wrap, compiler=compiler))
