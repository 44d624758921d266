"""Quantised arrays of every scheme that can be saved, made in NumPy."""

import json

import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from jax_ops import save_quantized  # noqa: F401

fp8, fp4, e8m0 = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"
# The arguments of `quantised`. No length but the MX formats' fills its last word.
SCHEMES = {
    "int8, one scale": ("int8", (5, 7), (5, 7)),
    "int8, one scale and offset": ("int8", (5, 7), (5, 7), "float16", "int8"),
    "int8, rows": ("int8", (5, 7), (1, 7), "bfloat16"),
    "int8, rows with offsets": ("int8", (5, 7), (1, 7), "bfloat16", "int8"),
    "int8, groups": ("int8", (5, 18), (1, 6)),
    "int8, short blocks": ("int8", (5, 18), (2, 8), "float32", "int8"),
    "int8, one column": ("int8", (5, 1), (1, 1)),
    "fp8, one scale": (fp8, (5, 7), (5, 7)),
    "fp8, rows": (fp8, (5, 7), (1, 7), "float16"),
    "fp8, rows with offsets": (fp8, (5, 7), (1, 7), "float32", "float32"),
    "fp8, groups": (fp8, (5, 18), (1, 6)),
    "fp8, short blocks": (fp8, (5, 18), (2, 8), "bfloat16"),
    "fp8, bands": (fp8, (6, 18), (2, 18)),
    "int4, one scale and offset": ("int4", (5, 7), (5, 7), "float32", "int8"),
    "int4, rows": ("int4", (5, 7), (1, 7)),
    "int4, groups": ("int4", (11, 18), (1, 6), "float16"),
    "int4, groups with offsets": ("int4", (11, 18), (1, 6), "bfloat16", "int8"),
    "int4, short groups": ("int4", (11, 19), (1, 8), "bfloat16"),
    "int4, short groups with offsets": ("int4", (11, 19), (1, 8), "float32", "int8"),
    "mxfp8": (fp8, (5, 64), (1, 32), e8m0),
    "mxfp4": (fp4, (5, 64), (1, 32), e8m0),
    "nvfp4": (fp4, (5, 48), (1, 16), fp8),
    "nvfp4, one group": (fp4, (1, 16), (1, 16), fp8),
    "stack, one scale": (fp8, (3, 5, 7), (3, 5, 7)),
    "stack, one scale each": ("int8", (3, 5, 7), (1, 5, 7), "float32", "int8"),
    "stack, rows": (fp8, (3, 5, 7), (1, 1, 7)),
    "stack, blocks": (fp8, (3, 5, 18), (1, 2, 8)),
    "stack, int4 with offsets": ("int4", (3, 11, 18), (1, 1, 6), "float16", "int8"),
    "stack, mxfp4": (fp4, (3, 5, 64), (1, 1, 32), e8m0),
    "stack, nvfp4": (fp4, (3, 5, 32), (1, 1, 16), fp8),
}
# These come back as other leaves that stand for the same numbers.
CONVERTED = {
    "uint8": ("uint8", (5, 18), (1, 6), "float32", "uint8"),
    "uint8 with no offset": ("uint8", (5, 7), (1, 7)),
    "uint4": ("uint4", (11, 18), (1, 6), "bfloat16", "float32"),
    "uint4, short groups": ("uint4", (11, 19), (1, 8), "float32", "uint4"),
    "float offsets": ("int4", (11, 18), (1, 6), "float32", "float16"),
    "stack with shared scales": ("int8", (3, 5, 18), (2, 1, 6), "float32", "int32"),
}


def quantised(dtype, shape=(4, 64), block=(1, 32), scale="float32", offset=None, seed=0):
    """Codes from the whole range, and scales of either sign."""
    rng = np.random.default_rng([seed, *shape, *block])
    counts = tuple(-(-n // size) for n, size in zip(shape, block, strict=True))

    def codes(shape):
        if "int" in dtype:
            return rng.integers(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max + 1, shape).astype(dtype)
        return (rng.uniform(-1, 1, shape) * float(jnp.finfo(dtype).max)).astype(dtype)

    signs = 1 if scale == e8m0 else rng.choice([-1, 1], counts)
    scales = (signs * rng.uniform(0.1, 9, counts)).astype(scale)
    divisor = np.float32(rng.uniform(1, 9, (*shape[:-2], 1, 1))) if scale == fp8 else None
    offset = offset and codes(counts).astype(np.float32).astype(offset)
    return ops.QuantizedArray(codes(shape), scales, offset, group_size=block, divisor=divisor)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    """Every entry below a folder: a link's target, a file's bytes, or None."""
    return {
        str(x.relative_to(folder)): (
            x.readlink() if x.is_symlink() else x.read_bytes() if x.is_file() else None
        )
        for x in folder.rglob("*")
    }
