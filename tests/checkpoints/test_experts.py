"""Experts that are stacked into one tensor of [E, N, K]."""

import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from tests.checkpoints.writing import (
    FP8,
    INT4,
    assert_stands_for,
    config,
    fp8,
    group,
    load,
    packed_rows,
    weight,
)

SHAPE = (3, 16, 192)
BLOCKS = FP8 | {"strategy": "block", "block_structure": [8, 128]}
SCHEMES = {
    "rows": (FP8, fp8, (1, 192), None),
    "blocks": (BLOCKS, fp8, (8, 128), None),
    "one for each": (FP8 | {"strategy": "tensor"}, fp8, (16, 192), None),
    "one for each half": (FP8 | {"strategy": "tensor"}, fp8, (8, 192), None),
    "int4": (INT4 | {"symmetric": False}, "int4", (1, 128), packed_rows),
}


@pytest.mark.parametrize("name", ["experts.gate_up_proj.weight", "experts.gate_up_proj"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_stack_has_rank_three(tmp_path, scheme, name):
    weights, dtype, block, offset = SCHEMES[scheme]
    tensors, floats = weight(name, dtype, SHAPE, block, offset)
    loaded = load(tmp_path, tensors, config(group(["re:experts"], weights)))
    assert list(loaded) == [name]
    assert_stands_for(loaded[name], floats)
    if scheme == "rows":
        assert_same(loaded[name].dequantize(), floats)


def test_joined_projections_whose_blocks_may_not_line_up_are_an_error(tmp_path):
    tensors, _ = weight("experts.gate_up_proj.weight", fp8, (3, 14, 192), (8, 128))
    with pytest.raises(ops.ArgumentError, match="joins two projections of 7 rows"):
        load(tmp_path, tensors, config(group(["Linear"], BLOCKS)))
