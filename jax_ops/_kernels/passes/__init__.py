"""Analyses and rewrites of steps, with no back end's details."""
