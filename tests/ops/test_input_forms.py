"""Input in another form, or under JAX's stricter settings, gives the result of the clean form."""

import array
import contextlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from tests.support.operators import every_operator

f32 = np.float32


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "transposed": lambda x: x.T.copy().T,
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "jax": jnp.asarray,
}


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [f32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_array_layouts(rng, form, dtype):
    x = sample(rng, (6, 8), dtype)
    assert_same(every_operator(FORMS[form](x)), every_operator(x))


def test_the_other_byte_order(rng):
    x = sample(rng, (6, 8), f32)
    assert_same(every_operator(x.astype(x.dtype.newbyteorder())), every_operator(x))


def as_tensor(x):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(x.astype(f32)).to(getattr(torch, x.dtype.name))


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        (lambda x: array.array("f", x), "float32"),
        (memoryview, "int16"),
        (lambda x: bytearray(x.tobytes()), "uint8"),
        (lambda x: pytest.importorskip("pandas").Series(x), "float32"),
        (as_tensor, "float32"),
        (as_tensor, "bfloat16"),
        (as_tensor, "float8_e4m3fn"),
    ],
    ids=["array", "memoryview", "bytearray", "pandas", "torch", "torch bfloat16", "torch fp8"],
)
def test_arrays_of_other_libraries(rng, form, dtype):
    def widen(x):
        return ops.cast(x, f32)

    x = sample(rng, 8, dtype)
    for function in (widen, ops.fuse(widen), ops.plan(widen, form(x))):
        assert_same(function(form(x)), x.astype(f32))
    assert_same(widen([form(x)] * 2), np.stack([x, x]).astype(f32))


def test_a_tensor_that_numpy_cannot_read_is_refused():
    with pytest.raises(ops.DTypeError, match=r"reduce_max: x is a Tensor .*requires grad"):
        ops.reduce_max(as_tensor(np.ones(2, f32)).requires_grad_())


SETTINGS = {
    "x64": lambda: jax.enable_x64(True),
    "strict dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict ranks": lambda: jax.numpy_rank_promotion("raise"),
    "debug_nans": lambda: jax.debug_nans(True),
}


@pytest.mark.thorough
@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
def test_strict_settings(rng, jit):
    x = sample(rng, (6, 8), "float16")
    expected = every_operator(x)
    with contextlib.ExitStack() as stack:
        for setting in SETTINGS.values():
            stack.enter_context(setting())
        assert_same((jax.jit(every_operator) if jit else every_operator)(x), expected)
        gradient = jax.grad(lambda x: ops.reduce_absmax(ops.realdiv(x, 2)))(x)
        assert abs(np.asarray(gradient)).sum() == 0.5


@pytest.mark.parametrize(
    "axis",
    [[0, 2], [2, -3], np.array([0, 2]), (np.int8(0), np.int64(2)), range(0, 3, 2), {0, 2}],
    ids=repr,
)
def test_several_axes(rng, axis):
    x = sample(rng, (2, 3, 4), f32)
    assert_same(ops.reduce_max(x, axis), x.max((0, 2)))
    assert_same(ops.dynamic_quantize(x, axis), oracle.dynamic_quantize(x, (0, 2)))


def test_numpy_and_jax_values_as_options(rng):
    x = sample(rng, (2, 4), f32)
    for axis in (np.int64(1), np.array(1), jnp.array(1), jnp.array([1]), [1]):
        assert_same(ops.reduce_max(x, axis, keepdims=np.True_), x.max(1, keepdims=True))
    result = ops.dynamic_quantize(x, asymmetric=1, group_size=np.int32(2), implementation="XLA")
    assert_same(result, oracle.dynamic_quantize(x, asymmetric=True, group_size=2))


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "BFloat16", jnp.bfloat16, ml_dtypes.bfloat16, jnp.dtype("bfloat16")]
)
def test_dtypes(rng, dtype):
    x = sample(rng, 4, f32)
    assert_same(ops.cast(x, dtype), x.astype(ml_dtypes.bfloat16))


def test_dtype_objects_for_codes(rng):
    x = sample(rng, 4, f32)
    for dtype in ("int8", "INT8", np.int8, jnp.int8, np.dtype("int8")):
        assert_same(ops.quantize(x, 0.1, dtype=dtype), oracle.quantize(x, 0.1))


def test_scalars_and_lists():
    with jax.enable_x64(False):
        assert_same(ops.reduce_max([[1, 7], [3, 2]], 0), np.array([3, 7], np.int32))
        assert_same(ops.reduce_max(2.5), f32(2.5))
        assert_same(ops.add(1, 2.5), f32(3.5))
        assert_same(ops.add(np.float16(1), 2), np.float16(3))
        assert_same(ops.muls(np.ones(2, f32), np.float64(0.5)), np.full(2, 0.5, f32))
        assert_same(ops.quantize(45.5, np.float64(7)), np.int8(6))
        assert_same(ops.dequantize(3, 0.5, np.int64(1)), f32(1))
        assert_same(ops.dynamic_quantize(2.0, None), oracle.dynamic_quantize(2.0, None))
