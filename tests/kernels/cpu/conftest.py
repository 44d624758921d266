import jax
import pytest

from jax_ops._kernels.cpu import library
from jax_ops._kernels.cpu.llvm.targets import TARGETS, architecture

SETS = ["avx512", "avx2", "baseline"]


def _skip_unless_it_runs(name):
    if name not in library.instruction_sets():
        pytest.skip(f"this processor does not run {name}")


@pytest.fixture(scope="module", params=SETS)
def instruction_set(request, native):
    """Each instruction set in turn, for the kernels that JAX calls."""
    _skip_unless_it_runs(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_OPS_ISA", request.param)
        jax.clear_caches()  # the variable is read while lowering
        yield request.param
    jax.clear_caches()


@pytest.fixture(params=[*SETS, pytest.param("aarch64", marks=pytest.mark.arm)])
def target(request, native):
    """Each target of the row compiler, for `guarded.run`."""
    if request.param == "aarch64":
        return TARGETS["aarch64", "baseline"]
    _skip_unless_it_runs(request.param)
    return TARGETS[architecture(), request.param]
