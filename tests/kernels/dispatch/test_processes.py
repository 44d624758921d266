"""The operators across two `jax.distributed` processes of two devices each, on loopback.

Each process runs this module, and saves what it sees for the tests to judge.
"""

import functools
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from tests.support.programs import Program

LOOPBACK = "127.0.0.1"
CASES = [
    ("automatic", "rows"),
    ("automatic", "columns"),
    ("explicit", "rows"),
    ("explicit", "columns"),
    ("manual", "rows"),
]


def operands():
    rng = np.random.default_rng(0)
    x = sample(rng, (8, 64), "float32")
    x[range(4), range(3, 64, 16)] = np.nan  # one on each device
    return x, ops.QuantizedArray(*oracle.dynamic_quantize(sample(rng, (64, 12), "float32"), 0))


def compute(x, w):
    return (
        [ops.reduce_max(x, 1, implementation=name) for name in ("native", "xla")],
        ops.dynamic_quantize(x, asymmetric=True, implementation="native"),
        ops.dynamic_quantize(x, group_size=8, implementation="native"),
        ops.quantized_matmul(x, w),
        jax.grad(lambda x: ops.fake_quantize(x, implementation="native").sum())(x),
    )


def run_case(kind, split):
    """The program, and for each result the shards of this process with their indices."""
    mesh = jax.make_mesh(
        (4,), ("d",), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    )

    def put(array, *spec):
        sharding = NamedSharding(mesh, P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    x, w = operands()
    rows, columns = ("d", None) if split == "rows" else (None, "d")
    x, w = put(x, rows, columns), ops.QuantizedArray(put(w.values, columns), put(w.scale))
    mapped = jax.shard_map(compute, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    program = Program.run(mapped if kind == "manual" else compute, x, w)
    eager = ops.reduce_min(x, 1, implementation="native")
    shards = [
        [(shard.index, np.asarray(shard.data)) for shard in array.addressable_shards]
        for array in jax.tree.leaves((program.result, eager))
    ]
    return Program(shards, program.collectives, program.kernel_inputs)


def work(process, address, path):
    from jaxlib import _jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    # JAX has no option for this, and gloo would listen on the address of the host's name.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", on_loopback):
        assert (jax.local_device_count(), jax.device_count()) == (2, 4)
    Path(path).write_bytes(pickle.dumps({case: run_case(*case) for case in CASES}))
    jax.distributed.shutdown()


@pytest.fixture(scope="module")
def processes(native, tmp_path_factory):
    with socket.create_server((LOOPBACK, 0)) as free:
        address = f"{LOOPBACK}:{free.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    folder = tmp_path_factory.mktemp("distributed")
    paths = [folder / f"{process}.pickle" for process in range(2)]
    children = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(process), address, path],
            cwd=Path(__file__).parents[3],
            env={**environment, "JAX_PLATFORMS": "cpu"},
        )
        for process, path in enumerate(paths)
    ]
    try:
        assert [child.wait(300) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
            child.wait()
    return [pickle.loads(path.read_bytes()) for path in paths]


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_both_processes_get_the_results_of_one_device(processes, case):
    x, w = operands()
    expected = (
        [oracle.reduce("max", x, 1)] * 2,
        oracle.dynamic_quantize(x, asymmetric=True),
        oracle.dynamic_quantize(x, group_size=8),
        np.asarray(ops.quantized_matmul(x, w)),
        np.ones_like(x),
        oracle.reduce("min", x, 1),
    )
    for programs in processes:
        for shards, whole in zip(programs[case].result, jax.tree.leaves(expected), strict=True):
            assert len(shards) == 2
            for index, shard in shards:
                assert_same(shard, whole[index])


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_kernels_run_on_the_shards_and_nothing_is_gathered(processes, case):
    for programs in processes:
        program = programs[case]
        assert program.kernel_inputs == {8 * 64 // 4}
        assert not program.collectives if case[1] == "rows" else program.only_all_reduces(8 * 12)


if __name__ == "__main__":
    work(*sys.argv[1:])
