"""Running the PTX of a kernel in NumPy, with all threads in lockstep.

Mosaic's interpreter treats a block as one thread and an index as a Python number. This sees what
it cannot: which thread holds which element, the shuffles, alignment, addresses that wrap, and
two warps that share memory with no barrier between them.
"""

import re

import numpy as np

from tests.support.gpu.instructions import TYPES, WARP, compute

THREADS = 128
_SPACING = 2**44  # between the addresses of two arguments
_GARBAGE = 0x7B7B7B7B7B7B7B7B  # large in every type


class Fault(Exception):
    """An access that is misaligned, outside its array, or in a race with another warp."""


def run(code, blocks, *arrays):
    """Run the numbered `blocks` of one compiled kernel on the call's `arrays`, in place.

    Gives the highest byte that was read from each, by its position. An array may be a broadcast
    scalar of any size. The blocks must all take the same branches.
    """
    (launch,) = code.launches
    body = code.ptx.partition("\n{")[2].rpartition("\n}")[0]
    body = re.sub(r"//.*|^\s*\..*", "", body, flags=re.M)
    program = re.findall(r"(\$\w+):|(?:@(!?%\w+)\s+)?([a-z][\w.:]*)([^;]*);", body)
    labels = {label: position for position, (label, *_) in enumerate(program)}
    parameters = [arrays[i] for i in launch["buffers"]]
    machine = _Machine(np.asarray(blocks), parameters, launch["shared_bytes"])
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
        elif opcode == "bar.sync":
            machine.synchronize()
        elif not label and not opcode.startswith(("bar.warp", "fence.", "elect.")):
            with np.errstate(all="ignore"):
                machine.execute(opcode, *operands)
    return dict(zip(launch["buffers"], machine.highest_read, strict=True))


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
    def __init__(self, blocks, arrays, shared_bytes):
        self.thread = np.arange(len(blocks) * THREADS)
        self.registers = {
            "%tid.x": _bits(self.thread % THREADS),
            "%ctaid.x": _bits(blocks.repeat(THREADS)),
        }
        self.memory = [_bytes(x) for x in arrays]
        self.shared = np.full((len(blocks), shared_bytes), _GARBAGE & 255, np.uint8)
        self.highest_read = [-1] * len(arrays)
        self.synchronize()

    def synchronize(self):
        # For each byte of shared memory, a bit for each warp that has used it since the barrier.
        self.readers, self.writers = np.zeros((2, self.shared.size), np.uint8)

    def get(self, operand, kind):
        if operand.startswith("%") or operand in self.registers:
            bits = self.registers.get(operand, _GARBAGE)
        elif operand.startswith("__dynamic_shmem"):
            bits = 0
        else:
            bits = int(re.sub("^0[fd]", "0x", operand.removesuffix("U")), 0) % 2**64
        dtype, count = np.dtype(TYPES[kind.removesuffix("x2")]), 1 + kind.endswith("x2")
        bits = np.full(len(self.thread), bits, np.uint64).astype(f"u{count * dtype.itemsize}")
        if kind == "pred":
            return bits & 1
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
                size = len(names) * np.dtype(TYPES[kind]).itemsize
                memory, index = self.locate(options, sources[0], size, reading=True)
                parts = memory[index].view(TYPES[kind])
            else:
                whole = self.get(sources[0], kind)
                parts = whole.view(f"u{whole.itemsize // len(names)}").reshape(-1, len(names))
            self.registers.update(zip(names, map(_bits, parts.T), strict=True))
        elif family == "mov":
            names = _names(sources[0])
            part = kind if len(names) == 1 else f"b{int(kind[1:]) // len(names)}"
            self.registers[target] = _bits(np.stack([self.get(r, part) for r in names], 1))
        else:
            result, names = compute(name, kind, sources, self.get), _names(target)
            # A comparison of packed pairs sets two predicates.
            parts = result.T if len(names) > 1 else [result]
            self.registers.update(zip(names, map(_bits, parts), strict=True))

    def locate(self, options, operand, size, reading=False):
        """The memory behind `[base+offset]`, and the indices of each thread's bytes."""
        base, _, offset = operand.strip("[]").partition("+")
        address = self.get(base, "s64") + int(offset or 0)
        if "shared" in options:
            memory, limit = self.shared.ravel(), self.shared.shape[1]
            start = self.thread // THREADS * limit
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
        index = (start + address)[:, None] + np.arange(size)
        if "shared" in options:
            self.look_for_races(index, reading)
        return memory, index

    def look_for_races(self, index, reading):
        warp = (1 << self.thread % THREADS // WARP).astype(np.uint8)[:, None]
        others = self.writers[index] if reading else self.writers[index] | self.readers[index]
        if np.any(others & ~warp):
            raise Fault("two warps use the same shared memory with no barrier between them")
        np.bitwise_or.at(self.readers if reading else self.writers, index, warp)


def _names(operand):
    return re.findall(r"[^{},|\s]+", operand)
