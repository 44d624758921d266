"""Reading a jaxpr as a row program.

`reading.py` leads. `decompose.py` says the steps with fewer kinds, `axes.py` and `frame.py` find
the row and the axes that run together, and `storage.py` and `builder.py` place each array on those.
In an RMS norm of [4, 2048, 4096], the reduction shows that the last axis is the row. The other two
always run together, so they become 8192 rows, and the broadcasts and reshapes are dropped.

If XLA would repeat an inexact value of the kernel, the chain is read again: first after
`narrowing.py`, and then with that value as an input.
"""
