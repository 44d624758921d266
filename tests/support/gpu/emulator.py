"""Running the PTX of a kernel in NumPy, with all threads in lockstep.

Mosaic's interpreter treats a block as one thread and an index as a Python number. This sees what
it cannot: which thread holds which element, the shuffles, alignment, addresses that wrap, and
two threads that share memory with no barrier between them.
"""

import collections
import copy
import re

import numpy as np

from tests.support.gpu import races
from tests.support.gpu.instructions import TYPES, WARP, compute
from tests.support.gpu.races import THREADS

_SPACING = 2**44  # between the addresses of two arguments
_GARBAGE = 0x7B7B7B7B7B7B7B7B  # large in every type


class Fault(Exception):
    """An access that is misaligned, outside its array, or in a race with another thread."""


def run(code, blocks, *arrays):
    """Run the numbered `blocks` of one compiled kernel on the call's `arrays`, in place.

    Gives the highest byte that was read from each, by its position. An array may be a broadcast
    scalar of any size. A race between two blocks is seen only if one call runs both.
    """
    (launch,) = code.launches
    body = code.ptx.partition("\n{")[2].rpartition("\n}")[0]
    body = re.sub(r"//.*|^\s*\..*", "", body, flags=re.M)
    program = re.findall(r"(\$\w+):|(?:@(!?%\w+)\s+)?([a-z][\w.:]*)([^;]*);", body)
    parameters = [arrays[i] for i in launch["buffers"]]
    machine = _Machine(np.asarray(blocks), parameters, launch["shared_bytes"])
    with np.errstate(all="ignore"):
        _follow(program, 0, machine)
    for number, accesses in machine.accesses.items():
        if race := races.find(accesses):
            where = "shared memory" if number is None else f"array {launch['buffers'][number]}"
            raise Fault(f"in {where}, {race}")
    return dict(zip(launch["buffers"], machine.highest_read, strict=True))


def _follow(program, position, machine):
    """Run to the end. Blocks may part ways at a branch, but the threads of one may not."""
    labels = {label: position for position, (label, *_) in enumerate(program)}
    while program[position][2] != "ret":
        label, guard, opcode, text = program[position]
        operands = re.findall(r"\{.*?\}|[^,\s]+", text)
        position += 1
        if guard:
            skips = machine.get(guard.lstrip("!"), "pred") == guard.startswith("!")
            assert np.array_equal(skips, skips[::THREADS].repeat(THREADS)), "a block diverges"
            if skips.all():
                continue
            if skips.any():
                _follow(program, position, machine.only(skips))
                machine = machine.only(~skips)
        if opcode.startswith("bra"):
            position = labels[operands[0]]
        elif opcode == "bar.sync":
            machine.barriers += 1
        elif not label and not opcode.startswith(("bar.warp", "fence.", "elect.")):
            machine.execute(opcode, *operands)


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
        self.accesses = collections.defaultdict(list)  # by array, and None for shared memory
        self.barriers = 0

    def only(self, chosen):
        """Some of the threads, on the same memory."""
        part = copy.copy(self)
        part.thread = self.thread[chosen]
        part.registers = {k: x[chosen] if np.ndim(x) else x for k, x in self.registers.items()}
        return part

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
            self.access(options, self.address(target), values.shape[1], values)
        elif family == "stmatrix":
            for register, address in self.fragments(opcode, sources[0], target):
                self.access(options, address, 4, self.get(register, "b32")[:, None].view(np.uint8))
        elif family == "ldmatrix":
            for register, address in self.fragments(opcode, target, sources[0]):
                self.registers[register] = _bits(self.access(options, address, 4))
        elif name.startswith("ld.param"):
            number = int(sources[0].rpartition("_")[2].rstrip("]"))
            self.registers[target] = (number + 1) * _SPACING
        elif family == "ld" or (family == "mov" and "{" in target):
            names = _names(target)
            if family == "ld":
                size = len(names) * np.dtype(TYPES[kind]).itemsize
                parts = self.access(options, self.address(sources[0]), size).view(TYPES[kind])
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

    def address(self, operand):
        """The value of `[base+offset]` in each thread."""
        base, _, offset = operand.strip("[]").partition("+")
        return self.get(base, "s64") + int(offset or 0)

    def fragments(self, opcode, registers, operand):
        """Each register of an `ldmatrix` or `stmatrix`, and the address of its four bytes.

        Register i holds matrix i, whose eight rows of 16 bytes start at the addresses of lanes 8i
        to 8i + 7. Each row is spread over four neighbouring lanes.
        """
        if not re.fullmatch(r"\w+\.sync\.aligned\.m8n8\.x[124]\.shared\.b16", opcode):
            raise NotImplementedError(opcode)
        lane, starts = np.arange(WARP), self.address(operand).reshape(-1, WARP)
        for i, register in enumerate(_names(registers)):
            rows = starts[:, 8 * i + lane // 4]
            if np.any(rows % 16):
                raise Fault("a misaligned row of a matrix")
            yield register, (rows + 4 * (lane % 4)).ravel()

    def access(self, options, address, size, stored=None):
        """Load `size` bytes in each thread, or write those in `stored`."""
        if "shared" in options:
            number, memory, limit = None, self.shared.ravel(), self.shared.shape[1]
            start = self.thread // THREADS * limit
        else:
            number = round(address[0] / _SPACING) - 1
            memory, address, start = self.memory[number], address - (number + 1) * _SPACING, 0
            limit = len(memory)
            if stored is None:
                self.highest_read[number] = max(self.highest_read[number], address.max() + size - 1)
        if np.any(address % size):
            raise Fault(f"a misaligned access of {size} bytes")
        if address.min() < 0 or address.max() + size > limit:
            raise Fault(f"bytes {address.min()} to {address.max() + size} of {limit}")
        address = start + address
        access = races.Access(self.thread, address, size, self.barriers, stored)
        self.accesses[number].append(access)
        index = address[:, None] + np.arange(size)
        if stored is None:
            return memory[index]
        memory[index] = stored


def _names(operand):
    return re.findall(r"[^{},|\s]+", operand)
