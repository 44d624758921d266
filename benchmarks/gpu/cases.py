"""What gpu_check.py checks, times and compiles."""

from benchmarks.gpu.blocks import PROGRAMS, Blocks
from benchmarks.gpu.kinds import (
    ArgReduce,
    Batched,
    Fuse,
    InPlace,
    NormInGroups,
    Quantize,
    Reduce,
    Rounding,
    Sliced,
    Train,
)
from benchmarks.gpu.pairs import Pairs
from benchmarks.pairs.problems import PROBLEMS
from benchmarks.reference import arrays as support
from benchmarks.reference import chains, pieces, rounding_chains

_WIDTHS = (7, 100, 768, 1076, 4096, 11008, 50257)
_PAST_2_TO_THE_31 = (2**19 + 8, 4096)
_TIMED_PAIRS = [p for p in PROBLEMS if p.name in ("kernel_product", "soft_minimum", "gravity")]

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
    *(Quantize((67, 2048), code=name) for name in ("float4_e2m1fn", "mxfp8", "mxfp4", "nvfp4")),
    Quantize((67, 576), code="uint4", group_size=128, asymmetric=True),
    Quantize((67, 2048), code="uint8", integer_offset=True),
    Quantize((67, 576), code="uint4", group_size=128, integer_offset=True),
    Quantize((300, 768), 0),
    Quantize((300, 768), None),
    Quantize(_PAST_2_TO_THE_31),
    *(Fuse(name, (67, width)) for name in chains.CHAINS for width in (100, 1076, 11008, 50257)),
    *(Train(name, shape) for name in pieces.ON_GPU for shape in [(67, 200), (1100, 11008)]),
    *(NormInGroups((67, width)) for width in (96, 4096, 11008)),
    *(Pairs(p, shape, p.differentiable) for p in PROBLEMS for shape in [(67, 2), (1100, 3)]),
    *(ArgReduce((67, width)) for width in _WIDTHS),
    ArgReduce((300, 272), 0, "int8", "min"),
    ArgReduce((999, 1001), None, "float32"),
    *(Rounding(name) for name in rounding_chains.STEPS),
    Sliced(Reduce((4096,), None)),
    Sliced(Reduce((67, 1076))),
    Sliced(Quantize((67, 1076))),
    Sliced(Fuse("softmax", (67, 100))),
    InPlace(Rounding("add a number", dtype="float32")),
    InPlace(Fuse("softmax", (67, 1076))),
    *(Blocks(name, 1009, 2**20) for name in PROGRAMS),
    # By default. Its distances would take 149 GiB.
    Blocks("neighbours", 200_003),
]

# These are only compiled. `jit` needs most of an H100's memory or more for each.
IN_BLOCKS = [
    Blocks("neighbours", 200_003),
    Blocks("attention", 32768),
    Blocks("cross_entropy", 131072),
    Blocks("soft_minimum", 200_000),
    Blocks("chamfer", 200_000),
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
    ArgReduce((65536, 4096)),
    # A quarter of that, as the whole of each result is compared with float64.
    *(Train(name, (16384, 4096)) for name in ("rms_norm", "layer_norm", "swiglu", "rope")),
    Train("cross_entropy", (2048, 32000)),
    # As many points as leave room for the matrices of jnp in float64.
    *(Pairs(p, (8192, 3), gradients) for p in _TIMED_PAIRS for gradients in (False, True)),
]
