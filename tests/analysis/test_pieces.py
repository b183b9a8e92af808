import math

import numpy as np

from energy_tracking.analysis.data import SPAN
from energy_tracking.analysis.states import Pieces


def test_two_running_calls_of_one_task_are_one_long_piece_and_an_empty_one():
    spans = np.zeros(2, SPAN)
    spans["start_s"], spans["end_s"] = [1, 2], math.inf
    assert Pieces.of(spans).duration_s.tolist() == [math.inf, 0]
