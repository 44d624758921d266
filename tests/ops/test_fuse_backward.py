"""The backward pass of a fused function: its kernels, what it saves, and its gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, bfloat16
from benchmarks.reference.pieces import PIECES, assert_near, in_float64, rms_norm
from tests.support.fusing import as_one_job, whole_numbers
from tests.support.programs import generated_kernels

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32
HEADLINE = {
    **dict.fromkeys(("rms_norm", "layer_norm", "swiglu", "rope"), (8192, 4096)),
    "cross_entropy": (1024, 32000),
}


def compiled(function, *arrays):
    return jax.jit(function).lower(*arrays).compile()


@pytest.mark.parametrize(
    ("shape", "dtype"), [((70, 200), f32), ((5, 9000), bfloat16)], ids=["short", "long"]
)
@pytest.mark.parametrize("name", PIECES)
@pytest.mark.sampled
def test_one_kernel_each_way_gives_the_gradients(rng, name, shape, dtype):
    piece = PIECES[name]
    arrays = piece.sample(rng, *shape, dtype)
    fuse = functools.partial(ops.fuse, implementation="native")
    both = compiled(piece.both_ways(fuse), *arrays)
    assert generated_kernels(both) == 2
    assert_near(both(*arrays), piece.reference(*arrays))


@pytest.mark.parametrize("name", HEADLINE)
def test_temporaries_stay_under_a_twentieth_of_the_input(name):
    x, *_ = specs = PIECES[name].specs(*HEADLINE[name])
    both = compiled(PIECES[name].both_ways(ops.fuse), *specs)
    assert generated_kernels(both) == 2
    assert both.memory_analysis().temp_size_in_bytes < x.size * x.dtype.itemsize / 20


@pytest.mark.parametrize("name", PIECES)
def test_only_inputs_and_numbers_for_each_row_are_saved(rng, name):
    piece, rows = PIECES[name], 6
    *arrays, _ = map(jnp.asarray, piece.sample(rng, rows, 256))
    fused, others = ops.fuse(piece.function), arrays[piece.trained :]
    _, back = jax.vjp(lambda *trained: fused(*trained, *others), *arrays[: piece.trained])
    large = [(x.shape, x.dtype) for x in jax.tree.leaves(back) if x.size > rows]
    assert all(large.count(x) <= [(a.shape, a.dtype) for a in arrays].count(x) for x in large)


@pytest.mark.parametrize("named", ["native", "xla"])
def test_a_named_implementation_holds_backward(named):
    """By default XLA would run the forward pass, for its short rows, and a kernel the other."""
    fused = ops.fuse(lambda x, gain: jnp.tanh(x * gain), implementation=named)
    gradient = jax.value_and_grad(lambda *xs: fused(*xs).sum(), (0, 1))
    both = compiled(gradient, np.ones((5000, 3), f32), np.ones(3, f32))
    assert generated_kernels(both) == (2 if named == "native" else 0)


@as_one_job
def test_gradients_for_each_example_and_of_a_batch(rng, implementation):
    x, gain = rng.standard_normal((3, 40, 64), f32), rng.standard_normal(64, f32)

    def gradients(norm, x, gain):
        each = jax.vmap(jax.grad(lambda gain, x: (norm(x, gain) * x).sum()), (None, 0))
        total = jax.grad(lambda gain: (jax.vmap(norm, (0, None))(x, gain) * x).sum())
        return each(gain, x), total(gain)

    fused = functools.partial(gradients, ops.fuse(rms_norm, implementation=implementation))
    program = compiled(fused, x, gain)
    assert generated_kernels(program) >= 3
    assert_near(program(x, gain), in_float64(functools.partial(gradients, rms_norm), x, gain))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["layer_norm", "cross_entropy", "rope"])
def test_tangents_and_second_derivatives(rng, name):
    piece = PIECES[name]
    arrays = piece.sample(rng, 9, 64, f32)

    def twice(wrap, x, *others):
        def both(x):
            return piece.both_ways(wrap)(x, *others)

        _, tangents = jax.jvp(both, (x,), (jnp.cos(x),))
        return tangents, jax.grad(lambda x: (both(x)[1] ** 2).sum())(x)

    exact = in_float64(functools.partial(twice, lambda function: function), *arrays)
    assert_near(jax.jit(functools.partial(twice, ops.fuse))(*arrays), exact)


def test_a_custom_backward_rule_becomes_the_kernel(rng):
    @jax.custom_vjp
    def scaled(x, gain):
        return x * gain

    scaled.defvjp(
        lambda x, gain: (x * gain, (x, gain)),
        lambda saved, g: (jnp.clip(g * saved[1], -5, 5), (g * saved[0]).max(0)),
    )
    fused = ops.fuse(lambda x, gain: scaled(x + 1, gain) * 2, implementation="native")
    x, gain, g = whole_numbers(rng, 40, 24), whole_numbers(rng, 24), whole_numbers(rng, 40, 24)
    back = compiled(lambda x, gain, g: jax.vjp(fused, x, gain)[1](g), x, gain, g)
    assert generated_kernels(back) == 1
    assert_same(back(x, gain, g), (np.clip(2 * g * gain, -5, 5), (2 * g * (x + 1)).max(0)))


def test_a_checkpoint_around_it_saves_only_the_inputs(rng, kernels_at_any_cost):
    piece = PIECES["rms_norm"]
    arrays = piece.sample(rng, 40, 64, f32)
    checkpointed = jax.checkpoint(ops.fuse(piece.function))
    _, back = jax.vjp(checkpointed, *arrays[:2])
    assert {x.shape for x in jax.tree.leaves(back)} == {(40, 64), (64,)}
    assert generated_kernels(compiled(back, arrays[2])) == 2
    assert_near(back(arrays[2]), piece.reference(*arrays)[1:])


def test_a_plan_names_the_backward_kernel():
    piece = PIECES["rms_norm"]
    text = str(ops.plan(piece.both_ways(ops.fuse), *piece.specs(64, 256)))
    assert "native, one generated kernel (backward)" in text


def test_an_exported_gradient(rng):
    piece = PIECES["layer_norm"]
    arrays = piece.sample(rng, 40, 64, f32)
    blob = jax.export.export(jax.jit(ops.fuse(piece.function)))(*arrays[:-1]).serialize(1)
    loaded = jax.export.deserialize(blob)
    assert_near(piece.both_ways(lambda _: loaded.call)(*arrays), piece.reference(*arrays))


@pytest.mark.skipif(not hasattr(jax.lax, "fmuladd"), reason="JAX has no such primitives yet")
def test_the_primitives_that_newer_derivatives_are_written_in(rng):
    def function(x, y):
        return jax.lax.polynomial(x, [1.0, y, 2.0]), jax.lax.fmuladd(x, y, x + 1)

    x, y = whole_numbers(rng, 2, 5, 40)
    results = ops.fuse(function, implementation="native")(x, y)
    assert_same(results, (1 + x * y + 2 * x * x, x * y + x + 1))
