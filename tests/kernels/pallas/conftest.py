import pytest

from jax_ops._kernels import compat


@pytest.fixture(autouse=True, scope="module")
def needs_mosaic_gpu():
    if not compat.HAS_MOSAIC_GPU:
        pytest.skip("the GPU kernels need jax 0.11.2 or newer")
