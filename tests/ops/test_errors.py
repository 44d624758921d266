"""Bad input gets an error that names the operator and the cause, before anything runs."""

import array

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from jax_ops import ArgumentError, DTypeError, ShapeError, UnsupportedError

x = np.ones((4, 6), np.float32)
codes = np.ones((4, 6), np.int8)
wide = np.array([2**40 + 1, 5])

BAD_CALLS = [
    ("reduce_max", (x, 2), {}, ShapeError, r"axis 2 is out of range for shape \(4, 6\)"),
    ("reduce_max", (x, -3), {}, ShapeError, "use -2 to 1"),
    ("reduce_min", (x, (1, -1)), {}, ShapeError, "more than once"),
    ("reduce_max", (x[:0], 0), {}, ShapeError, "length 0"),
    ("reduce_max", (x[:0],), {}, ShapeError, "length 0"),
    ("reduce_max", (x[0, 0], 0), {}, ShapeError, "a scalar has no axes"),
    ("reduce_max", (x, 1.0), {}, ArgumentError, "must be an integer"),
    ("reduce_max", (x, True), {}, ArgumentError, "must be an integer"),
    ("reduce_max", (x, "rows"), {}, ArgumentError, "must be an integer"),
    ("reduce_max", (x,), {"keepdims": "no"}, ArgumentError, "True or False"),
    ("reduce_max", (x,), {"implementation": "cuda"}, ArgumentError, "'xla', 'native', 'pallas'"),
    ("reduce_max", (x.astype(np.complex64),), {}, DTypeError, "complex64, but must be one of"),
    ("reduce_max", (np.ma.masked_less(x, 0),), {}, DTypeError, "masked array"),
    ("reduce_max", ([np.ma.masked_less(x, 0)] * 2,), {}, DTypeError, "masked array"),
    ("reduce_max", (array.array("q", wide),), {}, DTypeError, "enable_x64"),
    ("reduce_max", (memoryview(wide),), {}, DTypeError, "enable_x64"),
    ("reduce_max", (None,), {}, DTypeError, "must be an array"),
    ("reduce_max", ([[1], [2, 3]],), {}, DTypeError, "must be an array"),
    ("reduce_max", ([2**40 + 1, 5],), {}, DTypeError, "too large|out of bounds"),
    ("reduce_max", (wide,), {}, DTypeError, "enable_x64"),
    ("reduce_max", (list(wide),), {}, DTypeError, "enable_x64"),
    ("reduce_absmax", (codes,), {}, DTypeError, "int8, but must be one of float16"),
    ("add", (x, codes), {}, DTypeError, "share one dtype"),
    ("add", (x, x.T), {}, ShapeError, r"x \(4, 6\) and y \(6, 4\) do not broadcast"),
    ("add", (wide, 1), {}, DTypeError, "enable_x64"),
    ("add", (codes, 0.5), {}, DTypeError, "int8 cannot hold"),
    ("add", (x, 1j), {}, DTypeError, "complex"),
    ("mul", (codes, 300), {}, DTypeError, "-128 to 127"),
    ("less", (codes, 300), {}, DTypeError, "int8 cannot hold"),
    ("greater", (codes.view(np.uint8), -1), {}, DTypeError, "uint8 cannot hold"),
    ("muls", (x, x), {}, ShapeError, "use mul"),
    ("muls", (x, "2"), {}, DTypeError, "real number"),
    ("realdiv", (codes, codes), {}, DTypeError, "int8, but must be"),
    ("sin", (codes,), {}, DTypeError, "int8, but must be"),
    ("cast", (x, "float33"), {}, DTypeError, "not a dtype"),
    ("cast", (x, None), {}, DTypeError, "not a dtype"),
    ("cast", (x, np.int64), {}, DTypeError, "enable_x64"),
    ("quantize", (codes, 1.0), {}, DTypeError, "x is int8"),
    ("quantize", (x, x[:, 0]), {}, ShapeError, "do not broadcast"),
    ("quantize", (x[0], x), {}, ShapeError, "would enlarge"),
    ("quantize", (x, 1.0), {"dtype": "int16"}, DTypeError, "int8, uint8, float8_e4m3fn"),
    ("dequantize", (x, 1.0), {}, DTypeError, "values is float32"),
    ("dequantize", (codes, 1.0), {"dtype": "int8"}, DTypeError, "dtype is int8"),
    ("dynamic_quantize", (x,), {"group_size": 0}, ArgumentError, "positive"),
    ("dynamic_quantize", (x, ()), {"group_size": 2}, ArgumentError, "each quantised axis"),
    ("dynamic_quantize", (x,), {"dtype": "uint8"}, ArgumentError, "asymmetric=True"),
    (
        "dynamic_quantize",
        (x,),
        {"dtype": "float8_e5m2", "asymmetric": True},
        ArgumentError,
        "symmetric only",
    ),
    ("dynamic_quantize", (x[:, :0],), {}, ShapeError, "length 0"),
    ("dynamic_quantize", (x.astype(np.float64),), {}, DTypeError, "enable_x64"),
]


@pytest.mark.parametrize(("name", "arguments", "options", "error", "words"), BAD_CALLS)
def test_a_bad_call_is_refused_while_tracing(name, arguments, options, error, words):
    with jax.enable_x64(False), pytest.raises(error, match=f"(?s)^{name}: .*({words})"):
        jax.eval_shape(lambda: getattr(ops, name)(*arguments, **options))


@pytest.mark.parametrize("argument", [wide, array.array("q", wide), wide[0], np.ma.ones(2, "f4")])
def test_fuse_loses_no_part_of_an_argument(argument):
    with jax.enable_x64(False), pytest.raises(DTypeError, match=r"^fuse: .*(enable_x64|masked)"):
        ops.fuse(abs)(argument)


@pytest.mark.parametrize("function", [ops.add, ops.sub, ops.mul])
@pytest.mark.parametrize("number", [300, -129])
def test_an_array_of_python_integers_must_fit_the_other_type(function, number):
    with pytest.raises(DTypeError, match=f"x holds {number}, which int8 cannot hold"):
        function(jnp.full(6, number), codes)
    assert function(jnp.full(6, 127), codes).dtype == np.int8


def test_errors_are_also_the_builtin_kinds():
    assert issubclass(DTypeError, ops.JaxOpsError) and issubclass(DTypeError, TypeError)
    for error in (ShapeError, ArgumentError, UnsupportedError):
        assert issubclass(error, ops.JaxOpsError) and issubclass(error, ValueError)


def test_a_traced_axis_is_refused():
    with pytest.raises(ArgumentError, match="known while tracing"):
        jax.jit(ops.reduce_max)(x, 1)


@pytest.mark.parametrize("function", [ops.reduce_max, ops.dynamic_quantize])
@pytest.mark.parametrize(
    ("implementation", "platform"), [("pallas", "cpu"), ("native", "cuda"), ("native", "tpu")]
)
def test_a_named_implementation_never_falls_back(function, implementation, platform):
    traced = jax.jit(lambda x: function(x, implementation=implementation)).trace(x)
    with pytest.raises(UnsupportedError, match=f"'{implementation}' cannot run: it needs"):
        traced.lower(lowering_platforms=(platform,))


@pytest.mark.parametrize(
    ("scale", "offset", "words"),
    [(x[0], None, "same rank"), (x[:3], None, "divide"), (x[:, :1], x[:1], "that of scale")],
)
def test_a_quantized_array_put_together_wrongly(scale, offset, words):
    with pytest.raises(ShapeError, match=words):
        ops.QuantizedArray(codes, scale, offset).dequantize()
