"""Analyses and rewrites of steps, with no back end's details.

For a row kernel, `elementary.py` spells out our operators, `simplify.py` drops the guards that only
XLA needs, `shapes.py` merges axes, and `sweeps.py` orders the steps.

The times in `costs.py`, in `ir/primitives.py` and in the models of XLA and of the row kernel were
measured on one core of an AMD Zen 4, with jax 0.10.2 and 0.12.2.
"""
