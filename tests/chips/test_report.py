"""What a report checks, what it admits to leaving out, and that equal calls get one verdict."""

import doctest
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from jax_ops.ascend import aclnn, atb
from tests.support import manual
from tests.support.flax import require_flax
from tests.support.operations import create

S = jax.ShapeDtypeStruct
F16, BF16 = S((4, 32), "float16"), S((4, 32), "bfloat16")
WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": lambda f: jax.checkpoint(jax.jit(f)),
    "scan": lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "while": lambda f: lambda x: jax.lax.while_loop(lambda x: x[0, 0] > 0, f, x),
    "cond": lambda f: lambda x: jax.lax.cond(x[0, 0] > 0, lambda x: x, f, x),
    "fuse": ops.fuse,
    "vmap of fuse": lambda f: jax.vmap(ops.fuse(f)),
}
every_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def test_plain_jnp_gets_no_verdict():
    report = ops.portability(lambda x: jnp.tanh(x @ x.T), BF16)
    assert report.unchecked == ("dot_general", "tanh", "transpose")
    assert "No verdict" in str(report)
    assert "Not checked, in plain jnp: dot_general, tanh, transpose" in str(report)
    assert not any(product in str(report) for product in manual.PRODUCTS)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap, ops.fuse])
def test_a_function_of_jax_itself_is_not_taken_for_ours(wrap):
    assert "exp" in ops.portability(wrap(jax.nn.softmax), F16).unchecked


@every_wrapper
def test_only_what_lies_outside_the_operators_is_unchecked(wrap):
    def model(x):
        return ops.sub(jnp.exp(ops.fake_quantize(x)), ops.reduce_max(x, -1, keepdims=True))

    unchecked = ops.portability(wrap(model), F16).unchecked
    assert set(unchecked) - {"slice", "squeeze", "gt", "convert_element_type"} == {"exp"}


@pytest.mark.parametrize("fn", [ops.sin, jax.jit(ops.sin), create("SIN"), aclnn.MaxV2([1])])
def test_only_a_function_that_was_checked_whole_is_called_supported(fn):
    whole, part = (ops.portability(f, F16) for f in (fn, lambda x: fn(jnp.exp(x))))
    assert "Supported: A3, A2, Training, Inference\n" in str(whole)
    assert "Supported" not in str(part)
    assert all("aclnnMaxV2 and ATB Elewise only" in str(report) for report in (whole, part))


def test_operators_without_a_table_and_backward_passes_are_not_approved():
    text = str(ops.portability(lambda x: ops.reduce_argmax(ops.sin(x)), F16))
    assert "no table: reduce_argmax" in text
    assert "Supported" not in text
    assert ops.portability(jax.grad(lambda x: ops.reduce_max(ops.sin(x))), F16).unchecked


