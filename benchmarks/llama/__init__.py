"""A Llama-style model on `jax_ops`, and its quality and speed in each format."""
