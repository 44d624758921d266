"""`with_quantized_weights` gives what the function gives on the dequantised weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as ops
from tests.support.weights import (
    FORMATS,
    PICKS,
    PROGRAMS,
    assert_near,
    dequantised,
    in_floats,
    normal,
    random_program,
)


def case(rng, name, form="int8"):
    fn, shape, x, axis = PROGRAMS[name]
    weight = ops.dynamic_quantize(normal(rng, shape), np.ravel(axis)[-1], **FORMATS[form])
    return fn, weight, normal(rng, x)


def every_program_in_some_format():
    for i, name in enumerate(PROGRAMS):
        for j, form in enumerate(FORMATS):
            yield pytest.param(name, form, marks=[pytest.mark.slow] * ((i + j) % 4 > 0))


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "form"), list(every_program_in_some_format()))
def test_a_program_runs_on_the_codes(rng, native, name, form):
    fn, weight, x = case(rng, name, form)
    plan = ops.plan(ops.with_quantized_weights(fn), weight, x)
    assert_near(plan(weight, x), jax.jit(fn)(weight.dequantize(), x))
    assert "dequantised" not in str(plan)
    assert "native" in next(line for line in str(plan).splitlines() if "quantized_matmul(" in line)


TRANSFORMATIONS = {
    "eager": lambda fn: fn,
    "grad": lambda fn: jax.jit(jax.grad(lambda w, x: jnp.sin(fn(w, x) / 8).sum(), 1)),
    "vmap": lambda fn: jax.jit(lambda w, x: jax.vmap(fn, (None, 0))(w, jnp.stack([x, -x]))),
    "vmap of weights": lambda fn: jax.jit(
        lambda w, x: jax.vmap(fn, (0, None))(jax.tree.map(lambda a: jnp.stack([a, -a]), w), x)
    ),
    "fuse": ops.fuse,
    "export": lambda fn: lambda *args: jax.export.export(jax.jit(fn))(*args).call(*args),
}


def transformed_programs():
    for i, name in enumerate(PROGRAMS):
        for j, how in enumerate(TRANSFORMATIONS):
            if not ((how == "grad" and "while" in name) or ("vmap" in how and name == "ragged")):
                is_slow = (i + j) % 6 and (how, name) not in (("grad", "custom_vjp"),)
                yield pytest.param(name, how, marks=[pytest.mark.slow] * bool(is_slow))


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "how"), list(transformed_programs()))
def test_a_program_under_a_transformation(rng, name, how):
    fn, weight, x = case(rng, name)
    transform, floats = TRANSFORMATIONS[how], weight.dequantize()
    expected = transform(fn)(floats, x)
    if how == "vmap of weights":  # both codes and scales were negated
        expected = expected[jnp.zeros(2, int)]
    assert_near(transform(ops.with_quantized_weights(fn))(weight, x), expected)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 24)) for n in range(600)]
)
def test_a_random_program(seed):
    fn, weight, x = random_program(np.random.default_rng(seed))
    product, floats = jax.jit(ops.with_quantized_weights(fn))(weight, x)
    expected = jax.jit(fn)(weight.dequantize(), x)
    assert_near(product, expected[0])
    np.testing.assert_array_equal(floats, expected[1])


@pytest.mark.sampled
@pytest.mark.parametrize("activations", ["per_row", "PER_GROUP"])
@pytest.mark.parametrize("name", ["dense", "picked", "scan"])
def test_activations_are_quantised_as_in_the_matmul(rng, name, activations):
    fn, weight, x = case(rng, name)
    product = functools.partial(ops.quantized_matmul, activations=activations)
    expected = {
        "dense": lambda x: product(x, weight),
        "picked": lambda x: jnp.array(
            [[product(row, weight[i]) for i in own] for row, own in zip(x, PICKS, strict=True)]
        ),
        "scan": lambda x: lax.scan(
            lambda x, w: (jnp.tanh(product(x, w) / 8), x), x, weight, reverse=True
        )[1],
    }[name]
    own = functools.partial(ops.with_quantized_weights(fn, activations=activations), weight)
    for transform in (lambda f: f, lambda f: jax.grad(lambda x: (f(x) ** 2).sum())):
        assert_near(jax.jit(transform(own))(x), jax.jit(transform(expected))(x))


def test_a_plan_names_each_weight_that_is_dequantised_and_why(rng):
    @jax.jit
    def layer(w, x):
        return x @ (w + 1)

    def model(params, x):
        _ = jnp.exp(params["unused"])
        return (
            layer(params["b"], layer(params["a"], x)) @ params["kept"]
            + params["table"][PICKS[0, 0]]
        )

    weight = ops.dynamic_quantize(normal(rng, (64, 64)), 0)
    params = dict.fromkeys(("a", "b", "kept", "unused"), weight) | {"table": weight.T}
    place = f"{__file__}:{layer.__wrapped__.__code__.co_firstlineno + 2}"
    assert dequantised(ops.fuse(ops.with_quantized_weights(model)), params, normal(rng, 64)) == [
        f"params['{name}'] add takes floats, at {place}" for name in "ab"
    ]


def decoding_step(params, x):
    def layer(x, own):
        hidden = jnp.einsum("td,tkdh->tkh", x, own["experts"][PICKS[:1]]).sum(1)
        return jnp.tanh(hidden @ own["out"].T), None

    return (
        lax.scan(layer, x + params["table"][PICKS[0, :1]], params["layers"])[0] @ params["table"].T
    )


@pytest.mark.parametrize("form", ["int8", pytest.param("nvfp4", marks=pytest.mark.thorough)])
def test_decoding_copies_no_weight_and_not_even_its_codes(rng, native, form):
    shapes = {"table": (512, 512), "layers": {"experts": (2, 4, 512, 512), "out": (2, 512, 512)}}
    params = jax.tree.map(lambda s: jnp.ones(s), shapes, is_leaf=lambda s: isinstance(s, tuple))
    x = normal(rng, (1, 512))
    weights = jax.eval_shape(
        lambda: ops.quantize_weights(decoding_step, params, x, **FORMATS[form])
    )
    compiled = jax.jit(ops.with_quantized_weights(decoding_step)).lower(weights, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 512 // 8


def test_a_backward_pass_makes_no_floats_of_a_weight(rng, native):
    def model(weights, adapters, x):
        for w, (down, up) in zip(weights, adapters, strict=True):
            x = jnp.tanh(x @ w + x @ down @ up)
        return x.sum()

    weights = [ops.dynamic_quantize(normal(rng, (256, 256)) / 16, 0, dtype="int4")] * 2
    adapters, x = [(normal(rng, (256, 2)), normal(rng, (2, 256)) / 32)] * 2, normal(rng, (3, 256))
    own = jax.jit(jax.grad(ops.with_quantized_weights(model), 1))
    compiled = own.lower(weights, adapters, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * 256
    expected = jax.jit(jax.grad(model, 1))(in_floats(weights), adapters, x)
    jax.tree.map(assert_near, compiled(weights, adapters, x), expected)


@pytest.mark.thorough
def test_a_slice_of_picked_experts_copies_no_codes(rng, native):
    def fn(w, x):
        gate, up = (jnp.einsum("td,tkdf->tkf", x, own) for own in jnp.split(w[PICKS], 2, -1))
        return gate * up

    weight, x = ops.dynamic_quantize(normal(rng, (4, 256, 256)), 1), normal(rng, (3, 256))
    plan = ops.plan(ops.with_quantized_weights(fn), weight, x)
    assert plan.workspace_size < 256 * 256
    assert_near(plan(weight, x), fn(weight.dequantize(), x))


@pytest.mark.thorough
def test_an_export_may_have_a_symbolic_batch(rng):
    def fn(params, cache, tokens):
        x = params["table"][tokens]
        x = jnp.einsum("td,tdh->th", x, params["experts"][tokens % 4]) @ params["table"].T
        return jnp.einsum("tv,tvn->tn", x, cache)

    shapes = {"table": (40, 64), "experts": (4, 64, 64), "cache": (3, 40, 8)}
    params = {name: ops.dynamic_quantize(normal(rng, shape)) for name, shape in shapes.items()}
    args = params, params.pop("cache"), PICKS[:, 0]
    specs = jax.export.symbolic_args_specs(args, (None, "batch, ...", "batch"))
    exported = jax.export.export(jax.jit(ops.with_quantized_weights(fn)))(*specs)
    assert_near(exported.call(*args), fn(*in_floats(args)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: object
    last: object


@pytest.mark.parametrize("change", [lambda old, x: old + 1, lambda old, x: x, lambda old, x: 0])
def test_a_change_of_an_object_is_returned_or_refused(rng, change):
    def step(model, x):
        model["layer"].last = change(model["layer"].last, x)
        model["local"] = x
        return x, model["layer"]

    x = normal(rng, 8)
    model = {"layer": Layer(ops.dynamic_quantize(normal(rng, (8, 8))), jnp.zeros(8))}
    np.testing.assert_array_equal(ops.with_quantized_weights(step)(model, x)[1].last, change(0, x))
    with pytest.raises(ops.UnsupportedError, match=r"changes model\['layer'\]\.last"):
        ops.with_quantized_weights(lambda model, x: step(model, x)[0])(model, x)


def test_other_arguments_and_results_pass_as_they_are(rng):
    def step(params, x, name, *, train):
        return params, x @ params["w"] if train else x, {name: None, "count": 3}

    params = {"w": ops.dynamic_quantize(normal(rng, (8, 8)), 0), "activation": jnp.tanh}
    x = np.ones(8, np.float32)
    same, y, rest = ops.with_quantized_weights(step)(params, x, "key", train=True)
    assert (same["w"].values is params["w"].values, same["activation"]) == (True, jnp.tanh)
    assert rest == {"key": None, "count": 3}
    assert_near(y, x @ params["w"].dequantize())
    assert ops.with_quantized_weights(step)(in_floats(params), x, "key", train=False)[1] is x


@pytest.mark.parametrize("wrap", [jax.jit, pytest.param(ops.fuse, marks=pytest.mark.thorough)])
def test_weights_that_a_loop_or_a_call_hands_back_stay_quantised(rng, wrap):
    @wrap
    def step(w, x):
        return lax.scan(lambda own, _: ((own[0], own[1] @ own[0]), None), (w, x), length=2)[0]

    weight, x = ops.dynamic_quantize(normal(rng, (8, 8)), 0), normal(rng, 8)
    same, y = ops.with_quantized_weights(step)(weight, x)
    np.testing.assert_array_equal(same.values, weight.values)
    assert_near(y, step(weight.dequantize(), x)[1])


@pytest.mark.parametrize("wrap", [jax.jit, pytest.param(ops.fuse, marks=pytest.mark.thorough)])
def test_a_compiled_function_is_not_compiled_again(rng, wrap, caplog):
    fn = ops.with_quantized_weights(wrap(lambda w, x: jnp.tanh(x @ w)))
    args = ops.dynamic_quantize(normal(rng, (8, 8)), 0), normal(rng, 8)
    counts = []
    with jax.log_compiles():
        for _ in range(2):
            fn(*args)
            counts.append(caplog.text.count("Compiling"))
    assert 0 < counts[0] == counts[1]


def test_a_leaf_from_a_file_stands_for_the_floats_beside_it(rng):
    def model(params, x):
        return lax.scan(lambda x, w: (x @ w * params["gain"], None), x, params["w"])[0]

    params = {
        "w": ops.dynamic_quantize(normal(rng, (2, 32, 32)), 1),
        "gain": jnp.ones(32, "bfloat16"),
    }
    x = normal(rng, 32, "bfloat16")
    expected = model(in_floats(params, jnp.bfloat16), x)
    assert_near(ops.with_quantized_weights(model)(params, x), expected, 2**-6)


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [((3,), {}, "fn must be a function"), ((abs,), {"activations": "int8"}, "'per_row'")],
)
def test_bad_options_are_named(args, options, words):
    with pytest.raises(ops.ArgumentError, match=f"with_quantized_weights: .*{words}"):
        ops.with_quantized_weights(*args, **options)
