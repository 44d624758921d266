"""`aclnnMaxV2`."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from benchmarks.reference.compilations import compilations
from jax_ops._executor import phases
from jax_ops.ascend import DataType, Stream, Tensor, Workspace, aclnn
from tests.support import manual

NULL, INVALID = 161001, 161002
X = np.arange(6, dtype="f4").reshape(2, 3)


def prepare(x=X, out=None):
    out = Tensor.empty((2,), "float32") if out is None else out
    return *aclnn.max_v2_get_workspace_size(x, [1], False, False, out), out


def run(x, dims, keep_dims, noop, shape, product="A2"):
    out, stream = Tensor.empty(shape, x.dtype), Stream()
    size, executor = aclnn.max_v2_get_workspace_size(x, dims, keep_dims, noop, out, product=product)
    assert aclnn.max_v2(Workspace(size), size, executor, stream) == 0
    stream.synchronize()
    assert out.array.is_ready()
    return out.array


@pytest.mark.parametrize("keep_dims", [False, True])
@pytest.mark.parametrize("noop", [False, True])
@pytest.mark.parametrize("dims", [[], [0], [-1, 0], [0, 1, 2]], ids=str)
def test_every_combination_of_options(dims, keep_dims, noop, rng):
    x = sample(rng, (2, 3, 4), "float32")
    expected = x if noop and not dims else x.max(tuple(dims) or None, keepdims=keep_dims)
    assert_same(run(x, dims, keep_dims, noop, expected.shape), expected)
    assert_same(aclnn.MaxV2(dims, keep_dims, noop)(x), expected)


@pytest.mark.parametrize("dtype", manual.DTYPES)
def test_each_dtype_on_each_product(dtype, rng, refused):
    x = sample(rng, (2, 3), dtype)
    for product in manual.PRODUCTS:
        if dtype not in manual.accepted("MaxV2", product):
            with refused(INVALID, f"MaxV2: product {product}"):
                run(x, [1], False, False, (2,), product)
            continue
        expected = oracle.reduce("max", x, 1)
        assert_same(aclnn.MaxV2([1], product=product)(x), expected)
        if product == "A2":
            assert_same(run(x, [1], False, False, (2,)), expected)


def test_scalars_empty_batches_and_rank_8():
    assert_same(run(np.float32(3), [], True, False, ()), np.float32(3))
    assert run(np.zeros((0, 3), "f4"), [1], False, False, (0,)).shape == (0,)
    assert run(np.zeros((0, 3), "f4"), [], False, True, (0, 3)).shape == (0, 3)
    assert_same(run(X.reshape(2, *[1] * 6, 3), [], False, False, ()), np.float32(5))


def test_arguments_in_other_forms_are_the_same_call():
    run(X, [1], False, False, (2,))
    forms = [X[::-1], np.asfortranarray(X), X.astype(">f4"), jax.device_put(X)]
    with compilations() as compiled:
        for x, dims in itertools.product(forms, [(1,), np.array([1]), 1, range(1, 2)]):
            out = Tensor.empty([2], DataType.ACL_FLOAT)
            size, executor = aclnn.max_v2_get_workspace_size(x, dims, 0, np.False_, out, "910b3")
            aclnn.max_v2(Workspace(size + 8), size, executor, None)
            assert_same(out.array, np.asarray(x, "f4").max(1))
    assert not compiled


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"x": None}, NULL, "x is None"),
        ({"dims": None}, NULL, "dims is None"),
        ({"out": None}, NULL, "out is None"),
        ({"dims": [2]}, INVALID, "out of range"),
        ({"dims": [-3]}, INVALID, "out of range"),
        ({"dims": [1, -1]}, INVALID, "more than once"),
        ({"dims": [1.0]}, INVALID, "integer"),
        ({"dims": [True]}, INVALID, "integer"),
        ({"keep_dims": "no"}, INVALID, "keep_dims"),
        ({"keep_dims": True}, INVALID, r"out has shape \(2,\), but the result has \(2, 1\)"),
        ({"dims": [], "out": np.zeros((), "f4")}, INVALID, "must be a Tensor"),
        ({"x": X.astype("f2")}, INVALID, "out is float32, but the result is float16"),
        ({"x": np.float32(1), "dims": [0]}, INVALID, "a scalar has no axes"),
        ({"x": np.ones((2, 0), "f4")}, INVALID, "length 0"),
        ({"x": np.ones((0, 2), "f4"), "dims": []}, INVALID, "length 0"),
        ({"x": np.ones((1,) * 9, "f4")}, INVALID, "rank 0 to 8"),
        ({"x": X.astype("c8")}, INVALID, "complex64"),
        ({"x": [[1.0]]}, INVALID, "must be an array"),
        ({"product": "A9"}, INVALID, "Unknown product"),
    ],
)
def test_phase_1_refusals(changes, status, message, refused):
    call = {"x": X, "dims": [1], "keep_dims": False, "noop_with_empty_dims": False}
    with refused(status, message):
        aclnn.max_v2_get_workspace_size(**call | {"out": Tensor.empty(2, "f4")} | changes)


def test_an_executor_runs_once(refused):
    size, executor, _ = prepare()
    aclnn.max_v2(Workspace(size), size, executor, None)
    with refused(INVALID, "already run"):
        aclnn.max_v2(Workspace(size), size, executor, None)
    with refused(INVALID, "already run"):
        executor.set_repeatable()
    with refused(NULL, "executor is None"):
        aclnn.max_v2(Workspace(size), size, None, None)
    with refused(561103):
        aclnn.Executor.set_repeatable(None)


def test_a_repeatable_executor_reads_new_data_and_writes_the_same_buffer(refused):
    x = Tensor(X)
    size, executor, out = prepare(x)
    address = out.array.unsafe_buffer_pointer()
    assert executor.set_repeatable() == 0
    for step in range(3):
        x.array = X + step
        aclnn.max_v2(Workspace(size), size, executor, None)
        assert_same(np.asarray(out), X.max(1) + step)
        assert out.array.unsafe_buffer_pointer() == address
    x.array = X.T
    with refused(INVALID, "was made for"):
        aclnn.max_v2(Workspace(size), size, executor, None)
    assert executor.destroy() == 0
    with refused(INVALID, "destroyed"):
        aclnn.max_v2(Workspace(size), size, executor, None)
    with refused(561103):
        executor.set_repeatable()
    assert_same(out.array, X.max(1) + 2)


def test_a_refused_phase_2_spends_nothing(refused):
    # Three separate runs of axes take more than one step, and so a workspace.
    x, out = np.ones((8,) * 6, "f4"), Tensor(np.full((8, 8, 8), 7, "f4"))
    size, executor = aclnn.max_v2_get_workspace_size(x, [0, 2, 4], False, False, out)
    assert size > 0
    for workspace, claimed in [(Workspace(size - 1), size), (Workspace(size), size - 1), (None, 0)]:
        with refused(INVALID, f"at least the {size} bytes"):
            aclnn.max_v2(workspace, claimed, executor, None)
    with refused(INVALID, "workspace must be a Workspace"):
        aclnn.max_v2(size, size, executor, None)
    with refused(INVALID, "stream must be a Stream"):
        aclnn.max_v2(Workspace(size), size, executor, 0)
    assert_same(np.asarray(out), np.full((8, 8, 8), 7, "f4"))
    aclnn.max_v2(Workspace(size), size, executor, None)
    assert_same(out.array, np.ones((8, 8, 8), "f4"))


def test_calls_on_a_stream_see_the_results_of_earlier_ones():
    size, first, middle = prepare()
    last, stream = Tensor.empty((), "f4"), Stream()
    other, second = aclnn.max_v2_get_workspace_size(middle, [], False, False, last)
    workspace = Workspace(max(size, other))
    aclnn.max_v2(workspace, size, first, stream)
    aclnn.max_v2(workspace, other, second, stream)
    stream.synchronize()
    assert_same(last.array, np.float32(5))


def test_synchronize_waits_once_for_what_its_stream_wrote(monkeypatch):
    streams, outs, awaited = [Stream(), Stream()], [], []
    for stream in streams:
        size, executor, out = prepare()
        aclnn.max_v2(Workspace(size), size, executor, stream)
        outs.append(out)
    monkeypatch.setattr(type(out.array), "block_until_ready", lambda x: awaited.append(id(x)))
    streams[0].synchronize()
    streams[0].synchronize()
    assert awaited == [id(outs[0].array)]


def test_of_eight_threads_one_gets_a_single_use_executor():
    size, executor, out = prepare()

    def attempt(_):
        try:
            return aclnn.max_v2(Workspace(size), size, executor, None)
        except ops.JaxOpsError as error:
            return error.status

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(attempt, range(8))) == [0, *[INVALID] * 7]
    assert_same(out.array, X.max(1))


def test_the_cache_is_bounded_and_an_executor_outlives_its_entry():
    size, executor, out = prepare()
    assert phases._compiled.cache_info().maxsize == 256
    phases._compiled.cache_clear()
    with compilations() as compiled:
        aclnn.max_v2(Workspace(size), size, executor, None)
    assert not compiled
    assert_same(out.array, X.max(1))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs four devices")
@pytest.mark.parametrize("where", [AxisType.Auto, AxisType.Explicit, "another device"], ids=str)
def test_placed_input(where, rng):
    x = sample(rng, (8, 4), "f4")
    if isinstance(where, AxisType):
        where = NamedSharding(jax.make_mesh((4,), ("d",), (where,)), PartitionSpec("d"))
    else:
        where = jax.devices()[2]
    placed = jax.device_put(x, where)
    result = run(placed, [1], False, False, (8,))
    assert_same(result, x.max(1))
    assert result.devices() == placed.devices()


def test_the_traceable_form(refused):
    op = aclnn.MaxV2([0])
    assert_same(jax.jit(jax.vmap(op))(X), X.max(1))
    assert_same(jax.grad(lambda x: op(x).sum())(X), np.float32([[0, 0, 0], [1, 1, 1]]))
    assert ops.portability(op, X.astype("bfloat16")).supported == ("A3", "A2")
    with refused(INVALID, "Training does not take bfloat16"):
        jax.jit(aclnn.MaxV2([0], product="Training"))(X.astype("bfloat16"))
    with refused(INVALID, "use aclnn.MaxV2"):
        jax.jit(prepare)(X)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs four devices")
@pytest.mark.parametrize("where", [AxisType.Auto, AxisType.Explicit, "another device"], ids=str)
def test_the_cache_does_not_carry_an_ambient_mesh_or_device_over(where):
    phases._compiled.cache_clear()
    if isinstance(where, AxisType):
        ambient = jax.set_mesh(jax.make_mesh((4,), ("d",), (where,)))
    else:
        ambient = jax.default_device(jax.devices()[2])
    with ambient:
        assert_same(run(X, [1], False, False, (2,)), X.max(1))
        plan = ops.plan(aclnn.MaxV2([1]), X)
        assert_same(plan(X, out=plan(X)), X.max(1))
    assert run(X, [1], False, False, (2,)).devices() == {jax.devices()[0]}


def test_a_failure_in_xla_is_a_runtime_error(monkeypatch, refused):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(phases.Prepared, "run", fail)
    with refused(361001, "RESOURCE_EXHAUSTED"):
        run(X, [1], False, False, (2,))


def test_status_numbers():
    assert {status.name.removeprefix("ACLNN_"): status for status in aclnn.Status} == {
        "SUCCESS": 0,
        "ERR_PARAM_NULLPTR": 161001,
        "ERR_PARAM_INVALID": 161002,
        "ERR_RUNTIME_ERROR": 361001,
        "ERR_INNER": 561000,
        "ERR_INNER_INFERSHAPE_ERROR": 561001,
        "ERR_INNER_TILING_ERROR": 561002,
        "ERR_INNER_FIND_KERNEL_ERROR": 561003,
        "ERR_INNER_CREATE_EXECUTOR": 561101,
        "ERR_INNER_NOT_TRANS_EXECUTOR": 561102,
        "ERR_INNER_NULLPTR": 561103,
    }


def test_the_first_write_reuses_a_tensor_wherever_numpy_put_its_value():
    """JAX borrows a NumPy array that happens to be aligned, and then cannot write into it."""
    outs = [Tensor(np.zeros(2, "f4")) for _ in range(64)]
    outs += [Tensor.empty((2,), "float32") for _ in range(64)]
    for out in outs:
        address = out.array.unsafe_buffer_pointer()
        size, executor, _ = prepare(out=out)
        aclnn.max_v2(Workspace(size), size, executor, None)
        assert out.array.unsafe_buffer_pointer() == address
