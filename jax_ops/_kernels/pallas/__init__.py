"""Mosaic GPU kernels.

A block is 128 threads. The grid has one axis, so a vmap adds rows and never meets CUDA's limit of
65,535 on the others. `rows/` serves `fuse`, reductions over all pairs, and `dynamic_quantize` and
`reduce_argmax` over the last axis. `reduce/` serves the other reductions. It also finds the
extremes, for XLA to finish, for those two over other axes and for an argmax of a few long rows.
"""
