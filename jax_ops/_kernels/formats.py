"""The number formats that values are quantised to."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Format:
    """The finite range of a code type, and whether it is used without an offset and with one."""

    low: float
    high: float
    symmetric: bool
    asymmetric: bool


FORMATS = {
    np.dtype(jnp.int8): Format(-128.0, 127.0, symmetric=True, asymmetric=True),
    np.dtype(jnp.uint8): Format(0.0, 255.0, symmetric=False, asymmetric=True),
    np.dtype(jnp.float8_e4m3fn): Format(-448.0, 448.0, symmetric=True, asymmetric=False),
    np.dtype(jnp.float8_e5m2): Format(-57344.0, 57344.0, symmetric=True, asymmetric=False),
}
