"""`fuse` looks inside loops, branches and checkpoints, and keeps side effects in their order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import assert_near, in_float64
from tests.support.programs import Program, generated_kernels, temporaries

pytestmark = pytest.mark.usefixtures("native")
f32 = np.float32
SHAPE = 256, 256


def layer(x):
    return jax.nn.softmax(x * 3) * 40 + x * 0.5


def scanned(x):
    return lax.scan(lambda x, gain: (layer(x * gain), None), x, jnp.arange(1.0, 3, dtype=x.dtype))[
        0
    ]


with_own_vjp = jax.custom_vjp(scanned)
with_own_vjp.defvjp(lambda x: (scanned(x), x), lambda x, cotangent: (scanned(x) * cotangent,))
with_own_jvp = jax.custom_jvp(scanned)
with_own_jvp.defjvps(lambda tangent, result, _: scanned(result) * tangent)

AROUND = {
    "scan": scanned,
    "fori_loop": lambda x: lax.fori_loop(0, 2, lambda _, x: layer(x), x),
    "while_loop": lambda x: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1])), (0, x)
    )[1],
    "cond": lambda x: lax.cond(x[0, 0] < 99, layer, jnp.negative, x),
    "nested": lambda x: lax.fori_loop(
        0, 2, lambda i, x: lax.cond(i > 0, scanned, jnp.negative, x), x
    ),
    "checkpoint": lambda x: jax.checkpoint(lambda x: layer(jnp.cumsum(x / 16, 0)))(x),
    "custom_vjp": with_own_vjp,
    "custom_jvp": with_own_jvp,
}
UNDER = {
    "nothing": lambda f: f,
    "grad": lambda f: jax.grad(lambda x: (f(x) * x).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
    "grad of checkpoint": lambda f: jax.grad(lambda x: (jax.checkpoint(f)(x) * x).sum()),
}


def is_possible(around, under):
    return not (around == "while_loop" and "grad" in under) and (around, under) != (
        "custom_vjp",
        "jvp",
    )


@pytest.mark.parametrize(
    ("around", "under"),
    [
        pytest.param(around, under, marks=() if under == "nothing" else pytest.mark.sampled)
        for around in AROUND
        for under in UNDER
        if is_possible(around, under)
    ],
)
def test_a_chain_inside_gets_a_kernel(rng, around, under):
    x, function = rng.standard_normal(SHAPE, f32) / 9, AROUND[around]
    program = jax.jit(UNDER[under](ops.fuse(function))).lower(x).compile()
    assert generated_kernels(program) > 0
    assert_near(program(x), in_float64(UNDER[under](function), x))


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_a_loop_on_a_mesh_runs_its_kernel_on_each_shard(rng, kind):
    x = rng.standard_normal((1024, 256), f32) / 9
    mesh = jax.make_mesh(
        (4,), ("a",), (getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Auto),)
    )
    mapped = jax.shard_map(scanned, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    with jax.set_mesh(mesh):
        fused = ops.fuse(mapped if kind == "shard_map" else scanned)
        program = Program.run(fused, jax.device_put(x, jax.P("a")))
    assert max(program.kernel_inputs) == x.size // 4 and not program.collectives
    assert_near(program.result, in_float64(scanned, x))


def test_forward_mode_stores_nothing_for_each_round():
    def tangent(x):
        return jax.jvp(
            ops.fuse(lambda x: lax.fori_loop(0, 100, lambda _, x: layer(x), x)), (x,), (x,)
        )

    x = np.ones(SHAPE, f32)
    assert temporaries(jax.jit(tangent).lower(x).compile()) < 8 * x.nbytes


@pytest.mark.parametrize("whole", [True, False], ids=["seen", "the user's own"])
def test_what_is_invariant_is_computed_before_the_loop(whole):
    def step(g, x):
        return -jax.nn.logsumexp(g - (x**2).sum(-1), 1)

    def solve(x):
        own = step if whole else ops.fuse(step)
        return lax.fori_loop(0, 9, lambda _, g: own(g, x), jnp.zeros(len(x)))

    x = np.ones((256, 256, 3), f32)
    text = (ops.fuse if whole else jax.jit)(solve).lower(x).compile().as_text()
    (body,) = (
        part for part in text.split("\n}\n") if "jax_ops_rows" in part and "ENTRY" not in part
    )
    assert ",3]" not in "".join(line for line in body.splitlines() if "custom-call" in line)


def test_a_value_that_a_loop_shares_with_its_caller_is_rounded_alike(rng, kernels_at_any_cost):
    def function(w):
        top = lax.fori_loop(0, 1, lambda _, t: jnp.maximum(t, jnp.tanh(w / 7).max(-1)), w[:, 0] - 9)
        return (jnp.tanh(w / 7) == top[:, None]).sum(-1)

    w = rng.uniform(0, 3, (200, 40)).astype(f32)
    assert ops.fuse(function)(w).min() >= 1


def noisy(events, x):
    def note(name, value):
        jax.debug.callback(lambda _: events.append(name), value, ordered=True)

    def body(x, _):
        note("in the loop", x[0, 0])
        return layer(x), None

    note("first", layer(x).sum())
    note("second", 0.0)
    x = lax.scan(body, layer(x), length=2)[0]
    note("last", 0.0)
    return x


@pytest.mark.parametrize("under", ["nothing", "grad", "vmap", "jvp"])
def test_side_effects_leave_the_kernels_and_keep_their_order(rng, under):
    x, seen, expected = rng.standard_normal(SHAPE, f32) / 9, [], []
    fused = jax.jit(UNDER[under](ops.fuse(lambda x: noisy(seen, x)))).lower(x).compile()
    results = fused(x), jax.jit(UNDER[under](jax.jit(lambda x: noisy(expected, x))))(x)
    jax.effects_barrier()
    assert generated_kernels(fused) >= 2
    assert seen == expected and list(dict.fromkeys(seen)) == [
        "first",
        "second",
        "in the loop",
        "last",
    ]
    assert_near(*results)


def test_a_callback_that_a_kernel_needs_still_waits_for_an_earlier_one(rng):
    events = []

    def count(name, _):
        events.append(name)
        return f32(len(events))

    def function(x):
        number = jax.ShapeDtypeStruct((), f32)
        first = io_callback(lambda x: count("first", x), number, layer(x @ x)[0, 0], ordered=True)
        second = io_callback(lambda x: count("second", x), number, 0.0, ordered=True)
        return layer(x * second), first

    assert_same(ops.fuse(function)(rng.standard_normal(SHAPE, f32))[1], f32(1))
    assert events == ["first", "second"]


def test_a_loop_in_the_body_of_a_scatter_holds_no_kernel(kernels_at_any_cost):
    def twice(x):
        return lax.fori_loop(
            0, 2, lambda _, x: ops.fuse(lambda x: jnp.exp(x * jnp.arange(8)).sum())(x), x
        )

    lowered = jax.jit(lambda x: x.at[1].apply(twice)).lower(np.ones(4, f32))
    assert "stablehlo.while" in lowered.as_text() and "jax_ops_rows" not in lowered.as_text()
