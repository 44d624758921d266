"""benchmarks/scores, at its quick sizes."""

import dataclasses
import sys

import jax
import numpy as np
import pytest

from benchmarks.scores import contenders, measure, problems, report
from benchmarks.scores.__main__ import main
from benchmarks.scores.contenders import INSIDE
from benchmarks.scores.measure import Figures
from benchmarks.tests.test_pairs import cells

CASES = problems.cases(quick=True)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_jit_and_fuse_agree_with_float64(name):
    figures = measure.times(name, True, contenders.names(CASES[name], []), 1)
    assert (INSIDE in figures) == CASES[name].both_ways


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_torch_agrees_with_float64(name):
    pytest.importorskip("torch")
    assert measure.times(name, True, ["torch"], 1)["torch"].seconds


@pytest.mark.parametrize("name", CASES)
def test_the_scores_are_the_largest_product(name):
    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield equation.outvars[0].aval.size
            elif inner := equation.params.get("jaxpr"):
                yield from sizes(inner)

    case = problems.cases()[name]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in case.inputs]
    assert max(sizes(jax.make_jaxpr(case.function)(*shapes))) == case.scores


def test_the_command_prints_its_table_and_catches_a_wrong_result(monkeypatch, capsys):
    def without_a_mask(case, arguments):
        if case.function is problems.causal:
            case = dataclasses.replace(case, function=problems.unmasked)
        return contenders.fuse(case, arguments)

    monkeypatch.setitem(contenders.CONTENDERS, "fuse", without_a_mask)
    assert main(["(causal|neighbour) forward", "--quick", "--peers"]) == 1
    printed = capsys.readouterr().out
    assert "causal forward: WRONG: fuse: result 0" in printed
    assert "| nearest_neighbour forward |" in printed


@pytest.mark.parametrize("gradient", [[1, 1.01], [1, np.nan], [1]])
def test_a_wrong_gradient_is_caught(gradient):
    expected, case = [np.ones(()), np.ones(2)], CASES["contrastive grad"]
    measure.check("right", expected, expected, case, ())
    with pytest.raises(measure.Mismatch):
        measure.check("wrong", [expected[0], np.array(gradient)], expected, case, ())


def test_each_way_to_fuse_has_a_row_against_the_same_rivals():
    cases = {"loss": dataclasses.replace(CASES["contrastive grad"], scores=2**20)}
    figures = {
        "jit": Figures(2**23, 0.008),
        "fuse": Figures(0, 0.002),
        INSIDE: Figures(2**20, 0.004),
        "torch": Figures(None, 0.006),
    }
    table = report.table(cases, {"loss": figures}).partition("\n\n")[2]
    assert [row[1:] for row in cells(table)] == [
        ["8.0", "2.0", "6.0", "4.00", "3.00", "8.0 (200.0%)", "0.0 (0.0%)"],
        ["8.0", "4.0", "6.0", "2.00", "1.50", "8.0 (200.0%)", "1.0 (25.0%)"],
    ]


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from Linux")
def test_the_peak_grows_by_the_scores_under_jit():
    name = "contrastive grad"
    scores = problems.cases()[name].score_bytes
    assert scores < measure.peaks(name, False, ["jit"])["jit"].peak_bytes < 10 * scores
