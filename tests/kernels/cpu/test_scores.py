"""Score kernels for each instruction set, outside JAX and between unreadable pages."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.reference.arrays import assert_same
from jax_ops._kernels.cpu.llvm import host, targets
from jax_ops._kernels.cpu.scores import call
from jax_ops._kernels.dispatch.job import Place
from jax_ops._kernels.xla.pairs import replay
from tests.support import guarded, pairs, scores

pytestmark = pytest.mark.usefixtures("kernels_at_any_cost")
# What small problems would not get by themselves.
LAYOUTS = {
    "whole": {"whole": True, "chunks": 1, "segments": 0},
    "in chunks": {"whole": True, "chunks": 2, "segments": 0},
    "tile by tile": {"whole": False, "chunks": 2, "block": 64, "segments": 0},
    "in segments": {"whole": False, "chunks": 1, "block": 64, "segments": 2},
}
NAMES = "softmax", "loss", "both extremes", "with its weights", "narrow values"


def drawn(rng, shape, dtype):
    """Integers count along an axis, as positions do. A vector of floats may be a divisor."""
    if jnp.issubdtype(dtype, jnp.floating):
        is_vector = sum(length > 1 for length in shape) < 2
        return (rng.uniform(0.5, 1.5, shape) if is_vector else rng.normal(0, 0.5, shape)).astype(
            dtype
        )
    if dtype == np.bool_:
        return rng.random(shape) < 0.7
    return (np.arange(np.prod(shape)) % max(shape)).reshape(shape).astype(dtype)


def results_of(layout, operands, target):
    program, dtypes = layout.program, [x.dtype for x in operands]
    arrays = call.in_memory(program, operands)
    alone, shared = guarded.run_image(call.build(layout, dtypes, target), arrays, target)
    count = len(program.results)
    assert_same(shared[:count], alone[:count])
    return call.from_memory(program, Place(None), alone)


def check(rng, function, types, target, changes):
    kernels = scores.layouts_of(scores.fused(function), *types)
    assert kernels
    for layout, dtypes in kernels:
        operands = [drawn(rng, *own) for own in zip(layout.shapes, dtypes, strict=True)]
        results = results_of(dataclasses.replace(layout, **changes), operands, target)
        expected = jax.jit(lambda *xs, own=layout.program: replay(own, Place(None), *xs))(*operands)
        scores.assert_within(results, expected, 2e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", scores.mostly_slow(NAMES, ["loss", "both extremes"]))
def test_each_layout_stays_in_its_buffers_and_has_the_same_bits_on_any_threads(
    rng, target, name, layout
):
    function = scores.FORMULAS[name]
    function = function if name == "both extremes" else pairs.gradients(function)
    check(rng, function, scores.types(139, 397, 19), target, LAYOUTS[layout])


@pytest.mark.thorough
@pytest.mark.parametrize("seed", scores.mostly_slow(range(300, 308), [301, 303]))
def test_so_does_a_random_score_function(rng, target, seed):
    problem = scores.RandomAttention(seed)
    check(rng, problem.with_gradients(), problem.operands(), target, {})


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("register_bytes", [16, 64])
def test_the_shape_of_a_register_block_changes_no_bit(rng, x64, register_bytes, dtype):
    """This runs the blocks of AVX-512 on any processor."""
    function = scores.fused(pairs.gradients(scores.causal))
    other = dataclasses.replace(host.target(), register_bytes=register_bytes)
    for layout, dtypes in scores.layouts_of(function, *scores.operands(70, 101, 50, dtype)):
        operands = [drawn(rng, *own) for own in zip(layout.shapes, dtypes, strict=True)]
        assert_same(*(results_of(layout, operands, own) for own in (other, host.target())))


@pytest.mark.sampled
@pytest.mark.parametrize("key", targets.TARGETS, ids="-".join)
def test_every_instruction_set_compiles(key):
    function = scores.fused(pairs.gradients(scores.causal))
    for layout, dtypes in scores.layouts_of(function, *scores.operands(70, 101, 50, jnp.bfloat16)):
        assert key[1].encode() in call.build(layout, dtypes, targets.TARGETS[key]).content[:24]
