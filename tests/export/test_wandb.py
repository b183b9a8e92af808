"""With the real client, offline. What it would upload is read back from the run's folder."""

import json
import os
import struct
from pathlib import Path

import lightning
import mlflow
import pytest
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from pytest import approx
from wandb.proto.wandb_internal_pb2 import Record

import rig
from energy_tracking import EnergyCallback, flush, measure, track_energy
from support import ADJUSTED, NO_WAIT, energy_warnings

BLOCK = 32 * 1024
SERIES, AXIS = "energy_train/unadjusted_mj_by_step", "energy_train/step"


@pytest.fixture(autouse=True)
def offline(fresh_process, tmp_path):
    os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
    os.environ |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "DATA_", "CACHE_", "CONFIG_")}
    quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
    wandb.teardown()
    wandb.setup(wandb.Settings(mode="offline", console="off", silent=True, disable_git=True, **quiet))
    yield
    end_wandb()


def end_wandb():
    wandb.finish()  # teardown alone would leave the run as `wandb.run`, for the next test to log to
    wandb.teardown()


class Stored:
    def __init__(self, file):
        self.files, self.rows, self.summary, self.config, self.axes = file.parent / "files", [], {}, {}, {}
        self.uploads = set()
        for record in _records(file.read_bytes()):
            if record.HasField("history"):
                self.rows.append(_values(record.history.item))
            self.summary |= _values(record.summary.update)
            self.config |= _values(record.config.update) | _values(record.run.config.update)
            self.axes[record.metric.name] = record.metric.step_metric
            self.uploads |= {file.path for file in record.files.files}

    def column(self, *keys):
        return [tuple(row[key] for key in keys) for row in self.rows if keys[0] in row]


def stored_runs():
    end_wandb()
    return [Stored(file) for file in sorted(Path().glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)]


def _records(data):
    """After a 7-byte header come blocks of chunks. Each has a checksum, a length, and whether it ends a record."""
    at, payload = 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        payload, at = payload + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(payload)
            payload = b""
        at += -at % BLOCK if -at % BLOCK < 7 else 0


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        rig.sleep(0.05)
        self.log("loss", float(batch_idx))
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def steps(count, log=lambda step: None, seconds=0.05, **options):
    for step in range(count):
        with track_energy(name="train", **NO_WAIT, **options):
            rig.sleep(seconds)
        log(step)


def test_a_wandb_logger_gets_figures_provenance_record_and_report(monkeypatch, recwarn):
    monkeypatch.delenv("ENERGY_TRACKING_REPORT")
    callback = EnergyCallback(**NO_WAIT, price_per_kwh=0.3)
    trainer = lightning.Trainer(
        max_epochs=1, logger=WandbLogger(name="mine"), callbacks=[callback], log_every_n_steps=1,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(200, 1), 4))
    (run,) = stored_runs()
    assert run.column("loss", "_step") == [(step, step) for step in range(50)]
    assert run.summary["energy/task_mj"] == approx(callback.record["tasks"]["train"][ADJUSTED], rel=1e-4)
    assert (run.summary["energy_train/samples"], run.summary["energy.source"]) == (200, "simulated")
    assert run.summary["energy/cost"] > 0
    assert run.config["energy.train.state_after"] == callback.record["tasks"]["train"]["state_after"][:12]
    assert (run.config["energy.torch"], run.axes[SERIES]) == (torch.__version__, AXIS)
    assert run.column(SERIES, AXIS)
    assert run.column("energy_gpu_0/power_w", "energy_gpu_0/time_s")
    assert {"energy/record.json", "energy/report.html"} <= run.uploads
    assert json.loads((run.files / "energy/record.json").read_text()) == callback.record
    assert "Energy per step" in (run.files / "energy/report.html").read_text(encoding="utf-8")
    table = json.loads((run.files / run.summary["energy/points"]["path"]).read_text())
    assert len([row for row in table["data"] if row[0] == SERIES]) >= 2
    assert run.summary["energy/report"]["_type"] == "html-file"
    assert (Path("mlflow.db").exists(), energy_warnings(recwarn)) == (False, [])


@pytest.mark.parametrize("numbered", [True, False])
def test_the_users_steps_are_neither_moved_nor_dropped(numbered):
    with wandb.init() as mine:
        for first in (0, 6):  # so that series and readings arrive between the user's rows
            steps(6, lambda n, first=first: mine.log({"loss": first + n}, step=first + n if numbered else None), 0.4)
            flush()
    (run,) = stored_runs()
    assert run.column("loss", "_step") == [(step, step) for step in range(12)]
    if numbered:  # so a resumed job finds its next numbers free
        assert max(row["_step"] for row in run.rows) <= 12


def test_a_job_that_logs_once_gets_every_point_in_its_chart():
    with wandb.init() as mine:
        steps(700)
        mine.log({"loss": 1})
    (run,) = stored_runs()
    table = json.loads((run.files / run.summary["energy/points"]["path"]).read_text())
    points = {(value, step) for series, step, value in table["data"] if series == SERIES}
    assert len(points) > 10
    assert set(run.column(SERIES, AXIS)) == points
    assert run.column("loss", "_step") == [(1, 0)]


def test_each_run_of_a_sweep_gets_its_own_figures_as_it_finishes(recwarn):
    for count in (3, 5):
        with wandb.init():
            steps(count)
    assert [run.summary["energy_train/invocations"] for run in stored_runs()] == [3, 5]
    assert (Path("mlflow.db").exists(), energy_warnings(recwarn)) == (False, [])


def test_a_function_that_opens_its_own_run_is_logged_there():
    track_energy(name="main", **NO_WAIT)(wandb.init)()
    wandb.finish()
    assert [run.summary["energy_main/invocations"] for run in stored_runs()] == [1]


@pytest.mark.parametrize(
    ("trackers", "in_mlflow", "in_wandb"), [(None, True, True), (["mlflow"], True, False), (["wandb"], False, True)]
)
def test_with_both_open_trackers_chooses(store, trackers, in_mlflow, in_wandb):
    with mlflow.start_run(), wandb.init():
        steps(2, trackers=trackers)
        flush()
    assert ("energy/total_j" in store.only_run().data.metrics) == in_mlflow
    assert ("energy/total_j" in stored_runs()[0].summary) == in_wandb


def test_a_disabled_run_leaves_the_figures_to_mlflow(store, capsys):
    with wandb.init(mode="disabled"):
        steps(2)
        flush()
    assert (store.only_run().data.metrics["energy_train/invocations"], "W&B" in capsys.readouterr().err) == (2, False)


def test_asked_for_by_name_it_starts_a_run_that_has_every_point():
    result = measure(lambda: rig.sleep(0.05), trials=3, target_seconds=0.3, trackers=["wandb"], **NO_WAIT)
    assert (wandb.run, Path("mlflow.db").exists()) == (None, False)
    (run,) = stored_runs()
    values, trials = zip(*run.column("energy_task/idle_adjusted_mj_by_trial", "energy_task/trial"), strict=True)
    assert (list(values), trials) == (approx(result["summary"][ADJUSTED]["values"]), (0, 1, 2))
