"""Which kernel a job gets, on both sides of each threshold."""

import functools

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.gpu.offline import spec
from jax_ops._kernels import compat
from jax_ops._kernels.cpu import library
from jax_ops._kernels.dispatch import routing
from tests.support.programs import generated_kernels

pytestmark = pytest.mark.usefixtures("native")
f32 = np.float32


def routes(function, *shapes, platform="cpu", steering=None):
    traced = jax.jit(lambda *xs: function(*xs)).trace(*(spec(shape, f32) for shape in shapes))
    with routing.watch(steering) as found:
        traced.lower(lowering_platforms=(platform,))
    return found


@pytest.mark.skipif(not compat.HAS_MOSAIC_GPU, reason="needs jax 0.11.2")
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((127, 2**16), "pallas"), ((128, 2**17), "pallas"), ((127, 2**17), "pallas reduction")],
)
def test_a_gpu_splits_a_few_long_rows(shape, kernel):
    function = functools.partial(ops.dynamic_quantize, implementation="pallas")
    (route,) = routes(function, shape, platform="cuda")
    assert route.ran.removesuffix(", then xla") == kernel


def test_the_default_passes_over_a_kernel_that_refuses(monkeypatch):
    monkeypatch.setattr(library, "problem", lambda: "it is missing")
    function = jax.jit(lambda x: (ops.reduce_max(x), ops.fuse(lambda x: x * x)(x)))
    compiled = function.lower(spec((3, 77), f32)).compile()
    assert not generated_kernels(compiled)
    assert "jax_ops_reduce" not in compiled.as_text()


def test_only_back_ends_that_can_serve_are_eligible():
    assert routes(ops.reduce_max, (8,))[0].eligible == ("xla", "native")


def test_tuning_is_offered_a_chain_that_would_get_no_kernel():
    narrow = ops.fuse(ops.add), (6400, 3), (3,)
    assert routes(*narrow) == []
    (route,) = routes(*narrow, steering=lambda _: "native")
    assert (route.ran, route.obstacles) == ("native, one generated kernel", None)


def test_equal_calls_are_one_route():
    def twice(x):
        """JAX lowers the two apart, because the second array is weakly typed."""
        return ops.reduce_max(x, -1), ops.reduce_max(jax.numpy.full(x.shape, 1.0), -1)

    assert len(routes(twice, (4, 8))) == 1
