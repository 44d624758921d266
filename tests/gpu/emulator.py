"""Running the PTX of a reduction kernel in NumPy, with all threads in lockstep.

Mosaic's interpreter treats a block as one thread and an index as a Python number. This sees what
it cannot: which thread holds which element, the shuffles, alignment, and addresses that wrap.
It knows only the instructions that these kernels use, and cannot see a missing barrier.
"""

import re

import ml_dtypes
import numpy as np

THREADS, WARP = 128, 32
_SHARED_BYTES = 2048
_SPACING = 2**44  # between the addresses of two arguments
_GARBAGE = 0x7B7B7B7B7B7B7B7B  # large in every type
_TYPES = {
    "pred": "u1",
    "bf16": ml_dtypes.bfloat16,
    **{f"f{bits}": f"f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{k}{8 * n}": f"{'i' if k == 's' else 'u'}{n}" for k in "bsu" for n in (1, 2, 4, 8)},
}
_ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "not": np.invert},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"shl": np.left_shift, "shr": np.right_shift, "max": np.fmax, "min": np.fmin},
    **{"max.NaN": np.maximum, "min.NaN": np.minimum, "cvta.to.global": np.copy},
    **{"mul.lo": np.multiply, "mad.lo": lambda a, b, c: a * b + c},
    "bfe": lambda a, first, n: a << (8 * a.itemsize - first - n) >> (8 * a.itemsize - n),
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "nan": lambda a, b: (a != a) | (b != b)},
    "num": lambda a, b: (a == a) & (b == b),
}


class Fault(Exception):
    """An access that is misaligned or outside its array."""


def run(ptx, blocks, *arrays):
    """Run the numbered `blocks` of one kernel on `arrays`, in place.

    Gives the highest byte that was read from each. An array may be a broadcast scalar of any size.
    """
    body = re.sub(r"//.*|^\s*\..*", "", ptx.partition("\n{")[2].rpartition("\n}")[0], flags=re.M)
    program = re.findall(r"(\$\w+):|(?:@(!?%\w+)\s+)?([a-z][\w.:]*)([^;]*);", body)
    labels = {label: position for position, (label, *_) in enumerate(program)}
    machine = _Machine(np.asarray(blocks), arrays)
    position = 0
    while program[position][2] != "ret":
        label, guard, opcode, text = program[position]
        operands = re.findall(r"\{.*?\}|[^,\s]+", text)
        position += 1
        if guard:
            (taken,) = np.unique(machine.get(guard.lstrip("!"), "pred"))  # no divergence
            if taken == guard.startswith("!"):
                continue
        if opcode.startswith("bra"):
            position = labels[operands[0]]
        elif not label and not opcode.startswith(("bar.", "fence.", "elect.")):
            with np.errstate(all="ignore"):
                machine.execute(opcode, *operands)
    return machine.highest_read


def _bits(values):
    """One number, or one row of packed numbers, for each thread, as it lies in a register."""
    if values.dtype.kind == "i" and values.ndim == 1:
        return values.astype(np.int64).view(np.uint64)
    packed = np.ascontiguousarray(values).view(f"u{values.nbytes // len(values)}")
    return packed.ravel().astype(np.uint64)


def _bytes(x):
    if any(x.strides):
        return x.reshape(-1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (x.nbytes,), (0,))


