"""Turning an ELF object with one function into bytes that run at any page-aligned address.

LLVM's own linker would place the code in this process. These bytes go into the executable instead,
so they live as long as it does, and travel with it through JAX's caches.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

_RELA, _LOADED, _EXECUTABLE = 4, 0x2, 0x4


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def _relative(_word: int, target: int, place: int) -> int:
    return target - place


def _page(word: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _in_page(shift: int) -> Callable[[int, int, int], int]:
    return lambda word, target, _place: word | (target & 0xFFF) >> shift << 10


# By relocation type: the new 32 bits at a place, from the old ones and the target's address.
_RELOCATIONS = {
    2: _relative,  # R_X86_64_PC32
    275: _page,  # R_AARCH64_ADR_PREL_PG_HI21
    277: _in_page(0),  # R_AARCH64_ADD_ABS_LO12_NC
    # R_AARCH64_LDST8_ABS_LO12_NC to LDST128
    **{kind: _in_page(shift) for shift, kind in enumerate((278, 284, 285, 286, 299))},
}


def link(elf: bytes) -> bytes:
    """The function, at offset 0, followed by its constants."""
    table, count = struct.unpack_from("<Q12xH", elf, 40)[0], struct.unpack_from("<H", elf, 60)[0]
    sections = [
        _Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * i)) for i in range(count)
    ]

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    image, starts = bytearray(), {}
    for i in sorted(range(count), key=lambda i: not sections[i].flags & _EXECUTABLE):
        if sections[i].flags & _LOADED:
            image += bytes(-len(image) % max(sections[i].alignment, 1))
            starts[i] = len(image)
            image += contents(sections[i])

    for section in sections:
        if section.kind == _RELA and section.info in starts:
            symbols = list(struct.iter_unpack("<6xHQ8x", contents(sections[section.link])))
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                home, value = symbols[symbol]
                if home not in starts:
                    raise AssertionError("the kernel calls a function outside itself")
                place = starts[section.info] + offset
                (word,) = struct.unpack_from("<I", image, place)
                word = _RELOCATIONS[kind](word, starts[home] + value + addend, place)
                struct.pack_into("<I", image, place, word & 0xFFFFFFFF)
    return bytes(image)
