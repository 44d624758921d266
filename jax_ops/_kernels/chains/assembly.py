"""Putting pieces together: the user's own steps in their order, with the kernels among them."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_ops._kernels.chains.buffers import Boundary, Buffers
from jax_ops._kernels.chains.fusions import bytes_of
from jax_ops._kernels.chains.kernel import Kernel
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.frontend.frame import Obstacle
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, live_steps, making_in_order

# Kernels may raise the estimate of the temporaries by this factor, and by so much of the largest
# array, which leaves room for a number for each long row.
_GROWTH, _SLACK = 1.05, 1 / 200
_NEGLIGIBLE_BYTES = 32 * 1024


class Piece(NamedTuple):
    """A region, with a `kernel` that saves so much time, or else the `obstacles` to one."""

    region: Region
    kernel: Kernel | None = None
    gain: float = 0.0
    obstacles: Sequence[Obstacle] = ()


def _joined(code: Code, pieces: Sequence[Piece]) -> tuple[Code, dict[Step, Piece]]:
    """The new code, and the steps in it that call kernels."""
    in_xla = {step for piece in pieces if not piece.kernel for step in piece.region.steps}
    makers = {x: step for step in in_xla for x in step.results}
    calls = {}
    for piece in pieces:
        if piece.kernel:
            own, call = piece.kernel.makers(piece.region.inputs, piece.region.outputs)
            calls[call] = piece
            for x, step in own.items():
                makers.setdefault(x, step)

    wanted = [*(step.results[0] for step in code.steps if step in in_xla), *code.outputs]
    steps = live_steps(making_in_order(makers, wanted), code.outputs)
    return Code(steps, code.outputs), {step: calls[step] for step in steps if step in calls}


def _buffers(
    code: Code, pieces: Sequence[Piece], boundary: Boundary
) -> tuple[Code, dict[Step, Piece], Buffers]:
    joined, calls = _joined(code, pieces)
    kernels = {call: piece.kernel for call, piece in calls.items() if piece.kernel}
    return joined, calls, Buffers(joined, kernels, boundary)


def assemble(code: Code, pieces: Sequence[Piece], boundary: Boundary) -> Code:
    """The code of the pieces, in which kernels overwrite what they are the last to need."""
    joined, _, buffers = _buffers(code, pieces, boundary)
    return Code(list(map(buffers.with_reuse, joined.steps)), joined.outputs)


def too_large(code: Code, pieces: Sequence[Piece], boundary: Boundary) -> list[Piece]:
    """The kernels to blame if the pieces would need more temporaries than the code as written."""
    plain = Buffers(code, {}, boundary)
    largest = max(
        bytes_of(x) for f in plain.fusions.roots.values() for x in (*f.reads, *f.root.results)
    )
    limit = _GROWTH * max(*plain.temporaries(plain.lifetimes()), 0)
    limit += max(_SLACK * largest, _NEGLIGIBLE_BYTES)
    _, calls, buffers = _buffers(code, pieces, boundary)
    lifetimes = buffers.lifetimes()
    over = [i for i, size in enumerate(buffers.temporaries(lifetimes)) if size > limit]
    if not over:
        return []
    fusions = buffers.fusions

    def blame(call: Step) -> tuple[bool, int]:
        """Whether it stores what XLA would not, and the bytes that it holds at a bad time."""
        region = calls[call].region
        edge = [*region.inputs, *region.outputs]
        extra = {
            fusions.owner(x) for x in edge if not plain.fusions.is_stored(plain.fusions.owner(x))
        }
        own = (x for x in buffers.beside(call) if x in lifetimes)
        held = [x for x in own if any(position in lifetimes[x] for position in over)]
        new = sum(bytes_of(x) for x in held if x in extra)
        return (True, new) if new > _SLACK * largest else (False, sum(map(bytes_of, held)))

    scores = {call: blame(call) for call in calls}
    is_new, most = max(scores.values())
    return [
        calls[c] for c, (new, size) in scores.items() if most and new == is_new and 2 * size > most
    ]
