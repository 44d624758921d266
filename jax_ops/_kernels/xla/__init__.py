"""The definition of every operator, as plain `jax.numpy`."""
