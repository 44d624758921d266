"""The table of primitives. One that has no row here is left to XLA."""

import math
from dataclasses import replace

from jax_ops._kernels.ir import intervals, reducers
from jax_ops._kernels.ir.facts import Facts, Kind, Rules, Source, Trait
from jax_ops._kernels.maths import functions, gamma, half_turns

OWN, LIBRARY = Source.OWN, Source.LIBRARY
_ANY: Rules = {"biufd": OWN}
_NUMBERS: Rules = {"iufd": OWN}
_FLOATS: Rules = {"fd": OWN}
_BITS: Rules = {"biu": OWN}
_IN_C: Rules = {"fd": LIBRARY}
_ARITHMETIC = Trait.PASSES_NAN | Trait.KEEPS_PAYLOAD
_CHOICE = Trait.EXACT | Trait.CHOOSES
_SIGN = Trait.EXACT | Trait.STAYS_IN_16_BITS
# The cost of dozens of instructions, and of one more array for a kernel to read.
_LONG = BUFFER_COST = 5.0


def _map(
    cpu: Rules,
    traits: Trait = Trait.NONE,
    cost: float = Facts.cost,
    gpu: Rules | None = None,
    bounds: intervals.Rule = intervals.unknown,
) -> Facts:
    """An element-wise primitive. The GPU has the CPU's rules, unless it is given others."""
    return Facts(Kind.ELEMENTWISE, traits, cost, cpu, cpu if gpu is None else gpu, bounds)


def _reduction(reducer: reducers.Reducer, traits: Trait = Trait.NONE, gpu: Rules = _ANY) -> Facts:
    return Facts(Kind.REDUCTION, traits, 8.0, _ANY, gpu, reducer=reducer)


_RESHAPE, _MOVE = Facts(Kind.RESHAPE, cost=0.1), Facts(Kind.MOVE, Trait.EXACT)
FOREIGN = Facts(Kind.FOREIGN)

