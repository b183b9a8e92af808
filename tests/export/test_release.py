"""What each release stored for a fit of 20 steps on a simulated GPU. The folders must never be changed."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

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

STORED = Path(__file__).with_name("stored")
JOURNAL_J = {"a7c1921": {"ended": 225.05, "killed": 230.75}, "965a982": {"ended": 287.975, "killed": 281.53}}


@pytest.fixture(params=JOURNAL_J)
def release(request):
    folder = STORED / request.param
    record, run = (json.loads((folder / name).read_text()) for name in ("energy/record.json", "run.json"))
    return SimpleNamespace(folder=folder, record=record, run=run, journal_j=JOURNAL_J[request.param])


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
def run_id(store, release):
    run_id = store.client.create_run("0", run_name="old", tags=release.run["tags"]).info.run_id
    store.client.log_artifacts(run_id, release.folder / "energy", "energy")
    for key, value in release.run["metrics"].items():
        store.client.log_metric(run_id, key, value)
    return run_id


def test_its_run_opens_whole(release, run_id):
    run = open_run("old")
    (segment,) = read_segments(run.folder())
    assert holds(run.record, release.record)
    assert holds(merged := merge([segment]), release.record)
    assert read_trace(run.folder(), segment.id).spans["invocations"].sum() == sum(
        task["invocations"] for task in release.record["tasks"].values()
    )
    whole_run = {
        key: value for key, value in release.run["metrics"].items() if "_by_" not in key and "gpu_0" not in key
    }
    assert holds(Keys().metrics(merged), whole_run)
    assert holds(Keys().tags(merged) | {"energy.run_key": release.run["tags"]["energy.run_key"]}, release.run["tags"])
    assert (
        compare("old", release.folder / "energy")["comparisons"][0]["baseline_mj"]
        == release.record["tasks"]["train"][ADJUSTED]
    )
    command("report", "old", "--output", "old.html")
    assert release.record["tasks"]["train"]["state_after"] in (page := Path("old.html").read_text(encoding="utf-8"))
    assert f"{release.record['total_j']:.1f}" in page


def test_its_run_can_be_added_to(store, release, run_id):
    with track_energy(name="more", run_id=run_id, **NO_WAIT):
        rig.sleep(1)
    flush()
    assert holds(store.record()["tasks"], release.record["tasks"])
    assert store.only_run().data.metrics["energy/total_j"] == approx(release.record["total_j"] + 210, rel=0.01)


@pytest.mark.parametrize(("job", "status"), [("ended", "FINISHED"), ("killed", "KILLED")])
def test_its_journals_are_sent_whole(store, release, job, status):
    folder = shutil.copytree(release.folder / "journals" / job, journal.home() / job)
    os.utime(folder, (1e9, 1e9))  # long silent
    points = [point for file in folder.glob("*-points") for point in json.loads(file.read_text())["metrics"]]
    assert "half written" not in command("sync", "--tracking-uri", store.uri)
    run = store.only_run()
    assert (run.info.status, run.data.metrics["energy_train/invocations"]) == (status, 20)
    assert (store.record()["total_j"], journal.folders()) == (approx(release.journal_j[job], abs=0.01), [])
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


def test_its_checkpoint_resumes_with_its_sums(release):
    trainer = lightning.Trainer(
        callbacks=(callback := EnergyCallback(trackers=[], **NO_WAIT)), max_epochs=2, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(80, 2), 4), ckpt_path=release.folder / "last.ckpt")
    train, before = callback.record["tasks"]["train"], release.record["tasks"]["train"]
    assert (train["invocations"], train["samples"], train["state_before"]) == (40, 160, before["state_before"])
    assert train[ADJUSTED] == approx((before[ADJUSTED] + 50 * 150) / 2, rel=0.02)
