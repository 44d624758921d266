"""Leaving the rules of an explicit mesh, and giving a result its explicit sharding again."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def with_automatic_axes(mesh: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function with the explicit axes of this mesh made automatic, in `args` too."""
    if mesh.empty:
        return function(*args)
    mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))

    def recast(x: Any) -> Any:
        is_explicit = isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec())) if is_explicit else x

    with jax.sharding.use_abstract_mesh(mesh):
        return function(*jax.tree.map(recast, args))


def as_typed(x: jax.Array, aval: Any) -> jax.Array:
    """`x` with the explicit sharding of this type, if it has one."""
    return jax.sharding.reshard(x, aval.sharding) if aval.sharding.mesh.explicit_axes else x
