"""C++ SIMD kernels, called through `jax.ffi`.

`rows/`, `pairs/`, `scores/` and `matmul/` generate kernels with `llvm/`. The C++ in `src/` runs
those, and has the hand-written reductions. They are written once over the compiler's vector
extensions, and compiled once for each instruction set. The work is shared over XLA's thread pool.
Large results ask for huge pages, as their page faults would otherwise take longer than the kernel.
"""
