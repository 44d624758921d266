"""Where a function is lowered, as far as that bears on its kernels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jax_ops._kernels import compat
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.dispatch import devices, routing
from jax_ops._kernels.dispatch.job import PLATFORMS, untimed

# The whole "program", the body of a "loop" or of other control flow, or a "part" of either, whose
# neighbours XLA might merge with it.
Scope = Literal["program", "loop", "body", "part"]
_DONATED = "tf.aliasing_output", "jax.buffer_donor"


@dataclass(frozen=True)
class Site:
    """`homes` pairs the number of an output with that of the input whose buffer it must end up in.

    So many of the first inputs are `invariant` in a loop. While a plan is `tuned`, it times every
    kernel that it is offered.
    """

    platform: str
    is_exported: bool
    is_sharded: bool
    tuned: bool
    scope: Scope = "part"
    homes: tuple[tuple[int, int], ...] = ()
    invariant: int = 0

    @property
    def memory(self) -> int:
        """That of a device. An export may run on any."""
        return devices.ASSUMED_MEMORY if self.is_exported else devices.memory(self.platform)

    def why_no_kernels(self) -> str | None:
        """Why `implementation=None` leaves all of a function to XLA here."""
        if self.is_exported:
            return "an exported function is portable StableHLO"
        if self.platform == PLATFORMS["native"]:
            return host.problem()
        if routing.unavailable("pallas", self.platform):
            return "no kernel serves this platform"
        return None if self.tuned else untimed()


def of_module(ctx: Any, scope: Scope, **fields: Any) -> Site:
    """A site in the module that a lowering rule is writing."""
    module = ctx.module_context
    axes = module.axis_context
    is_sharded = axes.mesh.size > 1 if hasattr(axes, "mesh") else axes.num_devices > 1
    is_manual = hasattr(axes, "mesh") and set(axes.manual_axes) == set(axes.mesh.axis_names)
    return Site(
        " or ".join(ctx.platforms or module.platforms),
        module.lowering_parameters.for_export,
        is_sharded and not is_manual,
        routing.is_steered(),
        scope,
        **fields,
    )


def of_call(ctx: Any, operands: Sequence[Any]) -> Site:
    """The site of a call on these MLIR values. JAX tells a rule nothing of the program around it,
    but what is donated is written on the arguments of its function.
    """
    arguments = list(map(compat.argument_of_program, operands))
    results = compat.program_results()
    is_whole = None not in arguments and results is not None and len(results) == len(ctx.avals_out)
    # JAX gives each output the first donated buffer of its type that is left.
    spare = defaultdict(list)
    for number, (own, aval) in enumerate(zip(arguments, ctx.avals_in, strict=True)):
        if own and any(name in own for name in _DONATED):
            spare[aval.shape, aval.dtype].append((int(own.get(_DONATED[0], number)), number))
    queues = {key: iter(sorted(found)) for key, found in spare.items()}
    found = (next(queues.get((x.shape, x.dtype), iter(())), None) for x in ctx.avals_out)
    homes = tuple((output, home[1]) for output, home in enumerate(found) if home)
    return of_module(ctx, "program" if is_whole else "part", homes=homes)
