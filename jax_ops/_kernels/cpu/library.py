"""Finding the compiled kernels and registering them with XLA."""

import ctypes
import functools
import importlib.resources
import itertools
import os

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
    return library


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
