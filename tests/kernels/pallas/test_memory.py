"""Row kernels that read back what they wrote, compiled and run in the emulator."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.reference.arrays import assert_same, bfloat16
from benchmarks.reference.chains import CHAINS, assert_close
from tests.support.fusing import whole_numbers
from tests.support.gpu import compiler, emulator
from tests.support.gpu.launches import Launches
from tests.support.rows import in_one_kernel, slow_unless

f32 = np.float32


def sums(count, xp, x):
    return [xp.maximum(x, t).sum(0) for t in range(count)]


def sums_after_a_reduction(count, xp, x):
    y = x - x.min(-1, keepdims=True)
    return [y, *sums(count, xp, y)]


def extremes_over_two_axes(count, xp, x):
    return [(x * t).max(axis) for t in range(1, count + 1) for axis in (0, 1)]


@dataclasses.dataclass(frozen=True)
class ColumnReduction:
    """A fused `function`. With no `room` in shared memory, even a few sums lie in the results."""

    function: Callable
    count: int
    shape: tuple[int, ...]
    room: bool = True

    def __str__(self):
        return f"{self.count} {self.function.__name__} of {self.shape}, room={self.room}"

    def __call__(self):
        from jax_ops._kernels.pallas.rows import schedule

        fused = in_one_kernel(functools.partial(self.function, self.count, jnp))
        with mock.patch.object(schedule, "_SHARED_BYTES", schedule._SHARED_BYTES * self.room):
            return fused(whole_numbers(np.random.default_rng(0), *self.shape))

    def check(self, batch):
        expected = self.function(
            self.count, np, whole_numbers(np.random.default_rng(0), *self.shape)
        )
        assert_same(LAUNCHES.emulate(batch, str(self)), expected)


# A short row takes one warp or less, so an odd number of them leaves three warps spare.
WITH_SPARE_THREADS = {
    ColumnReduction(sums, 1, (9, 96)): "shared memory",
    ColumnReduction(sums, 1, (9, 96), room=False): "array",
}
PAST_96_KIB = {ColumnReduction(sums, 25, (9, 1024)): "array"}
_BOTH = [sums, sums_after_a_reduction]
CASES = [
    *(
        ColumnReduction(f, 2, shape)
        for f in _BOTH
        for shape in [(19, 7), (18, 1076), (9, 9001), (9, 16384)]
    ),
    *(
        ColumnReduction(f, 2, shape, room=False)
        for f in _BOTH
        for shape in [(19, 2), (18, 64), (36, 1024)]
    ),
    *(ColumnReduction(extremes_over_two_axes, 1, (9, 5, 128), room) for room in (True, False)),
]
SOFTMAX = [(9002, bfloat16), (9001, f32)]


def logits(width, dtype):
    return CHAINS["softmax"].sample(np.random.default_rng(0), 2, width, dtype)


def softmax(width, dtype):
    return in_one_kernel(CHAINS["softmax"].function)(*logits(width, dtype))


def through_matrices():
    """Copies through shared memory, of which Mosaic does one half in matrices and one in words.

    A kernel that does both in matrices would not notice if the emulator permuted them.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jax_ops._kernels import compat
    from jax_ops._kernels.pallas.rows import kernel, tiles

    x = jnp.arange(7 * 128, dtype=f32)[None]
    layouts = [tiles.tile(1, 2**14, 1, 32, False).layout(1), plgpu.Layout.WG_STRIDED(x.shape, 1)]

    def body(x_ref, out_ref, shared):
        for i, (inward, outward) in enumerate(itertools.permutations(layouts)):
            compat.store_to_global(shared, compat.load_in_layout(x_ref, inward))
            compat.store_to_global(out_ref.at[i], compat.load_in_layout(shared, outward))

    copy = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct((2, *x.shape), f32)],
        scratch_types=[plgpu.SMEM(x.shape, f32)],
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    return kernel.on_own_buffers(copy, x)


LAUNCHES = Launches(
    {
        **{str(case): case for case in [*WITH_SPARE_THREADS, *PAST_96_KIB, *CASES]},
        **{f"softmax {case[0]}": functools.partial(softmax, *case) for case in SOFTMAX},
        "matrices": through_matrices,
    }
)


def compile_calls(*calls):
    compiler.require()
    names = [name for call in calls for name in LAUNCHES.cases(str(call))]
    return compiler.compile_cases(f"{__name__}:LAUNCHES", "sm_90a", names)


@pytest.mark.parametrize(
    "cases", [WITH_SPARE_THREADS, slow_unless(False, PAST_96_KIB)], ids=["small", "past 96 KiB"]
)
def test_spare_threads_add_between_barriers(cases):
    batch = compile_calls(*cases)
    without = {
        name: dataclasses.replace(batch[name], ptx=re.sub(r"bar\.sync.*", "", batch[name].ptx))
        for name in batch
    }
    for case, memory in cases.items():
        case.check(batch)
        with pytest.raises(emulator.Fault, match=f"in {memory}.* no barrier"):
            case.check(without)


@pytest.fixture(scope="module")
def compiled_cases():
    return compile_calls(*CASES)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_column_reduction_has_no_race(compiled_cases, case):
    case.check(compiled_cases)


@pytest.mark.thorough
def test_rows_that_wait_in_shared_memory_as_matrices():
    batch = compile_calls("matrices", *(f"softmax {width}" for width, _ in SOFTMAX))
    for code in batch.values():
        assert len(set(re.findall(r"(ld|st)matrix\S*\.(x[124])", code.ptx))) == 6
    assert_same(LAUNCHES.emulate(batch, "matrices"), np.tile(np.arange(896, dtype=f32), (2, 1, 1)))
    for case in SOFTMAX:
        expected = CHAINS["softmax"].reference(*logits(*case))
        assert_close(LAUNCHES.emulate(batch, f"softmax {case[0]}"), expected)
