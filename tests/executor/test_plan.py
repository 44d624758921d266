"""Plans: what they compile, what they refuse, and what happens to buffers."""

import functools
import gc
import operator
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from benchmarks.reference.compilations import compilations

S = jax.ShapeDtypeStruct


def addresses(tree):
    shards = (shard for x in jax.tree.leaves(tree) for shard in x.addressable_shards)
    return [shard.data.unsafe_buffer_pointer() for shard in shards]


def layer(x, params):
    h = ops.add(x, params["bias"])
    return {"peak": ops.reduce_max(h, -1), "sum": h}


def expected_of_layer(x, params):
    h = oracle.elementwise("add", np.asarray(x), np.asarray(params["bias"]))
    return {"peak": h.max(-1), "sum": h}


@pytest.fixture(scope="module")
def plan():
    return ops.plan(layer, S((4, 8), "float32"), {"bias": S((8,), "float32")})


@pytest.fixture
def args(rng):
    return jax.device_put((sample(rng, (4, 8), "f4"), {"bias": sample(rng, (8,), "f4")}))


def test_calls_compile_nothing(plan, args):
    with compilations() as compiled:
        y = plan(*args, out=plan(*jax.tree.map(np.asarray, args)))
    assert not compiled
    assert_same(y, expected_of_layer(*args))
    assert not y["sum"].committed
    assert jax.tree.map(lambda x: x.shape, plan.out_specs) == {"peak": (4,), "sum": (4, 8)}


def test_planning_traces_once_and_runs_nothing():
    traces, runs = [], []

    def fn(x):
        traces.append(x)
        jax.debug.callback(runs.append, x)
        return ops.neg(x)

    with compilations() as compiled:
        plan = ops.plan(fn, np.ones(2, "f4"))
    jax.effects_barrier()
    assert compiled
    assert (len(traces), len(runs)) == (1, 0)
    plan(np.ones(2, "f4"))
    jax.effects_barrier()
    assert (len(traces), len(runs)) == (1, 1)


def test_the_workspace_is_what_xla_measures():
    def fn(x):
        return ops.reduce_max(jnp.sort(x), 0)

    spec = S((256, 256), "float32")
    measured = jax.jit(fn).lower(spec).compile().memory_analysis().temp_size_in_bytes
    assert ops.plan(fn, spec).workspace_size == measured >= 256 * 256 * 4
    assert ops.plan(ops.neg, spec).workspace_size == 0


@pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)
def test_out_is_written_in_place(implementation, rng):
    def fn(x):
        coded = ops.dynamic_quantize(x, asymmetric=True, implementation=implementation)
        return coded, ops.reduce_max(x, 0, implementation=implementation)

    plan = ops.plan(fn, S((64, 256), "bfloat16"))
    y = jax.block_until_ready(plan(sample(rng, (64, 256), "bfloat16")))
    before = addresses(y)
    for _ in range(3):
        x, given = sample(rng, (64, 256), "bfloat16"), y
        y = plan(x, out=given)
        assert addresses(y) == before
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(given))
    assert_same(y, (oracle.dynamic_quantize(x, asymmetric=True), oracle.reduce("max", x, 0)))
    # A result that XLA first put in its workspace, and then copied, would show here.
    assert implementation == "xla" or plan.workspace_size < 64 * 256


def deleted(shape):
    x = jax.device_put(np.ones(shape, "f4"))
    x.delete()
    return x


@pytest.mark.parametrize("put", [jax.device_put, lambda x: x], ids=["jax", "numpy"])
@pytest.mark.parametrize(
    ("bias", "error", "message"),
    [
        (np.ones(9, "f4"), ops.ShapeError, r"params\['bias'\] has shape \(9,\).*has \(8,\)"),
        (np.ones(8, "f2"), ops.DTypeError, r"params\['bias'\] is float16.*has float32"),
        ([np.ones(8, "f4")], ops.ArgumentError, "must have the structure"),
    ],
)
def test_a_refused_call_names_the_argument_and_spares_out(plan, args, put, bias, error, message):
    out = plan(*args)
    for given in (None, out):
        with pytest.raises(error, match=f"plan of layer: .*{message}"):
            plan(args[0], {"bias": put(bias)}, out=given)
    assert_same(out, expected_of_layer(*args))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.ones((4, 8)), "x is float64"),
        (lambda: deleted((4, 8)), "x has been deleted"),
        (lambda: "text", "x must be an array"),
        (lambda: np.ma.ones((4, 8), "f4"), "masked"),
        (lambda: np.full((4, 8), "a"), "must hold numbers"),
        (lambda: 1.0, r"x has shape \(\)"),
    ],
)
def test_what_is_no_fitting_array_is_refused(plan, args, make, message):
    with pytest.raises(ops.JaxOpsError, match=message):
        plan(make(), args[1])


