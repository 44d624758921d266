"""The GPU kernel for row programs."""
