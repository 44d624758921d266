"""The GPU kernel for max, min and absmax.

A row of 512 loads or more takes a block, and a shorter one a warp or part of one. For columns,
neighbouring threads take neighbouring columns, and the rest share the reduced axis. A long row that
starts off a 16-byte boundary is read in aligned 128-bit loads, and its two ends separately. Float
maxima use the instructions that keep NaN.
"""
