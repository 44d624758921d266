"""The generated CPU kernel of `quantized_matmul`.

It is written for one shape and format, in the terms of `tiling.py`. Scales may vary along either
axis, so the gradient for `x` is the same kernel in the other layout of the weights. With more than
a few rows, a tile is decoded once for all of them. Without a dot instruction, 8-bit codes widen to
16 bits, as pairs of their products would saturate.
"""
