import numpy as np
import pytest
from pytest import approx
from scipy.optimize import nnls

from energy_tracking.analysis import powers


@pytest.mark.parametrize("guesses", [1, powers.GUESSES], ids=["most are left to nnls", "as usual"])
def test_bounded_fits_that_are_solved_together_are_what_scipy_finds_for_each(guesses, monkeypatch):
    monkeypatch.setattr(powers, "GUESSES", guesses)
    chance = np.random.default_rng(0)
    design, target = chance.uniform(size=(200, 15, 12)), chance.normal(1, 1, (200, 15, 1))
    precision, pull = design.swapaxes(1, 2) @ design, design.swapaxes(1, 2) @ target
    together = powers._non_negative(precision, pull, at_bound=chance.random((200, 12)) < 0.5)
    each = [nnls(own, own_target[:, 0])[0] for own, own_target in zip(design, target, strict=True)]
    assert together[..., 0] == approx(np.array(each), abs=1e-9)
