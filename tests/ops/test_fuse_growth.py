"""What `fuse` decides so that tracing and compiling grow no faster than under `jax.jit`."""

import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.long_chains import shifted_slices, tanh_steps
from benchmarks.reference.pieces import assert_near, in_float64
from jax_ops._kernels.cpu.rows import call
from jax_ops._kernels.dispatch import routing
from tests.support.programs import generated_kernels

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32
# Each takes an array with a long axis, and as many labels.
ALONG_ONE_AXIS = {
    "flip": lambda x, labels: jnp.flip(x) * 2 + 1,
    "roll": lambda x, labels: jnp.roll(x, 3, 0) * 2 + 1,
    "stride": lambda x, labels: x[1::3] * 2 + 1,
    "pad": lambda x, labels: jnp.pad(x * 2, [(len(x), 3), (0, 0)]) + 1,
    "repeat": lambda x, labels: jnp.repeat(x, 2, 0) * 2 + 1,
    "pick": lambda x, labels: (x * 2)[jnp.arange(len(x)), labels] + 1,
    "assign": lambda x, labels: (x * 2).at[jnp.arange(len(x)), labels].set(0) + 1,
}


@pytest.mark.parametrize("name", ALONG_ONE_AXIS)
def test_lowering_does_not_depend_on_the_size(name):
    """Anything for each element, in Python or on the device, would take gigabytes."""
    specs = jax.ShapeDtypeStruct((2**29, 8), f32), jax.ShapeDtypeStruct((2**29,), np.int32)
    tracemalloc.start()
    try:
        ops.fuse(ALONG_ONE_AXIS[name]).lower(*specs)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def kernel_steps(function, *specs):
    """The length of each distinct kernel in the program."""
    with routing.watch() as routes:
        jax.jit(function).lower(*specs)
    programs = {route.job.program for route in routes if route.backend == "native"}
    return [len(program.steps) for program in programs]


@pytest.mark.parametrize("make", [tanh_steps, shifted_slices])
def test_a_chain_that_is_too_long_is_left_to_xla(make):
    specs = jax.ShapeDtypeStruct((64, 1024), f32), jax.ShapeDtypeStruct((1024,), f32)
    assert len(kernel_steps(ops.fuse(make(8)), *specs)) == 1
    assert kernel_steps(ops.fuse(make(300)), *specs) == []


def test_a_plan_says_that_a_chain_was_too_long():
    plan = ops.plan(ops.fuse(tanh_steps(125)), np.ones((64, 64), f32), np.ones(64, f32))
    assert "would take too long to compile" in str(plan)


@pytest.mark.thorough
def test_a_named_implementation_takes_any_length():
    specs = jax.ShapeDtypeStruct((64, 64), f32), jax.ShapeDtypeStruct((64,), f32)
    assert kernel_steps(ops.fuse(tanh_steps(125), implementation="native"), *specs)[0] >= 250


@pytest.mark.thorough
def test_a_long_chain_is_cut_at_its_reductions_into_kernels_that_it_reuses(rng):
    def layers(x):
        for _ in range(50):
            x = jnp.tanh(x - x.max(-1, keepdims=True)) * 0.5 + x * 0.5
        return x

    x, fused = rng.standard_normal((128, 512), f32), ops.fuse(layers)
    assert 0 < sum(kernel_steps(fused, x)) < 30
    assert_near(fused(x), in_float64(layers, x))


def test_leaves_of_one_shape_share_a_kernel(rng, monkeypatch):
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))

    def step(weights, gradients, state):
        updates, state = optimiser.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    built, build = [], call.build
    monkeypatch.setattr(call, "build", lambda *args: built.append(args) or build(*args))
    trees = [[rng.standard_normal((128, 256), f32) for _ in range(30)] for _ in range(2)]
    trees.append(optimiser.init(trees[0]))
    program = jax.jit(ops.fuse(step)).lower(*trees).compile()
    assert generated_kernels(program) >= 30 > 3 >= len(built)
    assert_near(program(*trees), in_float64(step, *trees))


@pytest.mark.parametrize("growth", [0, 8], ids=["one width", "many widths"])
def test_every_layer_of_a_model_gets_a_kernel(growth):
    """`relu` has a custom derivative, which makes each call of it a new one."""

    def model(x, weights):
        for w in weights:
            x = jax.nn.relu(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True))) @ w
        return x

    widths = [128 + growth * i for i in range(21)]
    x, *weights = (jax.ShapeDtypeStruct(s, f32) for s in itertools.pairwise([1024, *widths]))
    with routing.watch() as routes:
        text = jax.jit(ops.fuse(model)).lower(x, weights).as_text()
    assert len({route.work for route in routes}) == (20 if growth else 1)
    assert "stablehlo.rsqrt" not in text


def test_llvm_ends_on_odd_rows_of_interleaved_bytes(rng, kernels_at_any_cost):
    def function(xp, a, b, c):
        halves = xp.concatenate([a[:, :17] + 1, a[:, 17:] - b.max(1, keepdims=True)], 1)
        columns = xp.stack([b[:, 1::2] + 1, c[:, ::2] - b[:, 1::2]], 2).reshape(a.shape)
        ranked = b + ((first := b[0] + 1)[:, None] > first)
        rows = xp.stack([ranked[1::2] + 1, b[::2] - ranked[1::2]], 1).reshape(a.shape)
        total = xp.roll(halves, 17, 1) + columns
        return rows, total, halves, total.min(1)

    arrays = list(rng.integers(-9, 10, (3, 34, 34), np.int8))
    assert_same(ops.fuse(lambda *xs: function(jnp, *xs))(*arrays), function(np, *arrays))
