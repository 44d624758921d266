"""Finding races among the accesses that a kernel made to one array, or to shared memory.

Only a barrier orders two threads, even two of one warp, and nothing orders two blocks.
"""

from typing import NamedTuple

import numpy as np

THREADS = 128


class Access(NamedTuple):
    """One load or store of `size` bytes. Each array has an entry for each thread."""

    thread: np.ndarray  # counted through all blocks
    address: np.ndarray
    size: int
    barriers: int  # how many the threads have passed
    stored: np.ndarray | None  # the bytes of a store


def find(accesses):
    """A description of a race, or None.

    Threads of a block may store the same bits in one place: Mosaic's spare threads do, and so do
    tiles that overlap.
    """
    if all(access.stored is None for access in accesses):
        return None
    unit = min(8, *(access.size for access in accesses))  # an access is aligned to its size
    table = np.concatenate([_by_unit(access, unit) for access in accesses], 1)
    address, barriers, thread, stores, bits = table[:, np.lexsort(table[1::-1])]

    def differ(x, groups):
        return np.minimum.reduceat(x, groups) != np.maximum.reduceat(x, groups)

    moved_on = np.diff(address, prepend=-1) != 0
    places = np.flatnonzero(moved_on)
    racy = differ(thread // THREADS, places) & (np.maximum.reduceat(stores, places) == 1)
    if racy.any():
        return f"two blocks use byte {address[places[racy][0]]}, and one writes it"
    phases = np.flatnonzero(moved_on | (np.diff(barriers, prepend=0) != 0))
    racy = differ(thread, phases) & (differ(stores, phases) | differ(bits, phases))
    if racy.any():
        return f"two threads use byte {address[phases[racy][0]]} with no barrier between them"
    return None


def _by_unit(access, unit):
    """A column for each `unit` of bytes that a thread touches."""
    thread, address, size, barriers, stored = access
    table = np.empty((5, len(thread), size // unit), np.int64)
    table[0] = address[:, None] + np.arange(0, size, unit)
    table[1], table[2], table[3] = barriers, thread[:, None], stored is not None
    table[4] = 0 if stored is None else stored.view(f"i{unit}")
    return table.reshape(5, -1)
