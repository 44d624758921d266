"""Rows and functions that strain a row kernel."""

import functools

import numpy as np
import pytest

import jax_ops as ops
from benchmarks.gpu.offline import spec
from benchmarks.reference import oracle
from benchmarks.reference.arrays import sample

f32 = np.float32


# In a warp, in the registers of a block, in shared memory, and read again.
WIDTHS = [7, 768, 1076, 4096, 11008, 14336, 50257]


def slow_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)


def on_each_architecture(cases, quick, for_sm_80):
    """Gives a test an `architecture` and the `names` of the cases to compile for it."""
    return pytest.mark.parametrize(
        ("architecture", "names"),
        [
            ("sm_90a", quick),
            slow_unless(False, "sm_90a", [name for name in cases if name not in quick]),
            slow_unless(False, "sm_80", for_sm_80),
        ],
        ids=["sm_90a", "sm_90a-rest", "sm_80"],
    )


def awkward_rows(rng, width, dtype):
    """Ordinary, zero, tiny, constant and huge rows, and NaN or an infinity at either end."""
    x = sample(rng, (9, width), f32)
    x[1], x[2], x[3], x[4] = 0, x[2] * 1e-35, -2.5, x[4] * 1e37
    x[5, 0], x[6, -1], x[7, -1], x[8, 0] = np.nan, -np.nan, np.inf, -np.inf
    return oracle.cast(x, dtype)


in_one_kernel = functools.partial(ops.fuse, implementation="pallas")


def with_reductions(x, gain, shift):
    y = x.astype(f32) * gain + shift
    return (y - y.sum(-1, keepdims=True)).astype(x.dtype), x.max(-1)


def specs(rows, width, dtype):
    return [spec((rows, width), dtype), spec((width,), f32), spec((rows, 1), f32)]
