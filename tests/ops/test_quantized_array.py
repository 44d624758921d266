"""`QuantizedArray`: its block sizes, its pytree, and indexing."""

import copy
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as hnp

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from jax_ops.ascend import Tensor
from tests.support.meshes import explicit

f32 = np.float32
Q = ops.QuantizedArray


def blocked(rows, columns, block=(128, 128)):
    """Ones, and what they stand for."""
    i, j = np.indices((rows, columns)) // np.reshape(block, (2, 1, 1))
    scale = 1 + np.arange((i.max() + 1) * (j.max() + 1), dtype=f32).reshape(i.max() + 1, -1)
    return Q(jnp.ones((rows, columns), jnp.float8_e4m3fn), scale, group_size=block), scale[i, j]


@pytest.mark.parametrize(
    ("shape", "block"),
    [((256, 320), (128, 128)), ((192, 192), (128, 128)), ((192, 192), (96, 128))],
)
def test_each_element_has_the_scale_of_its_block(shape, block):
    q, expected = blocked(*shape, block)
    assert q.group_size == block
    for same in (q, jax.jit(lambda q: q)(q), copy.deepcopy(q), dataclasses.replace(q), q.T.T):
        assert_same(same.dequantize(), expected)
    assert_same(q.T.dequantize(), expected.T)


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((192, 192), (128, 96)),
        pytest.param((192, 192), (100, 128), marks=pytest.mark.thorough),
        pytest.param((192, 192), (128, 64), marks=pytest.mark.thorough),
        pytest.param((192, 320), (128, 96), marks=pytest.mark.thorough),
    ],
)
def test_transposing_the_leaves_transposes_the_array(shape, block):
    q, expected = blocked(*shape, block)
    turned = jax.tree.map(np.transpose, q)
    assert turned.group_size == block[::-1]
    under_jit = jax.jit(lambda q: jax.tree.map(jnp.transpose, q).dequantize())(q)
    assert_same([turned.dequantize(), under_jit], [expected.T] * 2)


def test_any_order_of_three_axes_that_only_their_blocks_tell_apart(rng):
    q = Q(np.ones((12, 12, 12), np.int8), rng.random((2, 2, 2), f32), group_size=(8, 6, 8))
    for order in itertools.permutations(range(3)):
        stack = jax.tree.map(lambda x, order=order: np.stack([x.transpose(order)] * 5), q)
        assert stack.group_size == (1, *(q.group_size[axis] for axis in order))


def test_equal_groups_are_inferred_and_keep_the_pytree_of_three_fields(rng):
    q = ops.dynamic_quantize(sample(rng, (3, 8), f32), group_size=4)
    assert q.group_size is None
    for stated in (4, (1, 4), [None, np.int64(4)]):
        assert jax.tree.structure(Q(q.values, q.scale, group_size=stated)) == jax.tree.structure(
            Q(0, 0)
        )
    assert_same(jax.vmap(Q.dequantize, (Q(0, 0),))(q), q.dequantize())
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(Q(0, 0, 0))]
    assert paths == [".values", ".scale", ".offset"]


def test_a_block_size_survives_vmap_and_scan():
    q, expected = blocked(192, 192)
    stacked = jax.vmap(lambda k: dataclasses.replace(q, scale=k * q.scale), out_axes=1)(f32([1, 2]))
    assert stacked.group_size == (128, 1, 128)
    assert_same(stacked.dequantize(), np.stack([expected, 2 * expected], 1))
    layers = jax.tree.map(lambda x: jnp.moveaxis(x, 1, 0), stacked)
    _, restored = jax.lax.scan(lambda _, q: (None, q.dequantize()), None, layers)
    assert_same(restored, np.stack([expected, 2 * expected]))


@pytest.mark.parametrize("axis", [pytest.param(1, marks=pytest.mark.thorough), 2])
def test_vmap_and_scan_take_an_nvfp4_stack_apart(rng, axis):
    x = sample(rng, (3, 66, 96), f32)
    q = ops.dynamic_quantize(x, axis, dtype="nvfp4")

    @jax.jit
    def apart(q):
        return jax.vmap(Q.dequantize)(q), jax.lax.map(Q.dequantize, q), q.T.T.dequantize()

    assert_same(apart(q), [oracle.round_trip(x, axis, dtype="nvfp4")] * 3)


@pytest.mark.thorough
def test_further_leaves_lie_on_an_explicit_mesh_as_the_stack_does(rng):
    x = sample(rng, (4, 12, 12), f32)
    for options in ({"dtype": "nvfp4"}, {"axis": (1, 2), "group_size": (8, 6)}):
        q = ops.dynamic_quantize(explicit.by_rows(x), **options)
        divisor = None if q.divisor is None else np.asarray(q.divisor)[0, 0, 0]
        for same in (q, dataclasses.replace(q, divisor=divisor)):
            restored = jax.jit(jax.vmap(Q.dequantize))(same)
            assert_same([same.dequantize(), restored], [oracle.round_trip(x, **options)] * 2)


