"""`load_quantized`."""

import os
from pathlib import Path

import jax
import numpy as np
from jax import Array

from jax_ops._checkpoints import extra, weights
from jax_ops._checkpoints.claims import claim
from jax_ops._checkpoints.files import NAME, Tensor
from jax_ops._checkpoints.fit import Weight
from jax_ops._errors import ArgumentError
from jax_ops._ops import arguments
from jax_ops._ops.quantized_array import QuantizedArray


def load_quantized(folder: str | os.PathLike[str]) -> dict[str, Array | QuantizedArray]:
    """The tensors of a Hugging Face folder of safetensors, sharded or not, by their names.

    A weight that compressed-tensors wrote comes back under `<module>.weight`, as a `QuantizedArray`
    of [N, K], or [E, N, K] for stacked experts, with the file's own codes and scales. Every other
    tensor is an array. Codes that cannot be read exactly raise `UnsupportedError`, and a missing or
    damaged file `ArgumentError`. It needs the extra `jax_ops[checkpoints]`.

    A shard that is loaded by itself brings the rest of its modules from the others, by the index.
    An integer `weight` is a plain array only if nothing in the folder could scale it, or if
    `save_quantized` wrote it as one. Outside 64-bit mode, int64 becomes int32 if no value changes,
    and is otherwise an error, as is float64.

    Args:
        folder: A path, such as `huggingface_hub.snapshot_download` gives, or that of one
            `.safetensors` file.

    >>> import safetensors.numpy, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     safetensors.numpy.save_file({"gain": np.ones(2, "f4")}, f"{folder}/model.safetensors")
    ...     load_quantized(folder)["gain"].tolist()
    [1.0, 1.0]
    """
    extra.require(NAME)
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError(f"{NAME}: folder must be a path, but got {folder!r}.")
    entries = claim(Path(folder).expanduser())
    loaded = {}
    with extra.progress(NAME, sum(map(_size, entries.values()))) as progress:
        # The largest go first, as 4-bit codes are held twice for a moment.
        for name, entry in sorted(entries.items(), key=lambda item: -_size(item[1])):
            loaded[name] = weights.load(entry) if isinstance(entry, Weight) else _array(entry)
            progress.update(_size(entry))
    return dict(sorted(loaded.items()))


def _size(entry: Tensor | Weight) -> int:
    return sum(map(_size, entry.tensors.values())) if isinstance(entry, Weight) else entry.nbytes


def _array(tensor: Tensor) -> Array:
    """Outside 64-bit mode, integers such as `position_ids` are narrowed if none changes."""
    data, narrow = tensor.read(), jax.dtypes.canonicalize_dtype(tensor.dtype)
    if (
        data.dtype.kind in "iu"
        and narrow != data.dtype
        and np.array_equal(data.astype(narrow), data)
    ):
        data = data.astype(narrow)
    arguments.refuse_narrowing(NAME, tensor.name, data.dtype)
    return jax.device_put(data)
