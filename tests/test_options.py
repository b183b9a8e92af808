import math

import pytest

from energy_tracking import EnergyCallback, measure, track_energy


def never_run():
    raise AssertionError("the options should have been refused first")


WAYS_IN = [EnergyCallback, track_energy, lambda **options: measure(never_run, **options)]


@pytest.mark.parametrize("way_in", WAYS_IN, ids=["callback", "decorator", "measure"])
@pytest.mark.parametrize(
    ("options", "valid"),
    [
        ({"devices": "gpu"}, "simulated"),
        ({"devices": -1}, "ordinal"),
        ({"devices": True}, "ordinal"),
        ({"devices": []}, "ordinal"),
        ({"devices": [0, "simulated"]}, "ordinal"),
        ({"trackers": ["mlfow"]}, "mlflow"),
        ({"trackers": 3}, "mlflow"),
        ({"trackers": [], "run_id": "abc"}, "Drop one"),
        ({"settle_s": -1}, "0 or more"),
        ({"idle_s": math.nan}, "finite"),
        ({"idle_w": "60"}, "a number"),
        ({"samples": "many"}, "a number"),
        ({"state": "model"}, "a module"),
        ({"strict": "yes"}, "True or False"),
        ({"scope": 3}, "text"),
    ],
)
def test_a_wrong_option_is_refused_with_the_valid_choices(way_in, options, valid):
    with pytest.raises((TypeError, ValueError), match=valid):
        way_in(**options)


@pytest.mark.parametrize(
    ("construct", "said"),
    [
        (lambda: EnergyCallback(log_every_n_steps=0), "1 or more"),
        (lambda: track_energy("name"), "by keyword"),
        (lambda: track_energy(name=""), "text"),
        (lambda: track_energy(synchronize=True), "a function"),
        (lambda: measure(never_run, trials=0), "1 or more"),
        (lambda: measure(never_run, target_seconds=0), "above 0"),
        (lambda: measure(42), r"run\(\) and outputs\(\)"),
    ],
)
def test_each_way_in_checks_its_own_options(construct, said):
    with pytest.raises((TypeError, ValueError), match=said):
        construct()


def test_the_devices_variable_is_checked_and_the_argument_beats_it(monkeypatch):
    monkeypatch.setenv("ENERGY_TRACKING_DEVICES", "both")
    track_energy(devices="0, cuda:1")
    with pytest.raises(ValueError, match="ENERGY_TRACKING_DEVICES"):
        track_energy()
