"""The storage that holds a `QuantizedArray` exactly, or why there is none."""

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from jax_ops._checkpoints.files import SAVE
from jax_ops._checkpoints.fit import INT8, projections
from jax_ops._checkpoints.leaves import on_host
from jax_ops._checkpoints.schemes import LAYOUTS, Block, Storage
from jax_ops._errors import ShapeError, UnsupportedError
from jax_ops._kernels.formats import CODES, FLOAT32, FORMATS, Format
from jax_ops._ops.arguments import FLOATS
from jax_ops._ops.quantized_array import QuantizedArray, blocks

_HELD = {
    (FORMATS[name].codes, FORMATS[name].scale): FORMATS[name]
    for layouts in LAYOUTS.values()
    for name in layouts.values()
}
# Unsigned codes stand for the same numbers as these, if the offset moves with them.
_SIGNED = {FORMATS[f"u{name}"].codes: FORMATS[name].codes for name in ("int8", "int4")}


class Stored(NamedTuple):
    """A weight, and how it is written."""

    name: str
    array: QuantizedArray
    storage: Storage

    @property
    def bits(self) -> int:
        return jax.dtypes.itemsize_bits(self.array.dtype)

    @property
    def is_in_whole_groups(self) -> bool:
        """Whether compressed-tensors takes it as rows or groups. Only its blocks may be short."""
        rows, columns = self.storage.block
        return rows == 1 and self.array.shape[-1] % (columns or 1) == 0

    @property
    def packs_offset(self) -> bool:
        return self.storage.has_offset and self.storage.is_packed and self.is_in_whole_groups


def _refuse(name: str, reason: str) -> NoReturn:
    raise UnsupportedError(f"{SAVE}: compressed-tensors cannot hold {name}: {reason}")


def store(name: str, q: QuantizedArray, stated: Iterable[Block], codes_inputs: bool) -> Stored:
    """The storage of a weight, whose module may quantise its inputs too.

    An array does not show that its 64 rows were a block of 128, but an engine may insist on that.
    So the first of the `stated` blocks that fits is kept.
    """
    _refuse_shape(name, q)
    form = format_of(name, q)
    has_offset = q.offset is not None or q.dtype in _SIGNED
    if has_offset and form.block:
        _refuse(name, f"it has an offset, which {form} does not take.")
    if q.divisor is not None and not form.has_two_levels:
        _refuse(name, "it has a divisor, which only nvfp4 takes.")
    # Some of the library's readers ignore the config's format, and expect this.
    is_packed = jax.dtypes.itemsize_bits(form.codes) < 8 or (form.is_integer and not codes_inputs)
    usual = Stored(name, q, Storage(form, is_packed, _block(name, q, form), has_offset))
    others = (usual._replace(storage=usual.storage._replace(block=block)) for block in stated)
    weight = next(filter(_fits, others), usual)
    # These raise if the values do not fit. They are made again when their shard is written.
    offset_of(weight), divisor_of(weight)
    shared = 32 // weight.bits if weight.packs_offset else weight.storage.block[0] or 1
    if projections(name, q.shape) > 1 and q.shape[1] // 2 % shared:
        _refuse(
            name,
            f"it joins two projections of {q.shape[1] // 2} rows, but {shared} rows share a "
            "stored scale or offset. Save gate_proj and up_proj apart.",
        )
    return weight


def _fits(weight: Stored) -> bool:
    storage, q = weight.storage, weight.array
    # A format with groups of its own takes no others, and a group is no longer than its row.
    if storage.form.block or (storage.block[0] == 1 and not weight.is_in_whole_groups):
        return False
    return storage.block_in(*q.shape[-2:]) == blocks(q)[-2:]


def _refuse_shape(name: str, q: QuantizedArray) -> None:
    if q.ndim not in (2, 3) or 0 in q.shape:
        raise ShapeError(
            f"{SAVE}: {name} has shape {q.shape}, but a quantised weight must be [N, K], or "
            "[E, N, K] for a stack, and not empty. Save its matrices apart, or its .dequantize()."
        )
    *others, along = block = blocks(q)
    if along == 1 < q.shape[-1] and max(others) > 1:
        advice = "If it is [K, N], as in Flax, pass q.T."
        if q.ndim == 3:
            advice = "If it is [E, K, N], pass q.mT. Otherwise quantise it as a matrix of [N, K]."
        raise ShapeError(
            f"{SAVE}: {name} has shape {q.shape} and a scale for each block of {block}, but a "
            f"weight must be [N, K] and quantised along K, its last axis. {advice}"
        )


def format_of(name: str, q: QuantizedArray) -> Format:
    key = _SIGNED.get(q.dtype, q.dtype), FLOAT32 if q.scale.dtype in FLOATS else q.scale.dtype
    if key not in _HELD:
        _refuse(
            name,
            f"it has {q.dtype} codes with {q.scale.dtype} scales. Quantise it to one of "
            f"{', '.join(map(str, _HELD.values()))}.",
        )
    return _HELD[key]


def _block(name: str, q: QuantizedArray, form: Format) -> Block:
    (n, k), (rows, columns) = q.shape[-2:], blocks(q)[-2:]
    if form.block:
        if (rows, columns) != (1, form.block) or k % form.block:
            _refuse(
                name,
                f"{form} needs whole groups of {form.block} along K, but its shape is {q.shape} "
                f"and its blocks are {blocks(q)}. Integers and float8_e4m3fn take any blocks.",
            )
        return 1, form.block
    if columns < k:
        return rows, columns
    if rows == 1 and q.scale.size > 1:
        return 1, None
    return (None, None) if rows in (n, n // projections(name, q.shape)) else (rows, columns)


def offset_of(weight: Stored) -> np.ndarray | None:
    """The zero points, as signed codes in the shape of the scale."""
    q, form = weight.array, weight.storage.form
    if not weight.storage.has_offset:
        return None
    given = np.zeros(q.scale.shape) if q.offset is None else on_host(q.offset)
    with np.errstate(invalid="ignore", over="ignore"):
        floats = given.astype(np.float32)
        codes = floats.astype(q.dtype)
    if (wrong := codes.astype(np.float32) != floats).any():
        advice = " Quantise it with integer_offset=True." * form.is_integer
        _refuse(weight.name, f"its offset {given[wrong][0]!s} is no {q.dtype} code.{advice}")
    return signed(codes) if form.is_integer else codes


def signed(codes: np.ndarray) -> np.ndarray:
    """Integer codes in int8. Unsigned ones lose half their range."""
    narrow = codes.astype(INT8, copy=False)
    return narrow + INT8.type(CODES[_SIGNED[codes.dtype]].low) if codes.dtype in _SIGNED else narrow


def divisor_of(weight: Stored) -> np.ndarray | None:
    """NVFP4's second scale: one for each matrix, or for each projection that it joins."""
    q = weight.array
    if not weight.storage.form.has_two_levels:
        return None
    given = np.ones((1,) * q.ndim) if q.divisor is None else on_host(q.divisor)
    pieces = projections(weight.name, q.shape) if given.shape[-2] > 1 else 1
    stack = q.shape[:-2]
    given = np.broadcast_to(given.astype(np.float32), (*stack, *given.shape[-2:]))
    within = given.reshape(*stack, pieces, -1)
    if (within.view(np.uint32) != within[..., :1].view(np.uint32)).any():
        _refuse(weight.name, "its divisor varies within a matrix. Save those parts apart.")
    return within[..., :1] if stack else within[0, :1]
