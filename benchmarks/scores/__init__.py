"""Attention, large losses and searches, whose scores come from a matmul. `make scores` runs this."""