def test_a_64_bit_array_is_not_narrowed_to_fit(plan, args):
    with jax.enable_x64(True):
        wide = jax.device_put(np.ones((4, 8)))
    with pytest.raises(ops.DTypeError, match="x is float64"):
        plan(wide, args[1])


def test_tracers_and_wrong_counts_are_refused(plan, args):
    with pytest.raises(ops.ArgumentError, match=r"x is a tracer.*call the function itself"):
        jax.jit(plan)(*args)
    with pytest.raises(ops.ArgumentError, match="structure"):
        plan(args[0])
    with pytest.raises(ops.ArgumentError, match="fn must be a function"):
        ops.plan(args[0])
    with pytest.raises(ops.DTypeError, match=r"args\[1\] must be an array"):
        ops.plan(ops.cast, args[0], "float16")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (np.array, r"out\['sum'\] must be a jax.Array"),
        (lambda x: jax.device_put(np.ones((8, 4), "f4")), r"out\['sum'\] has shape"),
        (lambda x: jax.device_put(np.ones((4, 8), "i4")), r"out\['sum'\] is int32"),
        (lambda x: deleted((4, 8)), r"out\['sum'\] has been deleted"),
        (lambda x: None, "out must have the structure"),
    ],
)
def test_a_bad_out_is_refused_and_nothing_is_lost(plan, args, make, message):
    peak = plan(*args)["peak"]
    with pytest.raises(ops.JaxOpsError, match=message):
        plan(*args, out={"peak": peak, "sum": make(args[0])})
    assert_same(peak, expected_of_layer(*args)["peak"])


def step(position, cache, row):
    keys, values = (jax.lax.dynamic_update_index_in_dim(x, row, position, 0) for x in cache)
    return (2 * values, keys), keys.sum()


@pytest.mark.parametrize("sharded", [False, True])
def test_an_argument_in_out_is_updated_in_place_and_compiles_once(sharded):
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))
    where = NamedSharding(mesh, PartitionSpec(None, "a")) if sharded else None
    cache = tuple(jnp.full((8, 64), n, "float32", device=where) for n in (1, 2))
    # On jax 0.11.2, `np.array` of a sharded array leaves views of it, which prevent its reuse.
    expected, row = tuple(np.full((8, 64), n, "f4") for n in (1, 2)), np.arange(64, dtype="f4")
    plan = ops.plan(step, 0, cache, row)
    total, before = plan(0, cache, row)[1], addresses(cache)
    for position in range(3):
        with compilations() as seen:
            old, (cache, total) = cache, plan(position, cache, row, out=(cache, total))
        for x in expected:
            x[position] = row
        expected = 2 * expected[1], expected[0]
        assert len(seen) == (position == 0)
        assert (addresses(cache), old[0].is_deleted()) == (before, True)
    assert_same((cache, total), (expected, expected[1].sum()))


def test_an_updated_array_may_be_two_arguments():
    x = jnp.arange(4.0, dtype="float32")
    plan = ops.plan(lambda a, b: a * b[::-1], x, x)
    assert_same(plan(x, x, out=x), np.float32([0, 2, 2, 0]))


@pytest.mark.parametrize("bad", [lambda: jnp.ones(5, "float32"), lambda: deleted((4,))])
def test_a_refused_update_keeps_the_array(bad):
    x = jnp.arange(4.0, dtype="float32")
    with pytest.raises(ops.JaxOpsError, match="argument y"):
        ops.plan(lambda x, y: x + y, x, x)(x, bad(), out=x)
    assert_same(x, np.arange(4, dtype="f4"))


