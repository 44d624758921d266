"""The CPU kernel of a score program.

The lanes of a vector are rows, so one register block serves all three kinds of matmul: it
broadcasts the elements of one operand, which may lie in any order, against vectors of the other.

Each thread has its own blocks or, where tables and partial results would be too large, segments of
one block's columns. A block that skips masked columns checks the proof of `passes/masks.py` before
its last round, and if that fails starts again with all its columns.
"""
