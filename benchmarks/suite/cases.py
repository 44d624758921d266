"""What is measured, and the target that each case is held to."""

import dataclasses
import itertools
from functools import partial

import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks import formulas
from benchmarks.reference import oracle, pieces
from benchmarks.reference.arrays import DTYPES, named
from benchmarks.reference.chains import CHAINS
from benchmarks.suite.case import Case
from jax_ops.ascend import atb

BIG = (8192, 4096)
WIDTHS = (768, 4096, 11008, 14336, 50257)
DECODE = (1, 16)
PREFILL = (256, 2048, 16384)
PATTERNS = {
    "rows": (BIG, (1,)),
    "columns": (BIG, (0,)),
    "everything": (BIG, (0, 1)),
    "axes (0, 2)": ((64, 256, 32, 64), (0, 2)),
    "rows of 16": ((2**21, 16), (1,)),
}
LEVEL = 1 / 1.1  # no more than 10% behind
FLOATS = ("float32", "bfloat16")
HEADLINES = tuple(
    f"{label} {dtype} {list(BIG)}"
    for label in (
        "fuse layer_norm",
        "fuse softmax",
        "fuse add_norm_quantize",
        "rms_norm and its gradient",
        "dynamic_quantize",
        "reduce_max rows",
    )
    for dtype in FLOATS
)
CHAIN_TARGETS = {
    "add_norm_quantize": {"peers": 2, "jnp": 4, "floor": 0.7},
    "silu_gate_quantize": {"peers": 2},
    "gelu_gate_quantize": {"peers": 2},
    "softmax": {"peers": 1.5},
    "layer_norm": {"peers": 1.5},
}