class _Machine:
    def __init__(self, blocks, arrays):
        self.thread = np.arange(len(blocks) * THREADS)
        self.registers = {
            "%tid.x": _bits(self.thread % THREADS),
            "%ctaid.x": _bits(blocks.repeat(THREADS)),
        }
        self.memory = [_bytes(x) for x in arrays]
        self.shared = np.full(len(blocks) * _SHARED_BYTES, _GARBAGE & 255, np.uint8)
        self.highest_read = [-1] * len(arrays)

    def get(self, operand, kind):
        if operand.startswith("%"):
            bits = self.registers.get(operand, _GARBAGE)
        elif operand.startswith("__dynamic_shmem"):
            bits = 0
        else:
            bits = int(re.sub("^0[fd]", "0x", operand.removesuffix("U")), 0) % 2**64
        dtype, count = np.dtype(_TYPES[kind.removesuffix("x2")]), 1 + kind.endswith("x2")
        bits = np.full(len(self.thread), bits, np.uint64).astype(f"u{count * dtype.itemsize}")
        return bits.view(dtype).reshape(-1, 2) if count == 2 else bits.view(dtype)

    def execute(self, opcode, target, *sources):
        name, _, kind = opcode.rpartition(".")
        family, *options = name.split(".")
        if family == "st":
            values = np.stack([self.get(r, kind) for r in _names(sources[0])], 1).view(np.uint8)
            memory, index = self.locate(options, target, values.shape[1])
            memory[index] = values
        elif name.startswith("ld.param"):
            number = int(sources[0].rpartition("_")[2].rstrip("]"))
            self.registers[target] = (number + 1) * _SPACING
        elif family == "ld" or (family == "mov" and "{" in target):
            names = _names(target)
            if family == "ld":
                size = len(names) * np.dtype(_TYPES[kind]).itemsize
                memory, index = self.locate(options, sources[0], size, reading=True)
                parts = memory[index].view(_TYPES[kind])
            else:
                whole = self.get(sources[0], kind)
                parts = whole.view(f"u{whole.itemsize // len(names)}").reshape(-1, len(names))
            self.registers.update(zip(names, map(_bits, parts.T), strict=True))
        else:
            self.registers[target] = _bits(self.compute(name, kind, sources))

    def compute(self, name, kind, sources):
        family, *options = name.split(".")
        if family == "mov":
            names = _names(sources[0])
            part = kind if len(names) == 1 else f"b{int(kind[1:]) // len(names)}"
            return np.stack([self.get(source, part) for source in names], 1)
        x = [self.get(source, kind) for source in sources]
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*x)
        if family == "setp":
            return _COMPARISONS[options[0]](*x)
        if family == "selp":
            return np.where(self.get(sources[2], "pred"), *x[:2])
        if family == "cvt":
            converted = [value.astype(_TYPES[options[-1].removesuffix("x2")]) for value in x]
            return converted[0] if len(x) == 1 else np.stack(converted[::-1], 1)
        if name in ("mul.wide", "mul.hi", "mad.wide"):
            wide = f"{kind[0]}{2 * int(kind[1:])}"
            product = x[0].astype(_TYPES[wide]) * x[1].astype(_TYPES[wide])
            if family == "mad":
                return product + self.get(sources[2], wide)
            return product >> int(kind[1:]) if name == "mul.hi" else product
        if name == "shfl.sync.bfly":
            return x[0][self.thread ^ x[1]]
        if name == "shfl.sync.idx":
            return x[0][self.thread // WARP * WARP + x[1]]
        if name.startswith("redux.sync"):
            return getattr(np, options[1])(x[0].reshape(-1, WARP), 1).repeat(WARP)
        if name == "prmt":
            selectors = x[2][:, None] >> np.uint32([0, 4, 8, 12])
            picked = np.take_along_axis(np.stack(x[:2], 1).view(np.int8), selectors & 7, 1)
            return np.where(selectors & 8, picked >> 7, picked)
        raise NotImplementedError(f"{name}.{kind}")

    def locate(self, options, operand, size, reading=False):
        """The memory behind `[base+offset]`, and the indices of each thread's bytes."""
        base, _, offset = operand.strip("[]").partition("+")
        address = self.get(base, "s64") + int(offset or 0)
        if "shared" in options:
            memory, limit, start = (
                self.shared,
                _SHARED_BYTES,
                self.thread // THREADS * _SHARED_BYTES,
            )
        else:
            number = round(address[0] / _SPACING) - 1
            memory, address, start = self.memory[number], address - (number + 1) * _SPACING, 0
            limit = len(memory)
            if reading:
                self.highest_read[number] = max(self.highest_read[number], address.max() + size - 1)
        if np.any(address % size):
            raise Fault(f"a misaligned access of {size} bytes")
        if address.min() < 0 or address.max() + size > limit:
            raise Fault(f"bytes {address.min()} to {address.max() + size} of {limit}")
        return memory, (start + address)[:, None] + np.arange(size)


def _names(operand):
    return re.findall(r"[^{},\s]+", operand)
