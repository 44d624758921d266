"""The options that `fuse` hands to `jax.jit`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

import jax

from jax_ops._errors import ArgumentError
from jax_ops._ops import arguments, static

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None

# Under a mesh, None can mean "replicated".
UNSPECIFIED: Any = inspect.signature(jax.jit).parameters["in_shardings"].default


class Options(TypedDict, total=False):
    static_argnums: Numbers
    static_argnames: Names
    donate_argnums: Numbers
    donate_argnames: Names
    in_shardings: Any
    out_shardings: Any
    keep_unused: bool
    inline: Any
    compiler_options: Mapping[str, Any] | None


def checked(fn: Callable[..., Any], given: Options) -> tuple[static.Static, dict[str, Any]]:
    """The static arguments of `fn`, and the other options in a form that `jax.jit` takes."""
    options: dict[str, Any] = dict(given)
    fixed = static.Static.of(fn, options.pop("static_argnums"), options.pop("static_argnames"))
    # `jax.jit` infers one from the other only if that is None.
    if (numbers := options["donate_argnums"]) is not None:
        options["donate_argnums"] = static.as_numbers("donate_argnums", numbers)
    if (names := options["donate_argnames"]) is not None:
        options["donate_argnames"] = static.as_names("donate_argnames", names)
    options["keep_unused"] = arguments.as_flag("fuse", "keep_unused", options["keep_unused"])
    if not isinstance(flags := options["compiler_options"], Mapping | None):
        raise ArgumentError(f"fuse: compiler_options must be a dict, but got {flags!r}.")
    if both := sorted({*fixed.numbers} & {*(options["donate_argnums"] or ())}):
        raise ArgumentError(f"fuse: argument {both[0]} is static, so it cannot be donated.")
    static.jit(fn, **fixed.options, **options)
    return fixed, options


def after_weights(options: dict[str, Any], count: int) -> dict[str, Any]:
    """The options of a function that takes weights, and then `count` arguments that are traced."""
    numbers, shardings = options["donate_argnums"], options["in_shardings"]
    if shardings is not UNSPECIFIED and shardings is not None:
        if not isinstance(shardings, tuple | list):
            shardings = [shardings] * count
        if len(shardings) != count:
            raise ArgumentError(
                f"fuse: in_shardings has {len(shardings)} entries, but the call has {count} "
                "positional arguments that are not static. The module's weights need none."
            )
        shardings = (UNSPECIFIED, *shardings)
    return options | {
        "donate_argnums": numbers and static.shifted(numbers),
        "in_shardings": shardings,
    }
