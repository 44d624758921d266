"""Whole programs in plain JAX, with `fuse` in place of `jit`. `make programs` runs this package.

`PROGRAMS[name]()` is a `Program`, and `PROGRAMS[name](piece=ops.fuse)` is the same one fused by
hand: `piece` decorates the parts that a careful user would fuse. Building one makes no array.
"""

from benchmarks.programs import loops, models, norms, solvers, stencils, training

PROGRAMS = {
    name: builder
    for family in (models, training, norms, solvers, stencils, loops)
    for name, builder in family.PROGRAMS.items()
}
