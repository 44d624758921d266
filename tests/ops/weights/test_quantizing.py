"""Which leaves `quantize_weights` replaces, along which axes, and how well."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as ops
from jax_ops._ops.weights import quantize
from tests.support.weights import PICKS, PROGRAMS, assert_near, in_floats, normal

INT4 = {"dtype": "int4", "group_size": 32}


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(quantize, "_FEWEST_ELEMENTS", 1)


def types(fn, params, *args, **options):
    return jax.eval_shape(lambda p: ops.quantize_weights(fn, p, *args, **options), params)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_weight_is_quantised_along_its_contracted_axes(any_size, name):
    fn, shape, x, axes = PROGRAMS[name]
    weight = types(fn, *(jax.ShapeDtypeStruct(own, np.float32) for own in (shape, x)))
    assert weight.shape == shape
    assert weight.scale.shape == tuple(1 if i in np.ravel(axes) else n for i, n in enumerate(shape))


def model(params, tokens):
    def layer(x, gain):
        return x * gain[:256], None

    x = params["table"][tokens] + params["positions"][: len(tokens)]
    x = lax.scan(layer, x, params["gains"])[0] @ params["dense"] * params["added"].sum(0)
    return jnp.einsum("thd,hdn->tn", x.reshape(-1, 16, 16), params["heads"]) @ params["small"]


@pytest.fixture
def params(rng):
    shapes = dict.fromkeys(("table", "positions", "dense", "added", "unused"), (256, 256))
    shapes |= {"gains": (2, 2**15), "heads": (16, 16, 256), "small": (256, 255)}
    return {name: normal(rng, shape) for name, shape in shapes.items()}


def schemes(weights):
    coded = {name: w for name, w in weights.items() if isinstance(w, ops.QuantizedArray)}
    return {name: (w.dtype.name, w.scale.shape) for name, w in coded.items()}


def test_only_large_matrices_and_tables_change_and_a_table_keeps_8_bits(params):
    weights = ops.quantize_weights(model, params, PICKS[0], **INT4)
    assert schemes(weights) == {
        "table": ("int8", (256, 1)),
        "dense": ("int4", (8, 256)),
        "heads": ("int4", (8, 1, 256)),
    }
    assert all(weights[name] is params[name] for name in params.keys() - schemes(weights).keys())
    expected = ops.dynamic_quantize(params["dense"], 0, **INT4)
    jax.tree.map(np.testing.assert_array_equal, weights["dense"], expected)
    again = ops.quantize_weights(model, weights, PICKS[0])
    assert all(again[name] is weights[name] for name in weights)


@pytest.mark.parametrize(
    ("ruled", "table", "dense"),
    [
        ({}, ("int8", (256, 1)), ("int4", (8, 256))),
        ({"dtype": "int4"}, ("int4", (256, 8)), ("int4", (8, 256))),
        ({"group_size": 64}, ("int8", (256, 4)), ("int4", (4, 256))),
        ({"dtype": "nvfp4"}, ("float4_e2m1fn", (256, 16)), ("float4_e2m1fn", (16, 256))),
        (
            {"dtype": "float8_e4m3fn", "axis": (0, 1), "group_size": (128, 64)},
            *[("float8_e4m3fn", (2, 4))] * 2,
        ),
    ],
)
def test_a_rule_changes_some_options_or_leaves_a_leaf(params, ruled, table, dense):
    seen = []

    def rule(path, leaf):
        seen.append((jax.tree_util.keystr(path), leaf.shape))
        return None if leaf.ndim == 3 else ruled

    weights = types(model, params, PICKS[0], rule=rule, asymmetric=True, **INT4)
    assert schemes(weights) == {"table": table, "dense": dense}
    assert seen == [(f"['{name}']", params[name].shape) for name in ("dense", "heads", "table")]


def test_rows_of_a_large_table_meet_a_matrix_directly():
    def fn(params, tokens):
        return jnp.einsum("thd,hdn->tn", params["table"][tokens], params["out"])

    shapes = {"table": (1024, 4, 64), "out": (4, 64, 256)}
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    assert schemes(types(fn, params, PICKS[0], **INT4)) == {
        "table": ("int8", (1024, 1, 1)),
        "out": ("int4", (4, 2, 256)),
    }


def test_one_array_in_two_places_stays_one(params):
    weights = ops.quantize_weights(
        lambda p, x: x @ p[0] @ p[1], [params["dense"]] * 2, np.ones(256)
    )
    assert weights[0] is weights[1]
    assert weights[0].dtype == np.int8


def test_numpy_leaves_in_any_layout_give_the_same_codes(params):
    strided = {name: np.asfortranarray(x, np.float64) for name, x in params.items()}
    found, expected = (ops.quantize_weights(model, p, PICKS[0]) for p in (strided, params))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_model_of_mixed_floats_keeps_its_types_and_they_are_stored(rng):
    def fn(params, x):
        x, _ = lax.scan(lambda x, w: (x @ w, None), x, params["narrow"])
        return x, x @ params["wide"], params["gain"]

    params = {"narrow": normal(rng, (2, 256, 256), "bfloat16"), "wide": normal(rng, (256, 256))}
    params, x = params | {"gain": jnp.ones(3, "float16")}, normal(rng, 256, "bfloat16")
    weights = pickle.loads(pickle.dumps(ops.quantize_weights(fn, params, x)))
    exported = jax.export.export(jax.jit(ops.with_quantized_weights(fn)))(weights, x)
    found = jax.export.deserialize(exported.serialize()).call(weights, x)
    for own, expected in zip(found, fn(params, x), strict=True):
        assert_near(own, expected, 0.05)
    first = ops.with_quantized_weights(lambda w: w + 0)(weights["narrow"][0].T)
    assert first.dtype == jnp.bfloat16


def correlated(rng, shape):
    """Inputs of which a few directions have most of the energy, as a model's do."""
    return normal(rng, (*shape[:-1], 8)) @ normal(rng, (8, shape[-1])) + normal(rng, shape) / 8


