"""`fuse` between the user's jaxpr and the jobs: finding chains, and transforming them.

`call.py` is the primitive. `derivative.py` takes JAX's own split into a forward and a linear part,
and `residuals.py` moves to the second whatever is cheaper to repeat than to save. When the call is
lowered, `compiler.py` makes each body of a loop or a branch a call of its own, and then uses:

- `scores.py`, then `crossings.py` and `pairs.py`, for the kernels that store no matrix.
- `partition.py`, `cuts.py` and `pieces.py` to cut regions, and cut again any that would lose.
- `kernel.py` and `verdicts.py` to hold a region's best reading against the model of XLA in
  `fusions.py` and `xla_time.py`.
- `blocking.py` for large values. Each loop's body is compiled apart, so blocks nest.
- `buffers.py` and `allowance.py` to bound memory and compile time, and `assembly.py` to finish.

JAX tells a lowering rule nothing of the program around it. So `site.py` reads donation from the
arguments of the MLIR function, and `call.py` wraps JAX's lowering of `while`, through which scans
pass too. A body that calls a fused function is then compiled whole, with the user's other steps
as XLA's.
"""
