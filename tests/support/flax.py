"""Flax imports private names of JAX, so it can lag behind a release."""

import jax
import pytest


def require_flax():
    """Skip the caller on the newest jax, if Flax does not import. 0.12.12 needs jax 0.12.1."""
    if jax.__version_info__ >= (0, 12, 2):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
