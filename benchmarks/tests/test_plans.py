"""benchmarks/plans.py."""

import pytest

from benchmarks import plans


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    assert plans.main(["--quick"]) == 0
    assert capsys.readouterr().out.count("not judged") == 9
