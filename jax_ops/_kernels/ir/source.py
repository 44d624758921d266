"""Finding the user's line in the stack that JAX recorded for a primitive."""

import os
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_JAX, _OURS = (f"{path}{os.sep}" for path in (Path(jax.__file__).parent, Path(__file__).parents[2]))
_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")


def is_jax(file: str | None) -> bool:
    return file is not None and file.startswith(_JAX)


def is_users(file: str | None) -> bool:
    """Whether a file lies outside JAX and this package."""
    return file is not None and not file.startswith((_JAX, _OURS))


def call_for_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that was handed to us. If it is JAX's own, no frame would show that."""
    return function(*args, **kwargs)


def called_by_us(stack: Any) -> bool:
    """Whether it was this package that called into JAX."""
    for frame in stack.frames if stack else ():
        if not is_jax(frame.file_name):
            return frame.file_name.startswith(_OURS) and frame.function_name != "call_for_user"
    return False


def in_application(stack: Any) -> str | None:
    """The innermost line of the user's code, if possible outside libraries such as Flax."""
    frames = [frame for frame in (stack.frames if stack else ()) if is_users(frame.file_name)]
    frames.sort(key=lambda frame: frame.file_name.startswith(_INSTALLED))
    return f"{frames[0].file_name}:{frames[0].line_num}" if frames else None


def line_of(stack: Any) -> tuple[str, int] | None:
    """The innermost line of the user's code, and its file."""
    frames = (frame for frame in (stack.frames if stack else ()) if is_users(frame.file_name))
    return next(((frame.file_name, frame.line_num) for frame in frames), None)


def at(text: str, stack: Any) -> str:
    """`text`, followed by that line's place if there is one."""
    line = line_of(stack)
    return f"{text}, at {line[0]}:{line[1]}" if line else text