def test_results_that_repeat_or_ignore_their_input_get_their_own_buffers():
    x = jax.device_put(np.arange(4, dtype="f4"))
    plan = ops.plan(lambda x, unused: (x, x, x[:0]), x, x)
    y = plan(x, x, out=plan(x, x))
    assert_same(y, (x, x, np.zeros(0, "f4")))
    with pytest.raises(ops.ArgumentError, match="another part of out"):
        plan(x, x, out=(y[0], y[0], y[2]))
    with pytest.raises(ops.ShapeError, match="unused"):
        plan(x, y[2])


def test_numpy_input_may_be_overwritten_as_soon_as_the_call_returns():
    # XLA borrows only aligned memory. The slow argument holds the read back.
    memory = np.zeros(4096 + 16, "f4")
    start = -memory.ctypes.data % 64 // 4
    x = memory[start : start + 4096]
    plan = ops.plan(ops.add, x, x)
    slow = jax.jit(lambda z: jax.lax.fori_loop(0, 2000, lambda _, z: jnp.sin(z), z))
    zeros = jax.device_put(np.zeros(4096, "f4"))
    y = None
    for _ in range(3):
        x[:] = 1
        y = plan(x, slow(zeros), out=y)
        x[:] = 2
        assert_same(np.array(y), np.ones(4096, "f4"))


def test_numpy_input_in_any_layout(plan, args, rng):
    base = sample(rng, (8, 16), "f4")
    frozen = base[:4, :8].copy()
    frozen.flags.writeable = False
    forms = [base[::2, ::2], base[::-2, :8], base[:, :4].T, frozen, frozen.astype(">f4")]
    for x in [*forms, np.broadcast_to(base[0, :8], (4, 8))]:
        assert_same(plan(x, args[1]), expected_of_layer(x.astype("f4"), args[1]))


def test_python_numbers_are_arguments_like_any_other():
    x = np.ones(4, "f2")
    plan = ops.plan(lambda x, factor, n: (ops.muls(x, factor), n), x, 2.0, np.int8(0))
    assert_same(plan(x, 3, 100), (3 * x, np.int8(100)))
    for bad in (300, 1.5):
        with pytest.raises(ops.DTypeError, match=f"n is {bad}, which the plan's int8 cannot hold"):
            plan(x, 3.0, bad)


def test_64_bits_without_the_global_flag():
    x = np.array([[2**40 + 1, 7]])
    with jax.enable_x64(False):
        plan = ops.plan(lambda x: ops.add(ops.reduce_max(x, 1, keepdims=True), x), x)
        y = plan(plan(x))
        assert_same(y, np.array([[4 * 2**40 + 4, 3 * 2**40 + 10]]))
        assert_same(plan(x, out=y), x + 2**40 + 1)
        widen = ops.plan(lambda x: ops.muls(ops.cast(x, "int64"), 2**33), S((2,), "int32"))
        assert_same(widen(jax.device_put(np.int32([1, 2]))), np.array([2**33, 2**34]))
        assert ops.plan(lambda x: x * 0.5, S((2,), "int8")).out_specs.dtype == np.float32
        assert_same(ops.plan(ops.muls, np.ones(2), 0.0)(np.ones(2), 0.1), np.full(2, 0.1))
        with pytest.raises(ops.DTypeError, match="y is float32"):
            ops.plan(lambda x: ops.add(x, jnp.ones(2)), S((2,), "float16"))
        assert not jax.config.jax_enable_x64


def test_any_callable_and_any_pytree():
    x = np.ones((2, 4), "f4")
    coded = ops.plan(functools.partial(ops.dynamic_quantize, axis=0), x)(x)
    restore = ops.plan(lambda q, nothing: q.dequantize(), coded, None)
    assert_same(restore(coded, None), oracle.dequantize(*oracle.dynamic_quantize(x, 0)))
    assert_same(ops.plan(operator.neg, x)(x), -x)
    assert_same(ops.plan(lambda: ops.neg(x))(), -x)


def test_a_function_that_keeps_state_in_a_ref_is_refused():
    total = jax.new_ref(jnp.zeros(2))

    def add_up(x):
        total[...] += x

    with pytest.raises(ops.UnsupportedError, match=r"add_up closes over a jax\.Ref"):
        ops.plan(add_up, jnp.ones(2))
    assert not total[...].any()


