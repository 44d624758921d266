"""`q.at[index].set`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, named, sample
from tests.support.meshes import automatic, on
from tests.support.programs import Program, generated_kernels, temporaries
from tests.support.rows import slow_unless

f32, at = np.float32, np.s_
SHAPE = (4, 5, 3, 13)
INT4 = {"dtype": "int4", "group_size": 4}


def expected(q, index, values, **options):
    floats, chosen = np.array(q), np.zeros(q.shape, bool)
    floats[index], chosen[index] = values, True
    return np.where(chosen, ops.fake_quantize(floats, **options), np.asarray(q))


def exported(fn, *args):
    """Run `fn` with none of our kernels."""
    return jax.export.export(jax.jit(fn))(*args).call(*args)


@functools.cache
def cache(shape=SHAPE, **options):
    return ops.dynamic_quantize(sample(np.random.default_rng(1), shape, f32), **options or INT4)


@pytest.mark.sampled
@pytest.mark.parametrize("is_exported", [False, slow_unless(False, True)])
@pytest.mark.parametrize(
    "index",
    [
        at[...],
        at[-1],
        at[:, 2, ..., 4:],
        at[1:, ::-2, None, :, 4:12],
        at[..., ::-1],
        at[..., 12:],
        at[[3, 0, 3, -1], [1, 1, 2, 1]],
        at[np.array([[0], [2]]), :, np.uint8([2, 0, 1])],
        at[:, [4, 0], 1, :8],
        at[:, 1, ..., [0, 2], :],
        at[:, np.eye(5, 3, dtype=bool)],
        at[1, True],
        at[2:2],
    ],
    ids=lambda index: " ".join(str(index).split()),
)
def test_indices_are_numpys(rng, index, is_exported):
    q, values = cache(), sample(rng, np.zeros(SHAPE)[index].shape, f32)
    update = lambda q, values: q.at[index].set(values)  # noqa: E731
    found = exported(update, q, values) if is_exported else update(q, values)
    assert jax.tree.structure(found) == jax.tree.structure(q)
    assert_same(found.dequantize(), expected(q, index, values, **INT4))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"dtype": "uint8", "asymmetric": True, "group_size": 32},
        {"dtype": "int4", "asymmetric": True, "scale_dtype": "bfloat16"},
        {"dtype": "uint4", "integer_offset": True, "scale_dtype": "float16", "group_size": 32},
        {"dtype": "float8_e5m2", "axis": (0, 2), "group_size": (2, 32)},
        slow_unless(False, {"dtype": "float4_e2m1fn", "axis": 0}),
        {"dtype": "mxfp4"},
        slow_unless(False, {"dtype": "mxfp8"}),
    ],
    ids=named,
)
def test_each_format_as_the_carry_of_a_scan(rng, options):
    q, values = cache((4, 6, 136), **options), 100 * sample(rng, (3, 4, 136), f32)
    values[1, 0, 0] = np.nan
    step = lambda q, xs: (q.at[:, xs[0]].set(xs[1]), None)  # noqa: E731
    found, _ = jax.lax.scan(step, q, (jnp.array([5, 1, -3]), values))
    assert_same(found.dequantize(), expected(q, at[:, [5, 1, 3]], values.swapaxes(0, 1), **options))


@pytest.mark.parametrize(
    "run", [lambda fn, *args: jax.jit(fn)(*args), slow_unless(False, exported)]
)
def test_traced_indices_wrap_drop_and_repeat(rng, run):
    q, rows = cache((6, 13)), sample(rng, (7, 13), f32) * np.arange(1, 8, dtype=f32)[:, None]
    places = np.int32([2, 6, -4, -7, 5, 2**31 - 1, -1])
    found = run(lambda q, places: q.at[places].set(rows), q, places)
    assert_same(found.dequantize(), expected(q, [2, 5], rows[[2, 6]], **INT4))


@pytest.mark.slow
def test_dynamic_slices_and_integers_that_int32_cannot_hold():
    q = cache((6, 13))
    update = jax.jit(lambda start: q.at[jax.ds(start, 2)].set(3))
    for start, index in [(4, at[4:]), (-3, at[3:5]), (5, at[:0]), (-7, at[:0])]:
        assert_same(update(start).dequantize(), expected(q, index, 3, **INT4))
    for far in (2**32 + 1, np.int64(-(2**32)), jnp.uint32(2**32 - 1)):
        assert_same(q.at[far].set(3.0), q)


@pytest.mark.thorough
def test_a_checkpoints_offsets_stay_whole_and_its_dtypes_stay(rng):
    options = {"dtype": "int4", "integer_offset": True}
    q, row = cache((6, 13), **options), sample(rng, 13, f32)
    stored = dataclasses.replace(q, offset=q.offset.astype("int8"))
    found = stored.at[1].set(row)
    assert found.offset.dtype == np.int8
    assert_same(found[1].dequantize(), oracle.round_trip(row, **options))


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(6, 32), slow_unless(False, (2, 6, 3, 40))])
def test_nvfp4_keeps_its_divisor(rng, shape):
    q = cache(shape, dtype="nvfp4")
    index = at[1] if len(shape) == 2 else at[:, 1]
    x = sample(np.random.default_rng(1), shape, f32)
    larger = q.at[index].set(ops.dynamic_quantize(1000 * x[index], dtype="nvfp4"))
    assert_same(abs(larger[index].dequantize()).max(), abs(q.dequantize()).max())
    assert_same(larger.at[index].set(x[index]), q)
    assert_same(larger.at[index].set(q[index]), q)


@pytest.mark.thorough
def test_an_nvfp4_cache_of_zeros_takes_small_and_large_values(rng):
    x = rng.uniform(-1, 1, (40, 16)).astype(f32) * np.geomspace(3e-3, 2688, 40, dtype=f32)[:, None]
    x[20, 3] = np.inf
    back = np.asarray(ops.dynamic_quantize(np.zeros_like(x), dtype="nvfp4").at[:].set(x))
    errors = abs(back - x).max(1) / abs(x).max(1)
    assert np.isnan(back[20]).all() and (np.delete(errors, 20) < 0.2).all()


@pytest.mark.thorough
def test_a_quantized_value_is_copied_or_else_quantised_again(rng):
    q, x = cache((6, 13)), sample(rng, (2, 13), f32)
    alike = ops.dynamic_quantize(x, **INT4)
    alike = dataclasses.replace(alike, scale=-alike.scale)  # which "range" never makes
    assert_same(q.at[jnp.array([4, 0])].set(alike)[jnp.array([4, 0])], alike)
    assert_same(q.at[:2].set(alike[0])[1], alike[0])
    other = ops.dynamic_quantize(x, dtype="int4")
    assert_same(q.at[:2].set(other), q.at[:2].set(other.dequantize()))


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        pytest.param(INT4, (0, 0, 0), marks=pytest.mark.thorough),
        slow_unless(False, INT4, (None, 0, None)),
        slow_unless(False, INT4, (0, None, None)),
        slow_unless(False, {"dtype": "nvfp4"}, (0, None, None)),
        slow_unless(False, {"dtype": "nvfp4"}, (None, 0, 0)),
    ],
)
def test_under_vmap(rng, options, axes):
    given = cache(**options), jnp.array([4, 0, 9, 2]), sample(rng, (4, 3, 13), f32)
    args = [x[0] if axis is None else x for x, axis in zip(given, axes, strict=True)]
    update = lambda q, place, x: q.at[place].set(x)  # noqa: E731
    for run in (lambda fn, *args: fn(*args), exported):
        found = run(jax.vmap(update, axes), *args)
        for i in range(4):
            own = (x if axis is None else x[i] for x, axis in zip(args, axes, strict=True))
            assert_same(found[i], update(*own))


def append(q, place, x):
    return q.at[:, place].set(x)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["int4", "mxfp8", slow_unless(False, "nvfp4")])
@pytest.mark.parametrize("wrap", [jax.jit, ops.fuse])
def test_no_step_of_xla_reads_the_cache(native, dtype, wrap):
    """XLA's own update of 4 bits has no temporary either, but converts every element."""
    spec = functools.partial(jax.ShapeDtypeStruct, dtype=f32)
    q = jax.eval_shape(functools.partial(ops.dynamic_quantize, dtype=dtype), spec((2, 9999, 64)))
    compiled = wrap(append, donate_argnums=0).lower(q, 0, spec((2, 64))).compile()
    assert temporaries(compiled) < 9999 and generated_kernels(compiled) >= 2
    steps = [line for line in compiled.as_text().splitlines() if ",9999," in line and " = " in line]
    moves = (" parameter(", " custom-call(", " tuple(", " bitcast(", " get-tuple-element(")
    assert steps and not [line for line in steps if not any(name in line for name in moves)]


