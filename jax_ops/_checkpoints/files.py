"""The tensors of a folder of safetensors files, read one at a time."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ops._errors import ArgumentError, UnsupportedError

NAME, SAVE = "load_quantized", "save_quantized"
CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
# A header that we write lists under this key the dtype of each tensor that is no part of a weight.
PLAIN = "jax_ops.plain"
# The hidden folder in which a save prepares its files.
STAGE = ".save_quantized"
SHARD = re.compile(r"(.*-)(\d+)-of-(\d{1,5})\.safetensors")
DTYPES = {
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "BOOL": "bool"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "C64": "complex64"},
}
# JAX takes over a NumPy array that is aligned to this, and copies any other.
_ALIGNMENT = 64


class Tensor(NamedTuple):
    """Where a tensor lies. It ends this many bytes `before_end` of its file.

    If it `is_plain`, its file says that it stands for itself, whatever it looks like.
    """

    name: str
    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    before_end: int
    is_plain: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        """The library hands NumPy no fp8, and would copy everything else twice."""
        memory = np.empty(self.nbytes + _ALIGNMENT, np.uint8)
        data = memory[-memory.ctypes.data % _ALIGNMENT :][: self.nbytes]
        with self.path.open("rb") as file:
            file.seek(-self.before_end - self.nbytes, 2)
            file.readinto(data.data)
        return data.view(self.dtype).reshape(self.shape)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ArgumentError(f"{NAME}: {path} is cut off or no JSON: {error}") from None
    if not isinstance(content, dict):
        raise ArgumentError(f"{NAME}: {path} must hold a JSON object.")
    return content


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def folder_of(path: Path) -> Path:
    """The folder of a model that is given as that folder or as one of its files."""
    if path.is_dir():
        return path
    if path.is_file() and path.suffix.lower() == ".safetensors":
        return path.parent
    _refuse_gguf([path])
    raise ArgumentError(
        f"{NAME}: {str(path)!r} is no folder or .safetensors file. For a model on the Hub, pass "
        "the result of huggingface_hub.snapshot_download."
    )


def _refuse_gguf(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.suffix.lower() == ".gguf" and path.is_file():
            raise UnsupportedError(
                f"{NAME}: {path} is in llama.cpp's format GGUF, but only safetensors can be read."
            )


def find_tensors(source: Path) -> dict[str, Tensor]:
    """Every tensor of a folder or a file, once all their files are known to be there and whole."""
    folder = folder_of(source)
    listed = listed_files(folder) if source == folder else _listed_with(source)
    if listed:
        paths = sorted(set(listed.values()))
    elif source != folder:
        paths = [source]
    else:
        paths = [folder / SINGLE] if (folder / SINGLE).exists() else _unlisted(folder)
    if missing := [str(path.relative_to(folder)) for path in paths if not path.is_file()]:
        raise ArgumentError(f"{NAME}: {folder} lacks the shard {', '.join(missing)}.")
    tensors: dict[str, Tensor] = {}
    for tensor in (tensor for path in paths for tensor in _tensors_in(path)):
        unlisted = tensor.path if source == folder else source
        if listed.get(tensor.name, unlisted) != tensor.path:
            continue
        if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
            raise ArgumentError(f"{NAME}: {tensor.name} is in both {other.path} and {tensor.path}.")
    if absent := sorted(listed.keys() - tensors.keys()):
        raise ArgumentError(
            f"{NAME}: {INDEX} puts {absent[0]} in {listed[absent[0]]}, which does not hold it."
        )
    return tensors


def listed_files(folder: Path) -> dict[str, Path]:
    """The file of each tensor, if the folder has an index."""
    if not (folder / INDEX).exists():
        return {}
    listed = read_json(folder / INDEX).get("weight_map")
    if not listed or not isinstance(listed, dict) or not all(map(_is_within, listed.values())):
        raise ArgumentError(
            f"{NAME}: the weight_map of {folder / INDEX} must name a file of that folder for each "
            "tensor."
        )
    # A Windows path takes either slash.
    paths = {file: folder.joinpath(*PureWindowsPath(file).parts) for file in set(listed.values())}
    return {name: paths[file] for name, file in listed.items()}


def _is_within(file: Any) -> bool:
    if not isinstance(file, str):
        return False
    path = PureWindowsPath(file)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _listed_with(shard: Path) -> dict[str, Path]:
    """A shard's part of the index, and the rest of its modules: scales may lie in the next one."""
    listed = listed_files(shard.parent)
    modules = {name: module_of(name) for name in listed if not name.endswith("bias")}
    own = {module for name, module in modules.items() if module and listed[name] == shard}
    return {name: x for name, x in listed.items() if x == shard or modules.get(name) in own}


def _unlisted(folder: Path) -> list[Path]:
    """Without an index, a name such as model-00001-of-00003 still says which shards there are."""
    # macOS leaves a hidden file of the same suffix beside each that it copies.
    paths = {x for x in folder.glob("[!.]*.safetensors") if x.exists() or not is_staged(x)}
    if not paths:
        _refuse_gguf(sorted(folder.iterdir()))
        raise ArgumentError(f"{NAME}: {folder} holds no .safetensors file.")
    for path in list(paths):
        if match := SHARD.fullmatch(path.name):
            stem, number, total = match.groups()
            numbers = range(1, int(total) + 1)
            paths.update(
                folder / f"{stem}{n:0{len(number)}}-of-{total}.safetensors" for n in numbers
            )
    return sorted(paths)


def is_staged(path: Path) -> bool:
    """Whether this is a link that a save has made. If it leads nowhere, it stands for no file."""
    return path.is_symlink() and path.readlink().parts[:1] == (STAGE,)


def is_lone_shard(source: Path) -> bool:
    """Whether this is one of several shards, with no index to find the rest of its modules by."""
    match = SHARD.fullmatch(source.name)
    return bool(match and int(match[3]) > 1 and source.is_file() and not _listed_with(source))


def unread(folder: Path, tensors: Iterable[Tensor]) -> list[str]:
    """The files and headers of a folder that hold something besides these `tensors`."""
    import safetensors

    paths, config = {tensor.path for tensor in tensors}, folder / CONFIG
    known = {folder / INDEX, *paths, *(parent for path in paths for parent in path.parents)}
    if config.is_file() and not re.search(b"(?i)quant|scale", config.read_bytes()):
        known.add(config)
    found = [path.name for path in sorted(folder.glob("[!.]*")) if path not in known]
    for path in sorted(paths):
        with safetensors.safe_open(path, "numpy") as file:
            if (file.metadata() or {}).keys() - {"format", PLAIN}:
                found.append(f"the metadata of {path.name}")
    return found


def _tensors_in(path: Path) -> list[Tensor]:
    """The library checks that the tensors follow each other without a gap to the file's end."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            views = ((name, file.get_slice(name)) for name in file.offset_keys())
            entries = [(name, view.get_dtype(), view.get_shape()) for name, view in views]
            plain = dict(json.loads((file.metadata() or {}).get(PLAIN, "{}")))
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise ArgumentError(f"{NAME}: {path} is cut off or damaged: {error}") from None
    tensors, before_end = [], 0
    for name, dtype, shape in reversed(entries):
        if dtype not in DTYPES:
            raise UnsupportedError(f"{NAME}: {name} in {path} has the unknown dtype {dtype}.")
        # A tool that quantises a tensor may well copy the header's metadata.
        own, is_plain = jnp.dtype(DTYPES[dtype]), plain.get(name) == DTYPES[dtype]
        tensors.append(Tensor(name, path, own, tuple(shape), before_end, is_plain))
        before_end += tensors[-1].nbytes
    return tensors[::-1]
