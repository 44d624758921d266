"""Making values that are too large to store in loops over blocks of their rows.

`links.py` has the axes along which each primitive can be cut. `survey.py` and `choice.py` find the
values that need not be stored, `schedule.py` shares their roots among loops, and `loops.py` writes
those.
"""
