from types import SimpleNamespace

from pytest import approx

from energy_tracking.analysis.data import between
from energy_tracking.analysis.idle import measure_idle
from energy_tracking.engine import idling
from energy_tracking.recorder.sampler import Feed
from traces import NO_TELEMETRY, Trace


def test_a_first_idle_that_was_fitted_to_a_wrong_period_is_put_right_by_later_stamps():
    first_w, later_w = [], []
    for seed in range(40):
        stamps = between(Trace(seed, period_s=0.107).stamps(), 0, 6)
        sampler = SimpleNamespace(
            feed=lambda stamps=stamps: Feed(stamps.tolist(), []), clock=SimpleNamespace(now=lambda: 6)
        )
        idle = measure_idle(between(stamps, 0, 1), NO_TELEMETRY, 0.2, 1, 0.2)
        first_w.append(idle.window.average_power_w)
        later_w.append(idling.sharpened(idle, sampler).window.average_power_w)
    assert max(first_w) > 1.04 * 67
    assert later_w == approx([67] * 40, rel=0.01)
