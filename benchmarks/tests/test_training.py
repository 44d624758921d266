"""benchmarks/training.py, on a tiny model."""

import numpy as np
import pytest

from tests.support.flax import require_flax
from tests.support.programs import generated_kernels

require_flax()
from benchmarks import training  # noqa: E402

TINY = training.Config(layers=1, width=64, heads=2, vocabulary=256, batch=2, length=64)


@pytest.mark.thorough
@pytest.mark.usefixtures("native")
def test_the_fused_model_learns_as_the_plain_one_does(capsys):
    plain, fused = training.train(TINY, 12)
    np.testing.assert_allclose(fused.losses, plain.losses, rtol=1e-4)
    assert plain.losses[-1] < 0.9 * plain.losses[0]
    # Three norms, two rotations, a softmax, a gate and the loss, in each direction.
    assert [generated_kernels(run.compiled) for run in (plain, fused)] == [0, 16]
    fused.losses[-1] *= 1.1
    assert training.report(plain, fused) > training.LARGEST_LOSS_GAP
    assert "Peak temporaries" in capsys.readouterr().out
