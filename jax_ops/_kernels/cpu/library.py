"""Finding the compiled kernels and registering them with XLA."""

import ctypes
import functools
import importlib.resources
import itertools
import os
from typing import Any

import jax

from jax_ops._errors import ArgumentError

_TARGETS = ("jax_ops_reduce", "jax_ops_quantize_rows")


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The registered library, or the reason why there is none."""
    path = importlib.resources.files(__package__) / "libjax_ops.so"
    if not path.is_file():
        return "the C++ kernels were not built; reinstall jax_ops with a C++17 compiler on the PATH"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the C++ kernels do not load ({error})"
    library.jax_ops_instruction_set.restype = ctypes.c_char_p
    for target in _TARGETS:
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[target]), platform="cpu")
    _register_rows(library)
    return library


def _register_rows(library: ctypes.CDLL) -> None:
    """Generated kernels are loaded when XLA builds an executable, and are its state."""
    state: Any = {}
    for key in ("type_id", "type_info"):
        address = library[f"jax_ops_rows_{key}"]
        address.restype = ctypes.c_void_p
        state[key] = jax.ffi.pycapsule(ctypes.c_void_p(address()))
    jax.ffi.register_ffi_type("jax_ops_rows", state, platform="cpu")
    stages = {"instantiate": library.jax_ops_load_rows, "execute": library.jax_ops_rows}
    handlers = {stage: jax.ffi.pycapsule(handler) for stage, handler in stages.items()}
    jax.ffi.register_ffi_target("jax_ops_rows", handlers, platform="cpu")


def problem() -> str | None:
    """Why the native back end is missing, or None."""
    library = _load()
    return library if isinstance(library, str) else None


def instruction_sets() -> list[str]:
    """The instruction sets that were compiled and that this processor runs, best first."""
    library = _load()
    if isinstance(library, str):
        return []
    names = map(library.jax_ops_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def forced_instruction_set() -> str:
    """The set that `JAX_OPS_ISA` names, or "" to let the kernels take the best one as they run."""
    name = os.environ.get("JAX_OPS_ISA", "").lower()
    if name and name not in instruction_sets():
        raise ArgumentError(
            f"JAX_OPS_ISA is {name!r}, but this machine runs {', '.join(instruction_sets())}."
        )
    return name


def instruction_set() -> str:
    """The set that the next kernel is compiled for."""
    return forced_instruction_set() or instruction_sets()[0]