PAIRS = {
    "max": (lambda x: x.max(-1, keepdims=True), lambda x: ops.reduce_max(x, -1)),
    "add": (lambda x: x + x, lambda x: ops.add(x, x)),
    "subtract": (lambda x: x - x, lambda x: ops.sub(x, x)),
    "multiply": (lambda x: x * 2, lambda x: ops.mul(x, 2)),
    "square": (lambda x: x**2, lambda x: ops.mul(x, x)),
    "divide": (lambda x: x / x, lambda x: ops.realdiv(x, x)),
    "negative": (jnp.negative, ops.neg),
    **{name: (getattr(jnp, name), getattr(ops, name)) for name in ("sin", "cos", "tanh")},
    "cast": (lambda x: x.astype("int32"), lambda x: ops.cast(x, "int32")),
    "less": (lambda x: x < 1, lambda x: ops.less(x, 1)),
    "at least": (lambda x: x >= x, lambda x: ops.greater(x, x)),
    "logic": (lambda x: ~(x != x) & (x > x), lambda x: ops.logical_not(ops.equal(x, x))),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_plain_jnp_is_checked_like_our_own_calls(name, dtype):
    plain, ours = (ops.portability(fn, S((4, 32), dtype), plain_jnp=True) for fn in PAIRS[name])
    assert (plain.supported, plain.unchecked, bool(plain.calls)) == (ours.supported, (), True)


@every_wrapper
def test_each_refusal_of_plain_jnp_gives_its_own_line(wrap):
    line = inspect.currentframe().f_lineno

    def model(x):
        x = jnp.sin(x)
        return jnp.sin(jnp.maximum(x, x))

    report = ops.portability(wrap(model), BF16, plain_jnp=True)
    assert (report.supported, "max" in report.unchecked) == (("A3", "A2"), True)
    found = [text.partition(": ")[0] for text in report.refusals("Inference")]
    assert found == [f"sin(bfloat16[4,32]), at {__file__}:{line + n}" for n in (3, 4)]


def test_a_refusal_inside_flax_gives_the_models_line():
    require_flax()
    from flax import nnx

    layer = nnx.Linear(32, 8, dtype="bfloat16", rngs=nnx.Rngs(0))
    report = ops.portability(lambda x: layer(x), BF16, plain_jnp=True)
    assert (report.supported, "dot_general" in report.unchecked) == (("A3", "A2"), True)
    assert all(__file__ in text for text in report.refusals("Training"))


@pytest.mark.parametrize("spec", [F16, BF16, S((4, 30000), "float16")], ids=str)
def test_float_rows_in_a_product_count_as_rows_that_were_quantised_first(spec):
    w = ops.QuantizedArray(S((spec.shape[1], 8), "int8"), S((1, 8), "float32"))

    def supported(**options):
        product = functools.partial(ops.quantized_matmul, **options)
        return ops.portability(product, spec, w).supported

    first = ops.portability(lambda x, w: ops.quantized_matmul(ops.dynamic_quantize(x), w), spec, w)
    assert supported() == first.supported != tuple(manual.PRODUCTS)
    assert supported(activations="per_group") == ()
    assert supported(activations="float") == tuple(manual.PRODUCTS)


def accepted(attempt):
    def works(product):
        try:
            attempt(product)
        except ops.UnsupportedError:
            return False
        return True

    return tuple(filter(works, manual.PRODUCTS))


@pytest.mark.parametrize("inside", [lambda f: f, jax.jit, ops.fuse], ids=["plain", "jit", "fuse"])
@pytest.mark.parametrize(
    ("fn", "axis", "whole", "shape"),
    [
        (ops.dynamic_quantize, 0, ops.dynamic_quantize, (4, 32)),
        (ops.dynamic_quantize, 1, lambda x: ops.dynamic_quantize(x, 0), (4, 32)),
        (ops.sin, 0, ops.sin, (4,)),
        (ops.sin, 0, ops.sin, (2,) * 9),
        (lambda x: ops.add(x, 1), 0, lambda x: ops.add(x, 1), (4,)),
        (ops.reduce_max, 0, lambda x: ops.reduce_max(x, 1), (4, 32)),
    ],
)
def test_vmap_gets_the_verdict_of_the_whole_array(inside, fn, axis, whole, shape):
    spec, mapped = S(shape, "float16"), jax.vmap(inside(lambda x: fn(x)), axis)
    expected = ops.portability(whole, spec)
    assert ops.portability(mapped, spec).calls == expected.calls

    def under_target(product):
        with ops.target(product):
            jax.eval_shape(lambda x: mapped(x), spec)

    assert accepted(under_target) == expected.supported


def test_one_jitted_function_with_and_without_vmap_is_two_calls():
    quantize = jax.jit(lambda x: ops.dynamic_quantize(x))

    def model(x):
        return jax.vmap(quantize)(x), quantize(x[0])

    report = ops.portability(model, F16)
    assert ([call.operands[0].shape for call in report.calls], report.supported) == (
        [(4, 32), (32,)],
        (),
    )
    with pytest.raises(ops.UnsupportedError, match="rank 2 to 8"):
        ops.plan(model, F16, product="A2")


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        ops.fuse,
        lambda f: ops.fuse(jax.jit(f)),
        lambda f: ops.fuse(lambda x: jax.checkpoint(f)(jnp.cumsum(x))),
    ],
    ids=["jit", "fuse", "jit in fuse", "in parts"],
)
def test_a_trace_that_was_made_under_vmap_excuses_no_low_rank(wrap):
    quantize, x = wrap(lambda x: ops.dynamic_quantize(x + x).values), jnp.ones((4, 32), "float16")
    assert ops.portability(quantize, x[0]).supported == ()
    with ops.target("A2"):
        assert jax.vmap(quantize)(x).max() == 127
        with pytest.raises(ops.UnsupportedError, match="rank 2 to 8"):
            quantize(x[0])
        with pytest.raises(ops.UnsupportedError, match="rank 2 to 8"):
            jax.vmap(lambda row: row * quantize(x[0]))(x)


