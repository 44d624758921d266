"""The leaves of a pytree as named tensors that a file can hold."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_ops._checkpoints.claims import PARTS
from jax_ops._checkpoints.config import names_of
from jax_ops._checkpoints.files import DTYPES, SAVE, module_of
from jax_ops._errors import ArgumentError, DTypeError, UnsupportedError
from jax_ops._ops import arguments
from jax_ops._ops.quantized_array import QuantizedArray, checked

Leaf = Array | np.ndarray | QuantizedArray


def named(tree: Any) -> dict[str, Leaf]:
    """Each leaf under its keys, indices and attributes, joined by dots."""
    leaves: dict[str, Leaf] = {}
    for path, x in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, QuantizedArray)):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not path:
            raise ArgumentError(
                f"{SAVE}: tensors must be a dict or another pytree that names its arrays, but is "
                f"one {type(x).__name__}."
            )
        if name in leaves:
            raise ArgumentError(f"{SAVE}: two tensors have the name {name}.")
        if name == "__metadata__" or name.startswith("re:"):
            raise ArgumentError(f"{SAVE}: the name {name} has a meaning in the format; rename it.")
        for array in jax.tree.leaves(x):
            _refuse_unreadable(name, array)
        is_quantised = isinstance(x, QuantizedArray)
        leaves[name] = checked(f"{SAVE}: {name}", x) if is_quantised else _plain(name, x)
    if not leaves:
        raise ArgumentError(f"{SAVE}: tensors holds no array.")
    _refuse_clashes(leaves)
    return leaves


def _refuse_unreadable(name: str, x: Any) -> None:
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise ArgumentError(
            f"{SAVE}: {name} is traced or abstract, and has no values. Save outside jit."
        )
    if isinstance(x, Array) and x.is_deleted():
        raise ArgumentError(f"{SAVE}: {name} has been deleted or donated.")
    if isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise UnsupportedError(
            f"{SAVE}: {name} lies partly in other processes. Gather it with "
            "multihost_utils.process_allgather, and save from one process."
        )


def _plain(name: str, x: Any) -> Array | np.ndarray:
    if arguments.is_foreign(x):
        x = arguments.from_foreign(f"{SAVE}: {name}", x)
    elif isinstance(x, int | float | complex):
        # An integer stays whole, and loading narrows it if it can.
        x = np.asarray(x, None if isinstance(x, int) else jax.dtypes.result_type(x))
    elif not isinstance(x, Array):
        raise DTypeError(
            f"{SAVE}: {name} is a {type(x).__name__}, but only arrays and numbers can be saved. "
            "Replace it with None, as equinox.filter does."
        )
    if str(x.dtype) not in DTYPES.values():
        raise DTypeError(
            f"{SAVE}: {name} is {x.dtype}, but safetensors holds only {', '.join(DTYPES.values())}."
        )
    return x


def _refuse_clashes(leaves: Mapping[str, Leaf]) -> None:
    """A reader finds the parts of a weight, and its scheme, by nothing but their names."""
    owners: dict[tuple[str, str], str] = {}
    for name, x in leaves.items():
        taken = [("tensor", name)]
        if isinstance(x, QuantizedArray):
            taken = [("target", names_of(name)[0]), *(("tensor", name + part) for part in PARTS)]
        elif name.rpartition(".")[2].startswith("weight_"):
            weight = f"{module_of(name)}.weight".removeprefix(".")
            taken += [("tensor", weight)] * isinstance(leaves.get(weight), QuantizedArray)
        for key in taken:
            if (other := owners.setdefault(key, name)) != name:
                raise ArgumentError(
                    f"{SAVE}: {other} and {name} would be read as parts of one quantised weight. "
                    "Rename one, or leave it out."
                )


def on_host(x: Any) -> np.ndarray:
    """The elements in row-major order, which may be the array's own memory."""
    if isinstance(x, Array):
        # An array keeps its copy on the host for as long as it lives, so a new one is asked.
        shards = [shard.data for shard in x.addressable_shards]
        x = jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)
    return np.asarray(x, order="C")
