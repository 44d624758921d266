"""Reading the work between wide matmuls as score programs.

The survey of `pairs/` finds the roots. But computing each from the points would repeat the matmul,
so a kernel keeps the scores of a block of rows in *tables*, and makes a round for each level of
reductions. `softmax(q @ k.T) @ v` has three: a matmul and the maximum, `exp` and the sum, and a
division and a matmul. Each side is tried as the columns, and the kernel that takes most roots wins.
"""