def errors(fn, weight, x, **options):
    """Of "mse" and of "gptq", on other inputs than those of the calibration."""
    calibration, scored = jnp.split(x, 2)
    for method in ("mse", "GPTQ"):
        rounded = ops.quantize_weights(fn, weight, calibration, method=method, **options)
        yield jnp.std(jax.jit(fn)(rounded.dequantize() - weight, scored))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        INT4 | {"scale_dtype": "float16"},
        {"dtype": "uint4", "integer_offset": True, "group_size": 48},
        {"dtype": "nvfp4"},
        *(pytest.param(own, marks=pytest.mark.slow) for own in ({"dtype": "mxfp4"}, {})),
    ],
    ids=str,
)
def test_gptq_lowers_the_error_in_each_kind_of_format(rng, any_size, options, capsys):
    args = (lambda w, x: x @ w), normal(rng, (100, 64)), correlated(rng, (1024, 100))
    nearest, calibrated = errors(*args, **options)
    assert calibrated < 0.6 * nearest
    assert "rounding: 100%" in capsys.readouterr().err


STACKS = {
    "scan": lambda w, x: lax.map(lambda own: own[1] @ own[0], (w, x.swapaxes(0, 1))),
    "picked": lambda w, x: jnp.einsum("tek,ekn->ten", x, w[jnp.array([2, 0, 1])]),
    "batch": lambda w, x: jnp.einsum("tek,ekn->ten", x, w),
    "contracted apart": lambda w, x: jnp.einsum("tek,enk->tn", x, w),
    "ragged": lambda w, x: lax.ragged_dot(x.swapaxes(0, 1).reshape(-1, 64), w, jnp.full(3, len(x))),
}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(STACKS)],
)
def test_gptq_gives_each_matrix_of_a_stack_its_own_inputs(rng, any_size, name):
    """The inputs of the three matrices lie in different directions."""
    x = jnp.stack([correlated(rng, (1024, 64)) for _ in range(3)], 1)
    nearest, calibrated = errors(STACKS[name], normal(rng, (3, 64, 64)), x, **INT4)
    assert calibrated < 0.5 * nearest


@pytest.mark.thorough
def test_gptq_with_few_inputs_dead_ones_and_an_expert_that_none_reaches(rng, any_size):
    weight = normal(rng, (2, 64, 64)).at[0, :32, 0].set(0).at[0, 3, 1].set(np.nan)
    x = (normal(rng, (2, 64)) * np.logspace(-3, 4, 64)).at[:, ::3].set(0)
    found = ops.quantize_weights(lambda w, x: x @ w[0], weight, x, method="gptq", **INT4)
    nearest = ops.dynamic_quantize(weight, 1, method="mse", **INT4)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(nearest))
    np.testing.assert_allclose(found[1], nearest[1], atol=1e-6)
    assert not np.asarray(found)[0, :32, 0].any()
    wrong = [np.nanstd(x @ (own.dequantize() - weight)[0]) for own in (found, nearest)]
    assert wrong[0] < wrong[1] / 2


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"method": "awq"}, ops.ArgumentError, "'range', 'mse' or 'gptq'"),
        ({"bits": 4}, ops.ArgumentError, "unknown option 'bits'"),
        ({"dtype": "int3"}, ops.DTypeError, "int3"),
        ({"rule": {}}, ops.ArgumentError, "rule must be a function"),
        ({"rule": lambda *_: True}, ops.ArgumentError, r"params\['dense'\]: rule must give a dict"),
        ({"rule": lambda *_: {"axis": 2}}, ops.ShapeError, r"params\['dense'\]"),
        ({"method": "gptq"}, ops.ArgumentError, "cannot be traced"),
    ],
)
def test_bad_options_are_named(params, options, error, words):
    with pytest.raises(error, match=f"quantize_weights: .*{words}"):
        types(model, params, PICKS[0], **options)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (jax.ShapeDtypeStruct((64,), np.float32), "must be arrays"),
        pytest.param(np.full(64, np.nan, np.float32), "meets a NaN", marks=pytest.mark.thorough),
    ],
)
def test_a_bad_calibration_batch_is_named(any_size, x, words):
    with pytest.raises(ops.ArgumentError, match=words):
        ops.quantize_weights(lambda w, x: x @ w, jnp.ones((64, 64)), x, method="gptq")


def test_the_quantised_model_is_near_the_float_one(params):
    weights = ops.quantize_weights(model, params, PICKS[0])
    found = jax.jit(ops.with_quantized_weights(model))(weights, PICKS[0])
    assert_near(found, jax.jit(model)(in_floats(weights), PICKS[0]))
    assert_near(found, jax.jit(model)(params, PICKS[0]), 0.03)
