"""Checkpoints written with NumPy, and the floats that their codes stand for."""

import json

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import jax_ops as ops
from benchmarks.reference.oracle import exactly, spread

f32, fp8 = np.float32, np.dtype(jnp.float8_e4m3fn)
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}


def group(targets, weights, layout=None):
    return {"targets": targets, "weights": weights, "format": layout}


def config(*groups, **changes):
    groups = {f"group_{i}": group for i, group in enumerate(groups)}
    stated = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return {"quantization_config": stated | {"config_groups": groups} | changes}


def load(folder, tensors, model=None):
    save_file({name: x.copy() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model or {}))
    return ops.load_quantized(folder)


def numbers(shape, low=-8, high=8):
    return np.random.default_rng([*shape, high]).integers(low, high, shape)


def packed(codes):
    """Eight int4 codes to a word, along the last axis."""
    codes = np.pad(codes + 8, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % 8)])
    words = (codes.reshape(*codes.shape[:-1], -1, 8) << np.arange(0, 32, 4)).sum(-1)
    return words.astype(np.uint32).view(np.int32)


def weight(name, dtype, shape=(4, 192), block=(1, 128), offset=None):
    """The tensors of a weight, and its floats. `offset` gives what is stored of the zero points."""
    codes = numbers(shape)
    block = (1,) * (len(shape) - 2) + block
    counts = tuple(-(-n // size) for n, size in zip(shape, block, strict=True))
    scale, zero = f32(numbers(counts, 1, 99)), numbers(counts) * (offset is not None)
    parts = {"_packed": packed(codes), "_shape": np.int64(shape)}
    parts = (parts if dtype == "int4" else {"": f32(codes).astype(dtype)}) | {"_scale": scale}
    if offset:
        parts["_zero_point"] = offset(zero)
    floats = (codes - spread(zero, block, shape)) * spread(scale, block, shape)
    return {name + part: x for part, x in parts.items()}, f32(floats)


def packed_rows(zero):
    return packed(zero.swapaxes(-1, -2)).swapaxes(-1, -2)


def assert_stands_for(q, floats):
    """In NumPy, as a compilation for each case would take most of its time."""
    np.testing.assert_array_equal(exactly(q), floats.astype(np.float64), strict=True)
