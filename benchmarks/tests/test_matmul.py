import json

from benchmarks import matmul


def test_each_case_is_checked_and_reported(native, tmp_path, capsys):
    options = "--size", "128", "--matrices", "2", "--rounds", "1", "--out", str(tmp_path)
    assert matmul.main(["^mxfp4 float .. [18]$", *options]) == 0
    records = json.loads((tmp_path / "matmul.json").read_text())
    assert [(r["transposed"], r["tokens"], "floor" in r["seconds"]) for r in records] == [
        (transposed, tokens, tokens == 1) for transposed in (True, False) for tokens in (1, 8)
    ]
    assert "| mxfp4 " in capsys.readouterr().out
