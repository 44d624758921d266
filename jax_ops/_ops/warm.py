"""Checking a jitted function's arguments at no cost to the calls that need no check.

Looking at every leaf before a call would flatten the arguments twice, and one flattening is most
of a call on an NNX model. But JAX's C++ dispatcher calls Python for any signature that it has no
executable for, and a signature tells a JAX array, by its sharding, from a NumPy array. So no
executable is stored for NumPy arrays inside a pytree, which are then checked on every call.
A NumPy array that is a whole argument, as a batch often is, is cheap to check beforehand.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._ops import arguments
from jax_ops._ops.static import Static

_narrow = jax.dtypes.canonicalize_dtype
NUMPY = (np.ndarray, np.generic)
_SAFE_DTYPES = frozenset(x for x in arguments.ORDERED + arguments.FLOAT8S if x.itemsize < 8)
_SAFE_SCALARS = frozenset([np.float64, *(x.type for x in _SAFE_DTYPES)])


def is_safe(x: Any) -> bool:
    """Whether `jax.jit` treats this array or scalar of NumPy's as `as_argument` would."""
    return x.dtype in _SAFE_DTYPES if type(x) is np.ndarray else type(x) in _SAFE_SCALARS


def checking(jitted: Any, static: Static) -> Any:
    """A copy of `jitted` that takes any library's arrays. A whole NumPy argument must be safe."""
    state = jitted.__getstate__()
    compile_and_run: Callable[..., Any] = state["cache_miss"]

    def cache_miss(*args: Any, **kwargs: Any) -> Any:
        own, named = static.others(args, kwargs)
        unchecked = [x for x in (*own, *named.values()) if not isinstance(x, NUMPY)]
        leaves = jax.tree_util.tree_leaves(unchecked)
        one_of_each_type = dict(zip(map(type, leaves), leaves, strict=True)).values()
        foreign = {type(x) for x in one_of_each_type if arguments.is_foreign(x)}
        if not foreign:
            return compile_and_run(*args, **kwargs)
        if not all(is_safe(x) for x in leaves if type(x) in foreign):
            args, kwargs = static.map_others(as_argument, args, kwargs)
        return jitted(*args, **kwargs), None, False  # no executable to store, and no profile

    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        """What runs under `jax.disable_jit`. As the cache's key, it keeps the two caches apart."""
        args, kwargs = static.map_others(as_argument, args, kwargs)
        return jitted(*args, **kwargs)

    kind: Any = type(jitted)
    copy = kind.__new__(kind)
    copy.__setstate__(state | {"fun": uncompiled, "cache_miss": cache_miss})
    vars(copy).update(vars(jitted))
    return copy


def as_argument(leaf: Any) -> Any:
    """A leaf as `jax.jit` takes it without loss."""
    if not arguments.is_foreign(leaf):
        return leaf
    # `jax.jit` narrows the result of `np.sqrt(2.0)` or `np.prod(shape)` as it does a Python number.
    is_number = isinstance(leaf, np.generic)
    leaf = arguments.from_foreign("fuse: an argument", leaf)
    if is_number and (leaf.dtype.kind in "fc" or leaf == leaf.astype(_narrow(leaf.dtype))):
        return leaf.astype(_narrow(leaf.dtype))
    arguments.refuse_narrowing("fuse", "an argument", leaf.dtype)
    return leaf


def as_traced(leaf: Any) -> Any:
    """With `jax.disable_jit`, a function of NumPy arrays would run in NumPy, and leave no chain."""
    return jnp.asarray(leaf) if isinstance(leaf, NUMPY) else leaf
