"""Every spelling of a `quantization_config`, and which of its groups a module takes."""

import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.arrays import assert_same
from tests.checkpoints.writing import (
    FP8,
    INT4,
    assert_stands_for,
    config,
    f32,
    fp8,
    group,
    load,
    weight,
)

LINEAR = group(["Linear"], INT4)
PLAIN = config(LINEAR)["quantization_config"]
DENSE = {"format": "dense", "global_sparsity": 0.14, "sparsity_structure": "unstructured"}
SPELLINGS = {
    "dense sparsity": config(LINEAR, sparsity_config=DENSE),
    "pruned experts": config(LINEAR, moe_sparsity_config={"method": "prune", "num_experts": [3]}),
    "no transforms": config(LINEAR, transform_config={"config_groups": {}}),
    "sparseml": {"compression_config": PLAIN | {"quant_method": "sparseml"}},
    "no method or format": {"compression_config": {"config_groups": PLAIN["config_groups"]}},
    "nested": {"quantization_config": {"quantization_config": PLAIN, "sparsity_config": None}},
    "preset": config(config_groups={"w4a16": ["Linear"]}),
    "capitals": config(
        group(["Linear"], INT4 | {"type": "INT", "strategy": "Group", "actorder": "STATIC"})
    ),
    "text": config(group("Linear", INT4 | {"num_bits": "4", "group_size": 128.0})),
    "pattern for a class": config(group(["re:.*Linear"], INT4)),
    "a name that is no pattern": config(group(["Linear", "a(b"], INT4)),
    "a name without its prefix": config(group(["0.up"], INT4)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_a_config(tmp_path, spelling):
    tensors, floats = weight("layers.0.up.weight", "int4")
    assert_stands_for(load(tmp_path, tensors, SPELLINGS[spelling])["layers.0.up.weight"], floats)


ASYMMETRIC = {"symmetric": False}
OLDER = {
    "defaults": ({}, np.int8, (4, 192), None),
    "groups by their size": ({"num_bits": 4, "group_size": 128}, "int4", (1, 128), None),
    "rows by their size": ({"group_size": -1, "strategy": None}, np.int8, (1, 192), None),
    "groups of a row": (INT4 | {"group_size": -1}, "int4", (1, 192), None),
    "blocks as text": (
        FP8 | {"strategy": "block", "block_structure": "2x128"},
        fp8,
        (2, 128),
        None,
    ),
    "int8 zero points": (INT4 | ASYMMETRIC, "int4", (1, 128), np.int8),
    "int64 zero points": (INT4 | ASYMMETRIC, "int4", (1, 128), np.int64),
    "fp8 zero points": (FP8 | ASYMMETRIC, fp8, (1, 192), lambda x: f32(x).astype(fp8)),
    "one zero point left out": (ASYMMETRIC, np.int8, (4, 192), None),
}


@pytest.mark.parametrize("form", OLDER)
def test_older_forms(tmp_path, form):
    weights, dtype, block, offset = OLDER[form]
    tensors, floats = weight("l.weight", dtype, block=block, offset=offset)
    layout = "pack-quantized" if dtype == "int4" else "naive-quantized"
    loaded = load(tmp_path, tensors, config(group(["Linear"], weights), format=layout))
    assert_stands_for(loaded["l.weight"], floats)


def test_a_vector_of_scales_and_the_zeros_of_a_symmetric_scheme(tmp_path):
    tensors, floats = weight("l.weight", fp8, block=(1, 192))
    tensors["l.weight_scale"] = tensors["l.weight_scale"].ravel()
    tensors["l.weight_zero_point"] = np.zeros(4, fp8)
    loaded = load(tmp_path, tensors, config(group(["Linear"], FP8), format="float-quantized"))
    assert list(loaded) == ["l.weight"]
    assert_stands_for(loaded["l.weight"], floats)


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8},
        {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8, "config_groups": None},
        {"sparsity_config": DENSE},
    ],
)
def test_a_config_that_quantises_no_weight(tmp_path, stated):
    tensors = {"attn.k_proj.weight": np.eye(2, dtype=f32), "attn.k_scale": f32([2])}
    assert_same(load(tmp_path, tensors, {"quantization_config": stated}), tensors)


@pytest.mark.parametrize("has_formats", [True, False])
def test_of_two_patterns_a_module_takes_the_one_that_it_fits(tmp_path, has_formats):
    seventh = weight("m.layers.7.up_proj.weight", fp8, block=(1, 192))
    other = weight("m.layers.6.up_proj.weight", "int4")
    groups = (
        group([r"re:.*layers\.7\..*"], FP8, "float-quantized" if has_formats else None),
        group(["re:.*_proj$"], INT4, "pack-quantized" if has_formats else None),
    )
    loaded = load(tmp_path, seventh[0] | other[0], config(*groups, format="mixed-precision"))
    assert [q.dtype.name for q in loaded.values()] == ["int4", "float8_e4m3fn"]
    for q, (_, floats) in zip(loaded.values(), (other, seventh), strict=True):
        assert_stands_for(q, floats)


@pytest.mark.parametrize("targets", [("re:.*p", "re:u.*"), ("up", "up"), ("Linear", "Embedding")])
def test_two_groups_that_both_fit_are_an_error(tmp_path, targets):
    groups = group([targets[0]], INT4), group([targets[1]], INT4 | {"group_size": 96})
    with pytest.raises(ops.UnsupportedError, match=r"all fit up.weight.*\(1, 128\).*\(1, 96\)"):
        load(tmp_path, weight("up.weight", "int4")[0], config(*groups))


@pytest.mark.parametrize("target", ["lm_head", "re:lm_.*"])
def test_a_name_or_a_pattern_goes_before_a_class_and_is_none(tmp_path, target):
    head, up = weight("lm_head.weight", "int4", block=(1, 96)), weight("up.weight", "int4")
    model = config(LINEAR, group([target], INT4 | {"group_size": 96}))
    loaded = load(tmp_path, head[0] | up[0], model)
    assert_stands_for(loaded["lm_head.weight"], head[1])
    assert_stands_for(loaded["up.weight"], up[1])


def test_packed_zero_points_of_minus_eight_are_not_the_zeros_of_a_symmetric_group(tmp_path):
    tensors, floats = weight("up.weight", "int4")
    tensors["up.weight_zero_point"] = np.zeros((1, 2), np.int32)
    model = config(group(["re:.*"], INT4), group(["re:up"], INT4 | ASYMMETRIC))
    shift = 8 * tensors["up.weight_scale"].repeat(128, 1)[:, :192]
    assert_stands_for(load(tmp_path, tensors, model)["up.weight"], floats + shift)
