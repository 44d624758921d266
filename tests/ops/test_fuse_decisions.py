"""Where `fuse` puts kernels, and that it needs no more memory than `jit`. Nothing is timed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as ops
from benchmarks.programs import PROGRAMS, measure, report
from benchmarks.reference.pieces import PIECES, assert_near, in_float64
from tests.support.programs import generated_kernels, temporaries

pytestmark = pytest.mark.usefixtures("native")
f32 = np.float32


def specs(*shapes):
    return [jax.ShapeDtypeStruct(shape, f32) for shape in shapes]


def compiled(wrap, function, *arguments):
    return wrap(lambda *xs: function(*xs)).lower(*arguments).compile()


def operations(lowered):
    """The operations of a lowered program and their types, whatever function holds them."""
    return sorted(re.findall(r"= (stablehlo\.\w+).* (\S+)$", lowered.as_text(), re.MULTILINE))


# XLA runs these in tiles or as one small loop, or a kernel would only tie or store more.
WITHOUT_KERNELS = {
    *("mlp", "broadcast_product", "sgd_update", "power_iteration"),
    *("logistic_map_8", "logistic_map_4096", "logistic_map_65536", "nested_scalar_loops"),
    *("hmm_forward_8", "gru", "conjugate_gradients"),
}
# For these the estimates are so close that they differ with the version of jax.
EITHER = {"decoding_step", "per_example_grads"}
ONE_KERNEL = re.compile(r"(group|batch|layer)_norm(?!_loop)|softmax|logsumexp|causal|heat_roll")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.thorough) for name in PROGRAMS]
)
def test_a_whole_program_needs_no_more_memory_than_under_jit(name):
    shapes, contenders = PROGRAMS[name]().shapes(), measure.contenders(PROGRAMS[name])
    plain, fused = (contenders[way].lower(*shapes).compile() for way in ("jit", "whole"))
    assert temporaries(fused) <= report.allowed_bytes(temporaries(plain))
    assert (generated_kernels(fused) == 0) == (name in WITHOUT_KERNELS) or name in EITHER
    assert generated_kernels(fused) == 1 or not ONE_KERNEL.match(name)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda u: lax.fori_loop(0, 99, lambda _, u: u + 0.01 * u * (1 - u), u), [(4096,)]),
        (lambda x, up, down: jax.nn.relu(x @ up) @ down, [(1024, 128), (128, 512), (512, 128)]),
        (lambda a, b: (a[:, :, None] * b).sum(1), [(256, 256)] * 2),
        (lambda x, y: x * y + x * y, [(9999, 2), (2,)]),
        (lambda x: lax.erf_inv(x) * 2, [(512, 512)]),
    ],
    ids=["small loop", "dense layers", "product", "narrow rows", "slow step"],
)
def test_what_gets_no_kernel_is_lowered_as_it_was_written(function, shapes):
    fused, plain = (wrap(function).lower(*specs(*shapes)) for wrap in (ops.fuse, jax.jit))
    assert operations(fused) == operations(plain) != []


def test_on_a_gpu_the_default_is_the_function_as_it_was_written():
    traced = (wrap(jax.nn.softmax).trace(*specs((512, 512))) for wrap in (ops.fuse, jax.jit))
    fused, plain = (own.lower(lowering_platforms=("cuda",)) for own in traced)
    assert operations(fused) == operations(plain) != []


def test_the_steps_beside_a_kernel_keep_their_order():
    def function(x):
        late = jnp.sort(jax.nn.softmax(jnp.cumsum(x, 0)))
        return late, lax.top_k(x, 2)[0], x @ x

    text = ops.fuse(function).lower(*specs((256, 256))).as_text()
    names = "jax_ops_rows", "stablehlo.sort", "top_k", "dot_general"
    assert sorted(names[1:], key=text.index) == [*names[1:]] and names[0] in text


@pytest.mark.parametrize(
    ("function", "shapes", "words"),
    [
        (
            lambda x: jax.nn.relu(x @ x) @ x,
            [(256, 256)],
            r"too little to gain: XLA is .* [\d.]+ us",
        ),
        (
            lambda x: (jnp.tanh(x).sum(0), jnp.exp(x).sum(1), x.max(2)),
            [(64, 256, 512)],
            "a kernel that would store more than XLA does",
        ),
    ],
    ids=["time", "memory"],
)
def test_a_plan_says_which_estimate_decided(function, shapes, words):
    assert re.search(f"obstacle: {words}", str(ops.plan(ops.fuse(function), *specs(*shapes))))


def test_a_slow_step_is_left_to_xla_and_the_rest_gets_a_kernel():
    plan = ops.plan(ops.fuse(lambda x: jax.nn.softmax(lax.erf_inv(x))), *specs((4, 100_000)))
    text = plan.explain()
    assert "one generated kernel" in text and "= erf_inv(" not in text


def test_stencils_in_a_row_are_a_kernel_each():
    def step(u):
        return u + 0.1 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) - 3 * u)

    assert (
        generated_kernels(compiled(ops.fuse, lambda u: step(step(step(u))), *specs((512, 512))))
        == 3
    )


@pytest.mark.parametrize("shape", [(256, 4096), (1024, 768)], ids=str)
def test_a_float32_norm_keeps_a_kernel_each_way(shape):
    """XLA needs next to no temporaries for it, and the kernel a few partial sums."""
    both = PIECES["rms_norm"].both_ways(ops.fuse)
    assert generated_kernels(compiled(jax.jit, both, *specs(shape, shape[1:], shape))) == 2


def block(w, x):
    h = jax.nn.gelu(x @ w)
    h = (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)
    return (jax.nn.log_softmax(h @ w) * x).sum()


def test_a_gradient_inside_is_as_good_as_one_outside(rng):
    w, x = rng.standard_normal((128, 128), f32) / 11, rng.standard_normal((2048, 128), f32)
    inside, outside, plain = (
        compiled(wrap, function, w, x)
        for wrap, function in [
            (ops.fuse, jax.grad(block)),
            (jax.jit, jax.grad(ops.fuse(block))),
            (jax.jit, jax.grad(block)),
        ]
    )
    assert 0 < generated_kernels(inside) <= generated_kernels(outside)
    assert temporaries(inside) <= 1.05 * temporaries(outside) < temporaries(plain)
    assert_near([inside(w, x), outside(w, x)], [in_float64(jax.grad(block), w, x)] * 2)


@pytest.mark.parametrize("function", [jax.nn.softmax, lambda x: jax.nn.softmax(x * (x @ x))])
def test_a_batch_outside_gets_the_kernels_of_one_inside(function):
    """One example is too small for a kernel."""
    one, batch = specs((24,), (8192, 24))
    assert generated_kernels(compiled(jax.jit, lambda x: -ops.fuse(function)(-x), one)) == 0
    inside = compiled(ops.fuse, jax.vmap(function), batch)
    outside = compiled(jax.jit, jax.vmap(ops.fuse(function)), batch)
    assert generated_kernels(inside) == generated_kernels(outside) > 0
    assert temporaries(inside) == temporaries(outside)


def test_a_kernel_makes_no_result_that_nothing_uses():
    both = ops.fuse(lambda x: (jax.nn.softmax(x), jax.nn.logsumexp(x, -1)))
    program = compiled(jax.jit, lambda x: both(x)[1], *specs((512, 512)))
    assert (generated_kernels(program), temporaries(program)) == (1, 0)


def test_the_policy_of_a_checkpoint_sees_the_matmuls_inside():
    def loss(wrap, w, x):
        policy = jax.checkpoint_policies.dots_saveable
        return jax.checkpoint(wrap(block), policy=policy)(w, x)

    texts = (
        jax.jit(jax.grad(lambda *xs, wrap=wrap: loss(wrap, *xs))).lower(*specs((8, 8), (8, 8)))
        for wrap in (ops.fuse, jax.jit)
    )
    fused, plain = (lowered.as_text().count("dot_general") for lowered in texts)
    assert fused == plain


@pytest.mark.parametrize("width", [24, pytest.param(64, marks=pytest.mark.thorough)])
def test_a_weight_that_both_passes_broadcast_to_all_pairs_is_not_stored(width):
    def loss(x, y, first, second):
        hidden = jnp.tanh(((x[:, None] - y)[..., None] * first).sum(-2))
        return (jnp.tanh((hidden[..., None] * second).sum(-2)).sum((1, 2)) ** 2).sum()

    types = specs((4000, 3), (3970, 3), (3, width), (width, width))
    assert temporaries(compiled(ops.fuse, jax.grad(loss), *types)) < 2**20
