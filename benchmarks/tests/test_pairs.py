"""benchmarks/pairs, on a few points."""

import sys

import numpy as np
import pytest

from benchmarks import memory
from benchmarks.pairs import contenders, measure, report, scaling
from benchmarks.pairs.__main__ import main
from benchmarks.pairs.measure import Figures
from benchmarks.pairs.problems import CASES


def cells(table):
    return [[cell.strip() for cell in line.split("|")[2:-1]] for line in table.splitlines()[2:]]


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_jit_and_fuse_agree_with_float64(name):
    figures = measure.measure(CASES[name], ["jit", "fuse"], 40, 1)
    assert report.speed(figures, ["jit"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("peer", contenders.PEERS, ids=["keops", "inductor", "ott"])
def test_a_peer_agrees_with_float64(peer):
    pytest.importorskip(peer.split(".")[0])
    assert measure.measure(CASES["soft_minimum 3d grad"], [peer], 200, 1)[peer].seconds


def test_the_command_prints_its_tables_and_catches_a_wrong_result(monkeypatch, capsys):
    def wrong_for_sums(case, arguments):
        factor = 1.01 if case.problem.name == "gaussian_sum" else 1
        return contenders.jit(case, [factor * x for x in arguments])

    monkeypatch.setitem(contenders.CONTENDERS, "fuse", wrong_for_sums)
    assert main(["(sum|chamfer) 3d forward", "--quick", "--peers"]) == 1
    printed = capsys.readouterr().out
    assert "gaussian_sum 3d forward: WRONG: fuse: result 0 differs" in printed
    assert "| chamfer 3d forward |" in printed
    assert "| Up to 8 dimensions, forward | 1 " in printed


def test_either_of_two_nearest_neighbours_is_right_and_no_other():
    arguments = [np.zeros((1, 1)), np.array([[1.0], [2.0], [-1.0]])]
    measure.check("tie", [np.array([2])], [np.array([0])], arguments)
    for index in (1, 3, -1):
        with pytest.raises(measure.Mismatch):
            measure.check("other", [np.array([index])], [np.array([0])], arguments)


def test_a_contender_over_the_memory_budget_is_not_run(monkeypatch):
    huge = contenders.Way(pytest.fail, 2**50)
    monkeypatch.setitem(contenders.CONTENDERS, "jit", lambda *_: [huge])
    figures = measure.measure(CASES["nearest_neighbour 3d forward"], ["jit"], 8, 1)
    assert figures == {"jit": Figures(None, 2**50)}


def test_a_contender_near_the_memory_budget_is_called_once(monkeypatch):
    calls = []

    def heavy(case, arguments):
        (way,) = contenders.jit(case, arguments)
        return [contenders.Way(lambda: calls.append(0) or way.call(), contenders.MEMORY_BUDGET)]

    monkeypatch.setitem(contenders.CONTENDERS, "jit", heavy)
    assert measure.measure(CASES["nearest_neighbour 3d forward"], ["jit"], 8, 3)["jit"].seconds
    assert len(calls) == 1


def test_the_means_leave_out_what_did_not_run():
    fuse = Figures(0.001, 0)
    peers = {"ott": Figures(0.002, 0), "pykeops": Figures(0.003, None)}
    measured = {
        CASES["soft_minimum 3d grad"]: {"jit": Figures(0.004, 2**20), "fuse": fuse, **peers},
        CASES["soft_minimum 8d grad"]: {"jit": Figures(0.016, 2**20), "fuse": fuse},
        CASES["soft_minimum 64d grad"]: {"jit": Figures(None, 2**40), "fuse": fuse},
    }
    assert cells(report.summary(measured)) == [
        ["2", "8.00 (4.00)", "2.00 (2.00), in 1"],
        ["1", "-", "-"],
    ]
    assert cells(report.table(measured, ["jit", "fuse", "ott"]))[2][:3] == ["memory", "1.00", "-"]


@pytest.mark.parametrize(
    ("cost", "sizes"),
    [(scaling.Cost(1, 1), [1, 2, 4]), (scaling.Cost(2, 1), [1]), (scaling.Cost(1, 2**50), [1])],
)
def test_a_curve_ends_before_it_exceeds_a_budget(monkeypatch, cost, sizes):
    monkeypatch.setattr(memory, "in_a_new_process", lambda *_: cost)
    assert list(scaling.curve("jit", [1, 2, 4, 100], 1, most_seconds=5)) == sizes


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from Linux")
def test_the_peak_grows_by_the_matrix_of_pairs_under_jit():
    (cost,) = scaling.curve("jit", [2000], 1, most_seconds=30).values()
    assert 4 * 2000**2 < cost.bytes < 80 * 2000**2


def test_the_curves_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    curves = {"fuse": {10: scaling.Cost(1, 2**20), 20: scaling.Cost(4, 2**21)}}
    scaling.draw(tmp_path / "pairs.png", curves)
    assert (tmp_path / "pairs.png").stat().st_size
