"""Cross-compile the C++ library for macOS on arm64 with zig, and inspect it. Nothing is run.

Usage: link_for_macos.py BUILD_FOLDER PYTHON_WITH_JAXLIB
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

from macholib.mach_o import CPU_TYPE_NAMES, MH_DYLIB
from macholib.MachO import MachO
from macholib.SymbolTable import SymbolTable

ROOT = Path(__file__).parents[1]
CPU = ROOT / "jax_ops/_kernels/cpu"


def build(folder: Path, python: str) -> Path:
    wheels = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    target = f"aarch64-macos.{wheels['environment']['MACOSX_DEPLOYMENT_TARGET']}"
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Darwin",
        "CMAKE_SYSTEM_PROCESSOR": "arm64",
        "CMAKE_CXX_COMPILER_LAUNCHER": "",
        "Python_EXECUTABLE": python,
    }
    folder.mkdir()
    tools = {"CXX_COMPILER": f"c++ -target {target}", "AR": "ar", "RANLIB": "ranlib"}
    for name, command in tools.items():
        script = folder / name.lower()
        script.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m ziglang {command} "$@"\n')
        script.chmod(0o755)
        settings[f"CMAKE_{name}"] = str(script)
    options = (f"-D{name}={value}" for name, value in settings.items())
    subprocess.run(["cmake", "-S", CPU / "src", "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "libjax_ops.so"


def looked_up() -> set[str]:
    """The symbols that library.py takes from the library."""
    names = re.findall(r"\bjax_ops_\w+\b(?!\{)", (CPU / "library.py").read_text())
    return {*names, "jax_ops_rows_type_id", "jax_ops_rows_type_info"}  # it composes these two


def inspect(path: Path) -> None:
    library = MachO(str(path))
    (image,) = library.headers
    assert (CPU_TYPE_NAMES[image.header.cputype], image.header.filetype) == ("ARM64", MH_DYLIB)
    needed = [name for _, _, name in image.walkRelocatables()]
    assert needed == ["/usr/lib/libSystem.B.dylib"], needed

    symbols = SymbolTable(library)
    missing = looked_up() - {name.decode().removeprefix("_") for _, name in symbols.extdefsyms}
    assert not missing, f"not exported: {missing}"
    # The high byte is the number, from 1, of the library in which the linker found the symbol.
    unbound = [name for entry, name in symbols.undefsyms if entry.n_desc >> 8 != 1]
    assert not unbound, f"not in libSystem: {unbound}"
    print(f"An arm64 Mach-O library, which exports {', '.join(sorted(looked_up()))}.")


if __name__ == "__main__":
    inspect(build(Path(sys.argv[1]).absolute(), sys.argv[2]))
