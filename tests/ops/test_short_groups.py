"""A short last group gives the results of the definition, and needs no padded copy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same

# A shape, the axes in groups, and the sizes of those.
GROUPS = {
    "rows": ((70, 200), -1, 96),
    "one element is left": ((70, 97), -1, 32),
    "odd groups": ((65, 100), -1, 33),
    "one long row": ((1, 40_002), -1, 20_000),
    "few long groups": ((2, 300_000), -1, 2**17),
    "columns": ((200, 70), 0, 96),
    "one row is left": ((97, 66), 0, 32),
    "few columns": ((2000, 3), 0, 96),
    "a middle axis": ((3, 100, 4, 10), 1, 32),
    "blocks": ((100, 200), (0, 1), (32, 96)),
    "tall blocks": ((100, 200), (0, 1), (96, 32)),
    "blocks of whole columns": ((100, 192), (0, 1), (32, 96)),
    "blocks of whole rows": ((96, 200), (0, 1), (48, 32)),
    "rows before an axis of 1": ((70, 200, 1), 1, 96),
}
FORMATS = [
    {"dtype": "int8"},
    {"dtype": "int4"},
    {"dtype": "uint4", "integer_offset": True},
    {"dtype": "float4_e2m1fn"},
]
every_case = pytest.mark.parametrize("name", GROUPS)


def sample(shape):
    """A neighbour's element would change a group's scale, and a NaN spoils only its own."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32) * 2.0 ** rng.integers(-6, 6, shape)
    x.flat[x.size // 2] = np.nan
    return x.astype(jnp.bfloat16)


def check(x, axis, **options):
    q = ops.dynamic_quantize(x, axis, **options)
    expected = oracle.dynamic_quantize(x, axis, **options)
    assert_same([q.values, q.scale], list(expected[:2]))
    restored = oracle.round_trip(x, axis, **options)
    assert_same(ops.fake_quantize(x, axis=axis, **options), restored)
    assert_same(q.dequantize(x.dtype), restored)


@pytest.mark.sampled
@every_case
@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form["dtype"])
def test_the_results_are_the_definitions(name, form):
    shape, axis, size = GROUPS[name]
    check(sample(shape), axis, group_size=size, **form)


@pytest.mark.sampled
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("form", ["mxfp8", "mxfp4", "nvfp4"])
def test_so_are_those_of_block_formats(form, axis):
    check(sample((70, 104)), axis, dtype=form)


@pytest.mark.thorough
@pytest.mark.parametrize("width", [4096, 4098])
def test_so_are_results_that_pass_the_cache(width):
    check(sample((4200, width)), -1, group_size=96)


@pytest.mark.sampled
@every_case
def test_given_scales_act_as_if_each_element_had_its_own(name):
    shape, axis, size = GROUPS[name]
    x = np.nan_to_num(sample(shape).astype(np.float32))
    q = ops.dynamic_quantize(x, axis, group_size=size)
    offset, spread = np.float32(0.25), oracle.spread(np.asarray(q.scale), q.group_size, shape)
    how = {"offset": offset, "dtype": "int4"}
    codes = ops.quantize(x, q.scale, group_size=q.group_size, **how)
    assert_same(codes, np.asarray(ops.quantize(x, spread, **how)))
    restored = ops.fake_quantize(x, axis, scale=q.scale, group_size=size, **how)
    assert_same(restored, np.asarray(ops.fake_quantize(x, scale=spread, **how)))


def test_a_vmap_of_either_operand_is_a_loop_and_gradients_reach_the_scales():
    x = jnp.nan_to_num(sample((2, 70, 100)).astype(np.float32))
    quantize = functools.partial(ops.dynamic_quantize, group_size=32)
    q, mapped = quantize(x), jax.vmap(quantize, 1, 1)(x)
    assert_same([mapped.values, mapped.scale], [np.asarray(q.values), np.asarray(q.scale)])
    restore = functools.partial(ops.dequantize, group_size=32)
    each = np.stack([restore(q.values[0], scale) for scale in q.scale])
    assert_same(jax.vmap(restore, (None, 0))(q.values[0], q.scale), each)

    def trained(scale):
        return ops.fake_quantize(x[0], group_size=32, scale=scale)

    assert_same(jax.vmap(trained)(q.scale), np.stack(list(map(trained, q.scale))))
    sums = np.add.reduceat(np.asarray(q.values, np.float32), range(0, 100, 32), -1)
    assert_same(jax.grad(lambda scale: restore(q.values, scale).sum())(q.scale), sums)
    found = jax.grad(lambda scale: trained(scale).sum())(q.scale[0])
    spread = np.repeat(q.scale[0], 32, -1)[:, :100]
    each = jax.grad(lambda scale: ops.fake_quantize(x[0], scale=scale).sum())(spread)
    np.testing.assert_allclose(
        found, np.add.reduceat(np.asarray(each), range(0, 100, 32), -1), atol=1e-4
    )


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("axis", [-1, 0, (0, 1)])
def test_nothing_is_copied(axis, dtype):
    x, how = jax.ShapeDtypeStruct((1024, 2048), jnp.bfloat16), {"dtype": dtype, "group_size": 96}
    quantize = functools.partial(ops.dynamic_quantize, axis=axis, **how)
    q = jax.eval_shape(quantize, x)
    for function, *arguments in (
        (quantize, x),
        (functools.partial(ops.fake_quantize, axis=axis, **how), x),
        (functools.partial(ops.quantize, **how), x, q.scale),
        (lambda x, scale: ops.fake_quantize(x, axis, scale=scale, **how), x, q.scale),
        (ops.QuantizedArray.dequantize, q),
    ):
        assert temporaries(jax.jit(function), *arguments) < x.size // 8


def temporaries(function, *arguments):
    return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_a_lookup_dequantises_only_its_rows():
    table = jax.ShapeDtypeStruct((2048, 4100), np.float32)
    q = jax.eval_shape(functools.partial(ops.dynamic_quantize, group_size=32), table)
    assert temporaries(jax.jit(lambda q: q.dequantize()[np.array([1, 7])]), q) < 2**20


@pytest.mark.parametrize("given", [{}, {"scale": np.ones((1, 129), np.float32)}], ids=len)
def test_blocks_of_rows_pass_through(given):
    def largest(x):
        return jnp.tanh(ops.fake_quantize(x * 2, group_size=32, **given)).max(1)

    x = jax.ShapeDtypeStruct((2048, 4100), np.float32)
    assert temporaries(ops.fuse(largest, max_temporary=2**20), x) < 2**20


def test_a_named_back_end_takes_them_into_its_chain(native):
    def shifted(x):
        return ops.fake_quantize(x, group_size=4) + 1

    x = sample((64, 7)).astype(np.float32)
    assert_same(ops.fuse(shifted, implementation="native")(x), np.asarray(shifted(x)))


@pytest.mark.parametrize(("width", "size"), [(4, 32), (100, None)])
def test_sharded_codes_take_scales_that_are_not(width, size):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        codes = jax.device_put(np.ones((64, 100), np.int8), jax.P("rows"))
        restore = functools.partial(ops.dequantize, group_size=size)
        result = jax.jit(restore)(codes, jnp.full((64, width), 0.5))
    assert result.sharding.spec[0] == "rows"
    assert_same(result, np.full((64, 100), 0.5, np.float32))
