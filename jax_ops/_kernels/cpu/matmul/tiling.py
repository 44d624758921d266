"""How a matmul is cut up, and where the pieces lie in memory.

A lane of a vector is always one column of the result, so no sum crosses lanes, and each runs in the
order of K, whatever the layout of the weights.

- A *word* is the 32 bits of one column's next 4 or 8 codes.
- A *panel* is four vectors of columns, and a *strip* the panels that share a sweep along K.
- A *chunk* is a run along K in which no scale or offset changes.
- A *tile* is the part of a panel that is rearranged into words at a time. It has whole chunks, or
  else it lies within one. A *piece* is the smaller of the two.
- A *band* is the rows that are multiplied at once, and a *block* the bands that share a tile.

In the terms of a blocked GEMM, a band is MR, a panel NR, a block MC, a strip NC, and a tile's depth
KC. A tile is a packed micro-panel of B, and a word the group along K that VNNI multiplies at once.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.cpu.llvm.dtypes import bit_width
from jax_ops._kernels.cpu.llvm.targets import Target

VECTORS = 4
LINE = 64
# Transposed quads of words and of scales may begin or end so many outside their tile.
SLACK = 16
# With more rows than this, arithmetic takes longer than reading the weights.
_FEW_ROWS = 24
_BLOCK_ROWS, _STRIP_PANELS = 256, 128
# What a tile for few rows may take of the first-level cache.
_TILE_BYTES = 16 << 10


class _Caches(NamedTuple):
    """How a processor's caches are shared out.

    `tile` and `strip` are the bytes of a tile for many rows, and of a strip's sums. A tile of
    [K, N] has so many `rows`, as the next is prefetched across the whole strip. The next panel of
    [N, K] is prefetched in so many `streams`.
    """

    tile: int = 32 << 10
    strip: int = 256 << 10
    rows: int = 64
    streams: int = 1


# Processors without AVX-512 mostly have 32 KiB and at most 512 KiB. Measured on Zen 3.
_CACHES = {"avx2": _Caches(16 << 10, 128 << 10, 16, 2)}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Problem:
    """A `stack` of matmuls of [rows, depth] by [depth, columns], or by its transpose.

    `x_group` and `w_group` terms share a scale, and so do `w_block` columns. Rows of float32 have
    no scale. The scales of `w` lie as its codes do. If there are so many `stored` matrices, each
    matmul picks one of them by its number.
    """

    stack: int
    rows: int
    depth: int
    columns: int
    transposed: bool
    x: np.dtype
    x_group: int
    codes: np.dtype
    w_group: int
    w_block: int
    scale: np.dtype
    offset: np.dtype | None
    has_divisor: bool
    stored: int | None = None

    @property
    def has_row_scales(self) -> bool:
        return self.x != np.float32

    @property
    def is_integer(self) -> bool:
        """Whether the sums are. Twice a float4_e2m1fn code is an integer."""
        small = jnp.issubdtype(self.codes, jnp.integer) or self.bits == 4
        return self.x == np.int8 and small

    @property
    def bits(self) -> int:
        return bit_width(self.codes)

    @property
    def word(self) -> int:
        return 32 // self.bits

    @property
    def words(self) -> int:
        return ceil_div(self.depth, self.word)

    @property
    def splits_words(self) -> bool:
        """Whether the scale of `w` changes within a word. Then `x` is floats, and one chunk."""
        return self.w_group < self.depth and self.w_group % self.word > 0

    @property
    def chunk(self) -> int:
        groups = (size for size in (self.x_group, self.w_group) if size < self.depth)
        return (not self.splits_words and math.gcd(*groups)) or self.words * self.word

    @property
    def chunks(self) -> int:
        return ceil_div(self.depth, self.chunk)

    @property
    def has_many_rows(self) -> bool:
        return self.rows > _FEW_ROWS

    @property
    def scales_first(self) -> bool:
        """Whether the operands are dequantised, which spares many rows the rescaling of chunks."""
        return self.splits_words or (self.has_many_rows and not self.is_integer and self.chunks > 1)

    @property
    def shifts_rows(self) -> bool:
        """Whether floats meet unscaled codes, so that their range needs a power of two."""
        return not (self.has_row_scales or self.scales_first)


def lanes_of(target: Target) -> int:
    return target.register_bytes // 4


@dataclass(frozen=True)
class Tiling:
    """The sizes for one processor. A word becomes so many `terms`, each 32 bits of a lane."""

    problem: Problem
    target: Target
    terms: int

    @property
    def lanes(self) -> int:
        return lanes_of(self.target)

    @property
    def caches(self) -> _Caches:
        return _CACHES.get(self.target.instruction_set, _Caches())

    @property
    def panel(self) -> int:
        return VECTORS * self.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.problem.columns, self.panel)

    @property
    def line(self) -> int:
        """The bytes of 32 bits for each column of a panel."""
        return 4 * self.panel

    @functools.cached_property
    def band(self) -> int:
        """As many rows as leave their sums in registers."""
        target, rows = self.target, self.problem.rows
        if target.architecture == "aarch64" or target.register_bytes == 64:
            most = 6 if target.has_dot or not self.problem.is_integer else 5
        else:
            most = 2 if self.problem.is_integer or target.register_bytes == 16 else 3
        # A band that decodes as it goes needs registers for that.
        return ceil_div(rows, max(ceil_div(rows, most), 1 + (rows > most * 2 // 3)))

    @property
    def bands(self) -> int:
        return ceil_div(self.problem.rows, self.band)

    @property
    def is_decoded_once(self) -> bool:
        return self.bands > 1 or self.problem.scales_first

    @property
    def blocks(self) -> int:
        return ceil_div(self.bands * self.band, _BLOCK_ROWS)

    @property
    def block(self) -> int:
        """In bands."""
        return ceil_div(self.bands, self.blocks)

    @functools.cached_property
    def tile(self) -> int:
        """In words."""
        problem = self.problem
        size = self.caches.tile if problem.has_many_rows else _TILE_BYTES
        longest = size // self.line // (self.terms if self.is_decoded_once else 1)
        if not (problem.has_many_rows or problem.transposed):
            # A short chunk stays within a tile, so that its sums are not stored.
            whole = problem.chunk if problem.chunk <= _Caches().rows else 0
            longest = min(longest, max(self.caches.rows, whole) // problem.word)
        longest, chunk = min(longest, 128), problem.chunk // problem.word
        if problem.chunks == 1:
            return min(longest, problem.words)
        if chunk <= longest:
            return longest // chunk * chunk
        return next(n for n in range(longest, 0, -1) if chunk % n == 0)

    @property
    def piece(self) -> int:
        """In words."""
        problem = self.problem
        return self.tile if problem.scales_first else min(self.tile, problem.chunk // problem.word)

    @property
    def spans(self) -> bool:
        """Whether a chunk's sums are carried from tile to tile."""
        problem = self.problem
        return not problem.scales_first and self.piece * problem.word < problem.chunk

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.words, self.tile)

    @property
    def strip(self) -> int:
        """In panels. Weights are read along their rows, and many rows of `x` seldom."""
        if self.problem.transposed and not self.problem.has_many_rows:
            return 1
        fitting = self.caches.strip // (self.block * self.band * self.line)
        return max(1, min(self.panels, fitting, _STRIP_PANELS))

    @property
    def run(self) -> int:
        """The panels that a thread takes at a time. Nothing has prefetched the first of them."""
        return self.strip if self.problem.has_many_rows else max(self.strip, 32)

    @property
    def prefetched_early(self) -> int:
        """The bytes of each word that are asked for while a tile is copied, and not multiplied."""
        return self.line // (2 if self.problem.is_integer else 4)

    @property
    def groups(self) -> int:
        """The most groups of `w` that a tile touches."""
        return self.tile * self.problem.word // self.problem.w_group + 2

    @functools.cached_property
    def scratch(self) -> dict[str, int]:
        """Where each part of a thread's own memory begins, and where they all "end"."""
        sums = self.block * self.band * self.strip
        padded = {"words": self.tile} | dict.fromkeys(("scales", "offsets"), self.groups)
        lines = {name: count + 2 * SLACK for name, count in padded.items()}
        lines["terms"] = self.tile * self.terms * self.is_decoded_once
        lines["excess"] = ceil_div(self.tile, self.piece) * self.is_decoded_once
        lines |= {"totals": sums, "partials": sums * self.spans, "end": 0}
        starts = itertools.accumulate(lines.values(), initial=0)
        pairs = zip(lines, starts, strict=False)
        return {name: (start + SLACK * (name in padded)) * self.line for name, start in pairs}
