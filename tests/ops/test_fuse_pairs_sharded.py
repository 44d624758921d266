"""With the rows of the pairs on four devices, each runs the kernels for its own."""

import jax
import pytest

import jax_ops as ops
from benchmarks.reference.pieces import assert_near, in_float64
from tests.support import pairs
from tests.support.meshes import automatic, on
from tests.support.pairs import FORMULAS, LOOPS, clouds
from tests.support.programs import Program, temporaries

pytestmark = pytest.mark.usefixtures("native")
ROWS, COLUMNS = 1024, 600


def with_gradients(function):
    return jax.value_and_grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1, 2))


def placed(devices, x, y, w):
    return devices.by_rows(x), devices.put(y), devices.put(w)


@on("automatic", "explicit", "manual", "part-manual")
@pytest.mark.parametrize("name", ["logsumexp", "product", "maximum", "biot savart"])
@pytest.mark.sampled
def test_rows_and_their_gradients_need_only_sums_over_the_devices(devices, name):
    arrays = clouds(ROWS, COLUMNS)
    function = with_gradients(devices.mapped(ops.fuse(FORMULAS[name]), *arrays[1:]))
    with jax.set_mesh(devices.mesh):
        program = Program.run(function, *placed(devices, *arrays))
        many = jax.jit(function).lower(*placed(devices, *clouds(80_000, 50_000))).compile()
    assert_near(program.result, in_float64(with_gradients(FORMULAS[name]), *arrays))
    assert program.only_all_reduces(3 * COLUMNS)
    assert temporaries(many) < 2**24


@on("automatic", "explicit")
@pytest.mark.parametrize("name", ["chamfer", "logsumexp of columns", "mixture", "stored"])
@pytest.mark.sampled
def test_a_reduction_over_the_sharded_points(devices, name):
    arrays, function = clouds(ROWS, COLUMNS), with_gradients((FORMULAS | LOOPS)[name])
    with jax.set_mesh(devices.mesh):
        program = Program.run(ops.fuse(function), *placed(devices, *arrays))
        many = ops.fuse(function).lower(*placed(devices, *clouds(80_000, 50_000))).compile()
    assert_near(program.result, in_float64(function, *arrays))
    assert set(program.collectives) == {"all-reduce"}
    assert temporaries(many) < 2**24


def test_the_nearest_of_points_on_other_devices():
    arrays, function = clouds(ROWS, COLUMNS), pairs.INDICES["argmax of columns"]
    assert_near(ops.fuse(function)(*placed(automatic, *arrays)), function(*arrays))


@pytest.mark.parametrize("name", ["gravity", "coulomb"])
def test_one_sharded_cloud_on_both_sides(name):
    def arrays(count):
        return list(map(automatic.by_rows, clouds(4, count)))

    function = with_gradients(FORMULAS[name])
    exact = in_float64(function, *clouds(4, COLUMNS))
    assert_near(ops.fuse(function)(*arrays(COLUMNS)), exact)
    assert temporaries(ops.fuse(function).lower(*arrays(80_000)).compile()) < 2**24