PRIMITIVES: dict[str, Facts] = {
    # Arithmetic
    **dict.fromkeys(("add", "sub", "mul"), _map(_NUMBERS, _ARITHMETIC)),
    "add_any": _map({"b": lambda x, y: x | y, "iufd": lambda x, y: x + y}),
    "div": _map(_NUMBERS, _ARITHMETIC, gpu=_FLOATS),
    "rem": _map({"iu": OWN, **_IN_C}, gpu={}),
    **dict.fromkeys(("neg", "abs"), _map(_NUMBERS, _SIGN | Trait.KEEPS_PAYLOAD)),
    "sign": _map({"iufd": lambda x: (x > 0).select(1, (x < 0).select(-1, x))}, _SIGN),
    "square": _map({"iufd": lambda x: x * x}),
    "one_minus_square": _map({"fd": lambda x: (x + 1) * (1 - x)}),
    "integer_pow": _map(_NUMBERS),
    **dict.fromkeys(("sqrt", "rsqrt"), _map(_FLOATS, Trait.HOISTED)),
    "cbrt": _map(_IN_C, gpu={}),
    "round": _map(_FLOATS, Trait.STAYS_IN_16_BITS | Trait.KEEPS_PAYLOAD, bounds=intervals.rounded),
    **dict.fromkeys(("floor", "ceil"), _map(_FLOATS, Trait.STAYS_IN_16_BITS)),
    # Comparisons and choices
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _map(_ANY, Trait.COMPARES)),
    "is_finite": _map({"fd": lambda x: abs(x) < math.inf}),
    "max": _map(_ANY, _CHOICE | Trait.KEEPS_PAYLOAD, bounds=intervals.larger),
    "min": _map(_ANY, _CHOICE | Trait.KEEPS_PAYLOAD, bounds=intervals.smaller),
    "clamp": _map({"biufd": lambda lo, x, hi: x.apply("max", lo).apply("min", hi)}, _CHOICE),
    "select_n": _map(_ANY, _CHOICE | Trait.KEEPS_PAYLOAD),
    # Bits and types
    **dict.fromkeys(("and", "or", "xor", "not"), _map(_BITS)),
    "shift_left": _map({"iu": OWN}),
    "shift_right_logical": _map({"iu": OWN}, gpu={"u": OWN}),
    "shift_right_arithmetic": _map({"iu": OWN}, gpu={"i": OWN}),
    "convert_element_type": _map(_ANY, Trait.KEEPS_PAYLOAD, bounds=intervals.converted),
    "bitcast_convert_type": _map(_ANY),
    "jax_ops_bounded": _map(_FLOATS, Trait.EXACT, bounds=intervals.promised),
    # No back end sees the first of these, or holds the complex numbers of the others.
    "jax_ops_opaque": _map({}, Trait.EXACT),
    **dict.fromkeys(("real", "imag", "complex", "conj"), _map({})),
    # Exponentials and logarithms
    "exp": _map({"f": OWN, "d": functions.exp}, Trait.HOISTED, _LONG, gpu=_FLOATS),
    "exp2": _map({"fd": functions.exp2}, Trait.HOISTED, _LONG, gpu=_FLOATS),
    "expm1": _map({"fd": functions.expm1}, cost=_LONG),
    "log": _map({"fd": functions.log}, Trait.HOISTED, _LONG, gpu=_FLOATS),
    "log2": _map({"fd": functions.log2}, cost=_LONG, gpu=_FLOATS),
    "log1p": _map({"fd": functions.log1p}, Trait.HOISTED, _LONG),
    "logistic": _map({"fd": functions.logistic}, Trait.HOISTED, _LONG, gpu=_FLOATS),
    "pow": _map({"f": functions.power, "d": LIBRARY}, Trait.HOISTED, _LONG),
    "sinh": _map({"fd": functions.sinh}, cost=_LONG),
    "cosh": _map({"fd": functions.cosh}, cost=_LONG),
    "tanh": _map({"fd": functions.tanh}, cost=_LONG, gpu=_FLOATS),
    "asinh": _map({"fd": functions.asinh}, Trait.HOISTED, 2 * _LONG),
    "acosh": _map({"fd": functions.acosh}, Trait.HOISTED, 2 * _LONG),
    "atanh": _map({"fd": functions.atanh}, Trait.HOISTED, _LONG),
    # Trigonometry
    **dict.fromkeys(
        ("sin", "cos"),
        _map({"f": OWN, "d": LIBRARY}, Trait.HOISTED | Trait.VECTORS_IN_XLA, _LONG, gpu=_FLOATS),
    ),
    "sinpi": _map({"fd": half_turns.sinpi}, Trait.HOISTED, _LONG),
    "cospi": _map({"fd": half_turns.cospi}, Trait.HOISTED, _LONG),
    "tan": _map(_IN_C, Trait.HOISTED, gpu={}),
    **dict.fromkeys(("asin", "acos", "atan"), _map(_IN_C, Trait.VECTORS_IN_XLA, gpu={})),
    "atan2": _map(_IN_C, gpu={}),
    # Special functions
    "erf": _map({"f": functions.erf, "d": LIBRARY}, Trait.VECTORS_IN_XLA, _LONG),
    "erfc": _map({"f": functions.erfc, "d": LIBRARY}, Trait.VECTORS_IN_XLA, _LONG),
    "erf_inv": _map(_IN_C, Trait.VECTORS_IN_XLA, gpu={}),
    "lgamma": _map({"fd": gamma.lgamma}, Trait.HOISTED, 4 * _LONG),
    "digamma": _map({"fd": gamma.digamma}, Trait.HOISTED, 4 * _LONG),
    # Reductions. Across threads, Mosaic has only sums and extremes.
    "reduce_max": _reduction(reducers.MAX, Trait.KEEPS_PAYLOAD),
    "reduce_min": _reduction(reducers.MIN, Trait.KEEPS_PAYLOAD),
    "reduce_sum": _reduction(reducers.SUM, Trait.BLENDS),
    "reduce_prod": _reduction(reducers.PROD, Trait.BLENDS, gpu={}),
    "reduce_or": _reduction(reducers.OR, gpu={"b": OWN}),
    "reduce_and": _reduction(reducers.AND, gpu={"b": OWN}),
    **dict.fromkeys(("argmax", "argmin"), Facts(Kind.ARG_REDUCTION)),
    # Shapes and positions. A cut becomes one more input, and a join a choice among several.
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "copy"), _RESHAPE),
    **dict.fromkeys(("stop_gradient", "name", "pvary", "reshard"), _RESHAPE),
    "iota": Facts(Kind.IOTA, Trait.EXACT),
    "slice": replace(_MOVE, cost=BUFFER_COST),
    **dict.fromkeys(("pad", "concatenate"), replace(_MOVE, cost=3 * BUFFER_COST)),
    **dict.fromkeys(("split", "unstack", "stack", "rev", "tile"), _MOVE),
    "gather": Facts(Kind.PICK, Trait.EXACT),
    **dict.fromkeys(("scatter", "scatter-add"), Facts(Kind.PICK)),
    # Others
    **dict.fromkeys(("polynomial", "fmuladd"), Facts(Kind.POLYNOMIAL)),
    **dict.fromkeys(
        ("dot_general", "conv_general_dilated", "quantized_matmul"),
        Facts(Kind.FOREIGN, Trait.BLENDS),
    ),
}
