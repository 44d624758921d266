"""`method="mse"`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same, named, sample
from jax_ops._ops import dynamic
from tests.support.errors import squared_errors
from tests.support.meshes import on
from tests.support.programs import Program, temporaries
from tests.support.rows import awkward_rows, slow_unless

f32 = np.float32
INT4 = {"dtype": "int4", "group_size": 32}
mse = functools.partial(ops.dynamic_quantize, method="mse")


def beats_range(q, x, share=1.0, **options):
    """No group is worse, and the ordinary ones together have less than this share of the error."""
    plain = ops.dynamic_quantize(x, **options)
    assert jax.tree.structure(q) == jax.tree.structure(plain)
    assert [p.dtype for p in jax.tree.leaves(q)] == [p.dtype for p in jax.tree.leaves(plain)]
    new, old = squared_errors(q, x), squared_errors(plain, x)
    assert (np.isnan(new) == np.isnan(old)).all() and not (new > old).any()
    assert np.mean(new[old > 0] / old[old > 0]) < share
    return plain


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "share"),
    [
        slow_unless(False, {**INT4, "scale_dtype": "float16"}, 0.9),
        slow_unless(False, {"dtype": "int8", "group_size": 32}, 0.9),
        slow_unless(True, {**INT4, "dtype": "uint4", "asymmetric": True}, 0.9),
        slow_unless(False, {**INT4, "asymmetric": True, "scale_dtype": "bfloat16"}, 0.9),
        slow_unless(False, {**INT4, "integer_offset": True, "scale_dtype": "float16"}, 0.97),
        slow_unless(False, {"dtype": "uint8", "integer_offset": True, "group_size": 32}, 0.97),
        slow_unless(False, {"dtype": "float8_e4m3fn", "group_size": 32}, 0.8),
        slow_unless(False, {"dtype": "float8_e5m2", "scale_dtype": "float16"}, 0.9),
        slow_unless(False, {"dtype": "float4_e2m1fn", "group_size": 32}, 0.9),
        slow_unless(False, {"dtype": "mxfp4"}, 0.97),
        slow_unless(False, {"dtype": "nvfp4"}, 0.9),
    ],
    ids=lambda own: named(own) if isinstance(own, dict) else "",
)
def test_no_group_is_worse_and_special_ones_are_as_documented(rng, options, share):
    x = np.concatenate([awkward_rows(rng, 77, f32), sample(rng, (23, 77), f32)])
    if options["dtype"] == "nvfp4":
        x[4] = 1  # beside a huge row, all the others are zero
    else:
        x[9] = np.resize(f32([3.4e38, -3.4e38, 1e38]), 77)
    q = mse(x, **options)
    plain = beats_range(q, x, share, **options)
    assert_same(q[1:3], plain[1:3])
    assert_same(ops.fake_quantize(x, method="mse", **options), q.dequantize())
    if options["dtype"] in ("mxfp4", "nvfp4"):
        assert not (np.asarray(q.scale).astype(f32) < 0).any()


@pytest.mark.parametrize("width", [32, slow_unless(False, 2048)])
def test_the_error_is_that_of_an_exhaustive_search(rng, width):
    x = rng.standard_t(4, (8192 // width, width)).astype(f32)
    unit = abs(x).max(1, keepdims=True) / 7
    steps = (unit * f * sign for f in np.geomspace(0.1, 1.4, 800, dtype=f32) for sign in (1, -1))
    least = np.min([((np.round(x / s).clip(-8, 7) * s - x) ** 2).sum(1) for s in steps], 0)
    q = ops.dynamic_quantize(x, dtype="int4", method="MSE")
    assert squared_errors(q, x).sum() < 1.002 * least.sum()
    assert (q.scale < 0).any() and (q.scale > 0).any()


@pytest.mark.slow
def test_nvfp4_finds_the_best_of_all_its_scales(rng):
    x = sample(rng, (64, 16), f32)
    q = mse(x, dtype="nvfp4")
    steps = np.arange(1, 127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(f32) / q.divisor.item()
    back = [(x / s).clip(-6, 6).astype(jnp.float4_e2m1fn).astype(f32) * s for s in steps]
    least = ((np.array(back) - x) ** 2).sum(2).min(0)
    np.testing.assert_allclose(squared_errors(q, x)[:, 0], least, 2e-4)


@pytest.mark.thorough
def test_what_fills_a_short_group_does_not_count(rng):
    x = sample(rng, (64, 40), f32)
    short, alone = mse(x, **INT4)[:, 32:], mse(x[:, 32:], dtype="int4")
    errors = [squared_errors(q, x[:, 32:]).sum() for q in (short, alone)]
    np.testing.assert_allclose(*errors, 1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(1, 80), slow_unless(False, (48, 80))])
def test_importance_weights_the_error(rng, shape):
    x, importance = sample(rng, (48, 80), f32), rng.lognormal(60, 3, shape).astype(f32)
    importance[:, 3], importance[:, 32:64], x[:, 3] = 0, 0, 20
    scheme = dynamic.as_options("test", x, method="mse", **INT4)
    weighted, plain = (
        dynamic.quantized(x, scheme, None, importance),
        ops.dynamic_quantize(x, **INT4),
    )
    new, old = (squared_errors(q, x, importance) for q in (weighted, plain))
    assert (new <= old).all() and new[:, 0].sum() < 0.05 * old[:, 0].sum()
    assert new[:, 2].sum() < 0.5 * squared_errors(mse(x, **INT4), x, importance)[:, 2].sum()
    assert_same(weighted[:, 32:64], plain[:, 32:64])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((77, 10), "bfloat16", {"axis": 0, "group_size": 32}),
        ((20, 40), "float16", {"axis": (0, 1), "group_size": (8, 16), "asymmetric": True}),
        ((6, 5, 40), "float32", {"axis": (0, 2), "scale_dtype": "float16"}),
        ((30, 40), "float32", {"axis": None}),
    ],
)
def test_any_axes_on_each_back_end(rng, shape, dtype, options, implementation):
    x, options = sample(rng, shape, dtype), {"dtype": "int4", **options}
    beats_range(mse(x, implementation=implementation, **options), x, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axis"), [((0, 8), 1), ((4, 1), 1), ((), None), ((3,), ())])
def test_empty_arrays_and_slices_of_one(shape, axis):
    x = np.full(shape, 0.3, f32)
    np.testing.assert_allclose(mse(x, axis, dtype="int4"), x, 1e-6)


def _exported(fn):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 64"), f32)
    return jax.export.export(jax.jit(fn))(spec).call


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda fn: jax.vmap(fn, 1, 1), id="vmap", marks=pytest.mark.slow),
        pytest.param(ops.fuse, id="fuse", marks=pytest.mark.slow),
        slow_unless(False, lambda fn: lambda x: ops.plan(fn, x)(x)),
        slow_unless(False, _exported),
    ],
)
def test_under_transformations(rng, wrap):
    x = sample(rng, (3, 4, 64), f32)
    beats_range(wrap(lambda x: mse(-x, **INT4))(-x), x, 0.85, **INT4)


@pytest.mark.slow
@on("automatic", "explicit")
@pytest.mark.parametrize(
    ("split", "width", "size"),
    [("by_rows", 77, 32), ("by_columns", 256, 32), ("by_columns", 64, None)],
)
def test_on_a_mesh_nothing_is_gathered(rng, devices, split, width, size):
    x, options = sample(rng, (8, width), f32), {"dtype": "int4", "group_size": size}
    program = Program.run(functools.partial(mse, **options), getattr(devices, split)(x))
    beats_range(jax.device_get(program.result), x, 0.9, **options)
    assert not program.collectives or program.only_all_reduces(8)


@pytest.mark.thorough
@pytest.mark.parametrize(("backend", "copies"), [("native", 1), slow_unless(False, "xla", 6)])
def test_the_candidates_are_not_stored(native, backend, copies):
    spec = jax.ShapeDtypeStruct((1024, 1024), f32)
    search = jax.jit(functools.partial(mse, implementation=backend, **INT4))
    assert temporaries(search.lower(spec).compile()) < copies * 4 * spec.size


def test_gradients():
    x = np.ones((2, 32), f32)
    with pytest.raises(ops.UnsupportedError, match="fake_quantize"):
        jax.grad(lambda x: mse(x).scale.sum())(x)
    total = jax.jit(jax.grad(lambda x: ops.fake_quantize(x, method="mse").sum()))
    assert_same(total(x), x)


@pytest.mark.parametrize("operator", [ops.dynamic_quantize, ops.fake_quantize])
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"method": "GPTQ"}, ops.ArgumentError, "quantize_weights"),
        ({"method": None}, ops.ArgumentError, "'range' or 'mse'"),
        ({"scale_dtype": "int8"}, ops.DTypeError, "scale_dtype.*float16, bfloat16, float32"),
        ({"scale_dtype": "float16", "dtype": "mxfp4"}, ops.ArgumentError, "scales of its own"),
    ],
)
def test_bad_options(operator, options, error, words):
    with pytest.raises(error, match=words):
        operator(np.ones((4, 32), f32), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"method": "mse"}, "no search"), ({"scale_dtype": "float16"}, "float32")],
)
def test_neither_a_given_scale_nor_a_target_takes_the_options(options, words):
    x = np.ones((4, 32), np.float16)
    with pytest.raises(ops.ArgumentError, match="one is given"):
        ops.fake_quantize(x, scale=1.0, **options)
    with ops.target("A2"), pytest.raises(ops.JaxOpsError, match=words):
        ops.dynamic_quantize(x, **options)