def _maximum(group, label, shape, dtype, axes, targets, mapped=False):
    """With `mapped`, the array is four slices, and ours and `jnp` run under vmap."""
    whole = axes
    if mapped:
        shape, whole = (4, shape[0] // 4, *shape[1:]), tuple(axis + 1 for axis in axes)
    return Case(
        group,
        f"reduce_max {label}",
        [(shape, dtype)],
        partial(ops.reduce_max, axis=axes),
        partial(oracle.reduce, "max", axis=whole),
        lambda xp, x: formulas.maximum(xp, x, axes if xp is jnp else whole),
        targets,
        formulas.onnx_maximum(whole),
        mapped=mapped,
    )


def _quantize(group, shape, targets, dtype="bfloat16", reuse=False, mapped=False, **options):
    if mapped:
        shape = (4, shape[0] // 4, shape[1])
    options = {key.replace("codes", "dtype"): value for key, value in options.items()}
    return Case(
        group,
        " ".join(["dynamic_quantize", *(f"{key}={value}" for key, value in options.items())]),
        [(shape, dtype)],
        partial(ops.dynamic_quantize, **options),
        partial(oracle.dynamic_quantize, **options),
        partial(formulas.dynamic_quantize, **options),
        targets,
        None if options or mapped else formulas.ONNX_DYNAMIC_QUANTIZE,
        None if options.get("asymmetric") else options,  # its zero points are whole numbers
        reuse=reuse,
        mapped=mapped,
    )


def reductions():
    for label, (shape, axes) in PATTERNS.items():
        targets = {"floor": 0.85, "peers": 1 / 1.05}
        for dtype in DTYPES:
            yield _maximum("reduce", label, shape, dtype, axes, targets)
        yield _maximum("reduce", label, shape, "bfloat16", axes, targets, mapped=True)


def without_the_kernel():
    for (label, (shape, axes)), dtype in itertools.product(PATTERNS.items(), (*FLOATS, "float16")):
        case = _maximum("portable", f"{label} in XLA", shape, dtype, axes, {"jnp": 0.7})
        ours = partial(case.ours, implementation="xla")
        yield dataclasses.replace(case, ours=ours, peers=("jnp",))


def quantisation():
    for dtype in (*FLOATS, "float16"):
        yield _quantize("quantize", BIG, {"peers": 4}, dtype)
        yield _quantize("quantize", BIG, {"floor": 0.85}, dtype, reuse=True)
    yield _quantize("quantize", BIG, {"peers": 4}, mapped=True)
    yield _quantize("quantize", BIG, {"floor": 0.85}, reuse=True, asymmetric=True)
    for options in ({"codes": "float8_e4m3fn"}, {"group_size": 128}, {"axis": 0}):
        yield _quantize("quantize", BIG, {"jnp": 2}, **options)


def formats():
    """Only Qwix and torchao have these."""
    groups = [{}, {"group_size": 128}, {"group_size": 32}]
    every = [
        *({"dtype": "int4", **size} for size in groups),
        {"dtype": "uint4", "asymmetric": True, **groups[1]},
        {"dtype": "uint4", "integer_offset": True, **groups[1]},
        {"dtype": "uint8", "integer_offset": True},
        {"dtype": "float8_e4m3fn", **groups[1]},
        *({"dtype": name} for name in ("float4_e2m1fn", "mxfp8", "mxfp4", "nvfp4")),
    ]
    operators = {"dynamic_quantize": oracle.dynamic_quantize, "fake_quantize": oracle.round_trip}
    for (name, reference), options in itertools.product(operators.items(), every):
        functions = (partial(function, **options) for function in (getattr(ops, name), reference))
        label, targets = f"{name} {named(options)}", {"floor": 0.6, "peers": 3}
        yield Case("formats", label, [(BIG, "bfloat16")], *functions, None, targets, format=options)


def short_groups():
    """Each beside groups of 128, which are whole."""
    for case, axis, codes in itertools.product(formats(), (1, 0), ("int8", "int4")):
        if case.format == {"dtype": "int4"}:
            options = {"axis": axis, "dtype": codes, "group_size": 96}
            ours, reference = (partial(f.func, **options) for f in (case.ours, case.reference))
            label = f"{ours.func.__name__} {codes}-96 along axis {axis}"
            own = {"rivals": {"whole groups": partial(ours, group_size=128)}, "peers": ()}
            targets = {"whole groups": 1 / 1.5}
            yield Case("short", label, case.operands, ours, reference, None, targets, **own)


def sizes():
    """Activations and logits, from one token to a long prompt. These make the plot."""
    special = {(2048, 4096): {"peers": 1.5}, (256, 4096): {"peers": 1}}
    shapes = [(rows, width) for width in WIDTHS for rows in DECODE + PREFILL]
    batched = [(16, 4096), (2048, 11008), (16, 50257)]
    for shape, mapped in [*((s, False) for s in shapes), *((s, True) for s in batched)]:
        if shape == (16384, 50257):
            continue
        group = "decode" if shape[0] in DECODE else "prefill"
        targets = {"jnp": LEVEL} if group == "decode" else {}
        large = {"floor": 0.85, "peers": LEVEL} if 2 * shape[0] * shape[1] >= 2**25 else targets
        yield _maximum(group, "rows", shape, "bfloat16", (1,), large, mapped)
        yield _quantize(group, shape, special.get(shape, targets), mapped=mapped)


def scaling():
    """Pairs of cases, the second with ten times the rows."""
    for rows in (8192, 81920):
        for case in (
            _maximum("scaling", "rows", (rows, 8192), "bfloat16", (1,), {}),
            _quantize("scaling", (rows, 8192), {}, reuse=True),
        ):
            yield dataclasses.replace(case, peers=())


def elementwise():
    """The 20 operations of Elewise, each called eagerly."""
    targets = {"peers": 1 / 1.05, "unfused": LEVEL}
    extra = {"cast": ["float16"], "muls": [0.5]}
    for name, (formula, onnx) in formulas.ELEMENTWISE.items():
        arity, more = formula.__code__.co_argcount - 1, extra.get(name, [])
        numpy = oracle.cast if name == "cast" else partial(oracle.elementwise, name)
        for dtype in ["bool"] if "logical" in name else ["float32", "bfloat16"]:
            yield Case(
                "elementwise",
                name,
                [(BIG, dtype)] * arity,
                lambda *xs, name=name, more=more: getattr(ops, name)(*xs, *more),
                lambda *xs, numpy=numpy, more=more: numpy(*xs, *more),
                formula,
                targets,
                onnx and [f"y0 = {onnx} ({', '.join(f'x{i}' for i in range(arity))})"],
                exact=name not in ("sin", "cos", "tanh"),
                alone=True,
            )
    static = [("quantize", "bfloat16", {}), ("dequantize", "int8", {"dtype": "bfloat16"})]
    for name, dtype, options in static:
        functions = (partial(getattr(m, name), **options) for m in (ops, oracle, formulas))
        operands = [(BIG, dtype), (BIG[1:], "float32")]
        yield Case("elementwise", name, operands, *functions, targets, alone=True)
    parameter = atb.QuantParam(input_scale=8.0)
    quant = atb.create_operation(atb.ElewiseParam(atb.ElewiseType.ELEWISE_QUANT, parameter))
    functions = (
        quant,
        partial(oracle.quantize, scale=0.125),
        partial(formulas.quantize, scale=0.125),
    )
    yield Case("elementwise", "quant", [(BIG, "float16")], *functions, targets, alone=True)
    dynamic = _quantize("elementwise", BIG, targets, "float16")
    yield dataclasses.replace(dynamic, label="dynamic_quant", alone=True)


def _softmax(x):
    weights = jnp.exp(x - ops.reduce_max(x, -1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def chains():
    reference = partial(formulas.softmax, np)
    for shape in ((1, 50257), (16, 4096), (256, 4096), BIG):
        functions = _softmax, reference, formulas.softmax
        yield Case(
            "softmax", "softmax", [(shape, "float32")], *functions, {"jnp": LEVEL}, exact=False
        )
    for name, chain in CHAINS.items():
        by_rows = {16: {}, 256: {"torch.compile": 1}, 8192: CHAIN_TARGETS.get(name, {})}
        also = [(8192, "float32")] * (chain.operands[0] == "x")
        for rows, dtype in [*((rows, "bfloat16") for rows in by_rows), *also]:
            yield Case(
                "fuse",
                f"fuse {name}",
                [(spec.shape, spec.dtype.name) for spec in chain.specs(rows, 4096, dtype)],
                ops.fuse(chain.function),
                chain.reference,
                formulas.chain(name),
                {"unfused": LEVEL, "jnp": 1, **by_rows[rows]},
                exact=False,
                derive=chain.prepare,
            )


def _with_labels(logits, labels, cotangent):
    return logits, labels % logits.shape[1], cotangent


def training():
    """Forward and backward together. The gates and rotations are also timed forward alone."""
    cases = {
        **dict.fromkeys(("rms_norm", "layer_norm"), (BIG, 2)),
        "cross_entropy": ((1024, 32000), 2),
        **dict.fromkeys(("swiglu", "rope", "interleaved_rope"), (BIG, 1)),
    }
    for (name, (shape, least)), dtype in itertools.product(cases.items(), FLOATS):
        piece = pieces.PIECES[name]
        case = Case(
            "training",
            f"{name} and its gradient",
            [(spec.shape, spec.dtype.name) for spec in piece.specs(*shape, dtype)],
            ops.fuse(piece.function),
            piece.reference,
            partial(formulas.piece, name),
            {"peers": least},
            trained=piece.trained,
        )
        yield dataclasses.replace(case, derive=_with_labels) if "labels" in piece.others else case
        if least == 1:
            forward = {"operands": case.operands[:-1], "trained": 0, "label": name}
            reference = partial(pieces.in_float64, piece.function)
            yield dataclasses.replace(case, reference=reference, **forward)


def searches():
    shapes = [(BIG, 1, "bfloat16"), (BIG, 1, "float32"), ((16, 50257), 1, "float32")]
    for shape, axis, dtype in [*shapes, (BIG, 0, "bfloat16"), ((2**21, 16), 1, "bfloat16")]:
        yield Case(
            "argmax",
            f"reduce_argmax {'rows' if axis else 'columns'}",
            [(shape, dtype)],
            partial(ops.reduce_argmax, axis=axis),
            lambda x, axis=axis: oracle.locate("max", x, axis).astype(np.int32),
            lambda xp, x, axis=axis: xp.argmax(x, axis),
            {"reduce_max": 0.7} if (shape, axis) == (BIG, 1) else {"peers": 1},
            rivals={"reduce_max": partial(ops.reduce_max, axis=axis)},
        )


def everything():
    families = reductions, searches, quantisation, sizes, scaling, elementwise, chains, training
    others = formats, short_groups, without_the_kernel
    return [case for family in (*families, *others) for case in family()]


def quick():
    """A few cases of each group, cut down to a size at which times mean nothing."""
    chosen = {}
    for case in everything():
        operands = [([min(n, 256) for n in shape], dtype) for shape, dtype in case.operands]
        small = dataclasses.replace(case, operands=operands)
        chosen.setdefault((case.group, case.reuse, case.mapped), small)
    return list(chosen.values())