def test_other_jax_modes(x64, args):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        plan = ops.plan(layer, *args, autotune=True)
        with jax.debug_nans(True):
            assert_same(plan(*args, out=plan(*args)), expected_of_layer(*args))


def test_product_is_given_or_inherited():
    spec = S((4,), "bfloat16")
    with pytest.raises(ops.UnsupportedError, match="Inference does not take bfloat16"):
        ops.plan(ops.neg, spec, product="ascend310p3")
    with ops.target("Inference"):
        with pytest.raises(ops.UnsupportedError):
            ops.plan(ops.neg, spec)
        assert "for product A2" in str(ops.plan(ops.neg, spec, product="a2"))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_specs(kind, rng):
    mesh = jax.make_mesh((4,), ("d",), (kind,))
    rows, columns = (NamedSharding(mesh, PartitionSpec(*p)) for p in (["d"], [None, "d"]))
    x = sample(rng, (8, 64), "f4")
    plan = ops.plan(lambda x: ops.dynamic_quantize(x), S(x.shape, x.dtype, sharding=rows))
    assert plan.out_specs.values.sharding.is_equivalent_to(rows, 2)
    y = jax.block_until_ready(plan(jax.device_put(x, rows)))
    before = addresses(y.values)
    with pytest.raises(ops.ArgumentError, match="argument x has sharding"):
        plan(jax.device_put(x, columns), out=y)
    y = plan(x, out=y)
    assert addresses(y.values) == before
    assert_same(y, oracle.dynamic_quantize(x))
    assert_same(plan(jax.device_put(x)), y)
    with pytest.raises(ops.ArgumentError, match=r"out\.values has sharding"):
        plan(x, out=jax.device_put(jax.tree.map(np.asarray, y)))
    assert "'d'" in str(plan)


@pytest.mark.usefixtures("native")
def test_print_shows_types_back_ends_and_bytes_even_for_cached_functions():
    @jax.jit
    def fn(x, bias):
        h = ops.add(x, bias)
        return ops.reduce_max(h, implementation="xla"), ops.dynamic_quantize(
            h, implementation="native"
        )

    args = np.ones((64, 32), "f2"), np.ones(32, "f2")
    fn(*args)
    for _ in range(2):
        plan = ops.plan(fn, *args)
        assert [re.sub(" +", " ", line).strip() for line in str(plan).splitlines()] == [
            "Plan of fn",
            "arguments x float16[64,32]",
            "bias float16[32]",
            "results out[0] float16[]",
            "out[1].values int8[64,32]",
            "out[1].scale float32[64,1]",
            "operators add(float16[64,32], float16[32]) xla",
            "reduce_max(float16[64,32]) xla",
            "dynamic_quantize(float16[64,32]) native, one generated kernel",
            f"workspace {plan.workspace_size:,} bytes",
            "bytes moved at least 4,160 bytes read and 2,306 bytes written",
        ]


def test_a_dropped_plan_frees_its_executables():
    client = jax.devices()[0].client
    x = np.ones((3, 5), "f4")

    def fn(y):
        return ops.dynamic_quantize(ops.add(x, y))

    gc.collect()
    before = len(client.live_executables())
    plan = ops.plan(fn, x)
    plan(x, out=plan(x))
    assert len(client.live_executables()) > before
    alive = weakref.ref(plan)
    del plan
    gc.collect()
    assert alive() is None
    assert len(client.live_executables()) == before


def test_eight_threads_plan_and_call_at_once(plan):
    barrier = threading.Barrier(8)

    def work(i):
        rng = np.random.default_rng(i)
        own = sample(rng, (2, 3 + i), "int64" if i % 2 else "float16")
        barrier.wait()
        mine = ops.plan(ops.reduce_max, own, product="A2" if i % 4 else None)
        assert re.findall(r"reduce_max\((.*?)\)", str(mine)) == [f"{own.dtype}[2,{3 + i}]"]
        y = None
        for _ in range(25):
            args = sample(rng, (4, 8), "f4"), {"bias": sample(rng, (8,), "f4")}
            y = plan(*args, out=y)
            assert_same(y, expected_of_layer(*args))
            assert_same(mine(own), own.max())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
