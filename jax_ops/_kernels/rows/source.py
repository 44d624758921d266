"""Finding the user's line in the stack that JAX recorded for a primitive."""

import os
from pathlib import Path
from typing import Any

import jax

_JAX, _OURS = (f"{path}{os.sep}" for path in (Path(jax.__file__).parent, Path(__file__).parents[2]))


def is_users(file: str | None) -> bool:
    """Whether a file lies outside JAX and this package."""
    return file is not None and not file.startswith((_JAX, _OURS))


def called_by_us(stack: Any) -> bool:
    """Whether it was this package that called into JAX."""
    files = (frame.file_name for frame in (stack.frames if stack else ()))
    return next((file for file in files if not file.startswith(_JAX)), "").startswith(_OURS)


def at(text: str, stack: Any) -> str:
    """`text`, followed by the innermost line of the user's code if there is one."""
    for frame in stack.frames if stack else ():
        if is_users(frame.file_name):
            return f"{text}, at {frame.file_name}:{frame.line_num}"
    return text
