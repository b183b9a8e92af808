"""The simulated GPU: its counter, its waits for data, and its power limit."""

import os
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

import rig
from energy_tracking import EnergyCallback, autolog, flush, track_energy, tune
from energy_tracking.devices import limits
from energy_tracking.devices.simulated import SimulatedDevice
from lightning_parts import OneWeight, make_trainer

STEP_S = 0.1
SLOWDOWN_AT_150_W = 2**0.25  # as 150 W is half the way from a standstill to the 210 W that the work would draw


def test_the_counter_shows_work_only_at_the_next_update():
    moments = iter([0.0, 0.02, 0.07, 0.09, 0.11, 0.19, 1.01])
    device = SimulatedDevice(SimpleNamespace(now=lambda: next(moments)))
    device.load(+1)
    device.load(-1)
    assert [device.energy_mj() for _ in range(4)] == [0, 6000 + 7500, 13500, 60000 + 7500]


class Model(OneWeight):
    def training_step(self, batch, index):
        rig.sleep(STEP_S)
        return self.weight.sum()

    validation_step = training_step


def loader(batches, load_s=0.0):
    return DataLoader(range(batches), collate_fn=lambda rows: rig.sleep(load_s) or torch.tensor(rows))


def with_a_trainer(data, model=None, **options):
    callback = EnergyCallback(trackers=[], **options)
    make_trainer(callback).fit(model or Model(), data, loader(10))
    return callback.record


def with_autolog(data, **options):
    autolog(trackers=[], **options)
    optimizer = (model := Model()).configure_optimizers()
    for batch in data:
        model.training_step(batch, 0).backward()
        optimizer.step()
    model.eval()
    for batch in loader(10):
        model.validation_step(batch, 0)
    model.train()
    return flush()


@pytest.fixture(params=[with_a_trainer, with_autolog])
def train(request):
    return request.param


@pytest.fixture(autouse=True)
def simulated():
    os.environ["ENERGY_TRACKING_DEVICES"] = "simulated"


@pytest.mark.parametrize("load_s", [0, 0.15])
def test_it_is_idle_while_the_job_waits_for_data(train, load_s):
    record = train(loader(80, load_s))
    step_mj = record["tasks"]["train"]["unadjusted_mj_per_task"]
    assert (record["quality"], step_mj) == ("ok", approx(1000 * (210 * STEP_S + 60 * load_s), rel=0.03))
    waits_j = [each["saving_j"] for each in record["findings"] if each["kind"] == "waiting_for_data"]
    assert waits_j == ([approx(80 * load_s * 60, rel=0.05)] if load_s else [])


def test_a_limit_trades_power_for_time_in_every_task(train):
    record = train(loader(80), power_limit=150)
    assert (record["source"], record["boards"][0]["power_limit_w"]) == ("simulated", 150)
    validation, step_s = record["tasks"]["validation"], STEP_S * SLOWDOWN_AT_150_W
    assert record["tasks"]["train"]["wall_ms_per_task"] == approx(1000 * step_s, rel=0.01)
    assert validation["energy_j"] == approx(150 * 10 * step_s, rel=0.03)
    assert record["total_j"] == approx(150 * 90 * step_s, rel=0.02)


def test_a_search_keeps_to_its_slowdown_and_says_that_it_is_simulated(capsys):
    result = with_a_trainer(loader(900), power_limit="auto", max_slowdown=0.05)["tuning"]
    limit_w = result["best"]["power_limit_w"]
    assert (result["verdict"], 185 < limit_w < 200, 2 < result["slowdown_pct"] < 5.5) == ("lower", True, True)
    assert f"on the simulated GPU: training at {limit_w:g} W saves" in capsys.readouterr().err


def test_tune_finds_the_bottom_of_the_curve_and_lifts_the_limit():
    result = tune({"step": lambda: rig.sleep(STEP_S)}, power_limits="auto", trackers=[])
    assert result["best"]["power_limit_w"] == approx(120, abs=10)
    assert result["saving_pct"] == approx(100 * (1 - 120 * 2**0.5 / 210), abs=0.5)
    assert str(result).startswith("Simulated energy")
    track_energy(name="after", trackers=[])(rig.sleep)(2)
    assert flush()["tasks"]["after"]["energy_j"] == approx(2 * 210, rel=0.02)


def test_its_limit_reaches_no_real_gpu_and_leaves_no_note():
    board, seen = rig.add_board("a100-tunable", chosen_limit_w=380), []

    class Watching(Model):
        def on_train_batch_end(self, *_):
            seen.append((board["chosen_limit_w"], limits.notes()))

    with_a_trainer(loader(3), Watching(), power_limit=150)
    assert seen == [(380, [])] * 3


def test_a_limit_outside_its_range_is_refused():
    with pytest.raises(ValueError, match="Give 100 to 300 W"):
        with_a_trainer(loader(3), power_limit=50)
