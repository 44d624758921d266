"""Four devices under each kind of mesh."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SHAPE = (8, 64)
SHARD = math.prod(SHAPE) // 4


@dataclasses.dataclass(frozen=True)
class Devices:
    """Four devices as one mesh axis or as two, with the function inside `shard_map` or not."""

    types: tuple[AxisType, ...]
    manual: bool = False

    @property
    def mesh(self):
        if len(self.types) == 1:
            return Mesh(jax.devices()[:4], ("b",), self.types)
        # Out of order, so that nothing can rely on the devices' numbers.
        return Mesh(np.array(jax.devices())[[[2, 0], [3, 1]]], ("a", "b"), self.types)

    def put(self, x, *spec):
        return jax.device_put(x, NamedSharding(self.mesh, P(*spec)))

    def by_rows(self, x):
        return self.put(x, self.mesh.axis_names)

    def by_columns(self, x):
        """The last axis over "b", and the first over "a" if there is one."""
        return self.put(x, "a" if len(self.types) == 2 else None, *[None] * (x.ndim - 2), "b")

    def mapped(self, fn, *whole):
        """`fn` with the first mesh axis manual if so wanted. It splits all but `whole` by rows."""
        if not self.manual:
            return fn
        axis = self.mesh.axis_names[0]
        specs = (P(axis), *[P()] * len(whole))
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=specs, out_specs=P(axis), axis_names={axis}
        )


MESHES = {
    "automatic": Devices((AUTO,)),
    "explicit": Devices((EXPLICIT,)),
    "manual": Devices((AUTO,), manual=True),
    "part-manual": Devices((EXPLICIT, EXPLICIT), manual=True),
    "automatic 2x2": Devices((AUTO, AUTO)),
    "manual and automatic": Devices((AUTO, AUTO), manual=True),
    "explicit and automatic": Devices((EXPLICIT, AUTO)),
}
automatic, explicit = MESHES["automatic"], MESHES["explicit"]


def on(*names):
    gathers = pytest.mark.skipif(
        jax.__version_info__ < (0, 11, 2), reason="shard_map itself gathers the explicit axes"
    )
    cases = [pytest.param(MESHES[n], id=n, marks=[gathers] * (n == "part-manual")) for n in names]
    return pytest.mark.parametrize("devices", cases)


on_every_kind = on("automatic", "explicit", "manual", "part-manual")
# Inside a fully manual mesh an axis that the operator sees is never split.
on_splitting_kinds = on("automatic", "explicit", "part-manual")
