"""The operators that have kernels: each a definition and a table of its kernels."""
