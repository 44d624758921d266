"""`plan.explain()` prints each row program with its source lines, and its sweeps."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as ops
from tests.support.fusing import read
from tests.support.random_rows import draw, pulled_back

pytestmark = pytest.mark.usefixtures("native")
X = np.ones((4, 8, 64), np.float32)


def scaled_softmax(x, gain):
    weights = jnp.exp(x * 0.5)
    return weights / weights.sum(-1, keepdims=True) * gain


def test_a_kernel_with_its_source_and_its_sweeps():
    plan = ops.plan(ops.fuse(scaled_softmax), X, X[0, 0])
    line = inspect.getsourcelines(scaled_softmax)[1]
    assert plan.explain().removeprefix(f"{plan}\n\n").splitlines() == [
        "fuse(float32[4,8,64], float32[64]) of scaled_softmax: native, one generated kernel",
        "  row program of the frame [4, 8, 64], as 32 rows of 64",
        "    v0: float32 element = operand 0",
        "    v1: float32 column = operand 1",
        f"    # {__file__}:{line + 1}  weights = jnp.exp(x * 0.5)",
        "    v2: float32 element = mul(v0, 0.5)",
        "    v3: float32 element = exp(v2)",
        f"    # {__file__}:{line + 2}  return weights / weights.sum(-1, keepdims=True) * gain",
        "    v4: float32 row = reduce_sum(v3)",
        "    v5: float32 element = div(v3, v4)",
        "    v6: float32 element = mul(v5, v1)",
        "    result 0 = v6",
        "  sweep 1: reads v0; computes v2, v3; keeps v3; reduces to v4",
        "  sweep 2: reads v1, v3; computes v5, v6; writes result 0",
    ]


def test_a_program_prints_its_views_positions_options_and_column_reductions():
    def function(x):
        return (x[..., ::2] ** 3 * jnp.arange(32.0)).max(0), ops.reduce_absmax(x[..., 1::2], -1)

    text = str(read(function, X)[0].program)
    for words in ("operand 0[:, :, 1::2]", "position in the row", "y=3", "reduce_absmax(v"):
        assert words in text
    assert re.search(r"result 0 = reduce_max\(v\d+\) over axes \[0\]", text)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (jax.grad(lambda x: ops.fuse(jax.nn.gelu)(x).sum()), "kernel (backward)\n  row program"),
        (ops.fuse(lambda x: x * 1j, implementation="native"), "xla, step by step\n  row program"),
        (ops.fake_quantize, "kernel\n  row program"),
        (ops.fuse(lambda x: x.reshape(32, 2, 32).max(-1) / x.sum(-1).reshape(32, 1)), "groups: v"),
    ],
    ids=["backward", "replay", "operator", "groups"],
)
def test_other_programs(function, words, kernels_at_any_cost):
    assert words in ops.plan(function, X).explain()


def test_a_plan_with_no_row_program_explains_itself_by_printing():
    plan = ops.plan(jnp.sort, X)
    assert plan.explain() == str(plan)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(20))
def test_every_name_in_a_random_program_is_defined_before_it_is_used(seed, kernels_at_any_cost):
    function, arrays = draw(seed)
    fused = ops.fuse(lambda *arrays: function(jnp, *arrays))
    for paragraph in ops.plan(pulled_back(fused), *arrays).explain().split("\n\n")[1:]:
        defined = set()
        for line in paragraph.splitlines():
            made = set(re.findall(r"\b(v\d+):", line))
            assert set(re.findall(r"\bv\d+\b", line)) - made <= defined and not made & defined
            defined |= made
        assert defined
