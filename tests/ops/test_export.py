"""What leaves the process: exported functions and serialised executables."""

import pickle
import re

import jax
import numpy as np
import pytest
from jax import export
from jax.experimental import serialize_executable

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, bfloat16, sample
from tests.support.fusing import whole_numbers
from tests.support.matmul import UINT8, coded, symmetric_matmul
from tests.support.operators import every_operator
from tests.support.processes import python

f32 = np.float32


def centre(x):
    return ops.sub(x, ops.reduce_max(x, -1, keepdims=True))


def everything(x, w):
    """`x` is [batch, 6, 8], and `w` [8, 4]."""
    rows, weights = ops.cast(x, f32), ops.dynamic_quantize(w, 0, group_size=4, **UINT8)
    return [
        jax.vmap(every_operator)(x),
        [ops.reduce_max(x, axis) for axis in (None, 0, -1, (0, 2))],
        [ops.dynamic_quantize(x, axis, asymmetric=True) for axis in (None, 0, -1)],
        [ops.fake_quantize(x, group_size=4), ops.realdiv(x, x[:1]), ops.quantize(x, x[..., :1])],
        [ops.add(x[:, 0, 0], 1), ops.cast(ops.cast(rows, "int32"), bfloat16)],
        ops.quantized_matmul(x, weights, w[0]),
        ops.quantized_matmul(ops.dynamic_quantize(x, group_size=2), weights, x[..., :4]),
        ops.fuse(lambda x: ops.dynamic_quantize(ops.mul(x, x), group_size=4))(x),
        ops.fuse(centre)(x),
    ]


def batch_of(dtype, *shape):
    return jax.ShapeDtypeStruct((*export.symbolic_shape("batch"), *shape), dtype)


def stored(function, *specs, vjp_order=0, **options):
    exported = export.export(jax.jit(function), **options)(*specs)
    return export.deserialize(exported.serialize(vjp_order))


@pytest.mark.thorough
@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
def test_every_operator_exports_as_plain_stablehlo(rng, symbolic):
    w, x = sample(rng, (8, 4), f32), sample(rng, (3, 6, 8), bfloat16)
    x[1, 2, 3] = np.nan
    spec = batch_of(bfloat16, 6, 8) if symbolic else x
    exported = stored(everything, spec, w, platforms=("cpu", "cuda", "rocm", "tpu"))
    assert set(re.findall(r"custom_call @(\w+)", exported.mlir_module())) <= {"shape_assertion"}
    for rows in (x, x[:1]) if symbolic else (x,):
        assert_same(exported.call(rows, w), jax.jit(everything)(rows, w))


def test_an_exported_function_still_rounds_as_written_and_keeps_nan():
    def function(x, y):
        return ops.realdiv(x, 7), ops.sub(ops.muls(x, 0.1), 2), ops.reduce_max(y)

    x, y = f32([45.5, 25, 45.5]), np.ones(4097, f32)
    y[7] = np.nan
    results = stored(function, batch_of(f32), y).call(x, y)
    assert_same(results, (x / f32(7), x * f32(0.1) - f32(2), f32(np.nan)))


@pytest.mark.parametrize("options", [{}, UINT8], ids=["symmetric", "asymmetric"])
def test_quantised_arrays_go_in_and_come_out(rng, options):
    def layer(x, w):
        return ops.dynamic_quantize(ops.quantized_matmul(x, w), **options)

    x, w = coded(sample(rng, (5, 16), f32), -1, **options), coded(sample(rng, (16, 4), f32), 0)
    (batch,) = export.symbolic_shape("batch")
    spec = jax.tree.map(lambda a: jax.ShapeDtypeStruct((batch, a.shape[1]), a.dtype), x)
    result = stored(layer, spec, w).call(x, w)
    assert isinstance(result, ops.QuantizedArray)
    assert_same(result, layer(x, w))


def test_gradients_are_exported(rng):
    def loss(x):
        return ops.reduce_max(ops.fuse(lambda x: ops.fake_quantize(x) * 2)(x), -1).sum()

    x = sample(rng, (3, 8), f32)
    assert_same(jax.grad(stored(loss, batch_of(f32, 8), vjp_order=1).call)(x), jax.grad(loss)(x))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_function_exports_and_keeps_nan(rng, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (getattr(jax.sharding.AxisType, kind),) * 2)
    x = whole_numbers(rng, 4, 8)
    x[1, 2] = np.nan

    def function(x):
        return ops.reduce_max(x, -1), ops.dynamic_quantize(x), ops.fuse(centre)(x)

    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a", "b")))
    expected = x.max(-1), oracle.dynamic_quantize(x), x - x.max(-1, keepdims=True)
    assert_same(stored(function, sharded).call(sharded), expected)


def test_a_named_kernel_is_not_exported_silently(native):
    with pytest.raises(ValueError, match="jax_ops_reduce"):
        stored(lambda x: ops.reduce_max(x, implementation="native"), np.ones(8, f32))


@pytest.mark.parametrize(
    "function", [ops.reduce_max, ops.dynamic_quantize, lambda x, **how: ops.fuse(abs, **how)(x)]
)
def test_a_named_kernel_refuses_a_symbolic_shape(native, function):
    with pytest.raises(ops.UnsupportedError, match="symbolic shape"):
        stored(lambda x: function(x, implementation="native"), batch_of(f32, 8))


def model(x, values, scale):
    squares = ops.fuse(lambda x: ops.mul(x, x))(x)
    return ops.reduce_max(ops.quantized_matmul(squares, ops.QuantizedArray(values, scale)), -1)


@pytest.fixture
def call(rng):
    """The arguments of `model`, and its result."""
    x, w = sample(rng, (64, 256), f32), coded(sample(rng, (256, 4), f32), 0)
    return (x, w.values, w.scale), symmetric_matmul(x * x, w, f32(0)).max(-1)


def run_elsewhere(folder, payload, script):
    """What `script` leaves in `result`, in a process that has only read `payload`."""
    (folder / "in").write_bytes(pickle.dumps(payload))
    before = f"import pickle, sys, jax, numpy\nfolder = {str(folder)!r}\n"
    load = "def payload(): return pickle.load(open(folder + '/in', 'rb'))\n"
    child = python("-c", f"{before}{load}{script}\nnumpy.save(folder + '/out', result)")
    assert child.returncode == 0, child.stderr
    return np.load(folder / "out.npy")


@pytest.mark.thorough
def test_a_blob_runs_without_the_package(tmp_path, call):
    args, expected = call
    blob = export.export(jax.jit(model))(batch_of(f32, 256), *args[1:]).serialize()
    script = """
sys.modules["jax_ops"] = None
blob, args = payload()
result = jax.export.deserialize(blob).call(*args)
"""
    assert_same(run_elsewhere(tmp_path, (blob, args), script), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("first", ["", "jax.devices()"], ids=["cold", "back end started"])
def test_a_serialised_executable_runs_after_an_import(native, tmp_path, call, first):
    args, expected = call
    compiled = jax.jit(model).lower(*args).compile()
    targets = set(re.findall(r'custom_call_target="jax_ops_(\w+)', compiled.as_text()))
    assert targets == {"reduce", "rows"}
    script = f"""
{first}
import jax_ops
from jax.experimental.serialize_executable import deserialize_and_load
parts, args = payload()
result = deserialize_and_load(*parts, execution_devices=jax.devices()[:1])(*args)
"""
    payload = serialize_executable.serialize(compiled), args
    assert_same(run_elsewhere(tmp_path, payload, script), expected)
