"""Product names, `target` and `portability`."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.compilations import compilations
from jax_ops._chips import tables
from jax_ops._cli import products
from tests.support import manual

S = jax.ShapeDtypeStruct
F16, BF16 = S((4, 32), "float16"), S((4, 32), "bfloat16")
FOUR = ("A3", "A2", "Training", "Inference")

NAMES = {
    "A3": "Ascend910_9391 Ascend910_9392 Ascend910_9381 Ascend910_9382 Ascend910_9372 "
    "Ascend910_9361 910_93",
    "A2": "Ascend910B1 Ascend910B2 Ascend910B2C Ascend910B3 Ascend910B4 Ascend910B4-1 Ascend910B",
    "Training": "Ascend910A Ascend910ProA Ascend910ProB Ascend910PremiumA Ascend910 910",
    "Inference": "Ascend310P1 Ascend310P2 Ascend310P3 Ascend310P4 Ascend310P 310P",
    "200I/500": "Ascend310B1 Ascend310B2 Ascend310B3 Ascend310B4 310B",
}


def check(product, fn, *specs):
    with ops.target(product):
        jax.eval_shape(lambda *args: fn(*args), *specs)


def accepts(product, fn, *specs):
    try:
        check(product, fn, *specs)
    except ops.JaxOpsError:
        return False
    return True


@pytest.mark.parametrize("family", NAMES)
def test_every_name_in_any_case_finds_its_family(family):
    for name in (family, *NAMES[family].split()):
        assert {ops.Product(form) for form in (name, name.lower(), name.upper())} == {family}


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Atlas A2 training products", "A2"),
        ("Atlas A2 inference products", "A2"),
        ("Atlas A2 Training Series Product/Atlas 800I A2 Inference Product", "A2"),
        ("Atlas A2 training / inference", "A2"),
        ("Atlas A3 training products / Atlas A3 inference products", "A3"),
        ("Atlas training products", "Training"),
        ("Atlas inference series products", "Inference"),
        ("Atlas 200I/500 A2 inference products", "200I/500"),
        ("Atlas A2 训练系列产品", "A2"),
        ("Atlas 推理系列产品", "Inference"),
    ],
)
def test_names_as_the_manuals_write_them(name, family):
    assert ops.Product(name) == family


@pytest.mark.parametrize(
    "name", ["A4", "Ascend910B9", "Ascend", "", 2, ["A2"], "Atlas products", "Atlas A2/Atlas A3"]
)
def test_an_unknown_product_lists_the_known(name):
    with pytest.raises(ops.ArgumentError, match=r"Unknown product.*'A2'.*'200I/500'"):
        check(name, ops.neg, F16)


CALLS = {
    "MaxV2": ops.reduce_max,
    "MULS": lambda x: ops.muls(x, 2),
    "QUANT_PER_CHANNEL": lambda x: ops.quantize(x, x, np.zeros(32, np.int8)),
    "DEQUANT_PER_CHANNEL": lambda x: ops.dequantize(np.zeros(x.shape, np.int8), x),
    "DYNAMIC_QUANT": ops.dynamic_quantize,
    **{name: getattr(ops, name.lower()) for name in ("COS", "SIN", "NEG", "LOGICAL_NOT", "TANH")},
    **{name: lambda x, name=name: getattr(ops, name.lower())(x, x) for name in manual.BINARY},
}


@pytest.mark.sampled
@pytest.mark.parametrize("operation", CALLS)
def test_each_operator_on_each_product_and_dtype(operation, x64):
    for product in manual.PRODUCTS:
        expected = set(manual.accepted(operation, product))
        if "int8" in expected:
            expected.add("bool")
        taken = {d for d in manual.DTYPES if accepts(product, CALLS[operation], S((4, 32), d))}
        assert taken == expected, product


@pytest.mark.thorough
@pytest.mark.parametrize("product", manual.PRODUCTS)
def test_each_cast(product, x64):
    taken = {
        (source, result)
        for source, result in itertools.product(manual.DTYPES[:9], repeat=2)
        if accepts(product, lambda x, result=result: ops.cast(x, result), S((4,), source))
    }
    assert taken == set(manual.casts(product))


CODES, HALVES = S((4, 32), "int8"), S((32,), "float16")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fn", "specs", "supported"),
    [
        (ops.dynamic_quantize, [S((2, 4096), "float16")], FOUR),
        (ops.dynamic_quantize, [S((2, 4098), "float16")], FOUR[:3]),
        (ops.dynamic_quantize, [S((2, 4097), "float32")], FOUR[:3]),
        (ops.dynamic_quantize, [S((2, 31), "float16")], FOUR[:3]),
        (ops.dynamic_quantize, [S((2, 31), "float32")], FOUR),
        (ops.dynamic_quantize, [S((2, 26624), "float16")], FOUR[:3]),
        (ops.dynamic_quantize, [S((2, 26625), "float16")], ("Training",)),
        (ops.dynamic_quantize, [S((2, 7552), "bfloat16")], FOUR[:2]),
        (ops.dynamic_quantize, [S((2, 7553), "bfloat16")], ()),
        (ops.dynamic_quantize, [S((2, 10**6), "float32")], FOUR[:3]),
        (ops.dynamic_quantize, [HALVES], ()),
        (lambda x: ops.dynamic_quantize(x, asymmetric=True), [F16], FOUR),
        (lambda x: ops.dynamic_quantize(x, 0), [F16], ()),
        (lambda x: ops.dynamic_quantize(x, None), [F16], ()),
        (lambda x: ops.dynamic_quantize(x, group_size=8), [F16], ()),
        (lambda x: ops.dynamic_quantize(x, dtype="float8_e4m3fn"), [F16], ()),
        (lambda x: ops.fake_quantize(x, asymmetric=True, dtype="uint8"), [F16], ()),
        (ops.fake_quantize, [BF16], FOUR[:2]),
        (lambda x: ops.dynamic_quantize(x, integer_offset=True), [F16], ()),
        (lambda x: ops.dynamic_quantize(x, dtype="int4"), [F16], ()),
        (lambda x: ops.dynamic_quantize(x, dtype="mxfp8"), [F16], ()),
        (lambda x: ops.fake_quantize(x, dtype="nvfp4"), [F16], ()),
        (lambda x: ops.fake_quantize(x, scale=0.5), [F16], FOUR),
        (lambda x: ops.fake_quantize(x, scale=0.5, dtype="int4"), [F16], ()),
        (lambda x, s: ops.fake_quantize(x, scale=s, group_size=8), [F16, S((4, 4), "float16")], ()),
        (lambda x: ops.quantize(x, 0.5, dtype="int4"), [F16], ()),
        (lambda x: ops.quantize(x, 0.5, 3), [F16], FOUR),
        (lambda x: ops.quantize(x, 0.5), [S((4, 31), "float16")], FOUR[:3]),
        (lambda x: ops.quantize(x, 0.5, dtype="float8_e5m2"), [F16], ()),
        (ops.quantize, [F16, S((32,), "float32")], ()),
        (ops.quantize, [F16, HALVES, HALVES], ()),
        (ops.dequantize, [CODES, HALVES, CODES], FOUR[:2]),
        (ops.dequantize, [S((4, 32), "uint8"), HALVES], ()),
        (lambda v, s: ops.dequantize(v, s, dtype="float32"), [CODES, HALVES], ()),
        (lambda v: ops.dequantize(v, 0.5, dtype="float16"), [CODES], FOUR[:2]),
        (lambda x: ops.add(1.5, x), [F16], tuple(manual.PRODUCTS)),
        (lambda x: ops.logical_not(ops.less(x, 0)), [F16], FOUR),
        (ops.sin, [S((), "float16")], ()),
        (ops.sin, [S((0, 4), "float16")], ()),
        (ops.sin, [S((1,) * 8, "float16")], FOUR),
        (ops.sin, [S((1,) * 9, "float16")], ()),
        (ops.reduce_max, [S((), "float16")], FOUR),
        (ops.reduce_max, [S((1,) * 8, "float16")], FOUR),
        (ops.reduce_max, [S((1,) * 9, "float16")], ()),
    ],
)
def test_limits_are_the_same_for_target_and_report(fn, specs, supported):
    assert ops.portability(fn, *specs).supported == supported
    assert tuple(p for p in manual.PRODUCTS if accepts(p, fn, *specs)) == supported


@pytest.mark.parametrize(
    ("product", "fn", "spec", "also", "message"),
    [
        ("310p3", ops.reduce_max, BF16, ops.DTypeError,
         r"reduce_max.*MaxV2.*Inference does not take bfloat16.*vendor's manual.*: A3, A2\."),
        ("Training", ops.sin, BF16, ops.DTypeError,
         r"sin.*bfloat16.*project's choice.*: A3, A2\."),
        ("200I/500", lambda x: ops.add(x, x), BF16, ops.DTypeError, "only float16 .the vendor's"),
        ("A3", lambda x: ops.dynamic_quantize(x, dtype="int4"), F16, ops.DTypeError,
         "int8 codes .the vendor's"),
        ("Training", lambda x: ops.dynamic_quantize(x, dtype="int4"), F16, ops.DTypeError,
         "int8 codes .the project's"),
        ("A2", ops.neg, S((4,), "float32"), ops.DTypeError, "float32.*No product accepts it"),
        ("200I/500", ops.tanh, F16, ValueError, r"tanh.*200I/500 lacks.*Training, Inference\."),
        ("A2", ops.dynamic_quantize, S((2, 30000), "float16"), ops.ShapeError,
         r"30000.*A2 needs a last axis of at most 26624.*manual.*: Training\."),
    ],
)  # fmt: skip
def test_a_refusal_names_cause_source_and_alternatives(product, fn, spec, also, message):
    with pytest.raises(ops.UnsupportedError, match=message) as caught:
        check(product, fn, spec)
    assert isinstance(caught.value, also)
    assert caught.value.status is None


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        lambda f: jax.jit(jax.checkpoint(jax.jit(f))),
        lambda f: lambda x: jax.lax.map(f, x),
        ops.fuse,
    ],
    ids=["eager", "jit", "nested", "scan", "fuse"],
)
def test_an_earlier_trace_hides_nothing(wrap):
    fn, x = wrap(lambda x: ops.neg(x)), jnp.ones((2, 4), "bfloat16")
    expected = fn(x)
    with ops.target("A2"):
        assert_same(fn(x), expected)
    for _ in range(2):
        with ops.target("Inference"), pytest.raises(ops.UnsupportedError):
            fn(x)
        assert ops.portability(fn, x).supported == ("A3", "A2")
    assert_same(fn(x), expected)


def test_the_innermost_target_counts_and_only_in_its_thread():
    with ops.target("Inference"), ThreadPoolExecutor(1) as pool:
        assert accepts("A2", ops.neg, BF16)
        assert accepts(None, ops.neg, BF16)
        assert pool.submit(jax.eval_shape, lambda x: ops.neg(x), BF16).result().shape == (4, 32)
        assert ops.portability(ops.neg, BF16).supported == ("A3", "A2")
        with pytest.raises(ops.UnsupportedError):
            jax.eval_shape(lambda x: ops.neg(x), BF16)


def test_the_report_lists_distinct_calls_and_compiles_nothing():
    def model(params, x):
        h = ops.add(ops.add(x, params["bias"]), params["bias"])
        ops.dynamic_quantize(params["w"])
        y = ops.quantized_matmul(h, ops.QuantizedArray(*params["q"]))
        return ops.reduce_min(y), ops.dynamic_quantize(h).dequantize()

    params = {"bias": HALVES, "w": BF16, "q": (S((32, 8), "int8"), S((1, 8), "float32"))}
    with compilations() as compiled:
        report = ops.portability(model, params, F16)
    assert not compiled
    assert report.supported == ("A3", "A2")
    uncovered = ["quantized_matmul", "reduce_min", "QuantizedArray.dequantize"]
    assert [call.operator for call in report.not_covered] == uncovered
    assert len(report.refusals("ascend310b1")) == 2
    rows = [re.split(r" *\| *", line)[1:-1] for line in str(report).splitlines() if "|" in line]
    assert rows[0] == ["Call", *manual.PRODUCTS]
    assert rows[2] == ["add(float16[4,32], float16[32])", *["yes"] * 5]
    assert rows[3][1:] == ["yes", "yes", "no", "no", "no"]
    assert rows[5][1:] == ["not covered"] * 5
    assert len(rows) == 8
    assert "Training does not take bfloat16" in str(report)


def test_the_report_sees_64_bit_input_as_it_is():
    assert ops.portability(ops.sin, np.ones(4, np.float64)).supported == ()
    assert ops.portability(lambda x: ops.cast(x, "int64"), S((4,), "int32")).supported == FOUR[:2]


def test_a_function_without_operators_says_so():
    assert "no jax_ops operator" in str(ops.portability(jnp.sin, F16))


def test_the_docs_name_the_families_and_the_choices_that_the_command_prints(capsys):
    assert products.main() == 0
    printed = capsys.readouterr().out
    assert "Ascend910B4-1" in printed
    docs = (Path(__file__).parents[2] / "docs" / "ascend.md").read_text(encoding="utf-8")
    rows = [re.split(r" *\| *", line)[1:-1] for line in printed.splitlines() if "|" in line]
    for product in ops.Product:
        family, name, _ = next(row for row in rows if row[0] == product)
        assert f"| {family} | {name} |" in docs

    chosen = {name for row in rows if row[-1] == tables.CHOICE for name in row[0].split(", ")}
    names = {tables.VENDOR_NAMES[name] for name in chosen & set(tables.OPERATORS)}
    words = set(re.findall(r"\w+", docs.split("## The project's choices")[1]))
    assert names
    assert {name.removeprefix("ELEWISE_") for name in names} <= words
