"""benchmarks/training.py, on a tiny model."""

import numpy as np
import pytest

from tests.support.flax import require_flax

require_flax()
from benchmarks import training  # noqa: E402


@pytest.mark.thorough
@pytest.mark.usefixtures("native", "kernels_at_any_cost")
def test_the_fused_step_learns_as_the_jitted_one_does(capsys):
    plain, fused = training.train(training.TINY, 12)
    np.testing.assert_allclose(fused.losses, plain.losses, rtol=1e-4)
    assert plain.losses[-1] < 0.9 * plain.losses[0]
    ours = ['custom_call_target="jax_ops_' in run.compiled.as_text() for run in (plain, fused)]
    assert ours == [False, True]
    fused.losses[-1] *= 1.1
    assert training.report(plain, fused) > training.LARGEST_LOSS_GAP
    assert "Peak temporaries" in capsys.readouterr().out
