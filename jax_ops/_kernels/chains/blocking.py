"""Where a fused function keeps to its `max_temporary`, by loops over blocks of rows."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from jax_ops._kernels.blocks import choice, rewriting, sizes
from jax_ops._kernels.blocks.links import links
from jax_ops._kernels.blocks.sizes import bytes_of
from jax_ops._kernels.chains import bodies
from jax_ops._kernels.chains.assembly import Piece
from jax_ops._kernels.chains.log import Log
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.pairs import Found
from jax_ops._kernels.chains.site import Site
from jax_ops._kernels.chains.transients import is_large
from jax_ops._kernels.dispatch import devices
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.facts import Trait
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, instead_of, live_steps, making_in_order
from jax_ops._kernels.passes import inexact

# Asking a device for its memory starts JAX's back ends.
_FITS_ANY_DEVICE = 2**26
_ON_A_MESH = "XLA shards this function, and blocks on a mesh need a shard_map"
_COMPARED = "another pass or a loop may compare its own copy with what is found here"


def limit(max_temporary: int | None, jaxpr: Any, site: Site | None) -> int | None:
    """The bytes that a value may take, if one in the jaxpr takes more.

    While a derivative is traced there is no site yet, and the default device stands in.
    """
    largest = sizes.largest_in(jaxpr)
    if not max_temporary and largest > _FITS_ANY_DEVICE:
        max_temporary = (site.memory if site else devices.memory(devices.default_platform())) // 4
    return max_temporary if max_temporary and largest > max_temporary else None


def in_blocks(
    code: Code,
    limit: int,
    site: Site,
    foreign: Collection[Step],
    is_compared: bool,
    logs: Iterable[Log],
    pieces: Sequence[Piece],
) -> Code | None:
    """The code with loops in place of its large values, if it gets any.

    `foreign` steps stay, and so do those whose values the kernels among `pieces` would not store.
    """
    if not any(bytes_of(x) > limit for s in code.steps if s not in foreign for x in s.results):
        return None
    unstored = {x for p in pieces if p.kernel for s in p.region.steps for x in s.results}
    for region, kernel, *_ in pieces:
        unstored -= {*region.outputs} if kernel else {x for s in region.steps for x in s.results}
    if site.is_sharded or is_compared:
        reason = _COMPARED if is_compared else _ON_A_MESH
        steps, notes = rewriting.left_whole(code, limit, unstored, reason)
    else:
        steps, notes = rewriting.in_blocks(code, limit, foreign, unstored)
    for log in logs:
        log.blocks.update(dict.fromkeys(notes))
    if steps is None:
        return None
    makers = {x: step for step in steps for x in step.results}
    wanted = [*(x for step in code.steps for x in step.results), *code.outputs]
    return Code(live_steps(making_in_order(makers, wanted), code.outputs), code.outputs)


def chosen(step: Step, site: Site, limit: int | None) -> list[Step]:
    """The step, or the branch that runs if it chooses by platform, as `jnp.diagonal` does."""
    options = step.params.get("branches_platforms") if step.name == "cond" else None
    if not (options and site.platform.isalpha()) or step.acts:
        return [step]
    if not any(is_large(x) or (limit and bytes_of(x) > limit) for x in step.values):
        return [step]
    number = next(i for i, own in enumerate(options) if own is None or site.platform in own)
    branch = step.params["branches"][number]
    return instead_of(step, *jaxprs.flatten(branch, step.operands[1:], step.source))


def storing_less(
    paired: Found, again: Callable[[set[Step]], Found], code: Code, limit: int
) -> Found:
    """Pair kernels that neither write nor read a value which blocks would not store.

    `again` finds kernels for all but some steps. Those get theirs inside the loops.
    """
    if not paired.has_kernels:
        return paired
    avoidable = {x for x in choice.choose(code, limit).survey.transient if bytes_of(x) > limit}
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
    """Whether floats are compared with fewer floats, as with their maxima, at any depth.

    The backward pass of a custom rule may do so, and cannot be read until it is transposed.
    """
    counts: dict[Value, int] = {}

    def count(x: Value) -> int:
        return 0 if x.is_number else counts.get(x, x.size)

    for part in (part for step in steps for part in outline.with_bodies(step)):
        if part.name == "custom_lin" or part.name.startswith(jaxprs.HI_CALL):
            return True
        if part.rearranges:
            counts[part.result] = count(part.operands[0])
        elif part.has(Trait.COMPARES) and inexact.is_float(part.operands[0]):
            first, second = map(count, part.operands)
            if first != second and 0 not in (first, second):
                return True
    return False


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
