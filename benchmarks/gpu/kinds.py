"""The kinds of case in gpu_check.py: each as ours, in NumPy, in plain jnp and in torch."""

import functools
import math
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks import formulas
from benchmarks.gpu import codes, offline
from benchmarks.reference import arrays as support
from benchmarks.reference import chains, oracle, pieces, rounding_chains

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


class _OfOneArray:
    """A case of an operator that works along the `axis` of one array."""

    @property
    def by_row(self):
        return self.axis == -1

    def specs(self):
        return [offline.spec(self.shape, self.dtype)]


@dataclass(frozen=True)
class Reduce(_OfOneArray):
    shape: tuple[int, ...]
    axis: int | tuple[int, ...] | None = -1
    dtype: str = "bfloat16"
    kind: str = "max"

    def __str__(self):
        return f"{self.kind} {self.dtype}{list(self.shape)} axis={self.axis}"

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

    def peer(self, xp):
        assert self.kind == "max"
        return functools.partial(formulas.maximum, xp, axis=self.axis)

    def verify(self, results, x):
        support.assert_same(results, oracle.reduce(self.kind, x, self.axis))


@dataclass(frozen=True)
class Quantize(_OfOneArray):
    shape: tuple[int, ...]
    axis: int | None = -1
    dtype: str = "bfloat16"
    code: str = "int8"
    asymmetric: bool = False
    group_size: int | None = None
    integer_offset: bool = False

    def __str__(self):
        options = " asymmetric" * self.asymmetric + " integer_offset" * self.integer_offset
        options += f" axis={self.axis}" * (self.axis != -1)
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return f"quantize {self.dtype}{list(self.shape)} to {self.code}{options}{groups}"

    def inputs(self, rng):
        x = _draw(rng, self.shape, self.dtype)
        if self.by_row:
            x[0], x[1], x[2, -1], x[3, 0] = 0, 0.3, -np.nan, np.inf
        return [x]

    def _options(self):
        options = {"axis": self.axis, "asymmetric": self.asymmetric, "group_size": self.group_size}
        return {**options, "dtype": self.code, "integer_offset": self.integer_offset}

    def ours(self, implementation):
        options = self._options()
        return functools.partial(ops.dynamic_quantize, implementation=implementation, **options)

    def peer(self, xp):
        assert self.by_row and not self.asymmetric and not self.group_size
        return functools.partial(formulas.dynamic_quantize, xp, dtype=self.code)

    def verify(self, results, x):
        codes.verify(results, x, **self._options())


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

    def peer(self, xp):
        return functools.partial(formulas.chain(self.name), xp)

    def verify(self, results, *inputs):
        chains.assert_close(results, chains.CHAINS[self.name].reference(*inputs))


@dataclass(frozen=True)
class Train:
    """One of `PIECES`, forward and backward."""

    name: str
    shape: tuple[int, int]

    by_row, dtype = False, "bfloat16"

    def __str__(self):
        return f"{self.name} and its gradient {self.dtype}{list(self.shape)}"

    @property
    def piece(self):
        return pieces.PIECES[self.name]

    def specs(self):
        return self.piece.specs(*self.shape)

    def inputs(self, rng):
        return self.piece.sample(rng, *self.shape)

    def ours(self, implementation):
        return self.piece.both_ways(functools.partial(ops.fuse, implementation=implementation))

    def peer(self, xp):
        function = functools.partial(formulas.piece, self.name, xp)
        return pieces.with_gradients(
            function, self.piece.trained, jax.vjp if xp is jnp else xp.func.vjp
        )

    def verify(self, results, *inputs):
        pieces.assert_near(results, self.piece.reference(*inputs))


@dataclass(frozen=True)
class NormInGroups:
    shape: tuple[int, int]

    by_row, dtype = True, "bfloat16"

    def __str__(self):
        return f"norm, then groups of 32, {self.dtype}{list(self.shape)}"

    def inputs(self, rng):
        return pieces.PIECES["rms_norm"].sample(rng, *self.shape)[:2]

    def ours(self, implementation):
        return ops.fuse(pieces.norm_in_groups, implementation=implementation)

    def verify(self, results, *inputs):
        chains.assert_close(results, pieces.expected_in_groups(*inputs))


class ArgReduce(Reduce):
    def __str__(self):
        return f"arg{super().__str__()}"

    def ours(self, implementation):
        operator = getattr(ops, f"reduce_arg{self.kind}")
        return functools.partial(operator, axis=self.axis, implementation=implementation)

    def peer(self, xp):
        search = getattr(xp, f"arg{self.kind}")
        return lambda x: formulas.to(xp, search(x, self.axis), "int32")

    def verify(self, results, x):
        support.assert_same(results, oracle.locate(self.kind, x, self.axis).astype(np.int32))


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
