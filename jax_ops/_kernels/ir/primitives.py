"""The table of primitives. One that has no row here is left to XLA."""

import math
from dataclasses import replace

from jax_ops._kernels.ir import intervals, reducers
from jax_ops._kernels.ir.facts import Facts, Kind, Rules, Source, Time, Trait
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
_TILED, _HOISTED = Trait.TILED, Trait.HOISTED
_DIVISION, _EXPONENTIAL, _COMPOSED = Time(0.08, 0.08), Time(0.2, 0.35), Time(0.3, 0.7)
_SINE, _INVERSE, _GAMMA, _SCALAR = Time(0.5, 0.8), Time(0.8, 1.8), Time(1.3, 7), Time(20, 20)


def _map(
    cpu: Rules,
    traits: Trait = Trait.NONE,
    cost: float = Facts.cost,
    time: Time = Facts.time,
    gpu: Rules | None = None,
    bounds: intervals.Rule = intervals.unknown,
) -> Facts:
    """An element-wise primitive. The GPU has the CPU's rules, unless it is given others."""
    return Facts(
        Kind.ELEMENTWISE, traits, cost, cpu, cpu if gpu is None else gpu, bounds, None, time
    )


def _reduction(reducer: reducers.Reducer, traits: Trait = Trait.NONE, gpu: Rules = _ANY) -> Facts:
    return Facts(Kind.REDUCTION, traits, 8.0, _ANY, gpu, reducer=reducer)


_RESHAPE, _MOVE = Facts(Kind.RESHAPE, cost=0.1), Facts(Kind.MOVE, Trait.EXACT)
FOREIGN = Facts(Kind.FOREIGN)

