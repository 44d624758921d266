"""Codes among the tensors that no rule has claimed, whichever tool wrote them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp

from jax_ops._checkpoints.files import Tensor, folder_of, is_lone_shard, module_of, unread
from jax_ops._checkpoints.schemes import refuse

# These words only help an error to name its cause.
_METHODS = {
    **dict.fromkeys(("qweight", "qzeros"), "GPTQ or AWQ"),
    "bitmask": "sparsity",
    "weight_g_idx": "activation order",
    "weight_scale_inv": "the quantisation method 'fp8'",
    "weight_scale_2": "the quantisation method of NVIDIA's ModelOpt",
    **dict.fromkeys(("SCB", "quant_map"), "the quantisation method 'bitsandbytes'"),
}
# Words of packed codes use their highest bits, and indices do not.
_LARGEST_INDEX = 2**24


def refuse_codes(
    plain: Mapping[str, Tensor], tensors: Mapping[str, Tensor], weights: Collection[str]
) -> None:
    """Raise if a `plain` tensor is codes, or an unknown part of one of the quantised `weights`."""
    within: dict[str, list[Tensor]] = {}
    for name, tensor in tensors.items():
        for end in (0, *(i for i, letter in enumerate(name) if letter == ".")):
            within.setdefault(name[:end], []).append(tensor)
    for name, tensor in plain.items():
        module, dot, part = name.rpartition(".")
        is_of_codes = part.startswith("weight_") and f"{module}{dot}weight" in weights
        if is_of_codes or part.startswith("weight_scale_"):
            _refuse([tensor])
        if _may_be_codes(tensor):
            beside = [other for other in within[module] if _may_scale(other, tensor)]
            if not beside and _is_weight(tensor) and _is_integer(tensor):
                beside = list(filter(_is_loose, plain.values()))
            if beside and not _is_buffer(tensor):
                _refuse([tensor, *beside])


def refuse_codes_of_unread_scales(
    source: Path, plain: Mapping[str, Tensor], tensors: Mapping[str, Tensor]
) -> None:
    """Raise if a `plain` weight may be codes whose scale is not among the `tensors`.

    Whole models are cast to fp8, so that is suspect only where a module may be cut in two.
    """
    narrow = [tensor for tensor in plain.values() if _is_weight(tensor) and _may_be_codes(tensor)]
    if narrow and is_lone_shard(source):
        _refuse(narrow, ", whose scales may lie in another shard")
    integers = list(filter(_is_integer, narrow))
    if integers and (places := unread(folder_of(source), tensors.values())):
        shown = ", ".join([*places[:4], *["..."] * (len(places) > 4)])
        _refuse(integers, f", whose scales may lie in {shown}")


def _is_integer(tensor: Tensor) -> bool:
    return jnp.issubdtype(tensor.dtype, jnp.integer)


def _is_weight(tensor: Tensor) -> bool:
    return tensor.name.endswith(("weight", "kernel"))


def _may_be_codes(tensor: Tensor) -> bool:
    """A weight or a matrix of integers or 8-bit floats. Activations have scales but no codes."""
    is_narrow = _is_integer(tensor) or tensor.dtype.itemsize == 1
    if not is_narrow or tensor.dtype == bool or tensor.name.endswith(("_scale", "_zero_point")):
        return False
    return _is_weight(tensor) or (len(tensor.shape) > 1 and tensor.dtype.itemsize < 8)


def _may_scale(other: Tensor, codes: Tensor) -> bool:
    """Whether a tensor within the module of `codes` could be what turns them into weights."""
    if other is codes or other.name.endswith("bias") or other.dtype == bool:
        return False
    if other.name.startswith((f"{codes.name}_", f"{codes.name}.")):
        return True
    # A model that is only cast to fp8 has fp8 throughout.
    if other.dtype == codes.dtype and not _is_integer(codes):
        return False
    # A module with a `weight` has no children but those that serve it.
    return module_of(other.name) == module_of(codes.name) or codes.name.endswith(".weight")


def _is_loose(tensor: Tensor) -> bool:
    """Floats that are no weight or bias. Wherever they lie, they may scale an integer weight."""
    is_known = _is_weight(tensor) or tensor.name.endswith("bias")
    return jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.nbytes > 0 and not is_known


def _is_buffer(tensor: Tensor) -> bool:
    """A mask, or a table of indices such as `position_ids`."""
    if _is_weight(tensor) or not _is_integer(tensor):
        return False
    data = tensor.read()
    low, high = (-1, _LARGEST_INDEX) if tensor.dtype.itemsize == 4 else (0, 1)
    return low <= int(data.min(initial=0)) and int(data.max(initial=0)) <= high


def _refuse(tensors: Sequence[Tensor], remark: str = "") -> None:
    known = (_METHODS.get(tensor.name.rpartition(".")[2]) for tensor in tensors)
    method = next(filter(None, known), "a quantisation that no config.json describes")
    held = ", ".join(f"{x.name} in {x.dtype}" for x in tensors[:4])
    refuse(f"{method} (it holds {held}{remark})")
