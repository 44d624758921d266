"""`scale_dtype`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, named, sample
from tests.support.errors import for_each_element
from tests.support.programs import generated_kernels
from tests.support.rows import awkward_rows, slow_unless

f32 = np.float32
KINDS = [
    {"dtype": "int8"},
    {"dtype": "int4", "asymmetric": True},
    {"dtype": "uint8", "asymmetric": True},
    {"dtype": "uint4", "integer_offset": True},
]


@pytest.mark.sampled
@pytest.mark.parametrize("options", KINDS, ids=named)
@pytest.mark.parametrize("scale_dtype", ["float16", "bfloat16"])
def test_half_a_step_bounds_the_error_at_every_magnitude(rng, options, scale_dtype, implementation):
    sizes = np.geomspace(1e-12, 1e4 if scale_dtype == "float16" else 1e33, 60)[:, None]
    centres = rng.choice([0, 0, 1, -5, 30], (60, 1))
    x = ((rng.uniform(-1, 1, (60, 64)) + centres) * sizes).astype(f32)
    x[-2] = 1000 + rng.uniform(0, 1e-2, 64)
    options = {"group_size": 32, "scale_dtype": scale_dtype, **options}
    q = ops.dynamic_quantize(x, implementation=implementation, **options)
    assert q.scale.dtype == scale_dtype
    scale = for_each_element(q.scale, q)
    offset = None if q.offset is None else for_each_element(q.offset, q).astype(f32)
    assert_same(q.values, oracle.quantize(x, scale.astype(f32), offset, dtype=q.dtype))
    assert (abs(np.asarray(q) - x) <= scale / 2 + 4 * np.spacing(abs(x).max(1)[:, None])).all()
    # The step is hardly longer than with float32, but for the room that a far offset needs.
    wide = for_each_element(ops.dynamic_quantize(x, **options | {"scale_dtype": None}).scale, q)
    assert (scale <= 1.01 * (wide + abs(x).max(1)[:, None] * 2**-7 / 15) + 2**-24).all()
    assert_same(ops.fake_quantize(x, implementation=implementation, **options), q.dequantize())


@pytest.mark.parametrize("scale_dtype", ["float16", jnp.bfloat16])
def test_a_scale_is_the_next_one_up(scale_dtype):
    exact = np.geomspace(1e-9, 6e4, 500, dtype=f32)[:, None]
    exact[:3, 0] = 1, 2**-24, 2**-14
    scale = np.asarray(ops.dynamic_quantize(exact * 127, scale_dtype=scale_dtype).scale)
    below = (scale.view(np.uint16) - 1).view(scale.dtype)
    wanted = exact * 127 / 127
    assert (below.astype(f32) < wanted).all() and (wanted <= scale.astype(f32)).all()


@pytest.mark.sampled
@pytest.mark.parametrize("options", [*KINDS, {"dtype": "float8_e4m3fn"}], ids=named)
@pytest.mark.parametrize("scale_dtype", ["float16", slow_unless(False, "bfloat16")])
def test_zero_tiny_huge_and_broken_slices(rng, options, scale_dtype):
    x = awkward_rows(rng, 32, f32)
    x[0], x[0, :3] = 0, (3.4e38, -3.4e38, 1)
    q = ops.dynamic_quantize(x, scale_dtype=scale_dtype, **options)
    back = np.asarray(q)
    assert np.isfinite(back[:5]).all() and np.isnan(back[5:]).all()
    assert not any(np.asarray(part[1:3]).astype(f32).any() for part in jax.tree.leaves(q))
    assert not np.asarray(q.values[5:]).astype(f32).any()
    np.testing.assert_allclose(back[3], -2.5, 0.08)
    # What float16 cannot span saturates, and keeps its sign.
    assert back[0, 0] >= 7 * 65504 and back[0, 1] <= -7 * 65504
    assert (abs(back[0, 2:]) <= f32(q.scale[0])).all()


@pytest.mark.parametrize(
    ("options", "bits"), [({}, 4.5), ({"asymmetric": True}, 5), ({"integer_offset": True}, 4.75)]
)
def test_bits_a_weight(options, bits):
    coded = functools.partial(ops.dynamic_quantize, dtype="int4", group_size=32, **options)
    spec = jax.ShapeDtypeStruct((4, 64), f32)
    q = jax.eval_shape(functools.partial(coded, scale_dtype="Float16"), spec)
    assert 8 * q.nbytes / spec.size == bits


@pytest.mark.thorough
def test_a_chain_is_one_kernel(rng, native):
    def chain(x):
        return ops.dynamic_quantize(x + x, dtype="int4", group_size=32, scale_dtype="float16")

    x, fused = sample(rng, (8, 128), f32), ops.fuse(chain, implementation="native")
    assert generated_kernels(fused.lower(x).compile()) == 1
    assert_same(fused(x), chain(x))


@functools.cache
def _weights(kind, scale_dtype):
    """With scales that are negative, and subnormal in float16."""
    w = sample(np.random.default_rng(1), (64, 16), f32) * np.geomspace(1e-6, 1, 16, dtype=f32)
    q = ops.dynamic_quantize(w, 0, group_size=32, scale_dtype=scale_dtype, **KINDS[kind])
    signs = np.resize([1, -1, -1], q.scale.shape).astype(q.scale.dtype)
    return ops.QuantizedArray(q.values, q.scale * signs, q.offset)


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("activations", ["float", "per_row", "per_group"])
@pytest.mark.parametrize(
    ("kind", "scale_dtype"),
    [
        slow_unless(False, 0, "float16"),
        slow_unless(False, 0, "float32"),
        slow_unless(False, 2, "bfloat16"),
        slow_unless(False, 3, "bfloat16"),
        slow_unless(True, 1, "float16"),
    ],
)
@pytest.mark.sampled
def test_the_product_with_negative_and_narrow_scales(
    rng, native, backend, activations, kind, scale_dtype
):
    x, w = sample(rng, (3, 64), f32), _weights(kind, scale_dtype)
    centred = np.asarray(w.values).astype(f32) - (for_each_element(w.offset, w) if kind else 0)
    floats = centred * for_each_element(w.scale, w)
    np.testing.assert_allclose(w.dequantize(), floats, 2e-7)
    size = 32 if activations == "per_group" else None
    rows = x if activations == "float" else oracle.round_trip(x, group_size=size)
    found = ops.quantized_matmul(x, w, activations=activations, implementation=backend)
    assert (abs(found - rows @ floats) <= 1e-5 * (abs(rows) @ abs(floats))).all()
