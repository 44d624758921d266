"""`fuse` gives results wherever `jax.jit` does: inside XLA's own loops, and under JAX's flags."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import assert_near
from tests.support.fusing import as_one_job, whole_numbers
from tests.support.processes import python
from tests.support.programs import generated_kernels

pytestmark = pytest.mark.usefixtures("native")

f32 = np.float32
# Each takes what makes a function of scalars, and an array.
BODIES = {
    "apply": lambda wrap, x: x.at[jnp.array([1, 2])].apply(wrap(lambda a: a * a + 1)),
    "reduce": lambda wrap, x: lax.reduce(x, f32(0), wrap(lambda a, b: abs(a) + abs(b)), [1]),
    "reduce_window": lambda wrap, x: lax.reduce_window(
        x, f32(0), wrap(lambda a, b: abs(a) + abs(b)), (2, 2), (1, 1), "VALID"
    ),
}


@as_one_job
@pytest.mark.parametrize("name", BODIES)
def test_in_the_body_of_a_scatter_or_a_reduction(rng, name, implementation):
    """XLA aborts the process on a custom call there."""
    x = jnp.asarray(whole_numbers(rng, 4, 8))
    result = BODIES[name](ops.fuse(implementation=implementation), x)
    assert_same(result, BODIES[name](jax.jit, x))


def test_the_same_function_keeps_its_kernel_outside_the_body():
    fused = ops.fuse(lambda a: a * a + 1, implementation="native")
    x = jnp.arange(4.0)
    program = jax.jit(lambda x: x.at[2].apply(fused) + fused(x[1])).lower(x).compile()
    assert generated_kernels(program) == 1
    assert_same(program(x), f32([2, 3, 7, 5]))


@pytest.mark.thorough
def test_a_weighted_sum_of_rank_eight():
    """XLA 0.10.2 segfaults on it, so the test has a process of its own."""
    program = """
import jax.numpy as jnp, jax_ops as ops
from jax_ops._kernels.dispatch import routing
w, t = jnp.ones((8, 4, 5)), jnp.ones((8, 4, 5, 7, 7, 7, 7, 7))
for backend in (None, "xla"):
    fused = ops.fuse(lambda w, t: (w[..., None, None, None, None, None] * t).sum(2) + 1)
    with routing.watch(lambda route: backend) as routes:
        print(jnp.unique(fused(w, t)), routes[0].backend)
"""
    assert python("-c", program).stdout == "[6.] native\n[6.] xla\n"


@as_one_job
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["alone", "in jit"])
def test_debug_nans_names_the_step(wrap, implementation):
    fused = wrap(ops.fuse(lambda x: jnp.log(x - 2) * 2, implementation=implementation))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        fused(np.ones((2, 8), f32))


@contextlib.contextmanager
def flag(name):
    before = getattr(jax.config, name)
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


def with_custom_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda xs, tangents: (f(*xs), 5 * xs[0] * tangents[0]))
    return wrapped


def with_custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda x: (f(x), x), lambda x, cotangent: (3 * x * cotangent,))
    return wrapped


NEW_CALLS = {
    "jax_remat3": lambda f: jax.checkpoint(f),
    "jax_custom_jvp3": with_custom_jvp,
    "jax_custom_vjp3": with_custom_vjp,
}


@pytest.mark.parametrize("name", NEW_CALLS)
def test_the_next_form_of_a_call_is_part_of_a_chain(rng, name):
    if not hasattr(jax.config, name):
        pytest.skip(f"This jax has no {name}.")

    def everything(wrap, x):
        f = wrap(lambda x: NEW_CALLS[name](lambda y: y * y)(x + 1) * x.sum(-1, keepdims=True))
        return f(x), jax.vmap(f)(x), jax.grad(lambda x: f(x).sum())(x)

    x = jnp.asarray(whole_numbers(rng, 3, 8))
    with flag(name):
        assert_near(everything(ops.fuse(implementation="native"), x), everything(jax.jit, x))
        fused = ops.fuse(NEW_CALLS[name](jnp.tanh), implementation="native")
        assert generated_kernels(jax.jit(fused).lower(x).compile()) == 1
