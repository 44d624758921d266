"""The commands of `python -m jax_ops`. Each module has a `main` that gives the exit status."""