PRIMITIVES: dict[str, Facts] = {
    # Arithmetic
    **dict.fromkeys(("add", "sub", "mul"), _map(_NUMBERS, _ARITHMETIC | _TILED)),
    "add_any": _map({"b": lambda x, y: x | y, "iufd": lambda x, y: x + y}, _TILED),
    "div": _map(_NUMBERS, _ARITHMETIC | _TILED, time=_DIVISION, gpu=_FLOATS),
    "rem": _map({"iu": OWN, **_IN_C}, time=_SCALAR, gpu={}),
    **dict.fromkeys(("neg", "abs"), _map(_NUMBERS, _SIGN | Trait.KEEPS_PAYLOAD | _TILED)),
    "sign": _map({"iufd": lambda x: (x > 0).select(1, (x < 0).select(-1, x))}, _SIGN),
    "square": _map({"iufd": lambda x: x * x}, _TILED),
    "one_minus_square": _map({"fd": lambda x: (x + 1) * (1 - x)}),
    "integer_pow": _map(_NUMBERS, _TILED),
    "sqrt": _map(_FLOATS, _HOISTED | _TILED, time=_DIVISION),
    "rsqrt": _map(_FLOATS, _HOISTED | _TILED, time=Time(0.15, 0.25)),
    "cbrt": _map(_IN_C, time=_SCALAR, gpu={}),
    "round": _map(_FLOATS, Trait.STAYS_IN_16_BITS | Trait.KEEPS_PAYLOAD, bounds=intervals.rounded),
    **dict.fromkeys(("floor", "ceil"), _map(_FLOATS, Trait.STAYS_IN_16_BITS | _TILED)),
    # Comparisons and choices
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _map(_ANY, Trait.COMPARES)),
    "is_finite": _map({"fd": lambda x: abs(x) < math.inf}),
    "max": _map(_ANY, _CHOICE | Trait.KEEPS_PAYLOAD | _TILED, bounds=intervals.larger),
    "min": _map(_ANY, _CHOICE | Trait.KEEPS_PAYLOAD | _TILED, bounds=intervals.smaller),
    "clamp": _map({"biufd": lambda lo, x, hi: x.apply("max", lo).apply("min", hi)}, _CHOICE),
    "select_n": _map(_ANY, _CHOICE | Trait.KEEPS_PAYLOAD),
    # Bits and types
    **dict.fromkeys(("and", "or", "xor", "not"), _map(_BITS)),
    "shift_left": _map({"iu": OWN}),
    "shift_right_logical": _map({"iu": OWN}, gpu={"u": OWN}),
    "shift_right_arithmetic": _map({"iu": OWN}, gpu={"i": OWN}),
    "convert_element_type": _map(_ANY, Trait.KEEPS_PAYLOAD | _TILED, bounds=intervals.converted),
    "bitcast_convert_type": _map(_ANY),
    "jax_ops_bounded": _map(_FLOATS, Trait.EXACT, bounds=intervals.promised),
    # No back end sees the first of these, or holds the complex numbers of the others.
    "jax_ops_opaque": _map({}, Trait.EXACT),
    **dict.fromkeys(("real", "imag", "complex", "conj"), _map({})),
    # Exponentials and logarithms
    "exp": _map({"f": OWN, "d": functions.exp}, _HOISTED | _TILED, _LONG, _EXPONENTIAL, _FLOATS),
    "exp2": _map({"fd": functions.exp2}, _HOISTED, _LONG, Time(0.15, 0.25), gpu=_FLOATS),
    "expm1": _map({"fd": functions.expm1}, cost=_LONG, time=_COMPOSED),
    "log": _map({"fd": functions.log}, _HOISTED | _TILED, _LONG, _EXPONENTIAL, gpu=_FLOATS),
    "log2": _map({"fd": functions.log2}, cost=_LONG, time=_EXPONENTIAL, gpu=_FLOATS),
    "log1p": _map({"fd": functions.log1p}, _HOISTED, _LONG, _COMPOSED),
    "logistic": _map({"fd": functions.logistic}, _HOISTED | _TILED, _LONG, _COMPOSED, gpu=_FLOATS),
    "pow": _map({"f": functions.power, "d": LIBRARY}, _HOISTED | _TILED, _LONG, Time(3.5, 7.5)),
    "sinh": _map({"fd": functions.sinh}, cost=_LONG, time=_SINE),
    "cosh": _map({"fd": functions.cosh}, cost=_LONG, time=_COMPOSED),
    "tanh": _map({"fd": functions.tanh}, _TILED, _LONG, Time(0.25, 0.35), gpu=_FLOATS),
    "asinh": _map({"fd": functions.asinh}, _HOISTED, 2 * _LONG, _INVERSE),
    "acosh": _map({"fd": functions.acosh}, _HOISTED, 2 * _LONG, _INVERSE),
    "atanh": _map({"fd": functions.atanh}, _HOISTED, _LONG, _INVERSE),
    # Trigonometry
    **dict.fromkeys(
        ("sin", "cos"), _map({"f": OWN, "d": LIBRARY}, _HOISTED | _TILED, _LONG, _SINE, _FLOATS)
    ),
    "sinpi": _map({"fd": half_turns.sinpi}, _HOISTED, _LONG, _SINE),
    "cospi": _map({"fd": half_turns.cospi}, _HOISTED, _LONG, _SINE),
    "tan": _map(_IN_C, _HOISTED, time=_SCALAR, gpu={}),
    **dict.fromkeys(("asin", "acos", "atan"), _map(_IN_C, time=Time(15, 0.8), gpu={})),
    "atan2": _map(_IN_C, time=_SCALAR, gpu={}),
    # Special functions
    "erf": _map({"f": functions.erf, "d": LIBRARY}, _TILED, _LONG, Time(0.5, 0.3)),
    "erfc": _map({"f": functions.erfc, "d": LIBRARY}, cost=_LONG, time=Time(0.55, 1.3)),
    "erf_inv": _map(_IN_C, time=Time(110, 2), gpu={}),
    "lgamma": _map({"fd": gamma.lgamma}, _HOISTED, 4 * _LONG, _GAMMA),
    "digamma": _map({"fd": gamma.digamma}, _HOISTED, 4 * _LONG, _GAMMA),
    # Reductions. Across threads, Mosaic has only sums and extremes.
    "reduce_max": _reduction(reducers.MAX, Trait.KEEPS_PAYLOAD | _TILED),
    "reduce_min": _reduction(reducers.MIN, Trait.KEEPS_PAYLOAD | _TILED),
    "reduce_sum": _reduction(reducers.SUM, Trait.BLENDS | _TILED),
    "reduce_prod": _reduction(reducers.PROD, Trait.BLENDS, gpu={}),
    "reduce_or": _reduction(reducers.OR, gpu={"b": OWN}),
    "reduce_and": _reduction(reducers.AND, gpu={"b": OWN}),
    **dict.fromkeys(("argmax", "argmin"), Facts(Kind.ARG_REDUCTION)),
    # Shapes and positions. A cut becomes one more input, and a join a choice among several.
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "copy"), _RESHAPE),
    **dict.fromkeys(("stop_gradient", "name", "pvary", "reshard"), _RESHAPE),
    "iota": Facts(Kind.IOTA, Trait.EXACT),
    "slice": replace(_MOVE, cost=BUFFER_COST, time=Time(0.015, 0.06)),
    **dict.fromkeys(
        ("pad", "concatenate"), replace(_MOVE, cost=3 * BUFFER_COST, time=Time(0.04, 0.4))
    ),
    **dict.fromkeys(("split", "unstack", "stack", "rev", "tile"), _MOVE),
    "gather": Facts(Kind.PICK, Trait.EXACT),
    **dict.fromkeys(("scatter", "scatter-add"), Facts(Kind.PICK)),
    # Others
    **dict.fromkeys(("polynomial", "fmuladd"), Facts(Kind.POLYNOMIAL, time=Time(0.15, 0.15))),
    **dict.fromkeys(
        ("dot_general", "conv_general_dilated", "quantized_matmul"),
        Facts(Kind.FOREIGN, Trait.BLENDS),
    ),
}