def graph_of(operation):
    return atb.create_operation(atb.GraphParam("g", 1, 1, 0, [atb.Node(operation, [0], [1])]))


@pytest.mark.parametrize("fn", [create("SIN"), aclnn.MaxV2([1]), graph_of(create("TANH"))], ids=str)
def test_a_plan_holds_ascend_operations_to_its_product(fn):
    with pytest.raises(ops.UnsupportedError, match="200I/500 lacks"):
        ops.plan(fn, F16, product="200I/500")
    with pytest.raises(ops.DTypeError, match="Inference does not take bfloat16"):
        ops.plan(jax.jit(fn), BF16, product="Inference")
    assert "for product Inference" in str(ops.plan(fn, F16, product="Inference"))


@pytest.mark.parametrize(
    ("fn", "cells", "words"),
    [
        (functools.partial(ops.dynamic_quantize, asymmetric=True), "ycyc", "only the symmetric"),
        (create("DYNAMIC_QUANT", quant_param=atb.QuantParam(1, True)), "ycyc", "only the symm"),
        (create("QUANT"), "ccnn", "multiplies"),
    ],
)
def test_where_the_manuals_disagree_a_call_runs_with_a_caution(fn, cells, words):
    lines = str(ops.portability(fn, F16)).splitlines()
    assert "".join(cell.strip()[0] for cell in lines[2].split("|")[2:6]) == cells
    assert [words in line for line in lines if line.startswith("Caution")] == [True]
    with ops.target("A2"):
        assert jax.tree.leaves(fn(np.ones((4, 32), "float16")))[0].dtype == np.int8
    assert "aution" not in str(ops.portability(ops.dynamic_quantize, F16))


def mixed(x):
    """Some products refuse its first call, and some have a caution about the second."""
    return ops.sin(x.astype("bfloat16")), ops.dynamic_quantize(x, asymmetric=True)


def column(report, index):
    rows = (line.split("|") for line in str(report).splitlines() if line.startswith("| "))
    return [row[index].strip() for row in rows if "---" not in row[1]]


@pytest.mark.parametrize("product", manual.PRODUCTS)
def test_a_report_for_one_product_shows_no_other(product):
    whole = ops.portability(mixed, F16)
    own = whole.for_product(product)
    lines = str(own).splitlines()
    assert column(own, 2) == column(whole, 2 + list(ops.Product).index(product))
    assert lines[0].count("|") == 3
    assert [line[2:] for line in lines if line.startswith("- ")] == whole.refusals(product)
    assert ("Caution" in str(own)) == (product in ("A2", "Inference"))
    assert "Not checked, in plain jnp: convert_element_type" in lines
    if product in ("A3", "A2"):
        assert own.supported == (product,)
        assert f"Only a part was checked. That part runs on: {product}" in lines
    else:
        assert own.supported == ()
        assert f"Not supported: {product}" in lines


@pytest.mark.parametrize("name", [ops.Product.A2, "a2", "ascend910b4", "Atlas A2 training series"])
def test_a_report_takes_any_name_of_a_product(name):
    report = ops.portability(ops.sin, BF16)
    assert "\nSupported: A2\n" in str(report.for_product(name))
    assert report.for_product("Training").for_product(name).products == ("A2",)


@pytest.mark.parametrize("name", ["A4", "", None, ["A2"]])
def test_a_report_for_an_unknown_product_lists_the_known_ones(name):
    with pytest.raises(ops.ArgumentError, match=r"Unknown product.*'A2' \(Ascend910B1\)"):
        ops.portability(ops.sin, F16).for_product(name)


def test_plain_jnp_gets_no_verdict_for_one_product_either():
    assert str(ops.portability(jnp.exp, F16).for_product("A2")).startswith("No verdict")


def test_the_example_of_a_report_for_one_product_runs():
    names = {"portability": ops.portability, "sin": ops.sin, "jnp": jnp}
    (example,) = doctest.DocTestFinder().find(ops.PortabilityReport.for_product, globs=names)
    assert doctest.DocTestRunner().run(example) == (0, 2)
