"""Chains whose row is not the last axis, and arrays that stand on two axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, bfloat16
from benchmarks.reference.pieces import assert_near, in_float64, with_gradients
from tests.support.fusing import whole_numbers
from tests.support.programs import Program, generated_kernels, temporaries
from tests.support.strided import STRIDED, group_norm, normalised

pytestmark = pytest.mark.usefixtures("native")
f32 = np.float32
natively = functools.partial(ops.fuse, implementation="native")


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [f32, np.int32, bfloat16])
@pytest.mark.parametrize("shape", [(3, 5, 2, 7), (2, 70, 4, 33), (1, 2100, 2, 40)], ids=str)
@pytest.mark.parametrize("name", STRIDED)
def test_strided_rows_give_numpys_results(rng, name, shape, dtype):
    x = whole_numbers(rng, *shape).astype(dtype)
    function = functools.partial(STRIDED[name], jnp)
    assert_same(natively(function)(x), jax.jit(function)(x))


NORMS = {
    "softmax": lambda x, gain: jax.nn.softmax(x * gain, 1),
    "logsumexp": lambda x, gain: jax.nn.logsumexp(x * gain, 0),
    "batch norm": lambda x, gain: jax.nn.silu(normalised(x, (0, 1, 2)) * gain),
    "instance norm": lambda x, gain: normalised(x, (1, 2)) * gain,
    "group norm": lambda x, gain: jax.nn.silu(group_norm(x, 8) * gain),
    "channels first": lambda x, gain: normalised(x, 1) * gain[:, None, None],
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if "group" in name else pytest.mark.sampled) for name in NORMS],
)
def test_one_kernel_each_way_and_no_copy(rng, name):
    arrays = [rng.standard_normal(shape, f32) for shape in [(4, 32, 48, 32), 32]]
    forward = ops.fuse(NORMS[name]).lower(*arrays).compile()
    assert generated_kernels(forward) == 1 and temporaries(forward) < arrays[0].nbytes / 20
    arrays.append(rng.standard_normal(forward(*arrays).shape, f32))
    both = jax.jit(with_gradients(ops.fuse(NORMS[name]), 2)).lower(*arrays).compile()
    assert generated_kernels(both) == 2 and " transpose(" not in both.as_text()
    assert_near(both(*arrays), in_float64(with_gradients(NORMS[name], 2), *arrays))


def test_a_long_strided_sum_is_accurate():
    x = np.full((2**20, 4), 0.1, f32)
    mean = natively(lambda x: x / x.sum(0))(x)
    np.testing.assert_allclose(mean[0], 2.0**-20, 1e-6)


def test_a_strided_maximum_keeps_nan_and_a_product_its_range():
    x = np.tile(f32([[1e30], [1e30], [1e-30], [1e-30]]), (20, 40))
    x[33, 5] = np.nan
    top, product = natively(lambda x: (x - ops.reduce_max(x, 0), x * 0 + x.prod(0)))(x)
    assert np.isnan(top).sum() == np.isnan(top[:, 5]).sum() == len(x)
    np.testing.assert_allclose(product[0, :5], 1, 1e-5)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["group norm", "batch norm"])
def test_a_sharded_batch_is_not_gathered(rng, name, kind):
    x, gain = rng.standard_normal((8, 32, 32, 32), f32), rng.standard_normal(32, f32)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (getattr(jax.sharding.AxisType, kind),))):
        program = Program.run(ops.fuse(NORMS[name]), jax.device_put(x, jax.P("a")), gain)
    assert program.only_all_reduces(32) if name == "batch norm" else not program.collectives
    assert max(program.kernel_inputs) == x.size // 4
    assert_near(program.result, in_float64(NORMS[name], x, gain))


def causal(xp, x, i):
    return xp.where(i[:, None] >= i, x, -99).max(-1)


TWO_AXES = {
    "a mask of positions": lambda xp, x, t: causal(xp, x, xp.arange(len(t))),
    "a mask of an argument": lambda xp, x, t: causal(xp, x, t),
    "a window": lambda xp, x, t: xp.where(abs((i := xp.arange(len(t)) + 3)[:, None] - i) < 4, x, 0),
    "differences": lambda xp, x, t: ((t[:, None] - t) ** 2).sum(1) + t,
    "of a computed array": lambda xp, x, t: (x * ((u := 2 * t + 1)[:, None] * u)).sum(-1) * u,
    "whole broadcasts": lambda xp, x, t: x + xp.subtract(*xp.meshgrid(t, t)),
    "indices from NumPy": lambda xp, x, t: (x[0] * 2)[np.arange(len(t)), abs(t).astype(np.int32)],
}


@pytest.mark.parametrize("name", TWO_AXES)
def test_one_array_on_two_axes(rng, name):
    x, t = whole_numbers(rng, 3, 40, 40), whole_numbers(rng, 40)
    program = natively(functools.partial(TWO_AXES[name], jnp)).lower(x, t).compile()
    assert generated_kernels(program) == 1
    assert_same(program(x, t), TWO_AXES[name](np, x, t))


def test_indices_from_numpy_that_do_not_count(rng):
    x, labels = whole_numbers(rng, 64, 128), rng.integers(128, size=64, dtype=np.int32)
    for rows in (np.arange(64)[::-1], np.arange(64) - 1, np.arange(64) - 64):
        picked = ops.fuse(lambda x, labels, rows=rows: jnp.exp2(x)[rows, labels] + 1)(x, labels)
        assert_near(picked, np.exp2(x)[rows, labels] + 1)
