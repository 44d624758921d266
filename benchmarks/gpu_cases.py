"""What gpu_check.py runs: each operator as ours, in NumPy, in plain jnp and in torch."""

import functools
import math
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks import gpu_peers
from tests.support import arrays as support
from tests.support import chains, oracle, rounding_chains
from tests.support.gpu import compiler

# Larger inputs repeat. The periods are prime, so that a wrong address finds another value.
_PERIOD, _PERIOD_ROWS = 1_000_003, 509


def _draw(rng, shape, dtype):
    """Bell-shaped values, so that few slices share their extreme."""
    size = min(math.prod(shape), _PERIOD)
    if dtype in support.INTEGERS:
        values = sum(support.sample(rng, size, dtype) // 8 for _ in range(8))
    elif dtype == "bool":
        values = rng.random(size) < 1 / max(shape)
    else:
        values = support.sample(rng, size, dtype)
    return np.resize(values, shape)


@dataclass(frozen=True)
class Reduce:
    shape: tuple[int, ...]
    axis: int | tuple[int, ...] | None = -1
    dtype: str = "bfloat16"
    kind: str = "max"

    def __str__(self):
        return f"{self.kind} {self.dtype}{list(self.shape)} axis={self.axis}"

    @property
    def by_row(self):
        return self.axis == -1

    def specs(self):
        return [compiler.spec(self.shape, self.dtype)]

    def inputs(self, rng):
        x = _draw(rng, self.shape, self.dtype)
        if self.dtype in support.FLOATS:
            x.flat[-1] = -100 if self.kind == "min" else 100
            if self.axis is not None:
                slices = x.T if self.axis == 0 else x
                slices[0].flat[0], slices[1].flat[-1], slices[2] = np.nan, -np.nan, -np.inf
        return [~x if (self.dtype, self.kind) == ("bool", "min") else x]

    def ours(self, implementation):
        operator = getattr(ops, f"reduce_{self.kind}")
        return functools.partial(operator, axis=self.axis, implementation=implementation)

    def peer(self, library):
        return functools.partial(library.reduce, kind=self.kind, axis=self.axis)

    def verify(self, results, x):
        support.assert_same(results, oracle.reduce(self.kind, x, self.axis))


@dataclass(frozen=True)
class Quantize:
    shape: tuple[int, ...]
    axis: int | None = -1
    dtype: str = "bfloat16"
    code: str = "int8"
    asymmetric: bool = False
    group_size: int | None = None

    def __str__(self):
        options = " asymmetric" * self.asymmetric + f" axis={self.axis}" * (self.axis != -1)
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return f"quantize {self.dtype}{list(self.shape)} to {self.code}{options}{groups}"

    @property
    def by_row(self):
        return self.axis == -1

    def specs(self):
        return [compiler.spec(self.shape, self.dtype)]

    def inputs(self, rng):
        x = _draw(rng, self.shape, self.dtype)
        if self.by_row:
            x[0], x[1], x[2, -1], x[3, 0] = 0, 0.3, -np.nan, np.inf
        return [x]

    def _options(self):
        options = {"axis": self.axis, "asymmetric": self.asymmetric, "group_size": self.group_size}
        return {**options, "dtype": jnp.dtype(self.code)}

    def ours(self, implementation):
        options = self._options()
        return functools.partial(ops.dynamic_quantize, implementation=implementation, **options)

    def peer(self, library):
        assert self.by_row and not self.asymmetric and not self.group_size
        return functools.partial(library.quantize, code=self.code)

    def verify(self, results, x):
        """A GPU's division is within 2 ULP, which can move a code that lies next to a tie."""
        values, scale, offset = oracle.dynamic_quantize(x, **self._options())
        ulp = np.finfo(np.float32).eps
        chains.assert_close(results[:2], [values, scale])
        np.testing.assert_allclose(results[1], scale, rtol=2 * ulp)
        if self.asymmetric:
            # The offset is top - hi * r, and takes on the error of the product.
            top = oracle.CODE_RANGES[self.code][1]
            np.testing.assert_allclose(top - results[2], top - offset, 4 * ulp, top * ulp)


@dataclass(frozen=True)
class Fuse:
    name: str
    shape: tuple[int, int]
    dtype: str = "bfloat16"

    by_row = True

    def __str__(self):
        return f"{self.name} {self.dtype}{list(self.shape)}"

    def specs(self):
        return chains.CHAINS[self.name].specs(*self.shape, jnp.dtype(self.dtype))

    def inputs(self, rng):
        rows, width = min(self.shape[0], _PERIOD_ROWS), self.shape[1]
        drawn = chains.CHAINS[self.name].sample(rng, rows, width, jnp.dtype(self.dtype))
        return [np.resize(x, spec.shape) for x, spec in zip(drawn, self.specs(), strict=True)]

    def ours(self, implementation):
        return ops.fuse(chains.CHAINS[self.name].function, implementation=implementation)

    def peer(self, library):
        return functools.partial(getattr(gpu_peers, self.name), library)

    def verify(self, results, *inputs):
        chains.assert_close(results, chains.CHAINS[self.name].reference(*inputs))


class Batched(Reduce):
    """Under vmap, with a batch that a second grid axis could not hold."""

    def __str__(self):
        return f"vmap of {super().__str__()}"

    def ours(self, implementation):
        return jax.vmap(super().ours(implementation))


@dataclass(frozen=True)
class _Around:
    """A case with something around its call that XLA would like to fold into the kernel's."""

    case: Reduce | Quantize | Fuse

    by_row = False

    @property
    def shape(self):
        return self.case.shape

    @property
    def dtype(self):
        return self.case.dtype


class Sliced(_Around):
    """On all but the first row of an array, so that its input starts off any boundary."""

    def __str__(self):
        return f"sliced {self.case}"

    def inputs(self, rng):
        x, *others = self.case.inputs(rng)
        return [np.concatenate([x[-1:], x]), *others]

    def ours(self, implementation):
        return lambda x, *others: self.case.ours(implementation)(x[1:], *others)

    def verify(self, results, x, *others):
        self.case.verify(results, x[1:], *others)


class InPlace(_Around):
    """On one matrix of a stack, which takes the result in its place."""

    def __str__(self):
        return f"in-place {self.case}"

    def inputs(self, rng):
        x, *others = self.case.inputs(rng)
        return [np.stack([-x, x, 2 * x]), *others]

    def ours(self, implementation):
        inner = self.case.ours(implementation)
        return lambda b, *others: jnp.asarray(b).at[1].set(inner(b[1], *others))

    def verify(self, results, b, *others):
        (stack,) = results
        support.assert_same(stack[::2], b[::2])
        self.case.verify([stack[1]], b[1], *others)


@dataclass(frozen=True)
class Rounding:
    """A step of `rounding_chains` and then a widening, which must have the oracle's bits."""

    name: str
    shape: tuple[int, int] = (64, 100)
    dtype: str = "bfloat16"

    by_row = True

    def __str__(self):
        return f"{self.name} {self.dtype}{list(self.shape)}"

    def inputs(self, rng):
        return list(support.sample(rng, (2, *self.shape), self.dtype))

    def ours(self, implementation):
        function = functools.partial(rounding_chains.chain, [self.name], ops)
        return ops.fuse(function, implementation=implementation) if implementation else function

    def verify(self, results, x, y):
        """A GPU's division moves a few results by a step, and a lost rounding nearly all."""
        expected = rounding_chains.chain([self.name], rounding_chains.NUMPY, x, y)
        if re.search("div|quantize", self.name):
            assert np.mean(results[0] != expected) < 0.02
            np.testing.assert_allclose(results[0], expected, rtol=0.25, atol=0.1)
        else:
            support.assert_same(results, expected)


_WIDTHS = (7, 100, 768, 1076, 4096, 11008, 50257)
_PAST_2_TO_THE_31 = (2**19 + 8, 4096)

CHECKED = [
    *(Reduce((67, width)) for width in _WIDTHS),
    *(Reduce((1000, width), 0) for width in (7, 1076, 4096)),
    *(Reduce((67, 1024), -1, dtype) for dtype in support.DTYPES if dtype != "bfloat16"),
    *(Reduce((300, 272), 0, dtype, "min") for dtype in support.DTYPES),
    *(Reduce((19, 9001), -1, dtype, "absmax") for dtype in support.FLOATS),
    Reduce((5, 190_001), -1, "float32", "min"),
    Reduce((999, 1001), None),
    Reduce((12, 40, 9, 96), (1, 3)),
    Batched((70_000, 256)),
    Reduce(_PAST_2_TO_THE_31),
    *(Quantize((67, width)) for width in _WIDTHS),
    *(Quantize((67, 2048), -1, "float32", *scheme) for scheme in support.SCHEMES),
    Quantize((67, 1076), -1, "float16", asymmetric=True),
    Quantize((67, 4096), group_size=128),
    Quantize((300, 768), 0),
    Quantize((300, 768), None),
    Quantize(_PAST_2_TO_THE_31),
    *(Fuse(name, (67, width)) for name in chains.CHAINS for width in (100, 1076, 11008, 50257)),
    *(Rounding(name) for name in rounding_chains.STEPS),
    Sliced(Reduce((4096,), None)),
    Sliced(Reduce((67, 1076))),
    Sliced(Quantize((67, 1076))),
    Sliced(Fuse("softmax", (67, 100))),
    InPlace(Rounding("add a number", dtype="float32")),
    InPlace(Fuse("softmax", (67, 1076))),
]

# 512 MiB of bfloat16 or a little less: ten times the L2 cache of an H100.
TIMED = [
    *(Reduce((2**28 // width, width)) for width in (64, 768, 1076, 4096, 16384, 50257, 2**25)),
    Reduce((65536, 4096), 0),
    Reduce((65536, 4096), None),
    *(Quantize((2**28 // width, width)) for width in (768, 4096, 11008, 16384, 49152)),
    Quantize((65536, 4096), code="float8_e4m3fn"),
    *(Fuse(name, (65536, 4096)) for name in chains.CHAINS),
    # The longest row that stays in shared memory, where it leaves room for two blocks on a core.
    Fuse("softmax", (2**28 // 49152, 49152)),
]

COMPILED = {
    f"{label} {case}": compiler.Case(function, case.specs())
    for case in TIMED
    for label, function in [("pallas", case.ours("pallas")), ("jnp", case.peer(gpu_peers.Jnp()))]
}
