"""Tensors as device memory: views, copies, pickles, and the whole life cycle against NumPy."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st

from benchmarks.reference.arrays import assert_same, bfloat16
from jax_ops.ascend import Stream, Tensor, Workspace, aclnn, atb
from tests.support.operations import create

f32 = np.float32
ADD, MULS = create("ADD"), create("MULS", muls_param=atb.MulsParam(-1))


def strided(memory, shape, strides, offset=0):
    steps = [stride * memory.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(memory.ravel()[offset:], shape, steps)


def run(op, inputs, outs):
    pack = atb.VariantPack(inputs, outs)
    size = op.setup(pack)
    op.execute(pack, Workspace(size), size)


def maximum(x, dims, out):
    size, executor = aclnn.max_v2_get_workspace_size(x, dims, False, False, out)
    aclnn.max_v2(Workspace(size), size, executor)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_max_v2_reads_a_view_and_writes_only_a_view(rng, dtype):
    memory = (rng.standard_normal((4, 12)) * 2**40).clip(0).astype(dtype)
    storage, source, result = Tensor(memory), ((3, 4), (1, 12), 2), ((3,), (-5,), 46)
    maximum(storage.as_strided(*source), [1], storage.as_strided(*result))
    memory.ravel()[[46, 41, 36]] = strided(memory, *source).max(1)
    assert_same(np.asarray(storage), memory)


def test_a_write_changes_no_bit_beside_the_view():
    bits = np.arange(2**16, dtype=np.uint16)
    storage = Tensor(bits.view(bfloat16))
    storage.as_strided(1, 1, 0).array = np.zeros(1, bfloat16)
    assert_same(np.asarray(storage).view(np.uint16), bits)


def test_an_input_may_repeat_elements_and_a_view_of_a_view_counts_in_the_storage():
    storage, out = Tensor(np.arange(6, dtype=f32)), Tensor.empty((2, 3), f32)
    rows = storage.as_strided([1], np.array([1]), 5).as_strided((2, 3), (0, 2))
    run(ADD, [rows, rows], [out])
    assert_same(out.array, f32([[0, 4, 8]] * 2))


@pytest.mark.parametrize(
    ("view", "words"),
    [
        (((2, 3), (4, 1)), "from element 0 to 6, but the storage has 6"),
        (((3,), (-1,), 1), "from element -1"),
        (((), (), 6), "storage has 6"),
        (((2,), (2**62,)), "storage has 6"),
        (((2, 3), (1,)), "differ in rank"),
        (((2,), (1,), -1), "offset cannot be negative"),
        (((2,), (1.5,)), "must be an integer"),
    ],
)
def test_a_view_must_lie_in_its_storage(refused, view, words):
    with refused(161002, words):
        Tensor.empty(6, f32).as_strided(*view)


@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (4, 2)], ids=str)
def test_an_output_that_overlaps_itself_is_refused_and_nothing_is_written(refused, strides):
    storage, x = Tensor(np.arange(20, dtype=f32)), np.ones((2, 3), f32)
    out = storage.as_strided((2, 3), strides)
    with refused(161002, "overlaps itself"):
        maximum(x[None], [0], out)
    with refused(1, "overlaps itself"):
        run(ADD, [x, x], [out])
    with refused(161002, "overlaps itself"):
        out.array = x
    assert_same(storage.array, np.arange(20, dtype=f32))


def test_outputs_may_interleave_but_not_meet(refused):
    storage, x = Tensor.empty(8, f32), f32([[0, 255], [-510, 0]])
    storage.as_strided((2, 3), (3, 2)).array = np.ones((2, 3), f32)
    assert_same(storage.array, f32([1, 0, 1, 1, 1, 1, 0, 1]))
    op, codes = (
        create("DYNAMIC_QUANT", quant_param=atb.QuantParam(1, True)),
        Tensor.empty((2, 2), 2),
    )
    run(op, [x], [codes, storage.as_strided(2, 2), storage.as_strided(2, 2, 1)])
    assert_same(storage.array[:4], f32([1, -128, 2, 127]))
    with refused(1, "overlaps"):
        run(op, [x], [codes, storage.as_strided(2, 2), storage.as_strided(2, 1, 2)])


def test_views_keep_the_memory_when_a_tensor_gets_another_size():
    tensor = Tensor(np.arange(4, dtype=f32))
    view = tensor.as_strided(2, 3)
    tensor.array = np.ones(1, np.int8)
    assert_same((tensor.array, view.array), (np.ones(1, np.int8), f32([0, 3])))


def assigned(a):
    b = Tensor.empty(a.shape, a.dtype)
    b.array = a
    return b


COPIES = {
    "assignment": assigned,
    "Tensor": Tensor,
    "Tensor of its array": lambda a: Tensor(a.array),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda a: pickle.loads(pickle.dumps(a)),
}


@pytest.mark.parametrize("make", COPIES.values(), ids=COPIES)
def test_a_copy_keeps_its_64_bits_when_the_original_is_written(make):
    x = np.array([2**40 + 1])
    a = Tensor(x)
    b = make(a)
    run(ADD, [x, x], [a])
    assert_same((np.asarray(a), np.asarray(b)), (2 * x, x))


def test_the_array_that_a_tensor_was_made_from_outlives_a_write():
    x = jax.device_put(jnp.ones(4, f32), jax.devices()[-1])
    a = Tensor(x)
    assert a.array.devices() == x.devices()
    run(ADD, [x, x], [a])
    assert_same(x, np.ones(4, f32))


@pytest.mark.parametrize("name", ["deepcopy", "pickle"])
def test_a_tensor_and_its_view_that_are_copied_together_still_share(name):
    tensor = Tensor.empty(4, f32)
    other, view = COPIES[name]((tensor, tensor.as_strided(2, 2)))
    view.array = f32([1, 2])
    assert_same((tensor.array, other.array), (np.zeros(4, f32), f32([1, 0, 2, 0])))


def test_a_pickle_from_before_there_were_views():
    class Old:
        def __reduce__(self):
            return object.__new__, (Tensor,), (None, {"_array": jnp.ones(2, f32)})

    assert_same(pickle.loads(pickle.dumps(Old())).array, np.ones(2, f32))


@pytest.mark.parametrize("device", [0, -1])
def test_a_write_does_not_undo_a_setup(device):
    t, out = Tensor(np.ones(4, f32)), Tensor.empty((), f32)
    c = jax.device_put(np.ones(4, f32), jax.devices()[device])
    needed, executor = aclnn.max_v2_get_workspace_size(t, [0], False, False, out)
    op, pack = create("ADD"), atb.VariantPack([t, c], [t])
    size = op.setup(pack)
    for _ in range(2):
        op.execute(pack, Workspace(size), size)
    aclnn.max_v2(Workspace(needed), needed, executor)
    assert_same(out.array, f32(3))


# Each has four elements of a storage of twelve.
VIEWS = [((2, 2), (6, 1), 0), ((2, 2), (1, 4), 3), ((2, 2), (-2, -1), 11), ((2, 2), (3, 2), 5)]


class LifeCycle(stateful.RuleBasedStateMachine):
    """Each tensor has a NumPy array beside it, which shares memory with the same others."""

    tensors, launches = stateful.Bundle("tensors"), stateful.Bundle("launches")
    seeds = st.integers(0, 99)

    def __init__(self):
        super().__init__()
        self.stream, self.all, self.storages = Stream(), [], []

    def keep(self, tensor, model):
        self.all.append((tensor, model))
        return tensor, model

    def values(self, seed, shape):
        return np.random.default_rng(seed).integers(-9, 9, shape).astype(f32)

    @stateful.initialize(target=tensors, seed=seeds)
    def start(self, seed):
        self.storages = [self.keep(Tensor(x), x) for x in self.values(seed, (2, 12)).copy()]
        return self.new(seed, False)

    @stateful.rule(target=tensors, seed=seeds, committed=st.booleans())
    def new(self, seed, committed):
        x = self.values(seed, (2, 2))
        return self.keep(Tensor(jax.device_put(x.copy(), jax.devices()[0]) if committed else x), x)

    @stateful.rule(target=tensors, which=st.integers(0, 1), view=st.sampled_from(VIEWS))
    def view(self, which, view):
        tensor, model = self.storages[which]
        return self.keep(tensor.as_strided(*view), strided(model, *view))

    @stateful.rule(target=tensors, source=tensors, how=st.sampled_from(sorted(COPIES)))
    def duplicate(self, source, how):
        return self.keep(COPIES[how](source[0]), source[1].copy())

    @stateful.rule(source=tensors, to=tensors)
    def assign(self, source, to):
        to[0].array, to[1][...] = source[0], source[1].copy()

    @stateful.rule(which=st.integers(0, 1))
    def negate_a_storage(self, which):
        tensor, model = self.storages[which]
        run(MULS, [tensor], [tensor])
        model *= -1

    @stateful.rule(target=launches, x=tensors, y=tensors, out=tensors)
    def set_up(self, x, y, out):
        op, pack = create("ADD"), atb.VariantPack([x[0], y[0]], [out[0]])
        size = op.setup(pack)

        def launch():
            op.execute(pack, Workspace(size), size, self.stream)
            out[1][...] = x[1] + y[1]

        return launch

    @stateful.rule(target=launches, x=tensors, which=st.integers(0, 1), repeatable=st.booleans())
    def phase_1(self, x, which, repeatable):
        tensor, model = self.storages[which]
        out, runs = tensor.as_strided(2, 7, 1), []
        size, executor = aclnn.max_v2_get_workspace_size(x[0], [0], False, False, out)
        if repeatable:
            executor.set_repeatable()

        def launch():
            if runs and not repeatable:
                with pytest.raises(ValueError, match="already run"):
                    aclnn.max_v2(Workspace(size), size, executor)
                return
            runs.append(aclnn.max_v2(Workspace(size), size, executor, self.stream))
            model[[1, 8]] = x[1].max(0)

        return launch

    @stateful.rule(launch=launches, wait=st.booleans())
    def phase_2(self, launch, wait):
        launch()
        if wait:
            self.stream.synchronize()

    @stateful.invariant()
    def memory_is_the_models(self):
        for tensor, model in self.all:
            np.testing.assert_array_equal(np.asarray(tensor), model)


TestLifeCycle = LifeCycle.TestCase
TestLifeCycle.settings = settings(max_examples=40, stateful_step_count=40)
