"""benchmarks/guards.py."""

import pytest

from benchmarks import guards


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    guards.main(["--rounds", "1", "--rows", "2"])
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.rsplit(maxsplit=3)[0] for row in rows] == list(guards.CASES)
