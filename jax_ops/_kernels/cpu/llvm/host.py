"""Whether kernels can be generated here, and for which processor."""

from jax_ops._kernels.cpu import library
from jax_ops._kernels.cpu.llvm import targets
from jax_ops._kernels.dispatch.job import Place


def problem() -> str | None:
    """Why no kernel can be generated here, or None."""
    return library.problem() or targets.problem()


def target() -> targets.Target:
    """What the next kernel is made for."""
    return targets.TARGETS[targets.architecture(), library.instruction_set()]


def obstacle(place: Place) -> str | None:
    """Why no generated kernel can run in this place, or None."""
    return "an exported function holds no machine code" if place.exported else problem()
