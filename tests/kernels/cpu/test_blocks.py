"""`fuse` on CPU as a loop over blocks of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from jax_ops._kernels import compat
from jax_ops._kernels.cpu import blocks
from tests.support import oracle
from tests.support.arrays import assert_same, mode_for, sample
from tests.support.chains import CHAINS, assert_close

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", 200)


def in_blocks(function, *operands):
    lowered = jax.jit(function).lower(*operands)
    assert "stablehlo.while" in lowered.as_text()
    return lowered.compile()(*operands)


def chain(x, y):
    return ops.less(x, y), ops.dynamic_quantize(ops.mul(x, y), asymmetric=True)


def expected(x, y):
    product = oracle.elementwise("mul", x, y)
    return oracle.elementwise("less", x, y), oracle.dynamic_quantize(product, asymmetric=True)


@pytest.mark.parametrize("name", CHAINS)
def test_chains_with_a_ragged_last_block(rng, small_blocks, name):
    operands = CHAINS[name].sample(rng, 23, 40)
    result = in_blocks(ops.fuse(CHAINS[name].function, implementation="native"), *operands)
    assert_close(result, CHAINS[name].reference(*operands))


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        ((2, 13, 30), (2, 1, 30), "float32"),
        ((13, 2, 30), (30,), "float16"),
        ((3, 500), (3, 1), "float64"),
    ],
)
def test_broadcasting_and_rows_longer_than_a_block(rng, small_blocks, first, second, dtype):
    x, y = sample(rng, first, dtype), sample(rng, second, dtype)
    with mode_for(dtype):
        assert_same(in_blocks(ops.fuse(chain, implementation="native"), x, y), expected(x, y))


@pytest.mark.parametrize("how", ["vmap", "manual", "automatic", "explicit"])
def test_under_vmap_and_on_meshes(rng, small_blocks, how):
    x, y = sample(rng, (2, 4, 11, 30), "float32")
    fused, placed = ops.fuse(chain, implementation="native"), (x, y)
    if how == "vmap":
        fused = jax.vmap(fused, 1, 1)
    else:
        kind = jax.sharding.AxisType.Explicit if how == "explicit" else jax.sharding.AxisType.Auto
        mesh = jax.make_mesh((4,), ("rows",), (kind,))
        placed = jax.device_put(placed, jax.NamedSharding(mesh, jax.P("rows")))
    if how == "manual":
        fused = jax.shard_map(fused, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    compiled = jax.jit(fused).lower(*placed).compile()
    assert " while(" in compiled.as_text()
    assert_same(compiled(*placed), expected(x, y))


@pytest.mark.parametrize(
    ("name", "rows", "looped"),
    [
        ("add_norm_quantize", 8192, True),
        ("silu_gate_quantize", 8192, True),
        ("add_norm_quantize", 256, False),
        ("smooth_quantize", 8192, False),
        ("softmax", 8192, False),
    ],
)
def test_blocks_are_the_default_where_they_spare_a_large_temporary(name, rows, looped):
    lowered = jax.jit(ops.fuse(CHAINS[name].function)).lower(*CHAINS[name].specs(rows, 4096))
    assert ("stablehlo.while" in lowered.as_text()) == (looped and compat.HAS_FAST_CPU_LOOPS)


def test_fp8_codes_are_not_converted_in_every_step():
    fused = ops.fuse(
        lambda x: ops.dynamic_quantize(x, dtype=jnp.float8_e5m2), implementation="native"
    )
    compiled = jax.jit(fused).lower(jax.ShapeDtypeStruct((8192, 4096), np.float32)).compile()
    assert "f16[8192,4096]" not in compiled.as_text()
