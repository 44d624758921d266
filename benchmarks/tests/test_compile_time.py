"""benchmarks/compile_time.py."""

import pytest

from benchmarks import compile_time
from benchmarks.reference.chains import CHAINS


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    compile_time.main(["--rounds", "1", "--sizes", "2"])
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.split()[0] for row in rows] == [*CHAINS, "flip", *"2222"]
