"""The newer formats on four devices."""

import functools

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, named, sample
from tests.support.matmul import assert_matmul
from tests.support.meshes import automatic, explicit, on
from tests.support.programs import Program

f32 = np.float32
FORMATS = [
    {"dtype": "int4"},
    {"dtype": "uint4", "integer_offset": True, "group_size": 32},
    {"dtype": "mxfp4"},
    {"dtype": "nvfp4"},
]


def both(options, x):
    q = ops.dynamic_quantize(x, **options)
    return q, q.dequantize(), ops.fake_quantize(x, **options)


def expected(options, x):
    return oracle.dynamic_quantize(x, **options), *[oracle.round_trip(x, **options)] * 2


@on("automatic", "explicit")
@pytest.mark.parametrize("options", FORMATS, ids=named)
@pytest.mark.parametrize(("split", "width"), [("by_rows", 77), ("by_columns", 256)])
@pytest.mark.sampled
def test_the_bits_are_those_of_one_device_and_nothing_is_gathered(
    rng, devices, options, split, width
):
    x = sample(rng, (8, width), f32)
    x[3, 40] = np.nan
    program = Program.run(functools.partial(both, options), getattr(devices, split)(x))
    assert_same(program.result, expected(options, x))
    assert not program.collectives or program.only_all_reduces(8 * 2)


@pytest.mark.thorough
@pytest.mark.parametrize("options", FORMATS[1:], ids=named)
def test_groups_that_straddle_devices(rng, options):
    x = sample(rng, (8, 72), f32)
    assert_same(
        jax.jit(functools.partial(both, options))(automatic.by_columns(x)), expected(options, x)
    )
    with pytest.raises(ops.ShapeError, match="each device holds"):
        ops.dynamic_quantize(explicit.by_columns(x), **options)


def test_a_short_group_inside_shard_map(rng):
    x, options = sample(rng, (8, 48), f32), {"dtype": "mxfp4"}
    mapped = jax.shard_map(
        functools.partial(both, options),
        mesh=automatic.mesh,
        in_specs=jax.P("b"),
        out_specs=jax.P("b"),
    )
    assert_same(jax.jit(mapped)(x), expected(options, x))


@on("automatic", "explicit")
@pytest.mark.parametrize("options", FORMATS[1:], ids=named)
@pytest.mark.parametrize(("depth", "spec"), [(128, ("b",)), (72, (None, "b"))])
@pytest.mark.sampled
def test_the_product(rng, devices, options, depth, spec):
    x, w = sample(rng, (8, depth), f32), sample(rng, (depth, 16), f32)

    def product(x, w):
        return ops.quantized_matmul(x, ops.dynamic_quantize(w, 0, **options))

    result = jax.jit(product)(devices.put(x, None, spec[0]), devices.put(w, *spec))
    assert_matmul(result, ops.dynamic_quantize(x), ops.dynamic_quantize(w, 0, **options))


@pytest.mark.thorough
@on("automatic", "explicit")
def test_learned_scales(rng, devices):
    x, scale = sample(rng, (8, 64), f32), rng.uniform(0.2, 0.5, 64).astype(f32)
    loss = jax.grad(lambda x, s: (ops.fake_quantize(x, dtype="int4", scale=s) ** 2).sum(), (0, 1))
    with jax.set_mesh(devices.mesh):
        found = jax.jit(loss)(devices.by_rows(x), devices.put(scale))
    for got, want in zip(found, loss(x, scale), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-5)
