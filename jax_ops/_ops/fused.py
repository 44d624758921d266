"""What `fuse` returns: callables with the methods of a jitted function.

Their state is in slots, as `jax.jit` and `jax.grad` copy the `__dict__` of what they wrap.
"""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, Self, TypeVar

import jax

from jax_ops._ops import warm
from jax_ops._ops.modules import Module
from jax_ops._ops.static import Static
from jax_ops._ops.warm import NUMPY, is_safe

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Fused(Generic[_P, _R]):
    """A fused function."""

    __slots__ = ("__dict__", "__weakref__", "_call", "_jitted", "_static")

    def __init__(self, jitted: Any, static: Static) -> None:
        self._jitted, self._static, self._call = jitted, static, warm.checking(jitted, static)

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        # Written out, as a further Python call shows in the time of a warm call.
        for x in args:
            if issubclass(type(x), NUMPY) and not is_safe(x):
                return self._convert_and_call(args, kwargs)
        for name in kwargs:
            if issubclass(type(kwargs[name]), NUMPY) and not is_safe(kwargs[name]):
                return self._convert_and_call(args, kwargs)
        results: _R = self._call(*args, **kwargs)
        return results

    def _convert_and_call(self, args: Any, kwargs: Any) -> _R:
        args, kwargs = self._static.map_others(warm.as_argument, args, kwargs)
        results: _R = self._jitted(*args, **kwargs)
        return results

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """The `jax.stages.Traced` for these arguments, which may be `ShapeDtypeStruct`s."""
        args, kwargs = self._static.map_others(warm.as_argument, args, kwargs)
        return self._jitted.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """The `jax.stages.Lowered` for these arguments."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The results' shapes and dtypes."""
        args, kwargs = self._static.map_others(warm.as_argument, args, kwargs)
        return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forget what was traced and compiled."""
        self._call.clear_cache()
        self._jitted.clear_cache()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        """By name as a function is, if the name leads here."""
        name, home = vars(self).get("__qualname__", ""), sys.modules.get(self.__module__)
        if functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), home) is self:
            return name
        return type(self), (self._jitted, self._static), vars(self)

    def __repr__(self) -> str:
        return f"<fused function {self._jitted.__name__}>"


class Programs:
    """A module's fused functions, whose first argument is its `Module`, by count of the others.

    One sharding for all arguments must not reach the weights, so it is written out for each count.
    """

    def __init__(self, make: Callable[[int], Fused[..., Any]], hold: Callable[..., Any]) -> None:
        self.make, self.hold = make, hold
        self.made: dict[int, Fused[..., Any]] = {}

    def __getitem__(self, count: int) -> Fused[..., Any]:
        return self.made.get(count) or self.made.setdefault(count, self.make(count))

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class FusedMethod:
    """A fused method of an object with weights, which are read at each call.

    It is no pytree, because the object may keep it as an attribute and would then contain itself.
    """

    __slots__ = ("__dict__", "__weakref__", "_module", "_programs")

    def __init__(self, programs: Programs, module: Any) -> None:
        self._programs, self._module = programs, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fused = self._programs.made.get(len(args)) or self._programs[len(args)]
        return fused.__call__(Module.of(self._module), *args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """The `jax.stages.Traced`, with the present weights as constants, as `jax.export` needs."""
        return self._programs.hold(Module.of(self._module)).trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like a `jax.stages.Lowered`. What it compiles to reads the weights at each call."""
        lowered = self._programs[len(args)].lower(Module.of(self._module), *args, **kwargs)
        return _Lowered(lowered, self._module)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The results' shapes and dtypes."""
        return self._programs[len(args)].eval_shape(Module.of(self._module), *args, **kwargs)

    def clear_cache(self) -> None:
        """Forget what was traced and compiled."""
        self._programs.made.clear()


@jax.tree_util.register_pytree_with_keys_class
class FusedModule(FusedMethod):
    """A fused module: a pytree, so that gradients and optimisers find the weights."""

    __slots__ = ()

    def tree_flatten_with_keys(self) -> tuple[Any, Programs]:
        return [(jax.tree_util.GetAttrKey("module"), self._module)], self._programs

    @classmethod
    def tree_unflatten(cls, programs: Programs, children: Any) -> Self:
        return cls(programs, *children)

    @property
    def module(self) -> Any:
        return self._module


class _Stage:
    """A stage of `jax.stages` whose first argument, the weights, is hidden."""

    _BY_ARGUMENT = ("args_info", "in_avals", "input_formats", "input_shardings")

    def __init__(self, stage: Any, module: Any) -> None:
        self._stage, self._module = stage, module

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_stage"), name)
        return (value[0][1:], value[1]) if name in self._BY_ARGUMENT else value

    @property
    def in_tree(self) -> Any:
        return jax.tree.structure(self.args_info)

    @property
    def donate_argnums(self) -> tuple[int, ...]:
        return tuple(i for i, x in enumerate(jax.tree.leaves(self.args_info)) if x.donated)


class _Lowered(_Stage):
    def compile(self, *args: Any, **kwargs: Any) -> "_Compiled":
        return _Compiled(self._stage.compile(*args, **kwargs), self._module)


class _Compiled(_Stage):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._stage(Module.of(self._module), *args, **kwargs)
