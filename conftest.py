import collections
import contextlib
import os
import zlib

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jax_ops._kernels.chains.verdicts import Judge
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.dispatch import routing
from tests.support.interpreter import interpreted

jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("benchmarks.reference.arrays")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled` test, a fixed twelfth of the cases is quick and a third slow.

    Always at least one is quick.
    """
    seen = collections.Counter()
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        marks = {mark.name for mark in item.iter_markers()}
        if "sampled" in marks and not marks & {"slow", "thorough"}:
            if seen[item.function] % 12:
                item.add_marker("slow" if seen[item.function] % 3 == 2 else "thorough")
            seen[item.function] += 1


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def native():
    """Skip a test of the CPU kernels if they are missing, or fail it if they are required."""
    if reason := routing.unavailable("native", jax.default_backend()) or host.problem():
        required = os.environ.get("JAX_OPS_REQUIRE_NATIVE") == "1"
        (pytest.fail if required and jax.default_backend() == "cpu" else pytest.skip)(reason)


@pytest.fixture
def kernels_at_any_cost(monkeypatch):
    """With `implementation=None` every chain gets a kernel, so that small arrays test them too."""
    monkeypatch.setattr(Judge, "insists", True)


@pytest.fixture(params=routing.BACKENDS)
def implementation(request):
    """Each back end in turn. With no GPU, "pallas" runs in the interpreter."""
    if request.param is None:
        request.getfixturevalue("kernels_at_any_cost")
    if request.param == "native":
        request.getfixturevalue("native")
    if request.param == "pallas" and (reason := routing.unavailable("pallas", "cuda")):
        pytest.skip(reason)
    with interpreted() if request.param == "pallas" else contextlib.nullcontext():
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def free_executables():
    """Each executable holds several memory maps, and Linux allows a process 65,530."""
    yield
    jax.clear_caches()