@pytest.mark.thorough
def test_a_plan_writes_into_the_cache(rng):
    q, x = jax.tree.map(jnp.copy, cache()), sample(rng, (4, 3, 13), f32)
    wanted, address = append(q, 2, x), q.values.unsafe_buffer_pointer()
    plan = ops.plan(append, q, np.int32(0), x)
    found = plan(q, np.int32(2), x, out=q)
    assert found.values.unsafe_buffer_pointer() == address
    assert_same(found, wanted)


@on("automatic", "explicit")
@pytest.mark.parametrize("dtype", ["int4", slow_unless(False, "nvfp4")])
@pytest.mark.parametrize(
    ("spec", "index"),
    [
        pytest.param(("b",), lambda p: at[:, p[0]], marks=pytest.mark.slow, id="batch"),
        slow_unless(False, ("b",), lambda p: at[jnp.arange(4), p]),
        slow_unless(False, (None, "b"), lambda p: at[:, p[0]]),
    ],
)
def test_on_a_mesh_the_cache_stays_where_it_is(rng, devices, dtype, spec, index):
    q, x = cache((4, 1024, 2, 32), dtype=dtype), sample(rng, (4, 2, 32), f32)
    places = np.int32([700, 3, 1023, 256])
    update = lambda q, x, places: q.at[index(places)].set(x)  # noqa: E731
    sharded = jax.tree.map(lambda part: devices.put(part, *spec), q)
    program = Program.run(update, sharded, devices.put(x, spec[0]), devices.put(places))
    assert_same(program.result, update(q, x, places))
    assert program.result.values.sharding.is_equivalent_to(sharded.values.sharding, 4)
    assert max(program.collectives.values(), default=0) <= x.size


