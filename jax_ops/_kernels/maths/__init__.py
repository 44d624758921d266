"""Functions that are written once for every back end."""
