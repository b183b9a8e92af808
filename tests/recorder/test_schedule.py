import random

import numpy as np
from pytest import approx

from energy_tracking.recorder.schedule import read_gaps_s


def test_every_three_seconds_hold_about_as_many_reads_and_no_gap_hides_a_update():
    gaps_s = np.fromiter(read_gaps_s(), float, 5000)
    counts = np.bincount((np.cumsum(gaps_s) // 3).astype(int))[:-1]
    assert counts == approx(np.full(len(counts), 50), abs=4)
    assert gaps_s.max() < 0.1


def test_the_jobs_random_numbers_are_left_alone():
    before = random.getstate()
    next(read_gaps_s())
    assert random.getstate() == before
