"""`fuse` under vmap, scan and differentiation, and on meshes."""

import jax
import numpy as np
import pytest
from jax import lax

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from jax_ops._kernels.dispatch import routing
from tests.support.fusing import as_one_job, centre, every_implementation, jobs, whole_numbers

f32 = np.float32


@as_one_job
@pytest.mark.parametrize("axes", [(0, None), (2, 1), (None, 0)], ids=str)
def test_vmap_outside_and_inside(rng, axes, implementation):
    args = [
        whole_numbers(rng, *[4] * (rank + (axis is not None)))
        for rank, axis in zip((2, 1), axes, strict=True)
    ]
    slices = [
        centre(
            *(x if axis is None else x.take(i, axis) for x, axis in zip(args, axes, strict=True))
        )
        for i in range(4)
    ]
    expected = [np.stack(leaves) for leaves in zip(*slices, strict=True)]
    assert_same(jax.vmap(ops.fuse(centre, implementation=implementation), axes)(*args), expected)
    # The other two move the row, or repeat the sums along the batch. Only None takes those.
    named = implementation if axes == (0, None) else None
    inside = ops.fuse(jax.vmap(centre, axes), implementation=named)
    assert_same(inside(*args), expected)


@as_one_job
def test_scan(rng, implementation):
    x, gains = whole_numbers(rng, 3, 5), whole_numbers(rng, 2, 5)
    last, sums = lax.scan(ops.fuse(centre, implementation=implementation), x, gains)
    middle, first_sum = centre(x, gains[0])
    expected, second_sum = centre(middle, gains[1])
    assert_same((last, sums), (expected, np.stack([first_sum, second_sum])))


@every_implementation
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_gradients_reach_arguments_and_closures(rng, wrap, implementation):
    x, gain = whole_numbers(rng, 3, 5), whole_numbers(rng, 5)

    def loss(x, gain):
        rows = ops.fuse(wrap(lambda x: (x * x * gain).sum(-1)), implementation=implementation)
        return wrap(rows)(x).sum()

    expected = (x * x * gain).sum(), 2 * x * gain, (x * x).sum(0)
    assert_same(jax.jit(jax.value_and_grad(loss, (0, 1)))(x, gain), expected)


@as_one_job
def test_second_derivatives(rng, implementation):
    x = whole_numbers(rng, 4)
    cubes = ops.fuse(lambda x: (x * x * x).sum(), implementation=implementation)
    assert_same(jax.jit(jax.hessian(cubes))(x), np.diag(6 * x))


@as_one_job
def test_custom_gradients_are_kept(rng, implementation):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

    @ops.fuse(implementation=implementation)
    def function(x):
        return 4 * ops.fake_quantize(x) + reverse(x) + lax.stop_gradient(x)

    x = sample(rng, (3, 8), f32)
    assert_same(jax.jit(jax.grad(lambda x: function(x).sum()))(x), np.full_like(x, 3))


@as_one_job
def test_only_a_differentiated_quantisation_raises(rng, implementation):
    x, w = whole_numbers(rng, 3, 5), whole_numbers(rng, 3, 5)
    fused = ops.fuse(lambda x, w: x * ops.quantize(w, 1.0), implementation=implementation)
    assert_same(jax.grad(lambda x: fused(x, w).sum())(x), w)
    with pytest.raises(ops.UnsupportedError, match="fake_quantize"):
        jax.grad(lambda w: fused(x, w).sum())(w)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (getattr(jax.sharding.AxisType, kind),) * 2)


@as_one_job
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [jax.P(("a", "b"), None), jax.P("a", "b")], ids=["rows", "both"])
def test_sharded_inputs_are_not_gathered(rng, spec, kind, implementation):
    def function(x, gain):
        return ops.dynamic_quantize(centre(x, gain)[0]), x.sum(-1)

    x, gain = whole_numbers(rng, 8, 64), whole_numbers(rng, 64)
    with jax.set_mesh(mesh_of(kind)), routing.watch() as routes:
        args = jax.device_put(x, spec), jax.device_put(gain, jax.P(spec[1]))
        fused = jax.jit(ops.fuse(function, implementation=implementation)).lower(*args).compile()
        results = fused(*args)
    assert routes[0].operator == "fuse"
    assert "all-gather" not in fused.as_text()
    assert ("all-reduce" in fused.as_text()) == (spec[1] is not None)
    assert results[0].values.sharding.is_equivalent_to(args[0].sharding, 2)
    assert_same(results, (oracle.dynamic_quantize(centre(x, gain)[0]), x.sum(-1)))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_bitwise_reductions_of_a_split_row(kind):
    x = 1 << np.arange(16, dtype=np.int32).reshape(2, 8)
    fused = ops.fuse(lambda x: (lax.reduce_or(x, [1]), lax.reduce_and(~x, [1])))
    results = fused(jax.device_put(x, jax.NamedSharding(mesh_of(kind), jax.P("a", "b"))))
    assert_same(results, (np.bitwise_or.reduce(x, 1), np.bitwise_and.reduce(~x, 1)))


def test_an_operator_in_a_chain_that_xla_runs_keeps_its_back_end_on_an_automatic_mesh(rng):
    x = jax.device_put(sample(rng, (64, 1024), f32), jax.NamedSharding(mesh_of("Auto"), jax.P("a")))

    def backends(function):
        with routing.watch(lambda route: "xla" if route.operator == "fuse" else None) as routes:
            jax.jit(lambda x: function(x)).lower(x)
        return [route.backend for route in routes if route.operator == "dynamic_quantize"]

    assert backends(ops.fuse(ops.dynamic_quantize)) == backends(ops.dynamic_quantize) != []


@as_one_job
def test_inside_shard_map(rng, implementation):
    def function(x, gain):
        return *centre(x, gain), gain * 2

    x, gain = whole_numbers(rng, 8, 6), whole_numbers(rng, 6)
    mapped = jax.shard_map(
        ops.fuse(function, implementation=implementation),
        mesh=mesh_of("Auto"),
        in_specs=(jax.P("a"), jax.P()),
        out_specs=(jax.P("a"), jax.P("a"), jax.P()),
    )
    operators, results = jobs(mapped, x, gain)
    assert set(operators) == {"fuse"}
    assert_same(results, function(x, gain))


@pytest.mark.parametrize("other", [jax.P(None, "a"), jax.P("b"), jax.P()], ids=str)
def test_unrelated_arrays_keep_their_own_shardings(rng, other):
    x = whole_numbers(rng, 4, 4)
    with jax.set_mesh(mesh_of("Explicit")):
        args = jax.device_put(x, jax.P("a")), jax.device_put(x, other)
        results = ops.fuse(lambda x, y: (x + 1, y * 2))(*args)
    assert list(map(jax.typeof, results)) == list(map(jax.typeof, args))
    assert_same(results, (x + 1, x * 2))


def test_a_sharding_constraint_is_obeyed(rng):
    columns = jax.NamedSharding(mesh_of("Auto"), jax.P(None, "a"))
    result = ops.fuse(lambda x: lax.with_sharding_constraint(x + 1, columns))(np.ones((4, 4), f32))
    assert result.sharding.is_equivalent_to(columns, 2)
