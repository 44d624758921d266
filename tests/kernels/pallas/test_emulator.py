"""The emulator catches what the other tests rely on it to catch, in PTX that is written by hand."""

import types

import numpy as np
import pytest

from tests.support.gpu import emulator

# %own is a word for each thread of the grid, and the others are shared by two threads or more.
PLACES = """
ld.param.b64 %base, [k_param_0];
mov.u32 %t, %tid.x;
mov.u32 %b, %ctaid.x;
mad.lo.s32 %i, %b, 128, %t;
mad.wide.u32 %own, %i, 4, %base;
xor.b32 %j, %i, 1;
mad.wide.u32 %neighbour, %j, 4, %base;
xor.b32 %j, %i, 128;
mad.wide.u32 %other_block, %j, 4, %base;
and.b32 %j, %i, 223;
mad.wide.u32 %twins, %j, 4, %base;
setp.eq.u32 %first, %b, 0;
"""
ADD = "ld.b32 %x, [{0}]; {1} add.s32 %x, %x, 1; st.b32 [{0}], %x; {2}"
BARRIER = "bar.sync 0;"
THREADS, BLOCKS = "no barrier", "two blocks"
PROGRAMS = {
    "each adds to its own": (ADD.format("%own", "", "") * 2, None),
    "twins add": (ADD.format("%twins", "", ""), THREADS),
    "twins add twice, with one barrier": (ADD.format("%twins", BARRIER, "") * 2, THREADS),
    "twins add twice, with both": (ADD.format("%twins", BARRIER, BARRIER) * 2, None),
    "twins store the same": ("st.b32 [%twins], %b;", None),
    "twins store their numbers": ("st.b32 [%twins], %t;", THREADS),
    "twins store one thing and another": ("st.b32 [%twins], 1; st.b32 [%twins], 2;", THREADS),
    "a lane reads the next": ("st.b32 [%own], 0; ld.b32 %x, [%neighbour];", THREADS),
    "it reads one byte": ("st.b32 [%own], 0; ld.b8 %x, [%neighbour+3];", THREADS),
    "it waits first": (f"st.b32 [%own], 0; {BARRIER} ld.b32 %x, [%neighbour];", None),
    "blocks read what one writes": (f"ld.b32 %x, [%base]; {BARRIER} st.b32 [%own], %x;", BLOCKS),
    "nobody writes it": ("ld.b32 %x, [%base]; st.b32 [%own+4], %x;", None),
    "blocks store the same": ("st.b32 [%base], 0;", BLOCKS),
    "blocks wait in vain": (f"st.b32 [%own], 0; {BARRIER} ld.b32 %x, [%other_block];", BLOCKS),
    "blocks on two paths": (
        "@%first bra $read; st.b32 [%own], 0; ret; $read: ld.b32 %x, [%other_block];",
        BLOCKS,
    ),
    "each block has its shared memory": ("st.shared.b32 [0], %b;", None),
    "its threads do not": ("st.shared.b32 [0], %t;", THREADS),
    "a matrix has whole rows": (
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%x}, [4];",
        "misaligned",
    ),
}


def run(program):
    launch = {"buffers": [0], "shared_bytes": 32}
    code = types.SimpleNamespace(ptx=f"\n{{{PLACES}{program} ret;\n}}", launches=[launch])
    words = np.zeros(257, np.int32)
    emulator.run(code, range(2), words)
    return words


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_a_race_is_a_fault(name):
    program, fault = PROGRAMS[name]
    if fault:
        with pytest.raises(emulator.Fault, match=fault):
            run(program)
    else:
        run(program)


def test_blocks_take_their_own_branches():
    words = run("mov.b32 %x, 7; @!%first bra $end; add.s32 %x, %x, %t; $end: st.b32 [%own], %x;")
    np.testing.assert_array_equal(words, [*range(7, 135), *[7] * 128, 0])
