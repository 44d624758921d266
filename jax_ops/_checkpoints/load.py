"""`load_quantized`."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jax import Array

from jax_ops._checkpoints import config, weights
from jax_ops._checkpoints.config import Storage
from jax_ops._checkpoints.files import NAME, Tensor, find_tensors
from jax_ops._checkpoints.weights import Misfit, Weight
from jax_ops._errors import ArgumentError, UnsupportedError
from jax_ops._ops import arguments
from jax_ops._ops.quantized_array import QuantizedArray

# The last parts of tensors' names that betray a scheme, whatever config.json says.
_FOREIGN = {
    **dict.fromkeys(("qweight", "qzeros", "g_idx"), "GPTQ or AWQ"),
    **dict.fromkeys(("bitmask", "compressed", "row_offsets"), "sparsity"),
    "weight_g_idx": "activation order",
    "weight_scale_inv": "the quantisation method 'fp8'",
    "weight_scale_2": "the quantisation method 'modelopt'",
    **dict.fromkeys(("SCB", "quant_map"), "the quantisation method 'bitsandbytes'"),
}
_PARTS = ("packed", "scale", "shape", "zero_point", "global_scale")
_SECONDS_WITHOUT_PROGRESS = 2


def load_quantized(folder: str | os.PathLike[str]) -> dict[str, Array | QuantizedArray]:
    """The tensors of a Hugging Face folder of safetensors, sharded or not, by their names.

    A weight that compressed-tensors wrote comes back under `<module>.weight`, as a `QuantizedArray`
    of [N, K] with the file's own codes and scales. Every other tensor is an array. A scheme that
    cannot be read exactly raises `UnsupportedError`, and a missing or damaged file `ArgumentError`.
    It needs the extra `jax_ops[checkpoints]`.

    Args:
        folder: A path, such as `huggingface_hub.snapshot_download` gives.

    >>> import safetensors.numpy, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     safetensors.numpy.save_file({"gain": np.ones(2, "f4")}, f"{folder}/model.safetensors")
    ...     load_quantized(folder)["gain"].tolist()
    [1.0, 1.0]
    """
    try:
        import safetensors  # noqa: F401
        from tqdm.auto import tqdm
    except ImportError as error:
        raise UnsupportedError(
            f"{NAME}: {error}. Run `pip install 'jax_ops[checkpoints]'`."
        ) from None
    if not isinstance(folder, str | os.PathLike) or not Path(folder).expanduser().is_dir():
        raise ArgumentError(
            f"{NAME}: {folder!r} is no folder. For a model on the Hub, pass the result of "
            "huggingface_hub.snapshot_download."
        )
    path = Path(folder).expanduser()
    storages = config.read_storages(path)
    entries = _entries(find_tensors(path), storages)
    loaded = {}
    options = {"unit": "B", "unit_scale": True, "delay": _SECONDS_WITHOUT_PROGRESS}
    with tqdm(desc=NAME, total=sum(map(_size, entries.values())), **options) as progress:
        # The largest go first, as 4-bit codes are held twice for a moment.
        for name, entry in sorted(entries.items(), key=lambda item: -_size(item[1])):
            loaded[name] = weights.load(entry) if isinstance(entry, Weight) else _array(entry)
            progress.update(_size(entry))
    return dict(sorted(loaded.items()))


def _size(entry: Tensor | Weight) -> int:
    return sum(map(_size, entry.tensors.values())) if isinstance(entry, Weight) else entry.nbytes


def _entries(
    tensors: Mapping[str, Tensor], storages: Mapping[str, Storage]
) -> dict[str, Tensor | Weight]:
    """What each result is read from. Every error that needs no codes is raised here."""
    entries: dict[str, Tensor | Weight] = {}
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part in _FOREIGN:
            config.refuse(f"{_FOREIGN[part]} (it holds {name})")
        is_coded = part == "weight" and tensor.dtype.itemsize == 1 and tensor.dtype != bool
        if (is_coded and storages) or part in (f"weight_{word}" for word in _PARTS):
            modules[module][part] = tensor
        else:
            entries[name] = tensor
    for module, parts in modules.items():
        name = f"{module}.weight".lstrip(".")
        if name in entries and storages:
            config.refuse(f"scales beside the uncompressed weight {name}")
        entries[name] = _weight(module, parts, config.candidates(module, storages))
    return entries


def _weight(module: str, parts: Mapping[str, Tensor], storages: list[Storage]) -> Weight:
    if not storages:
        raise ArgumentError(
            f"{NAME}: {module} is quantised, but the folder has no config.json with a "
            "quantization_config that says how."
        )
    fitting, misfits = [], []
    for storage in storages:
        try:
            fitting.append(weights.fit(module, storage, parts))
        except Misfit as error:
            misfits.append(str(error))
    if not fitting:
        raise ArgumentError(misfits[0])
    if len({(weight.storage.form, *weight.block) for weight in fitting}) > 1:
        config.refuse(f"several schemes that differ only by the class of {module}")
    return fitting[0]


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
