"""Noticing that a function changed an object among its arguments, of which it got a copy."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import KeyPath

# A change of one of these is as local as it is under `jax.jit`. Any other node may be a module.
_CONTAINERS = (dict, list, tuple)


class Watch:
    """The leaves of the objects in a pytree, as they are now."""

    def __init__(self, tree: Any) -> None:
        nodes = jax.tree.leaves_with_path(tree, lambda x: not isinstance(x, _CONTAINERS))
        self._objects = [(path, x) for path, x in nodes if not isinstance(x, Mapping)]
        self._before = dict(self._leaves(self._objects))

    @staticmethod
    def _leaves(objects: Sequence[tuple[KeyPath, Any]]) -> list[tuple[KeyPath, Any]]:
        return [((*p, *q), x) for p, own in objects for q, x in jax.tree.leaves_with_path(own)]

    def changes(self, results: Any) -> list[tuple[KeyPath, Any, Any]]:
        """The path and the old and new value of each replaced leaf that the results lack.

        They have it if they hold it as its object does, as a module or its state would.
        """
        kept = {(path[-1:], id(x)) for path, x in jax.tree.leaves_with_path(results)}
        return [
            (path, self._before.get(path), x)
            for path, x in self._leaves(self._objects)
            if x is not self._before.get(path) and (path[-1:], id(x)) not in kept
        ]
