import inspect
import math

import pytest
import torch
from jsonargparse import ArgumentParser

from energy_tracking import EnergyCallback, measure, track_energy
from energy_tracking.options import Keywords, Options, is_disabled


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
        ({"unit": " "}, "text"),
        ({"trackers": ""}, "mlflow"),
        ({"idle_seconds": 3}, "unexpected keyword argument 'idle_seconds'. Did you mean 'idle_s'"),
        ({"device": 0}, "Did you mean 'devices'"),
        ({"break_down": True}, "Did you mean 'breakdown', an option of EnergyCallback"),
        ({"xyz": 1}, "share are devices, "),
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


@pytest.mark.parametrize("way_in", [EnergyCallback, track_energy, measure])
def test_a_signature_lists_every_keyword_with_its_default(way_in):
    defaults = {name: each.default for name, each in inspect.signature(way_in).parameters.items()}
    assert (
        set(inspect.signature(Options.checked).parameters) - {"unknown"}
        == set(Keywords.__annotations__)
        <= set(defaults)
    )
    assert (defaults["settle_s"], defaults["unit"], defaults["strict"]) == (None, None, way_in is measure)


def test_a_parser_that_reads_signatures_knows_the_options_and_their_types():
    parser = ArgumentParser()
    parser.add_class_arguments(EnergyCallback, "energy")
    parsed = parser.parse_args(["--energy.idle_s=1.5", "--energy.devices=[0, 1]", "--energy.breakdown=true"]).energy
    assert (parsed.idle_s, parsed.devices, parsed.breakdown, parsed.settle_s) == (1.5, [0, 1], True, None)


@pytest.mark.parametrize(
    ("option", "typed", "meant"),
    [
        ("devices", "cuda", None),
        ("devices", torch.device("cuda"), None),
        ("devices", "0,1,", (0, 1)),
        ("devices", "CUDA:1, CPU\r", (1, "cpu")),
        ("devices", "ALL", ("all",)),
        ("devices", "GPU-Ab12 ", ("GPU-Ab12",)),
        ("trackers", "MLflow, mlflow,", ("mlflow",)),
        ("unit", " Tokens", "token"),
        ("unit", "patches", "patch"),
        ("unit", "pass", "pass"),
        ("unit", "Queries", "query"),
    ],
)
def test_a_value_works_as_people_type_it(option, typed, meant):
    assert getattr(Options.checked(**{option: typed}), option) == meant


@pytest.mark.parametrize("typed", ["1 ", "1\r", "TRUE"])
def test_the_switch_works_as_people_type_it(monkeypatch, typed):
    monkeypatch.setenv("ENERGY_TRACKING_DISABLED", typed)
    assert is_disabled()
