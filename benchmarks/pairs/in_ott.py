"""The problems that OTT's online point cloud solves, so many rows at a time."""

import jax.numpy as jnp
from jax.interpreters import batching
from ott.geometry.pointcloud import PointCloud

from benchmarks.pairs.problems import EPS


def _restore_is_vmappable():
    """With a `batch_size`, OTT 0.6.0 asks this of each argument, and jax 0.10 no longer has it.

    It was false of arrays, which are all that OTT gets here.
    """
    if not hasattr(batching, "is_vmappable"):
        batching.is_vmappable = lambda _: False


_restore_is_vmappable()


def gaussian_sum(x, y, *, batch_size):
    return kernel_product(x, y, jnp.ones(len(y)), batch_size=batch_size)


def kernel_product(x, y, v, *, batch_size):
    return PointCloud(x, y, epsilon=EPS, batch_size=batch_size).apply_kernel(v, axis=1)


def soft_minimum(x, y, g, *, batch_size):
    cloud = PointCloud(x, y, epsilon=EPS, batch_size=batch_size)
    return cloud.apply_lse_kernel(jnp.zeros(len(x)), EPS * g, EPS, axis=1)[0] / EPS
