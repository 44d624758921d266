"""C++ SIMD kernels, called through `jax.ffi`."""
