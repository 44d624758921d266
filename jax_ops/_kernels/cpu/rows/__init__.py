"""The generated CPU kernel of a row program.

Each sweep is a loop over vectors, inside a loop over rows that the threads share. The first reads
the row from memory, the later ones find it in the cache, and all prefetch the next row. A value
that two sweeps need is kept, or made again if the row is too long. Short rows go in blocks, and
what is done once for each row is then done for a vector of rows. A stencil gets a second loop body,
with no tests of the edges, for the columns that `passes/interior.py` finds.
"""
