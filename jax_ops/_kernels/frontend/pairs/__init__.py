"""Reading reductions over all pairs as pair programs.

`((x[:, None] - y) ** 2).sum(-1).min(1)` reduces two axes, and its gradient a third, so it has no
one row. Each root is instead computed from the points, by a kernel that reduces one axis. The
gradient for `y` is then a kernel that sweeps `x`. That repeats the formula, but needs no partial
sums for each chunk of rows, which would be quadratic again.

`survey.py` and `clouds.py` find the roots, `reader.py` reads their formulas, and `assembly.py`
makes one program of those that share a sweep.
"""
