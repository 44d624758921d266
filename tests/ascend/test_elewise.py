"""ATB's `ElewiseOperation`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from benchmarks.reference.compilations import compilations
from jax_ops.ascend import DataType, Tensor, Workspace, atb
from tests.support import manual
from tests.support.operations import create, execute

S = jax.ShapeDtypeStruct
ONES = np.ones((4, 32), "f2")


FIELDS = {"quant_param": atb.QuantParam(12.7, False, -3), "muls_param": atb.MulsParam(0.1)}


def inputs_for(name, dtype, rng):
    x, row, offset = (sample(rng, *of) for of in [((4, 32), dtype), (32, dtype), (32, "int8")])
    x[0], x[1, ::2], row[::5] = row, 0, 0
    if name == "QUANT_PER_CHANNEL":
        return x, row, offset
    if name == "DEQUANT_PER_CHANNEL":
        return sample(rng, (4, 32), "int8"), row, offset
    return (x, row) if name in manual.BINARY else (x,)


def expected_for(name, *inputs):
    if name == "QUANT":
        return [oracle.code(inputs[0].astype("f4") * np.float32(12.7) + np.float32(-3), "int8")]
    if name == "QUANT_PER_CHANNEL":
        return [oracle.quantize(*inputs)]
    if name == "DEQUANT_PER_CHANNEL":
        return [oracle.dequantize(*inputs, inputs[1].dtype)]
    if name == "DYNAMIC_QUANT":
        values, scale, _ = oracle.dynamic_quantize(*inputs)
        return [values, scale[..., 0]]
    result = oracle.elementwise(name.lower(), *inputs, *([0.1] if name == "MULS" else []))
    return [result.astype("int8") if result.dtype == bool else result]


def assert_right(name, results, inputs):
    expected = expected_for(name, *inputs)
    if name not in ("SIN", "COS", "TANH"):
        return assert_same(results, expected)
    (got,), (want,) = results, expected
    assert got.dtype == want.dtype
    ulps = 6 if want.dtype == np.float32 else 1
    tolerance = ulps * float(jnp.finfo(want.dtype).eps)
    np.testing.assert_allclose(oracle.widen(got), oracle.widen(want), rtol=tolerance)


@pytest.mark.sampled
@pytest.mark.parametrize("name", manual.ELEWISE[1:])
def test_each_operation_on_each_product_and_dtype(name, rng, refused):
    for product in manual.PRODUCTS:
        accepted = manual.accepted(name, product)
        if not accepted:
            with refused(1, f"ELEWISE_{name}: product {product} lacks.*accept it: A3, A2"):
                create(name, product)
            continue
        op = create(name, product, **FIELDS)
        for dtype in manual.DTYPES:
            inputs = inputs_for(name, dtype, rng)
            if dtype in accepted:
                assert_right(name, op(*inputs), inputs)
            else:
                with refused(6, f"ELEWISE_{name}: product {product} does not take {dtype}"):
                    op(*inputs)


@pytest.mark.parametrize("name", manual.ELEWISE[1:])
def test_the_life_cycle_of_each_operation(name, rng):
    op = create(name, **FIELDS)
    inputs = inputs_for(name, manual.accepted(name, "A2")[-1], rng)
    results = execute(op, *inputs)
    assert_right(name, results, inputs)
    assert (op.name, op.input_num, op.output_num) == (f"ELEWISE_{name}", len(inputs), len(results))


@pytest.mark.parametrize("product", manual.PRODUCTS)
def test_each_cast(product, rng, refused):
    for source, result in itertools.product(manual.DTYPES, repeat=2):
        op, x = create("CAST", product, out_tensor_type=result), sample(rng, (5,), source)
        if (source, result) in manual.casts(product):
            assert_same(op(x), [oracle.cast(x, result)])
        else:
            with refused(6, f"does not take {source} to {result}"):
                op(x)


def test_cast_without_an_out_tensor_type(refused):
    op = create("CAST")
    derived = {"float16": "f4", "bfloat16": "f4", "float32": "f2", "int32": "i8", "int64": "i4"}
    for source, result in derived.items():
        assert op.infer_shape([S((3,), source)]) == [S((3,), result)]
    assert_same(execute(op, np.int32([-1, 2])), [np.int64([-1, 2])])
    assert_same(create("CAST", out_tensor_type=DataType.ACL_FLOAT)(ONES), [ONES.astype("f4")])
    with refused(6):
        op(np.ones(3, "int8"))


def test_asymmetric_dynamic_quant_has_three_outputs_without_the_last_axis(rng):
    op = create("DYNAMIC_QUANT", quant_param=atb.QuantParam(asymmetric=True), out_tensor_type=2)
    x = sample(rng, (1, 3, 8), "float16")
    values, scale, offset = oracle.dynamic_quantize(x, asymmetric=True)
    assert op.output_num == 3
    assert_same(execute(op, x), [values, scale[..., 0], offset[..., 0]])


def test_quant_multiplies_and_quant_per_channel_divides():
    x = np.full((1, 32), 10, "f2")
    (multiplied,) = create("QUANT", quant_param=atb.QuantParam(2.0, input_offset=1))(x)
    (divided,) = create("QUANT_PER_CHANNEL")(x, np.float16([2]), np.int8([1]))
    assert (set(multiplied.tolist()[0]), set(divided.tolist()[0])) == ({21}, {6})


def test_defaults_and_numbers():
    param = atb.ElewiseParam()
    assert (param.elewise_type, param.out_tensor_type, param.rsv) == (0, -1, bytes(8))
    quant, muls = param.quant_param, param.muls_param
    assert (quant.input_scale, quant.asymmetric, quant.input_offset) == (1.0, False, 0)
    assert (muls.var_attr, muls.rsv, quant.rsv) == (0.0, bytes(12), bytes(20))
    names = ["UNDEFINED", *manual.ELEWISE, "TYPE_MAX"]
    assert [(t.value, t.name) for t in atb.ElewiseType] == [
        (number, f"ELEWISE_{name}") for number, name in enumerate(names)
    ]
    assert list(atb.ErrorType) == list(range(30))
    some = {0: "NO_ERROR", 6: "TENSOR_DTYPE", 15: "TENSOR_NUM", 22: "WORKSPACE_SIZE", 29: "_FAIL"}
    assert all(atb.ErrorType(number).name.endswith(end) for number, end in some.items())


@pytest.mark.parametrize(
    ("param", "message"),
    [
        (atb.ElewiseParam(), "UNDEFINED.*names no operation"),
        (atb.ElewiseParam(atb.ElewiseType.ELEWISE_TYPE_MAX), "TYPE_MAX.*names no operation"),
        (atb.ElewiseParam(99), "names no operation"),
        (atb.ElewiseParam("add"), "must be an integer"),
        (atb.ElewiseParam(8, rsv=b"\1" * 8), "rsv"),
        (atb.ElewiseParam(8, atb.QuantParam(rsv=bytes(19))), "rsv of quant_param"),
        (atb.ElewiseParam(8, muls_param=atb.MulsParam(rsv=0)), "rsv of muls_param"),
        (atb.ElewiseParam(2, muls_param=2.0), "must be a MulsParam"),
        (atb.ElewiseParam(2, muls_param=atb.MulsParam("2")), "var_attr must be a real number"),
        (atb.ElewiseParam(6, atb.QuantParam(input_offset=0.5)), "input_offset must be an integer"),
        (atb.ElewiseParam(6, atb.QuantParam(input_offset=2**31)), "32-bit"),
        (atb.ElewiseParam(19, atb.QuantParam(asymmetric=2)), "asymmetric"),
        (atb.ElewiseParam(19, out_tensor_type="uint8"), "out_tensor_type is uint8"),
        (atb.ElewiseParam(1, out_tensor_type=DataType.ACL_STRING), "no JAX dtype"),
        (atb.QuantParam(), "must be an ElewiseParam or a GraphParam"),
    ],
)
def test_bad_parameters(param, message, refused):
    with refused(1, message):
        atb.create_operation(param)


def test_a_parameter_is_copied_and_its_unused_fields_do_nothing():
    param = atb.ElewiseParam()
    param.elewise_type, param.out_tensor_type = atb.ElewiseType.ELEWISE_MULS, DataType.ACL_STRING
    param.quant_param.input_offset = "unused"
    operations = []
    for factor in (0.0, -0.0):
        param.muls_param.var_attr = factor
        operations.append(atb.create_operation(param))
    assert [np.signbit(execute(op, ONES)[0]).all() for op in operations] == [False, True]
    with pytest.raises(AttributeError):
        param.elewiseType = 8


def specs(*shapes, dtype="float16"):
    return [S(shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("name", "product", "inputs", "status"),
    [
        ("ADD", "A2", specs((4,)), 5),
        ("NEG", "A2", specs((4,), (4,)), 5),
        ("NEG", "A2", S((4,), "float16"), 1),
        ("NEG", "A2", [None], 1),
        ("ADD", "A2", [S((4,), "float16"), S((4,), "float32")], 6),
        ("ADD", "A2", specs((4, 3), (4,)), 8),
        ("ADD", "A2", specs((4,), ()), 16),
        ("NEG", "A2", specs(()), 16),
        ("NEG", "A2", specs((1,) * 9), 16),
        ("NEG", "A2", specs((4, 0)), 8),
        ("QUANT", "A2", specs((4, 48)), 8),
        ("QUANT_PER_CHANNEL", "A2", specs((4, 8), (8,), (8,)), 6),
        ("QUANT_PER_CHANNEL", "A2", [*specs((4, 8)), S((8,), "float32"), S((8,), "int8")], 6),
        ("QUANT_PER_CHANNEL", "A2", [*specs((1, 8), (4, 8)), S((8,), "int8")], 8),
        ("QUANT_PER_CHANNEL", "Inference", [*specs((4, 7), (7,)), S((7,), "int8")], 8),
        ("DEQUANT_PER_CHANNEL", "A2", [S((8,), "uint8"), *specs((8,)), S((8,), "int8")], 6),
        ("DYNAMIC_QUANT", "A2", specs((8,)), 16),
        ("DYNAMIC_QUANT", "A3", specs((1, 26625)), 8),
        ("DYNAMIC_QUANT", "Inference", specs((1, 4098)), 8),
    ],
)
def test_refused_inputs(name, product, inputs, status, refused):
    with refused(status):
        create(name, product).infer_shape(inputs)


def test_both_inputs_broadcast_and_a_weak_type_is_a_type(refused):
    assert create("LESS").infer_shape(specs((4, 1, 3), (2, 1))) == [S((4, 2, 3), "int8")]
    with refused(6, "share one dtype"):
        create("ADD")(ONES, jnp.full((4, 32), 1.0))


def test_setup_and_execute_check_the_pack(refused):
    op, out = create("NEG"), Tensor(ONES)
    pack = atb.VariantPack([ONES], [out])
    with refused(1, "earlier setup"):
        op.execute(pack, None, 0, None)
    for status, outs in [
        (15, []),
        (15, [out, out]),
        (6, [Tensor.empty((4, 32), "f4")]),
        (8, [Tensor.empty((32, 4), "f2")]),
        (1, [out.array]),
    ]:
        with refused(status):
            op.setup(atb.VariantPack([ONES], outs))
    with refused(1, "VariantPack"):
        op.setup([ONES])
    size = op.setup(pack)
    with refused(1, r"earlier setup for inputs float16\[2,32\]"):
        op.execute(atb.VariantPack([ONES[:2]], [out]), None, 0, None)
    with refused(22):
        op.execute(pack, Workspace(size), size + 1, None)
    assert_same(out.array, ONES)


def test_execute_repeats_without_compiling_in_the_same_buffer_or_in_place():
    x, y, out = Tensor(ONES), Tensor(ONES), Tensor.empty((4, 32), "f2")
    address = out.array.unsafe_buffer_pointer()
    create("ADD").setup(atb.VariantPack([x, y], [out]))
    with compilations() as compiled:
        op = create("ADD", "Ascend910B1")
        for pack in [atb.VariantPack([x, y], [x])] * 3 + [atb.VariantPack([x, y], [out])] * 2:
            size = op.setup(pack)
            op.execute(pack, Workspace(size), size, None)
    assert not compiled
    assert out.array.unsafe_buffer_pointer() == address
    assert_same([x.array, y.array, out.array], [4 * ONES, ONES, 5 * ONES])


def test_operations_under_transformations_reports_and_other_modes(x64, refused):
    mul, quant = create("MUL"), create("QUANT")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(jax.jit(jax.vmap(quant))(ONES), [ONES.astype("int8")])
        assert_same(jax.grad(lambda x: mul(x, x)[0].sum())(ONES), 2 * ONES)
    report = ops.portability(lambda x: quant(*mul(x, x)), ONES)
    assert [call.operator for call in report.calls] == ["mul", "quant"]
    assert report.supported == ("A3", "A2")
    with refused(6):
        jax.jit(quant)(ONES.astype("f4"))
