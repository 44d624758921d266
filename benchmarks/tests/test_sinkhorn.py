"""examples/sinkhorn.py, on a few points."""

import re

import numpy as np
import pytest

from examples import sinkhorn


def test_the_gradient_leads_the_ring_onto_the_heart(monkeypatch, capsys):
    drawn = []
    monkeypatch.setattr(sinkhorn, "draw", lambda _, *arrays: drawn.extend(map(np.asarray, arrays)))
    sinkhorn.main(["--points", "300"])
    (x, y, gradient), printed = drawn, capsys.readouterr().out
    moved = x - len(x) / 2 * gradient
    np.testing.assert_allclose(moved.mean(0), y.mean(0), atol=0.02)
    np.testing.assert_allclose(np.cov(moved.T), np.cov(y.T), atol=0.02)
    assert float(re.search(r"Marginal error: (.*)%", printed)[1]) < 2
    assert re.findall(r"Temporaries under (\w+)", printed) == ["fuse", "jit"]


def test_the_picture_is_drawn(tmp_path, rng):
    pytest.importorskip("matplotlib")
    sinkhorn.draw(tmp_path / "new/sinkhorn.png", *rng.normal(size=(3, 10, 2)))
    assert (tmp_path / "new/sinkhorn.png").stat().st_size
