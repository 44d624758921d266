"""Attention, large losses and searches, whose scores come from a matmul. See `make scores`."""
