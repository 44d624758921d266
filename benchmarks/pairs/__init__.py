"""Reductions over all pairs of points, beside other libraries. `make pairs` runs this package."""
