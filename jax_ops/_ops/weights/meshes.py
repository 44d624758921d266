"""Views on a mesh. Codes and picks are left to XLA, and only floats get an explicit sharding."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._kernels.dispatch.automatic import with_automatic_axes
from jax_ops._kernels.dispatch.sharding import mesh_axes
from jax_ops._ops.quantized_array import QuantizedArray
from jax_ops._ops.weights.regroup import in_parts


def automatically(aval: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function with the axes of this type's mesh made automatic, in `args` too."""
    return with_automatic_axes(aval.sharding.mesh, function, *args)


def split(array: QuantizedArray, mesh: Any, spec: PartitionSpec) -> QuantizedArray:
    """The array with whole groups on each device."""
    entries = [*spec, *[None] * (array.ndim - len(spec))]
    return in_parts(array, [math.prod(mesh.shape[name] for name in mesh_axes(e)) for e in entries])


def specs_of(array: QuantizedArray, spec: PartitionSpec) -> Any:
    """The spec of each leaf of an array that was `split`."""

    def of_leaf(x: Array) -> PartitionSpec:
        return PartitionSpec(*(None if n == 1 else e for n, e in zip(x.shape, spec, strict=False)))

    return jax.tree.map(of_leaf, array)


def placed(array: QuantizedArray, mesh: Any, spec: PartitionSpec) -> QuantizedArray:
    """An array that was `split`, with the part of this spec that is explicit on its mesh."""
    if not mesh.explicit_axes:
        return array
    own = (tuple(n for n in mesh_axes(entry) if n in mesh.explicit_axes) or None for entry in spec)
    specs = specs_of(array, PartitionSpec(*own))
    return jax.tree.map(lambda x, s: jax.sharding.reshard(x, NamedSharding(mesh, s)), array, specs)
