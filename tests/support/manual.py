"""What each product accepts, written out from the specification and never read from the package."""

PRODUCTS = ["A3", "A2", "Training", "Inference", "200I/500"]
DTYPES = [
    *("float16", "bfloat16", "float32", "float64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
]

_MAX = "float32 float16 float64 int8 int16 int32 int64 uint8 bool"
_FLOATS = "float16 float32 bfloat16", "float16 float32"
_NUMBERS = "float16 float32 bfloat16 int32 int64", "float16 float32 int32 int64"
# On A3 and A2; on Training and Inference; on 200I/500.
_ACCEPTED = {
    "MaxV2": (f"{_MAX} bfloat16", _MAX, ""),
    "MULS": (*_FLOATS, "float16"),
    "COS": (*_FLOATS, ""),
    "SIN": (*_FLOATS, ""),
    "NEG": ("float16 bfloat16", "float16", ""),
    "QUANT": ("float16", "", ""),
    "LOGICAL_NOT": ("int8", "int8", ""),
    "ADD": (*_NUMBERS, "float16"),
    "MUL": (*_NUMBERS, "float16"),
    "REALDIV": (*_FLOATS, ""),
    "LOGICAL_AND": ("int8", "int8", ""),
    "LOGICAL_OR": ("int8", "int8", ""),
    "LESS": (*_NUMBERS, ""),
    "GREATER": (*_NUMBERS, ""),
    "SUB": (*_NUMBERS, ""),
    "EQUAL": (*_NUMBERS, ""),
    "QUANT_PER_CHANNEL": (*_FLOATS, ""),
    "DEQUANT_PER_CHANNEL": (_FLOATS[0], "", ""),
    "DYNAMIC_QUANT": (*_FLOATS, ""),
    "TANH": (*_FLOATS, ""),
}
# From number 1 on.
ELEWISE = """CAST MULS COS SIN NEG QUANT LOGICAL_NOT ADD MUL REALDIV LOGICAL_AND LOGICAL_OR LESS
GREATER SUB EQUAL QUANT_PER_CHANNEL DEQUANT_PER_CHANNEL DYNAMIC_QUANT TANH""".split()  # noqa: SIM905
BINARY = ELEWISE[7:16]


def accepted(operation, product):
    column = {"A3": 0, "A2": 0, "Training": 1, "Inference": 1, "200I/500": 2}[product]
    return _ACCEPTED[operation][column].split()


def casts(product):
    pairs = [("float16", "float32")]
    if product in ("A3", "A2"):
        pairs += [("bfloat16", "float32"), ("int32", "int64")]
    return [*pairs, *(pair[::-1] for pair in pairs)]
