"""Values over `max_temporary` are made in blocks of rows, with the results of `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from benchmarks.reference.pieces import assert_near, in_float64
from tests.support import random_blocks
from tests.support.blocks import LIMIT, PROGRAMS, M, N, cross_entropy, in_xla, lowered, specs
from tests.support.fusing import whole_numbers
from tests.support.scores import mostly_slow

WAYS = {
    "forward": lambda fuse, program: fuse(program.function),
    "fuse of grad": lambda fuse, program: fuse(program.gradient()),
    "grad of fuse": lambda fuse, program: program.gradient(fuse),
}
QUICK = ("neighbours", "forward", None), ("attention", "forward", "xla")
WIDER, WIDEST = pytest.mark.thorough, pytest.mark.slow
CASES = [
    pytest.param(*case, marks=[WIDER if way == "fuse of grad" else WIDEST] * (case not in QUICK))
    for name, program in PROGRAMS.items()
    for way in list(WAYS)[: 3 if program.differentiable else 1]
    for case in [(name, way, None), (name, way, "xla")]
]


@pytest.mark.parametrize(("name", "way", "implementation"), CASES, indirect=["implementation"])
def test_a_program_stores_nothing_large(rng, name, way, implementation):
    program = PROGRAMS[name]
    arrays = program.arrays(rng)
    fuse = functools.partial(ops.fuse, implementation=implementation, max_temporary=LIMIT)
    plan = ops.plan(WAYS[way](fuse, program), *arrays)
    assert "over max_temporary" not in str(plan)
    plain = WAYS[way](jax.jit, program)
    exact = in_float64(plain, *arrays) if program.differentiable else plain(*arrays)
    assert_near(plan(*arrays), exact)
    is_known = (name, way, implementation) == ("messages", "fuse of grad", "xla")
    if is_known and jax.__version_info__ >= (0, 12):
        pytest.xfail("on jax 0.12.2 its workspace is 5% over its room")
    assert plan.workspace_size < program.room * LIMIT


@pytest.mark.thorough
@pytest.mark.parametrize("seed", mostly_slow(range(36), range(8)))
def test_a_random_program_gives_what_jit_gives(seed):
    function, arrays, limit = random_blocks.draw(seed)
    fuse = functools.partial(ops.fuse, max_temporary=limit)
    if seed % 3 == 0:
        assert_same(fuse(function)(*arrays), jax.jit(function)(*arrays))
        return

    def loss(*arrays):
        return sum((x * x).sum() for x in function(*arrays))

    gradient = functools.partial(jax.grad, argnums=(0, 1))
    ours = fuse(gradient(loss)) if seed % 3 == 1 else jax.jit(gradient(fuse(loss)))
    assert_near(ours(*arrays), jax.jit(gradient(loss))(*arrays))


def test_a_loss_and_its_gradients_share_one_loop_and_one_product():
    both = in_xla(jax.value_and_grad(cross_entropy, (0, 1)))
    text = lowered(both, *specs((256, 4), (160, 4)))
    assert (text.count("stablehlo.while"), text.count("stablehlo.dot_general")) == (1, 3)
    assert "256x160" not in text


def test_a_root_that_waits_for_all_rows_gets_a_later_loop():
    def spread(x, y):
        scores = x @ y.T
        return jnp.abs(scores - scores.mean()).sum(1)

    assert lowered(in_xla(spread), *specs((256, 4), (160, 4))).count("stablehlo.while") == 2


def test_blocks_nest_where_one_row_is_too_large():
    def loss(x, w):
        return jnp.sort((x @ w.T).reshape(-1, len(w)))[:, 0]

    plan = ops.plan(in_xla(loss), *specs((2, 256, 4), (160, 4)))
    assert "float32[2,256,160] (327,680 bytes), as 2 along axis 0" in str(plan)
    assert "float32[1,256,160] (163,840 bytes), as 64 along axis 1" in str(plan)
    assert plan.workspace_size < LIMIT


def test_the_body_of_a_loop_gets_kernels(native):
    def nearest(x, y):
        return lax.top_k(jax.nn.softmax(jnp.cumsum(x @ y.T, -1)), 2)[1]

    plan = ops.plan(ops.fuse(nearest, max_temporary=2**23), *specs((4096, 32), (4096, 32)))
    assert "one generated kernel" in str(plan)
    assert plan.workspace_size < 2**23


def test_a_chain_whose_kernel_stores_nothing_needs_no_blocks(native):
    def softmax(x):
        return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)

    x = jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)
    assert "in blocks" in str(ops.plan(in_xla(softmax, 2**23), x))
    assert "in blocks" not in str(ops.plan(ops.fuse(softmax, max_temporary=2**23), x))


def test_blocks_of_a_large_argument_nest_to_an_end(rng):
    def totals(x, start):
        return jnp.cumsum(lax.dynamic_slice_in_dim(x, start, 2), 2).sum(0)

    arrays = whole_numbers(rng, 4, 4, 64), np.int32(1)
    assert_same(in_xla(totals, 200)(*arrays), totals(*arrays))


def test_a_pair_kernel_stores_no_matrix_for_top_k(native):
    fused = ops.fuse(PROGRAMS["neighbours"].function, max_temporary=2**23)
    plan = ops.plan(fused, *specs((4096, 3), (4096, 3)))
    assert "over all pairs" in str(plan)
    assert plan.workspace_size < 2**23


@pytest.mark.parametrize(
    "total",
    [
        lambda ones: lax.reduce_sum(ones, (0,)),
        lambda ones: ones[:, 0] @ ones,
        lambda ones: jax.ops.segment_sum(ones, jnp.zeros(len(ones), int), 1)[0],
    ],
    ids=["sum", "product", "scatter"],
)
def test_16_bit_totals_are_kept_in_float32(total):
    """In bfloat16, 256 + 1 is 256."""
    fused = in_xla(lambda x, y: total(jnp.sort(x[:, None] * y)), 4 * 2 * 64)
    result = fused(jnp.ones(512, jnp.bfloat16), jnp.ones(64, jnp.bfloat16))
    assert_same(result, np.full(64, 512, jnp.bfloat16))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float16", "float64", "complex64"])
def test_totals_start_from_the_identity_of_their_dtype(rng, x64, dtype):
    def totals(x, y):
        table = jnp.cumsum(x[:, None] * y, 1, x.dtype)
        ordered = [] if dtype == "complex64" else [table.max(0), (-table).max(0), table.min(0)]
        bits = [lax.reduce_and(table | 1, (0,))] if "int" in dtype else []
        return table.sum(0), (table != 0).all(0), (table == 0).any(0), ordered, bits

    x, y = (rng.integers(1, 3, n).astype(dtype) for n in (37, 11))
    assert_same(in_xla(totals, 300)(x, y), jax.jit(totals)(x, y))


def test_a_nan_or_an_infinity_reaches_only_its_own_results(rng):
    def both(x, y):
        table = jnp.cumsum(x[:, None] + y, 1)
        return table.sum(0), table.sum(1)

    x, y = whole_numbers(rng, N), whole_numbers(rng, M)
    x[-1], y[100] = np.inf, np.nan
    assert_same(in_xla(both)(x, y), jax.jit(both)(x, y))


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_an_index_out_of_bounds_acts_as_under_jit(rng, mode):
    def picked(x, y, rows):
        table = jnp.cumsum(x[:, None] + y, 1).at[rows, 3].add(1000, mode="drop")
        return table.at[rows, 3].get(mode=mode)

    rows = np.array([0, 5, 5, N - 1, N, -1, -N, -N - 1, 2**31 - 1, -(2**31)], np.int32)
    arrays = whole_numbers(rng, N), whole_numbers(rng, M), rows
    plan = ops.plan(in_xla(picked), *arrays)
    assert plan.workspace_size < LIMIT
    assert_same(plan(*arrays), jax.jit(picked)(*arrays))


def test_an_axis_may_pass_2_to_the_31():
    def total(x):
        flat = jnp.sort(x[:, None] * x).ravel()
        return flat @ flat

    text = lowered(in_xla(total, 2**30), *specs((2**17,)))
    assert f"{2**34}x" not in text
    assert "stablehlo.while" in text


def test_a_large_result_is_written_in_blocks(rng):
    def ranks(x, y):
        return jnp.argsort(x @ y.T).astype(jnp.uint8)

    arrays = whole_numbers(rng, N, 3), whole_numbers(rng, M, 3)
    plan = ops.plan(in_xla(ranks), *arrays)
    assert plan.workspace_size < LIMIT
    assert_same(plan(*arrays), jax.jit(ranks)(*arrays))


def test_a_derivative_saves_nothing_large():
    fused = in_xla(PROGRAMS["nucleus"].loss)
    saved = jax.eval_shape(lambda *xs: jax.vjp(fused, *xs)[1], *specs((N, 3), (M, 3)))
    assert max(x.size for x in jax.tree.leaves(saved)) == 3 * N


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda s: jnp.linalg.eigvalsh(s, symmetrize_input=False), "eigh takes it whole"),
        (lambda s: jnp.sort(jnp.sort(s, 0), 1)[0], "sort and the steps before it share no free"),
        (lambda s: (s + jax.random.normal(jax.random.key(0), s.shape)).sum(), "jit makes it whole"),
    ],
    ids=["eigh", "sorts", "random"],
)
def test_a_plan_says_why_a_value_is_stored(function, reason):
    plan = ops.plan(in_xla(lambda x: function(x @ x.T)), *specs((N, 3)))
    assert f"over max_temporary: float32[211,211] (178,084 bytes), as {reason}" in str(plan)


@pytest.mark.thorough
def test_loops_that_would_repeat_ever_more_steps_are_not_made():
    def balanced(x):
        table = x @ x.T
        for axis in [0, 1] * 90:
            table = table / table.sum(axis, keepdims=True)
        return table.max()

    assert "stablehlo.while" not in lowered(in_xla(balanced), *specs((N, 3)))
