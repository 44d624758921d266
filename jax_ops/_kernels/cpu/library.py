"""Finding the compiled kernels and registering them with XLA."""

import ctypes
import functools
import importlib.resources
import itertools
import os
import sys
from typing import Any

import jax

from jax_ops._errors import ArgumentError
from jax_ops._kernels import compat

_TARGETS = ("jax_ops_reduce", "jax_ops_locate")
_NO_WINDOWS = (
    "the C++ kernels have no Windows port (they map code with POSIX mmap, and call it by the "
    "System V convention), so no compiler helps; under WSL 2, install the Linux build"
)


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The registered library, or the reason why there is none."""
    if sys.platform == "win32":
        return _NO_WINDOWS
    path = importlib.resources.files(__package__) / "libjax_ops.so"
    if not path.is_file():
        return _not_built()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the C++ kernels do not load ({error})"
    library.jax_ops_instruction_set.restype = ctypes.c_char_p
    try:
        _register(library)
    except (RuntimeError, ValueError) as error:  # XLA serves an FFI version for 12 months
        return (
            f"this jaxlib refuses the C++ kernels ({error}); build them against its headers with "
            "`pip install --no-build-isolation`"
        )
    return library


def _not_built() -> str:
    folder = importlib.resources.files(__package__)
    if (folder / "src").is_dir():  # a wheel has no sources
        return (
            f"{folder} is a source tree with no built C++ kernels, and hides any installed "
            "jax_ops; run from another folder, or install with `pip install --editable .`"
        )
    return "the C++ kernels were not built; reinstall jax_ops with a C++17 compiler on the PATH"


def _register(library: ctypes.CDLL) -> None:
    handlers: dict[str, Any] = {target: jax.ffi.pycapsule(library[target]) for target in _TARGETS}
    # Generated kernels are loaded when XLA builds an executable, and are its state.
    stages = {"instantiate": library.jax_ops_load_rows, "execute": library.jax_ops_rows}
    handlers["jax_ops_rows"] = {stage: jax.ffi.pycapsule(f) for stage, f in stages.items()}
    state = {}
    for key in ("type_id", "type_info"):
        address = library[f"jax_ops_rows_{key}"]
        address.restype = ctypes.c_void_p
        state[key] = jax.ffi.pycapsule(ctypes.c_void_p(address()))
    compat.register_on_cpu(handlers, {"jax_ops_rows": state})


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


def has_dot(name: str) -> bool:
    """Whether this processor adds four products of bytes at once, in the vectors of that set."""
    library = _load()
    return not isinstance(library, str) and bool(library.jax_ops_has_dot(name.encode()))


_load()  # a serialised executable calls the handlers without any lowering
