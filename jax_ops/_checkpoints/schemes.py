"""How one group of a `quantization_config` stores its weights, in any version's spelling."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from jax_ops._checkpoints.files import NAME
from jax_ops._errors import UnsupportedError
from jax_ops._kernels.formats import FORMATS, Format

# For each type and width of code, and each of compressed-tensors' formats that holds it, our own.
_INTEGERS = ("pack-quantized", "int-quantized", "naive-quantized")
LAYOUTS = {
    ("int", 8): dict.fromkeys(_INTEGERS, "int8"),
    ("int", 4): dict.fromkeys(_INTEGERS, "int4"),
    ("float", 8): {
        **dict.fromkeys(("float-quantized", "naive-quantized"), "float8_e4m3fn"),
        "mxfp8-quantized": "mxfp8",
    },
    ("float", 4): {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"},
}
_KNOWN = {None, "dense", "fakequant", "mixed-precision"}.union(*LAYOUTS.values())
_DEFAULTS: dict[str, Any] = {"type": "int", "num_bits": 8, "symmetric": True}
# A group may be only a preset's name. Those of integers mean rows or groups, by the version.
_PRESETS: dict[str, list[dict[str, Any]]] = {
    "UNQUANTIZED": [],
    r"W8A\d+|INT8": [{"group_size": size} for size in (-1, 128)],
    r"W4A(FP)?\d+": [{"num_bits": 4, "group_size": size} for size in (128, -1)],
    "W4A16_ASYM": [{"num_bits": 4, "group_size": 128, "symmetric": False}],
    "FP8": [{"type": "float"}],
    "FP8_DYNAMIC": [{"type": "float", "strategy": "channel"}],
    "FP8_BLOCK": [{"type": "float", "strategy": "block", "block_structure": [128, 128]}],
    "MXFP8(A16)?": [{"type": "float", "group_size": 32}],
    "MXFP4(A16|XFP8)?": [{"type": "float", "num_bits": 4, "group_size": 32}],
    "NVFP4(A16)?": [{"type": "float", "num_bits": 4, "group_size": 16}],
}
Block = tuple[int | None, int | None]


class Storage(NamedTuple):
    """How a weight of [N, K] is stored. A length of None in its `block` is the whole axis."""

    form: Format
    is_packed: bool
    block: Block
    has_offset: bool

    def block_in(self, rows: int, columns: int) -> tuple[int, ...]:
        """The block of a matrix, which is no larger than that."""
        sides = zip(self.block, (rows, columns), strict=True)
        return tuple(max(min(size or n, n), 1) for size, n in sides)


def refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{NAME}: this checkpoint uses {what}. Only compressed-tensors weights in int8, int4, fp8, "
        "MXFP8, MXFP4 or NVFP4, without reordering, sparse storage or transforms, can be read."
    )


def of_preset(name: str, layout: str | None) -> list[Storage]:
    for pattern, meanings in _PRESETS.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return [storage for weights in meanings for storage in of_weights(weights, layout)]
    refuse(f"the scheme {name!r}")


def of_weights(stated: Mapping[str, Any], layout: str | None) -> list[Storage]:
    """One storage, or all for such codes if the `layout` is that of the model's other groups."""
    weights = _DEFAULTS | {
        key: value.lower() if isinstance(value, str) else value
        for key, value in stated.items()
        if value is not None
    }
    # "weight" and "static" reorder only while calibrating.
    if weights.get("actorder") not in (None, False, "weight", "static"):
        refuse(f"activation order (actorder={weights['actorder']!r})")
    if _flag(weights.get("dynamic", False)):
        refuse("weights that are quantised as the model runs (dynamic=true)")
    kind, bits = weights["type"], _integer(weights["num_bits"])
    if (kind, bits) not in LAYOUTS or layout not in _KNOWN:
        refuse(f"{bits}-bit {kind} weights in the format {layout!r}")
    forms = LAYOUTS[kind, bits]
    block, has_offset = _block(weights), not _flag(weights["symmetric"])
    return [
        Storage(FORMATS[form], "pack-" in name, block, has_offset)
        for name, form in forms.items()
        if name == layout or layout not in forms
    ]


def _block(weights: Mapping[str, Any]) -> Block:
    size = _integer(weights["group_size"]) if "group_size" in weights else None
    strategy = weights.get("strategy", "tensor" if size is None else "group")
    sides = weights.get("block_structure", ())
    blocks: dict[str, tuple[int | None, ...]] = {
        "tensor": (None, None),
        "channel": (1, None),
        **dict.fromkeys(("group", "tensor_group"), (1, None if size == -1 else size or 0)),
        "block": tuple(map(_integer, sides.split("x") if isinstance(sides, str) else sides)),
    }
    if strategy not in blocks or weights.get("sub_block_structure"):
        refuse(f"the strategy {strategy!r} with {dict(weights)}")
    block = blocks[strategy]
    if len(block) != 2 or any(n is not None and n < 1 for n in block):
        raise ValueError(f"the strategy {strategy!r} lacks positive sizes in {dict(weights)}")
    return block[0], block[1]


def _integer(value: Any) -> int:
    """The library also takes 128.0 and "128"."""
    if isinstance(value, bool) or not float(value).is_integer():
        raise ValueError(f"{value!r} is no integer")
    return int(float(value))


def _flag(value: Any) -> bool:
    if value not in (True, False, "true", "false"):
        raise ValueError(f"{value!r} is neither true nor false")
    return value in (True, "true")
