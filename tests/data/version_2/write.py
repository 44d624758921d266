"""What wrote this folder, run with the package as released."""

import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jax_ops as ops
from jax_ops.ascend import Tensor, atb

FOLDER = pathlib.Path(__file__).resolve().parent
f32 = np.float32


def floats(*shape):
    steps = np.arange(np.prod(shape), dtype=f32).reshape(shape)
    return (steps * 7 % 29 - 9) / 4 * (1 + steps % 48 // 8)


def quantized():
    """Groups of 32 in 48, which the shapes alone would make groups of 24."""
    x, quantize = floats(2, 48), ops.dynamic_quantize
    symmetric = "int8", "int4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
    arrays = {name: quantize(x, dtype=name, group_size=32) for name in symmetric}
    arrays |= {name: quantize(x, dtype=name) for name in ("mxfp8", "mxfp4", "nvfp4")}
    for name in ("int8", "uint8", "int4", "uint4"):
        arrays[f"{name}_asymmetric"] = quantize(x, dtype=name, asymmetric=True, group_size=16)
        arrays[f"{name}_integer_offset"] = quantize(x, dtype=name, integer_offset=True)
    codes = arrays["int8"].values
    return arrays | {
        "nvfp4_short": quantize(floats(2, 40), dtype="nvfp4"),
        "nvfp4_stack": quantize(floats(3, 2, 24), dtype="nvfp4"),
        "nvfp4_mapped": jax.vmap(lambda x: quantize(x, dtype="nvfp4"))(floats(3, 2, 24)),
        "blocks_equal": quantize(floats(8, 12), (0, 1), group_size=4),
        "blocks_short": quantize(floats(10, 12), (0, 1), group_size=(4, 8)),
        "square_alike": quantize(floats(12, 12), (0, 1), group_size=8),
        "square_same_counts": quantize(floats(12, 12), (0, 1), group_size=(8, 6)),
        "square_other_counts": quantize(floats(12, 12), (0, 1), group_size=(8, 4)),
        "narrow_parameters": ops.QuantizedArray(
            codes,
            jnp.array([[0.5, 3], [2, 0.25]], jnp.bfloat16),
            jnp.array([[1, -2], [3, 0]], jnp.int8),
            group_size=32,
        ),
        "scalar_divisor": ops.QuantizedArray(codes, jnp.ones((2, 1)), divisor=jnp.float32(4)),
    }


def tensors():
    whole = Tensor(np.arange(12, dtype=np.int16).reshape(3, 4))
    return {
        "whole": whole,
        "view": whole.as_strided((2, 2), (1, 4), 1),
        "reversed": whole.as_strided((3,), (-4,), 8),
        "int64": Tensor(np.array([2**40 + 1, 5])),
        "bfloat16": Tensor(np.array([1.5, -3], jnp.bfloat16)),
    }


def classes():
    """The other public classes that name a product."""
    param = atb.ElewiseParam(atb.ElewiseType.ELEWISE_ADD)
    return {
        "product": ops.Product("200I/500"),
        "report": ops.portability(lambda x: ops.sin(ops.add(x, x)), jnp.ones(4, jnp.float16)),
        "param": param,
    }


def layer(x, w):
    return ops.quantized_matmul(x, w, transposed=True)


def export(name, function, *arguments):
    blob = jax.export.export(jax.jit(function))(*arguments).serialize()
    (FOLDER / f"{name}.export").write_bytes(blob)


def main():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # no paths in the exports
    arrays = quantized()
    (FOLDER / "arrays.pickle").write_bytes(pickle.dumps(arrays))
    (FOLDER / "tensors.pickle").write_bytes(pickle.dumps(tensors()))
    (FOLDER / "classes.pickle").write_bytes(pickle.dumps(classes()))
    stored = jax.tree.map(lambda x: x.astype("uint8") if x.dtype == "uint4" else x, arrays)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / "orbax", stored)
    export("identity", lambda arrays: arrays, arrays)
    export("layer", layer, floats(3, 40), arrays["nvfp4_short"])
    np.savez_compressed(
        FOLDER / "floats.npz",
        x=floats(3, 40),
        layer=layer(floats(3, 40), arrays["nvfp4_short"]),
        **{name: q.dequantize() for name, q in arrays.items()},
    )


if __name__ == "__main__":
    main()
