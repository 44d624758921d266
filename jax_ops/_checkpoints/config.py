"""What `config.json` says about how each module's weight is stored, or why it cannot be read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jax_ops._checkpoints.files import NAME, read_json
from jax_ops._errors import ArgumentError, UnsupportedError
from jax_ops._kernels.formats import FORMATS, Format

# For each of compressed-tensors' formats, and each type and width of code in it, our own.
_FORMATS = {
    ("int-quantized", "int", 8): "int8",
    ("int-quantized", "int", 4): "int4",
    ("float-quantized", "float", 8): "float8_e4m3fn",
    ("naive-quantized", "int", 8): "int8",
    ("naive-quantized", "int", 4): "int4",
    ("naive-quantized", "float", 8): "float8_e4m3fn",
    ("pack-quantized", "int", 8): "int8",
    ("pack-quantized", "int", 4): "int4",
    ("mxfp8-quantized", "float", 8): "mxfp8",
    ("mxfp4-pack-quantized", "float", 4): "mxfp4",
    ("nvfp4-pack-quantized", "float", 4): "nvfp4",
}
# Settings with which the stored numbers are not simply the weights.
_ALTERATIONS = {
    "sparsity_config": "sparsity",
    "moe_sparsity_config": "sparsity",
    "transform_config": "transforms, such as rotations, that the model must apply too",
}


class Storage(NamedTuple):
    """How a weight of [N, K] is stored. A length of None in its `block` is the whole axis."""

    form: Format
    is_packed: bool
    block: tuple[int | None, int | None]
    has_offset: bool


def refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{NAME}: this checkpoint uses {what}. Only compressed-tensors weights in int8, int4, fp8, "
        "MXFP8, MXFP4 or NVFP4, without reordering, sparsity or transforms, can be read."
    )


def read_storages(folder: Path) -> dict[str, Storage]:
    """The storage for each target: a module's name, "re:" and a pattern for it, or a class."""
    path = folder / "config.json"
    model = read_json(path) if path.exists() else {}
    try:
        parts = (part for part in (model, model.get("text_config") or {}))
        found = (p.get(key) for p in parts for key in ("quantization_config", "compression_config"))
        config = next(filter(None, found), None)
        return _storages(config) if config else {}
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ArgumentError(
            f"{NAME}: the quantization_config of {path} is not as compressed-tensors writes it: "
            f"{type(error).__name__}: {error}"
        ) from None


def _storages(config: Mapping[str, Any]) -> dict[str, Storage]:
    method = config.get("quant_method")
    if method != "compressed-tensors":
        refuse(f"the quantisation method {method!r}")
    for key, what in _ALTERATIONS.items():
        if config.get(key):
            refuse(f"{what} ({key})")
    storages = {}
    for group in config["config_groups"].values():
        if group.get("weights"):
            storage = _storage(group.get("format") or config["format"], group["weights"])
            for target in group["targets"]:
                re.compile(target.removeprefix("re:"))
                storages[target] = storage
    return storages


def _storage(layout: str, weights: Mapping[str, Any]) -> Storage:
    # "weight" and "static" reorder only while calibrating.
    if weights.get("actorder") not in (None, False, "weight", "static"):
        refuse(f"activation order (actorder={weights['actorder']!r})")
    kind = layout, weights["type"], weights["num_bits"]
    if kind not in _FORMATS:
        refuse(f"{kind[2]}-bit {kind[1]} weights in the format {layout!r}")
    strategy, size = weights["strategy"], weights.get("group_size")
    blocks = {
        "tensor": (None, None),
        "channel": (1, None),
        **dict.fromkeys(("group", "tensor_group"), (1, size)),
        "block": tuple(weights.get("block_structure") or ()),
    }
    block = blocks.get(strategy, ())
    is_valid = len(block) == 2 and all(n is None or (type(n) is int and n > 0) for n in block)
    if not is_valid or weights.get("sub_block_structure") or weights.get("dynamic"):
        refuse(f"the strategy {strategy!r} with {dict(weights)}")
    form = FORMATS[_FORMATS[kind]]
    return Storage(
        form, "pack-" in layout, (block[0], block[1]), not weights.get("symmetric", True)
    )


def candidates(module: str, storages: Mapping[str, Storage]) -> list[Storage]:
    """How a module may be stored. Its name goes before a pattern, and a pattern before a class.

    The files do not say which class a module has, so then several may be left.
    """
    patterns = sorted(target for target in storages if target.startswith("re:"))
    named = [module] if module in storages else [p for p in patterns if re.match(p[3:], module)][:1]
    classes = [target for target in storages if target.isidentifier()]
    return list(dict.fromkeys(storages[target] for target in named or classes))
