"""The interpreter catches what the other tests rely on it to catch."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import jax_ops as ops
from tests.support.interpreter import interpreted

pytestmark = pytest.mark.skipif(jax.default_backend() == "gpu", reason="a GPU runs the kernels")
X = np.arange(512, dtype=np.float32).reshape(2, 256)


def run_with_a_copy_first(monkeypatch, read, write):
    """A maximum whose first kernel has block i copy 256 elements from `read(i)` to `write(i)`."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jax_ops._kernels.pallas.reduce import kernel as reduce

    def body(x_ref, out_ref):
        block = lax.axis_index("block")
        tile = x_ref.at[pl.ds(read(block), 256)]
        layout = plgpu.Layout.WG_STRIDED((256,), vec_size=2)
        out_ref[pl.ds(write(block), 256)] = plgpu.load(tile, layout=layout, optimized=False)

    flat = jax.ShapeDtypeStruct((X.size,), X.dtype)
    copy = plgpu.kernel(body, out_type=flat, grid=(2,), grid_names=("block",))
    launch = reduce.launch
    with monkeypatch.context() as patch, interpreted():
        patch.setattr(
            reduce, "launch", lambda x, kind: launch(copy(x.ravel()).reshape(x.shape), kind)
        )
        return ops.reduce_max(X, 1, implementation="pallas")


@pytest.mark.parametrize(
    ("read", "write", "message"),
    [
        (lambda i: 256 * i, lambda i: 255 * i, r"(?i)\brace\b"),
        (lambda i: 257 * i, lambda i: 256 * i, "(?i)out.of.bounds"),
        (lambda i: 256 * i, lambda i: 257 * i, "(?i)out.of.bounds"),
    ],
    ids=["race", "read", "write"],
)
def test_a_fault_of_one_element_is_caught_and_the_next_run_works(monkeypatch, read, write, message):
    with pytest.raises(Exception, match=message):
        run_with_a_copy_first(monkeypatch, read, write)
    result = run_with_a_copy_first(monkeypatch, lambda i: 256 * i, lambda i: 256 * i)
    np.testing.assert_array_equal(result, [255, 511])
