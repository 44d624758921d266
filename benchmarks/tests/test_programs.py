"""benchmarks/programs."""

import json

from benchmarks.programs import PROGRAMS
from benchmarks.programs.__main__ import main
from benchmarks.programs.program import Program, identity, normal


def wrong_by_hand(piece=identity):
    """Its step is 1% too long, which is little beside the weights."""
    rate = 1e-3 if piece is identity else 1.01e-3
    return Program(lambda p, g: (p - rate * g,), (normal(64), normal(64)), donate_argnums=(0,))


def test_the_command_measures_programs_and_catches_a_wrong_one(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(PROGRAMS, "wrong", wrong_by_hand)
    path = tmp_path / "figures.json"
    status = main(["^(sgd_update|logistic_map_8|wrong)$", "--quick", "--json", str(path)])
    record, printed = json.loads(path.read_text()), capsys.readouterr().out
    assert status == 1
    assert list(record["programs"]) == ["sgd_update", "logistic_map_8"]
    assert "Geometric mean of 2 speeds" in printed
    assert "wrong: WRONG: by hand: result 0 differs from jit's" in printed
