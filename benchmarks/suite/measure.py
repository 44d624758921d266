"""Checking and timing the contenders of one case."""

import functools

import jax
import numpy as np

from benchmarks import timing
from benchmarks.reference import chains, oracle, pieces
from benchmarks.reference.arrays import assert_same, mode_for, nbytes
from benchmarks.suite import contenders
from benchmarks.suite.case import sample, transformed

# A contender that takes this many times as long as the best peer is timed in one round only.
HOPELESS = 2.5


def _hopeful(samples):
    peers = {way: min(times) for way, times in samples.items() if way[0] in contenders.PEERS}
    cutoff = max(0.01, HOPELESS * min(peers.values(), default=0))
    return [way for way in samples if way[0] == "jnp" or peers.get(way, 0) < cutoff]


def _check_peer(result, expected):
    """A peer may round in its own way: within 2% of the largest value, or an fp8 step."""
    for got, want in zip(jax.tree.leaves(result), expected, strict=True):
        got = contenders.as_numpy(got)
        assert got.shape == want.shape, f"shape {got.shape} instead of {want.shape}"
        got, want, fp8 = got.ravel()[::7], want.ravel()[::7], "float8" in want.dtype.name
        got, want = got.astype(np.float32), want.astype(np.float32)
        slack = 0.02 * np.abs(want[np.isfinite(want)]).max()
        assert np.isclose(got, want, 0.125 if fp8 else 0, slack, True).all(), "wrong values"


def _check_restored(restored, x, options):
    """Each library has its own rules for a format, so a peer's error may be up to twice ours."""
    x, got = np.asarray(x[:64]), contenders.as_numpy(restored[:64])
    ours, theirs = (
        np.std(y.astype(np.float32) - x) for y in (oracle.round_trip(x, **options), got)
    )
    assert ours / 2 < theirs < 2 * ours, "wrong values"


def _expected(case, hosts):
    """NumPy's result, a block of rows at a time where the whole would not fit in memory."""
    if case.group != "scaling":
        return jax.tree.leaves(case.reference(*hosts))
    blocks = [jax.tree.leaves(case.reference(block)) for block in np.array_split(hosts[0], 16)]
    return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]


@oracle.quietly
def measure(case, peers, rounds, warm=True):
    """The record of one case. A wrong result of ours raises; a peer that fails gets a note."""
    rng = np.random.default_rng(0)
    with mode_for(*(dtype for _, dtype in case.operands)):
        hosts = case.derive(*(sample(rng, *operand) for operand in case.operands))
        expected = [np.asarray(leaf) for leaf in _expected(case, hosts)]
        arrays = jax.block_until_ready([jax.numpy.array(x) for x in hosts])
        del hosts
        calls, notes = {"ours": contenders.ours(case, arrays)}, {}
        exact = case.exact and jax.default_backend() == "cpu"
        check, results = assert_same if exact else chains.assert_close, calls["ours"]()
        (pieces.assert_near if case.group == "training" else check)(results, expected)
        for name in peers if case.peers is None else set(peers) & set(case.peers):
            try:
                call = contenders.PEERS[name](case, arrays)
                if case.format:
                    _check_restored(call.restore(call()), arrays[0], case.format)
                else:
                    _check_peer(call(), expected)
            except contenders.Unsupported:
                continue
            except Exception as error:
                notes[name] = str(error).strip().splitlines()[0][:120]
                continue
            calls[name] = call
        if "unfused" in case.targets:
            calls["unfused"] = contenders.unfused(case, arrays)
        calls |= contenders.rivals(case, arrays)
        read, written = (sum(map(nbytes, jax.tree.leaves(xs))) for xs in (arrays, results))
        del results
        floor = {"floor": contenders.floor(case, arrays, written)}
        # In turns, the floor's freed huge pages would spare the next contender its page faults.
        heats = [calls | floor] if warm else [calls, floor]
        race = functools.partial(timing.race, rounds=rounds, warm=warm, goes_on=_hopeful)
        compiled = jax.jit(transformed(case, case.ours)).lower(*arrays).compile()
        return {
            "group": case.group,
            "name": case.name,
            "bytes": read + written,
            "workspace": compiled.memory_analysis().temp_size_in_bytes / arrays[0].nbytes,
            "targets": case.targets,
            "seconds": {k: v for heat in heats for k, v in race(heat).items()},
            "notes": notes,
        }
