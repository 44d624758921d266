"""Whole programs in plain JAX, with `fuse` in place of `jit`. `make programs` runs this package.

`PROGRAMS[name]()` is a `Program`, and `PROGRAMS[name](piece=ops.fuse)` is the same one fused by
hand: `piece` decorates the parts that a careful user would fuse. Building one makes no array.
"""

from benchmarks.programs import loops, models, norms, solvers, stencils, training

FAMILIES = {
    "Models": models.PROGRAMS,
    "Training steps": training.PROGRAMS,
    "Norms and softmaxes": norms.PROGRAMS,
    "Solvers": solvers.PROGRAMS,
    "Stencils": stencils.PROGRAMS,
    "Small loops": loops.PROGRAMS,
}
PROGRAMS = {name: builder for family in FAMILIES.values() for name, builder in family.items()}
