"""What lies around a kernel: the buffers that XLA hands it, and the device."""

import functools
import re
import types

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.gpu.offline import Case, spec
from jax_ops._kernels.dispatch import devices
from tests.support.gpu import compiler
from tests.support.rows import in_one_kernel

increment = in_one_kernel(lambda x: ops.add(x, 1.0))
largest = functools.partial(ops.reduce_max, implementation="pallas")
quantize = functools.partial(ops.dynamic_quantize, implementation="pallas")
STACK = spec((5, 64, 100), np.float32)


def in_a_loop(stack):
    return jax.lax.fori_loop(0, 5, lambda i, b: b.at[i].set(increment(b[i])), stack)


CASES = {
    "in place": Case(lambda b: b.at[1].set(increment(b[1])), [STACK]),
    "in place in a loop": Case(in_a_loop, [STACK]),
    "scanned": Case(lambda b: jax.lax.map(lambda x: largest(x, -1), b), [STACK]),
    "sliced reduction": Case(lambda x: largest(x[1:]), [spec((4097,), "bfloat16")]),
    "sliced quantisation": Case(lambda x: quantize(x[1:]), [spec((9, 1076), "bfloat16")]),
}


def test_xla_folds_no_slice_into_a_call():
    """A folded call stands in a fusion, with its slice and its update."""
    compiler.require()
    batch = compiler.compile_cases(f"{__name__}:CASES", "sm_90a")
    for name in CASES:
        text = batch[name].hlo
        callers = re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(?: .*\n)*? .*mosaic_gpu", text, re.M)
        assert callers, name
        assert not {*callers} & {*re.findall(r" fusion\(.*calls=%([\w.-]+)", text)}, name
        assert not re.search(r"mosaic_gpu.*output_to_operand_aliasing", text), name


def lowering_for(monkeypatch, function, kind, capability, platform="cuda"):
    device = types.SimpleNamespace(device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(devices, "get_default_device", lambda: device)
    traced = jax.jit(lambda x: function(x)).trace(spec((8, 128), np.float32))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("function", [largest, quantize, increment])
@pytest.mark.parametrize(
    ("device", "words"),
    [
        (("Tesla T4", "7.5"), r"capability 8\.0 or newer, and this Tesla T4 has 7\.5"),
        (("AMD Instinct MI300X", "gfx942", "rocm"), "cuda platform, and this runs on rocm"),
        (("TPU v5", "", "tpu"), "cuda platform, and this runs on tpu"),
    ],
    ids=["sm_75", "rocm", "tpu"],
)
def test_a_device_that_cannot_run_a_kernel_is_named(monkeypatch, function, device, words):
    with pytest.raises(ops.UnsupportedError, match=words):
        lowering_for(monkeypatch, function, *device)


@pytest.mark.parametrize("capability", ["8.0", "10.0"])
def test_newer_devices_get_the_kernel(monkeypatch, capability):
    assert compiler.mosaic_calls(lowering_for(monkeypatch, increment, "NVIDIA", capability)) == 1


def test_an_old_device_still_has_the_default(monkeypatch):
    assert not compiler.mosaic_calls(lowering_for(monkeypatch, ops.reduce_max, "Tesla T4", "7.5"))
