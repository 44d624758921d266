import pytest

from benchmarks import cache


@pytest.mark.thorough
def test_each_format_is_checked_and_reported(capsys):
    assert cache.main(["--keys", "64", "--layers", "1", "--rounds", "1", "--shapes", "1"]) == 0
    *_, header, _, row = capsys.readouterr().out.splitlines()
    assert "int4-32" in header
    assert len([float(cell) for cell in row.split("|")[2:-1]]) == 1 + len(cache.FORMATS)