@pytest.mark.slow
def test_inside_shard_map(rng):
    q, x = cache(), sample(rng, (4, 3, 13), f32)
    specs = {"in_specs": (jax.P("b"), jax.P(), jax.P("b")), "out_specs": jax.P("b")}
    mapped = jax.shard_map(append, mesh=automatic.mesh, **specs)
    assert_same(jax.jit(mapped)(q, 1, x), append(q, 1, x))


@pytest.mark.slow
def test_scales_have_a_gradient_and_floats_have_none():
    q = cache((6, 13))

    def total(scale, x):
        return dataclasses.replace(q, scale=scale).at[1].set(x).scale.sum()

    assert jax.grad(total)(q.scale, 1.0)[:, 0].tolist() == [1, 0, 1, 1, 1, 1]
    with pytest.raises(ops.UnsupportedError, match=r"QuantizedArray\.at cannot be differentiated"):
        jax.grad(total, 1)(q.scale, 1.0)


ONES = ops.QuantizedArray(np.ones((6, 12), np.int8), np.ones((6, 3), f32))


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        (lambda i: at[0, 3], ops.ShapeError, "axis 1.*groups of 4.*part of a group"),
        (lambda i: at[:, 2:8], ops.ShapeError, "part of a group"),
        (lambda i: at[:, :6], ops.ShapeError, "part of a group"),
        (lambda i: at[:, 0:12:11], ops.ShapeError, "part of a group"),
        (lambda i: at[:, jax.ds(i, 4)], ops.ShapeError, "a traced start"),
        (lambda i: at[i : i + 1], ops.ArgumentError, "jax.ds"),
        (lambda i: at[jnp.arange(6) > i], ops.ArgumentError, "mask must be known"),
        (lambda i: at[np.ones(5, bool)], ops.ShapeError, "mask of shape"),
        (lambda i: at[1.0], ops.ArgumentError, "integers.*1.0"),
        (lambda i: at[0, :, 0], ops.ShapeError, "too many"),
        (lambda i: at[..., ...], ops.ArgumentError, "only one"),
        (lambda i: at[:3], ops.ShapeError, r"\(2, 12\) do not broadcast to \(3, 12\)"),
    ],
)
def test_bad_indices(index, error, words):
    with pytest.raises(error, match=words):
        jax.eval_shape(lambda i: ONES.at[index(i)].set(np.ones((2, 12), f32)), 0)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"values": ONES.values.astype(np.uint8)}, "need an offset"),
        ({"offset": ONES.scale.astype(np.uint8)}, "hold every code"),
        ({"divisor": f32([[2]])}, "no format"),
    ],
)
def test_arrays_that_no_rule_makes(fields, words):
    with pytest.raises(ops.UnsupportedError, match=words):
        dataclasses.replace(ONES, **fields).at[0].set(1.0)
