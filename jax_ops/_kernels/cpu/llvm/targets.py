"""The processors that code is made for, and LLVM's part in making it."""

import functools
import platform
from dataclasses import dataclass, replace
from typing import Any

_OLDEST_LLVMLITE = (0, 45)


@dataclass(frozen=True)
class Target:
    """An instruction set of `src/isa.cc`. Code is made as ELF on every system, then unpacked."""

    architecture: str
    instruction_set: str
    processor: str
    features: str
    register_bytes: int
    has_float16: bool
    has_dot: bool = False

    def with_dot(self) -> "Target":
        """With the instruction that adds four products of bytes to 32 bits."""
        feature = {"avx512": "+avx512vnni", "avx2": "+avxvnni"}.get(
            self.instruction_set, "+dotprod"
        )
        return replace(self, features=f"{self.features},{feature}".lstrip(","), has_dot=True)


TARGETS = {
    (target.architecture, target.instruction_set): target
    for target in (
        Target("x86_64", "avx512", "x86-64-v4", "-prefer-256-bit", 64, True),
        Target("x86_64", "avx2", "x86-64-v3", "", 32, True),
        # jaxlib itself needs AVX, so SSE4.2 is always there.
        Target("x86_64", "baseline", "x86-64-v2", "", 16, False),
        # macOS reserves x18.
        Target("aarch64", "baseline", "generic", "+reserve-x18", 16, True),
    )
}


def architecture() -> str:
    return platform.machine().replace("arm64", "aarch64")


@functools.cache
def _llvm() -> Any:
    import llvmlite
    from llvmlite import binding  # a tenth of a second and 170 MB of library, so not before now

    if tuple(map(int, llvmlite.__version__.split(".")[:2])) < _OLDEST_LLVMLITE:
        raise ImportError(f"version {llvmlite.__version__} is older than 0.45")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def problem() -> str | None:
    """Why no code can be made for this machine, or None."""
    if (architecture(), "baseline") not in TARGETS:
        return f"the row compiler makes code for x86-64 and aarch64, and this is {architecture()}"
    try:
        _llvm()
    except (ImportError, OSError) as error:
        return f"llvmlite does not load ({error}); run `pip install 'llvmlite>=0.45'`"
    return None


@functools.cache
def _machine(target: Target) -> Any:
    triple = _llvm().Target.from_triple(f"{target.architecture}-unknown-linux-gnu")
    return triple.create_target_machine(
        target.processor, target.features, opt=2, reloc="pic", codemodel="small"
    )


def object_code(module: str, target: Target) -> bytes:
    """Compile LLVM IR to an ELF object. The IR is written in its final form, so no pass runs."""
    llvm = _llvm()
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(module, context) as parsed:
        parsed.verify()
        return _machine(target).emit_object(parsed)
