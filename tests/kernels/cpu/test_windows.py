"""On Windows, here a mocked one, XLA serves and every message gives the true reason."""

import sys

import jax
import numpy as np
import pytest

import jax_ops as ops
from jax_ops._cli import info
from jax_ops._kernels.cpu import library

X = np.arange(2**18, dtype=np.float32).reshape(256, -1)
CALLS = {
    "reduce_max": lambda **options: ops.reduce_max(X, -1, **options),
    "reduce_argmax": lambda **options: ops.reduce_argmax(X, -1, **options),
    "dynamic_quantize": lambda **options: ops.dynamic_quantize(X, **options).values,
    "fuse": lambda **options: ops.fuse(lambda x: x - x.max(-1, keepdims=True), **options)(X),
}


@pytest.fixture(scope="module", autouse=True)
def windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        loaded = library._load.__wrapped__()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_load", lambda: loaded)
        jax.clear_caches()  # the back end is chosen while lowering
        yield
    jax.clear_caches()


def test_info_does_not_ask_for_a_compiler(capsys):
    assert info.main() == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["native"].startswith("missing: the C++ kernels have no Windows port")
    assert lines["fuse"].startswith("XLA serves: the C++ kernels have no Windows port")
    assert "reinstall" not in lines["native"] + lines["fuse"]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_xla_serves_and_native_is_refused_with_the_reason(call):
    np.testing.assert_array_equal(call(), call(implementation="xla"))
    with pytest.raises(ops.UnsupportedError, match="no Windows port"):
        call(implementation="native")