def test_numpy_gets_the_floats_and_jax_an_error_that_names_the_way():
    q, floats = Q(np.int8([[1, 3]]), f32([[0.5]])), f32([[0.5, 1.5]])
    assert_same([np.asarray(q), np.array(q, float)], [floats, floats.astype(float)])
    assert_same([np.concatenate([q, q])[1:], Tensor(q)], [floats] * 2)
    with pytest.raises(ValueError, match="copy is False"):
        np.asarray(q, copy=False)
    for function in (
        jnp.asarray,
        jax.jit(jnp.array),
        lambda q: jnp.array([q, q]),
        lambda q: jnp.where(True, q, 0),
        lambda q: jnp.matmul(jnp.ones((1, 1)), q),
        lambda q: ops.add(floats, q),
        ops.reduce_max,
        ops.dynamic_quantize,
        lambda q: ops.dequantize(q, 1.0),
    ):
        with pytest.raises(ops.DTypeError, match=r"dequantize\(\)"):
            function(q)


def test_attributes():
    q = ops.dynamic_quantize(np.ones((6, 40), f32), dtype="nvfp4")
    assert (q.shape, q.ndim, q.dtype) == ((6, 40), 2, jnp.float4_e2m1fn)
    assert q.nbytes == 6 * 20 + 6 * 3 + 4
    assert repr(q) == (
        "QuantizedArray(values=float4_e2m1fn[6,40], scale=float8_e4m3fn[6,3], "
        "divisor=float32[1,1], groups of 16 in 40)"
    )
    assert repr(Q(0, None)) == "QuantizedArray(values=0)"
    assert [row.shape for row in q] == [(40,)] * 6
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.scale = 1


SHAPE = (5, 20, 40)
KINDS = [
    {"axis": (1, 2), "group_size": (8, 16), "asymmetric": True},
    {"dtype": "nvfp4"},
    {"axis": 1, "dtype": "int4"},
]


@pytest.fixture(scope="module", params=KINDS, ids=str)
def q(request):
    return ops.dynamic_quantize(sample(np.random.default_rng(0), SHAPE, f32), **request.param)


def check_index(q, index):
    """In one program, as each of JAX's eager steps would be compiled."""
    assert_same(*jax.jit(lambda q: (q[index].dequantize(), q.dequantize()[index]))(q))


@pytest.mark.thorough
def test_slices_integers_and_new_axes(q):
    @settings(max_examples=25)
    @given(hnp.basic_indices(SHAPE, allow_newaxis=True))
    def agrees(index):
        check_index(q, index)

    agrees()


@pytest.mark.sampled
@pytest.mark.parametrize(
    "index",
    [
        np.s_[:, 4:, 8:36],
        np.s_[..., np.array([[39, -1], [-17, 900]])],
        np.s_[np.array([4, 0]), 2:19, np.array([33, 3])],
        np.s_[1, np.arange(20) % 3 == 0],
        np.s_[:, np.eye(20, 40, 15, bool)],
        np.s_[True, :, -3],
    ],
    ids=range(6),
)
def test_integer_arrays_and_masks(q, index):
    check_index(q, index)


def test_an_embedding_looks_up_traced_rows_and_keeps_its_groups(rng):
    table = ops.dynamic_quantize(sample(rng, (50, 48), f32), dtype="mxfp4")
    tokens = np.int32([[3, 49, 0], [-1, 7, 7]])
    rows = jax.jit(lambda table, tokens: table[tokens])(table, tokens)
    assert (rows.dtype, rows.scale.shape) == (table.dtype, (2, 3, 2))
    assert_same(rows.dequantize(), table.dequantize()[tokens])
    assert_same(table[[3, 49]], table[np.array([3, 49])])
    assert table[:, 32:].scale.shape == (50, 1)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda v, s: Q(v, s[:, :1].repeat(5, 1)).dequantize(), ops.ShapeError, "pass group_size"),
        (lambda v, s: Q(v, s, group_size=(128, 64)), ops.ShapeError, "need 3 scales"),
        (lambda v, s: Q(v, s, group_size=(128,)), ops.ShapeError, "for each axis"),
        (lambda v, s: Q(v, s, group_size=(128, 0)), ops.ArgumentError, "positive"),
        (lambda v, s: Q(v, s[:1, :1], group_size=128), ops.ShapeError, "need 2 scales"),
        (lambda v, s: Q(0, 0, group_size=128), ops.ArgumentError, "jax.tree.map"),
        (lambda v, s: Q(v, s, divisor=np.ones(3, f32)).dequantize(), ops.ShapeError, "divisor"),
    ],
)
def test_shapes_that_do_not_fit(make, error, words):
    q, _ = blocked(192, 192)
    with pytest.raises(error, match=words):
        make(q.values, q.scale)


def test_cutting_the_leaves_through_a_short_group_is_an_error_and_no_other_array():
    q, _ = blocked(128, 192)
    halves = jax.tree.map(lambda x: x[:, : x.shape[1] // 2], q)
    with pytest.raises(ops.ShapeError, match="groups of 128 in 192"):
        halves.dequantize()
