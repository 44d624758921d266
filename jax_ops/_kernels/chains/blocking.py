"""Where a fused function keeps to its `max_temporary`, by loops over blocks of rows."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence

from jax_ops._kernels.blocks import choice, rewriting, sizes
from jax_ops._kernels.blocks.links import links
from jax_ops._kernels.blocks.sizes import bytes_of
from jax_ops._kernels.chains import bodies
from jax_ops._kernels.chains.assembly import making_in_order
from jax_ops._kernels.chains.log import Log
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.pairs import Found
from jax_ops._kernels.chains.site import Site
from jax_ops._kernels.ir.facts import Trait
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, live_steps
from jax_ops._kernels.passes import inexact

_ON_A_MESH = "XLA shards this function, and blocks on a mesh need a shard_map"
_COMPARED = "another pass or a loop may compare its own copy with what is found here"


def in_blocks(
    code: Code,
    limit: int,
    site: Site,
    owned: Container[Step],
    is_compared: bool,
    logs: Iterable[Log],
) -> Code | None:
    """The code with loops in place of its large values, if it gets any."""
    if not any(bytes_of(x) > limit for s in code.steps if s in owned for x in s.results):
        return None
    if site.is_sharded or is_compared:
        steps, notes = rewriting.left_whole(code, limit, _COMPARED if is_compared else _ON_A_MESH)
    else:
        foreign = {step for step in code.steps if step not in owned}
        steps, notes = rewriting.in_blocks(code, limit, site.platform, foreign)
    for log in logs:
        log.blocks.update(dict.fromkeys(notes))
    if steps is None:
        return None
    makers = {x: step for step in steps for x in step.results}
    wanted = [*(x for step in code.steps for x in step.results), *code.outputs]
    return Code(live_steps(making_in_order(makers, wanted), code.outputs), code.outputs)


def storing_less(
    paired: Found, again: Callable[[set[Step]], Found], code: Code, limit: int
) -> Found:
    """Pair kernels that neither write nor read a value which blocks would not store.

    `again` finds kernels for all but some steps. Those get theirs inside the loops.
    """
    if not paired.has_kernels:
        return paired
    avoidable = {x for x in choice.choose(code, limit, ()).survey.transient if bytes_of(x) > limit}
    barred = set[Step]()
    while True:
        stored = avoidable.intersection(x for step in paired.code.steps for x in step.results)
        regions = (piece.region for piece in paired.pieces if piece.kernel)
        storing = (own for own in regions if not stored.isdisjoint([*own.inputs, *own.outputs]))
        if not (new := {step for own in storing for step in own.steps} - barred):
            return paired
        barred |= new
        paired = again(barred)


def may_need_blocks(step: Step, limit: int, site: Site, outline: Outline) -> bool:
    """Whether that goes for a body of the step."""
    if not any(sizes.largest_in(body) > limit for body in bodies.held_by(step)):
        return False
    return not site.is_sharded or any(s.name == "shard_map" for s in outline.with_bodies(step))


def compares_arrays(steps: Sequence[Step], outline: Outline) -> bool:
    """Whether a matrix of floats is compared with anything but a number, at any depth."""
    return any(
        part.has(Trait.COMPARES)
        and len(part.result.shape) > 1
        and all(inexact.is_float(x) and not x.is_number for x in part.operands)
        for step in steps
        for part in outline.with_bodies(step)
    )


def not_to_save(steps: Sequence[Step], outline: Outline, limit: int) -> tuple[set[Value], ...]:
    """The large values that a backward pass can make in blocks, and what is picked from those."""
    parts = [part for step in steps for part in outline.inside(step)]
    found: Collection[Value] = sizes.too_large(parts, limit)
    cut = [s for s in parts if any(x in found for x in s.values) and links(s)]
    large = {x for step in cut for x in step.results if x in found}
    picking = (s for s in cut if s.name != "dot_general" and not large.isdisjoint(s.operands))
    picked = {x for step in picking for x in step.results}
    for step in parts if large else ():
        if step.rearranges and step.operands[0] in picked:
            picked.add(step.result)
    return large, picked - large
