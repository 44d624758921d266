"""`save_quantized`."""

import gc
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_ops._checkpoints import extra
from jax_ops._checkpoints.describing import describe
from jax_ops._checkpoints.files import CONFIG, INDEX, NAME, PLAIN, SAVE, SINGLE, read_json
from jax_ops._checkpoints.leaves import Leaf, named, on_host
from jax_ops._checkpoints.packing import tensors_of
from jax_ops._checkpoints.replacing import replacing
from jax_ops._checkpoints.storing import Stored
from jax_ops._errors import ArgumentError

_SHARD_BYTES = 2 * 10**9


def save_quantized(
    folder: str | os.PathLike[str], tensors: Any, *, config: Mapping[str, Any] | None = None
) -> None:
    """Write a Hugging Face folder in the format of compressed-tensors, in shards if it is large.

    It is the inverse of `load_quantized`, and rounds nothing. What the format cannot hold is
    refused before anything is written. An earlier model in the folder is replaced in one step, so
    it stays whole if the save fails, and the folder's other files are kept. It needs the extra
    `jax_ops[checkpoints]`.

    Links, as in the Hugging Face cache, are replaced and not written through. New files get the
    permissions of the earlier ones, or else those of the umask. Saves to one folder on one machine
    take turns.

    Args:
        folder: A path. The folder is made if it is missing.
        tensors: A dict or any other pytree of arrays and `QuantizedArray`s, whose keys are joined
            by dots. A `QuantizedArray` is [N, K] or [E, N, K], and quantised along K. Other tools
            look for it under `<module>.weight`.
        config: The rest of `config.json`, by default that which the folder has. Its
            `quantization_config` is written anew, and keeps the schemes of activations and of the
            KV cache that still apply. `{}` starts afresh.

    >>> import jax_ops as ops, numpy as np, tempfile
    >>> q = ops.dynamic_quantize(np.ones((4, 64), "f4"), dtype="int4", group_size=32)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_quantized(folder, {"up": {"weight": q}})
    ...     ops.load_quantized(folder)
    {'up.weight': QuantizedArray(values=int4[4,64], scale=float32[4,2])}
    """
    extra.require(SAVE)
    path, leaves = _folder(folder), named(tensors)
    weights, text = describe(leaves, _model(path, config))
    stored = {weight.name: weight for weight in weights}
    shards = _shards(leaves)
    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    total = sum(x.nbytes for x in leaves.values())
    with replacing(path) as new, extra.progress(SAVE, total) as progress:
        for file, shard in shards.items():
            sizes = _write(new / file, shard, stored, progress)
            index["metadata"]["total_size"] += sum(sizes.values())
            index["weight_map"] |= dict.fromkeys(sizes, file)
        if len(shards) > 1:
            (new / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        (new / CONFIG).write_text(text)


def _folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise ArgumentError(f"{SAVE}: folder must be a path, but got {folder!r}.")
    if "://" in str(folder):
        raise ArgumentError(f"{SAVE}: {folder} is a URL. Save to a local folder, and upload that.")
    path = Path(folder).expanduser().resolve()
    if not path.is_dir() and (path.exists() or path.suffix.lower() == ".safetensors"):
        raise ArgumentError(
            f"{SAVE}: {folder} names a file, but a model needs a folder for its {CONFIG} too."
        )
    return path


def _model(folder: Path, config: Any) -> Mapping[str, Any]:
    if config is None:
        try:
            return read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
        except ArgumentError as error:
            cause = str(error).removeprefix(NAME).removesuffix(".")
            raise ArgumentError(f"{SAVE}{cause}. Pass a config to replace it.") from None
    if not isinstance(config, Mapping):
        raise ArgumentError(
            f"{SAVE}: config must be a dict, such as the to_dict() of a transformers config, but "
            f"is a {type(config).__name__}."
        )
    return config


def _shards(leaves: Mapping[str, Leaf]) -> dict[str, dict[str, Leaf]]:
    """The tensors of each file. A weight is never cut, so one that is too large has its own."""
    shards: list[dict[str, Leaf]] = []
    room = -1
    for name, x in leaves.items():
        if x.nbytes > room:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][name] = x
        room -= x.nbytes
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": x for n, x in enumerate(shards, 1)}


def _write(
    path: Path, leaves: Mapping[str, Leaf], stored: Mapping[str, Stored], progress: Any
) -> dict[str, int]:
    """Write one file, and return the size of each tensor. Their memory goes with this call."""
    import safetensors.numpy

    arrays: dict[str, Any] = {}
    for name, x in leaves.items():
        arrays |= tensors_of(stored[name]) if name in stored else {name: on_host(x)}
        # JAX frees its copies on the host only when a collection runs, however small.
        gc.collect(0)
        progress.update(x.nbytes)
    plain = {name: str(x.dtype) for name, x in leaves.items() if name not in stored}
    try:
        # transformers takes only the formats of frameworks that it knows.
        safetensors.numpy.save_file(arrays, path, {"format": "pt", PLAIN: json.dumps(plain)})
    except safetensors.SafetensorError as error:
        raise OSError(f"{SAVE}: {path.name} could not be written: {error}") from None
    return {name: x.nbytes for name, x in arrays.items()}
