import pytest

from energy_tracking.record.peaks import highest


@pytest.mark.parametrize(
    ("readings", "peak"), [([0, 5, None, 3], 5), ([0, 0], 0), ([0, None, 0], None), ([None], None)]
)
def test_a_peak_of_zero_is_known_only_if_no_reading_was_missing(readings, peak):
    rows = [{"own_memory_bytes": reading} for reading in readings]
    assert highest(rows)["own_memory_bytes"] == peak
    assert highest([highest(rows[:1]), highest(rows[1:])])["own_memory_bytes"] == peak
