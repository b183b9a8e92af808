"""What release 0.1.0 stored for a fit of 20 steps on the simulated GPU. The folder must never be changed."""

import json
import os
import shutil
from pathlib import Path

import lightning
import pytest
import torch
from click.testing import CliRunner
from pytest import approx

import rig
from energy_tracking import EnergyCallback, compare, flush, track_energy
from energy_tracking.cli import main
from energy_tracking.export import journal
from energy_tracking.export.keys import Keys
from energy_tracking.export.stored import open_run
from energy_tracking.record.folder import read_segments, read_trace
from energy_tracking.record.merge import merge
from support import ADJUSTED, NO_WAIT

RELEASE = Path(__file__).with_name("stored") / "a7c1921"
RECORD, RUN = (json.loads((RELEASE / name).read_text()) for name in ("energy/record.json", "run.json"))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == (approx(part) if isinstance(part, float) else part)


def command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def run_id(store):
    run_id = store.client.create_run("0", run_name="old", tags=RUN["tags"]).info.run_id
    store.client.log_artifacts(run_id, RELEASE / "energy", "energy")
    for key, value in RUN["metrics"].items():
        store.client.log_metric(run_id, key, value)
    return run_id


def test_its_run_opens_whole(run_id):
    run = open_run("old")
    (segment,) = read_segments(run.folder())
    assert holds(run.record, RECORD)
    assert holds(merged := merge([segment]), RECORD)
    assert read_trace(run.folder(), segment.id).spans["invocations"].sum() == 20
    whole_run = {key: value for key, value in RUN["metrics"].items() if "_by_" not in key and "gpu_0" not in key}
    assert holds(Keys().metrics(merged), whole_run)
    assert holds(Keys().tags(merged) | {"energy.run_key": RUN["tags"]["energy.run_key"]}, RUN["tags"])
    assert compare("old", RELEASE / "energy")["comparisons"][0]["baseline_mj"] == RECORD["tasks"]["train"][ADJUSTED]
    command("report", "old", "--output", "old.html")
    assert "11,205" in Path("old.html").read_text(encoding="utf-8")


def test_its_run_can_be_added_to(store, run_id):
    with track_energy(name="more", run_id=run_id, **NO_WAIT):
        rig.sleep(1)
    flush()
    assert holds(store.record()["tasks"], RECORD["tasks"])
    assert store.only_run().data.metrics["energy/total_j"] == approx(RECORD["total_j"] + 210, rel=0.01)


@pytest.mark.parametrize(("job", "status", "total_j"), [("ended", "FINISHED", 225.05), ("killed", "KILLED", 230.75)])
def test_its_journals_are_sent_whole(store, job, status, total_j):
    folder = shutil.copytree(RELEASE / "journals" / job, journal.home() / job)
    os.utime(folder, (1e9, 1e9))  # long silent
    points = [point for file in folder.glob("*-points") for point in json.loads(file.read_text())["metrics"]]
    assert "half written" not in command("sync", "--tracking-uri", store.uri)
    run = store.only_run()
    assert (run.info.status, run.data.metrics["energy_train/invocations"]) == (status, 20)
    assert (store.record()["total_j"], journal.folders()) == (approx(total_j, abs=0.01), [])
    assert len(points) > 10
    assert all((step, value) in store.history(key) for key, value, step, _ in points)
    assert len(list(store.artifacts().glob("trace/*.npz"))) == (job == "ended")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        rig.sleep(0.05)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_its_checkpoint_resumes_with_its_sums():
    trainer = lightning.Trainer(
        callbacks=(callback := EnergyCallback(trackers=[], **NO_WAIT)), max_epochs=2, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(80, 2), 4), ckpt_path=RELEASE / "last.ckpt")
    train, before = callback.record["tasks"]["train"], RECORD["tasks"]["train"]
    assert (train["invocations"], train["samples"], train["state_before"]) == (40, 160, before["state_before"])
    assert train[ADJUSTED] == approx((before[ADJUSTED] + 50 * 150) / 2, rel=0.02)
