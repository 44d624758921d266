"""A large element-wise operator gets a kernel when it runs alone, and is `jnp` under jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from benchmarks.reference.chains import assert_close
from jax_ops._kernels.cpu.rows import call
from jax_ops._ops.elementwise import TABLE
from jax_ops.ascend import atb
from tests.support.operations import create, execute

pytestmark = pytest.mark.usefixtures("native")
f32 = np.float32
SHAPE = (1031, 1024)


@pytest.fixture
def kernels(monkeypatch):
    """A list that gains an entry for each kernel that is generated."""
    made, run = [], call.run
    monkeypatch.setattr(call, "run", lambda *xs, **named: made.append(xs[0]) or run(*xs, **named))
    jax.clear_caches()
    return made


def case(rng, name, dtype):
    """The operator as a function of arrays, its operands, and NumPy's result."""
    x, y = sample(rng, SHAPE, dtype), sample(rng, SHAPE[1:], dtype)
    if name == "cast":
        return lambda x: ops.cast(x, "float16"), [x], oracle.cast(x, "float16")
    if name == "muls":
        return lambda x: ops.muls(x, 0.1), [x], oracle.elementwise("muls", x, 0.1)
    if name == "quantize":
        return ops.quantize, [x, y], oracle.quantize(x, y)
    if name == "dequantize":
        codes = sample(rng, SHAPE, "int8")
        return ops.dequantize, [codes, y], oracle.dequantize(codes, y, dtype=dtype)
    operands = [x, y][: TABLE[name].arity]
    return getattr(ops, name), operands, oracle.elementwise(name, *operands)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*TABLE, "quantize", "dequantize"])
@pytest.mark.sampled
def test_eagerly_and_in_a_plan_but_not_under_jit(rng, kernels, name, dtype):
    function, operands, expected = case(rng, name, dtype)
    check = assert_close if name in ("sin", "cos", "tanh") else assert_same
    check(jax.jit(function)(*operands), expected)
    assert not kernels
    check(function(*operands), expected)
    assert len(kernels) == 1
    plan = ops.plan(function, *operands)
    check(plan(*operands), expected)
    assert "one generated kernel" in str(plan)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int32"])
def test_a_scalar_beside_integers(rng, kernels, dtype):
    x = sample(rng, SHAPE, dtype)
    assert_same((ops.add(x, 100), ops.less(7, x)), (x + 100, x > 7))
    assert len(kernels) == 2


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("how", [lambda op, *xs: op(*xs), execute], ids=["eager", "two phases"])
def test_an_ascend_operation(rng, kernels, how, in_graph):
    x, y = sample(rng, (2, *SHAPE), "float16")
    op = create("LESS")
    if in_graph:
        op = atb.create_operation(atb.GraphParam("g", 2, 1, 0, [atb.Node(op, [0, 1], [2])]))
    assert_same(how(op, x, y), (x < y).astype(np.int8))
    assert kernels


def test_a_plan_with_more_than_the_operator_leaves_it_to_xla(rng, kernels):
    x = sample(rng, SHAPE, f32)
    assert_same(ops.plan(lambda x: ops.neg(x).T, x)(x), -x.T)
    assert_same(ops.plan(lambda x: ops.neg(jnp.abs(x)), x)(x), -abs(x))
    assert_same(ops.neg(x[:2]), -x[:2])
    assert not kernels


@pytest.mark.parametrize(("size", "count"), [(4095, 0), (4096, 1)])
def test_a_small_array_is_not_worth_a_kernel(kernels, size, count):
    ops.neg(np.ones(size, f32))
    assert len(kernels) == count


def test_eager_transformations(rng):
    x = sample(rng, SHAPE, f32)
    assert_same(jax.grad(lambda x: ops.mul(x, x).sum())(x), 2 * x)
    assert_same(jax.vmap(ops.neg)(x[None]), -x[None])
    with jax.disable_jit():
        assert_same(ops.neg(x), -x)


@pytest.mark.parametrize(
    "function",
    [ops.realdiv, ops.fuse(jnp.divide)],
    ids=["alone", "fused"],
)
def test_debug_nans_finds_them(function):
    x = jnp.zeros(SHAPE)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        jax.block_until_ready(function(x, x))


def test_a_sharded_array_stays_sharded(rng):
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    x = sample(rng, SHAPE, f32)
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "a")))
    result = ops.neg(placed)
    assert result.sharding.is_equivalent_to(placed.sharding, 2)
    assert_same(result, -x)
