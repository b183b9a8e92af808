"""One record from several Trainer calls, attempts and processes, and the callback beside Lightning's other parts."""

import contextlib
import shutil
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import mlflow
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from pytest import approx
from torch.utils.data import DataLoader

import rig
from energy_tracking import EnergyCallback, track_energy
from energy_tracking.export import journal
from energy_tracking.record.folder import read_segments
from energy_tracking.record.merge import merge
from energy_tracking.runs import session
from support import ADJUSTED, NO_WAIT, energy_warnings, run_python

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Model(pl.LightningModule):
    def __init__(self, work=None):
        super().__init__()
        self.layer, self.work = torch.nn.Linear(2, 1), work or (lambda step: None)

    def training_step(self, batch, batch_idx):
        self.work(self.global_step)
        return self.layer(batch).square().mean()

    def test_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return DataLoader(torch.ones(4 * 20, 2), batch_size=4)

    test_dataloader = train_dataloader


def fit(callback, work=None, ckpt_path=None, epochs=3, **options):
    saving = pl.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, enable_version_counter=False)
    trainer = pl.Trainer(callbacks=[callback, saving], max_epochs=epochs, **QUIET | options)
    trainer.fit(Model(work), ckpt_path=ckpt_path)
    return trainer


def new_process():
    session._stop()


@pytest.mark.parametrize("same_run", [True, False], ids=["same run", "new run"])
def test_redone_steps_count_once_in_a_step_and_twice_in_the_total(board, cuda, store, same_run):
    """Steps 20 to 44 are lost. They draw more the first time, which must not show in the figure for a step."""
    bursts = {"first": [], "second": []}

    def first(step):
        bursts["first"].append(board.run(200 if step < 20 else 330, 0.06) if step < 45 else 1 / 0)

    options = {"devices": 0, "settle_s": 0.15, "idle_s": 0.8, "log_every_n_steps": 1}
    with pytest.raises(ZeroDivisionError):
        fit(EnergyCallback(**options), first)
    earlier = store.only_run().info.run_id
    lost_j = store.record()["total_j"]
    new_process()
    callback = EnergyCallback(run_id=earlier if same_run else None, **options)
    fit(callback, lambda _: bursts["second"].append(board.run(200, 0.06)), "step=20.ckpt")

    record, run = callback.record, store.runs()[-1]
    train = record["tasks"]["train"]
    assert (train["invocations"], train["samples"], record["resumes"]) == (60, 240, 1)
    assert train[ADJUSTED] == approx(12_000, rel=0.03)
    true_j = sum(board.joules(each[0][0], each[-1][1]).total for each in bursts.values())
    assert record["total_j"] == approx(true_j, rel=0.02)
    assert record["total_j"] > lost_j + 40 * 0.06 * 267
    assert (len(store.runs()), run.data.metrics["energy_train/invocations"]) == (1 if same_run else 2, 60)
    assert run.data.metrics["energy/total_j"] == approx(record["total_j"], rel=1e-4)
    assert merge(read_segments(Path(store.client.download_artifacts(run.info.run_id, "energy", ".")))) == record
    for axis in ("step", "epoch"):
        points = store.client.get_metric_history(run.info.run_id, f"energy_train/unadjusted_mj_by_{axis}")
        assert len({point.step for point in points}) == len(points) > 1


def test_the_checkpoint_alone_carries_the_totals_through_several_resumes():
    def attempt(ckpt_path, epochs):
        new_process()
        trainer = fit(callback := EnergyCallback(trackers=[], **NO_WAIT), lambda _: rig.sleep(0.03), ckpt_path, epochs)
        trainer.save_checkpoint("after.ckpt")
        return callback.record

    first = attempt(None, 2)
    second = attempt("step=20.ckpt", 2)
    third = attempt("after.ckpt", 3)
    assert [each["tasks"]["train"]["invocations"] for each in (first, second, third)] == [40, 40, 60]
    assert (third["resumes"], third["quality"]) == (2, "ok")
    assert third["tasks"]["train"]["state_before"] == first["tasks"]["train"]["state_before"]
    assert third["total_j"] > second["total_j"] + 20 * 0.03 * 200 > 60 * 0.03 * 200


def test_a_resume_finds_the_lost_steps_in_the_journal_of_a_job_that_was_killed(store, monkeypatch):
    def work(step):
        rig.sleep(0.05)
        if step == 35:  # the journal as SIGKILL would leave it
            session.current().snapshot(session.current().router.stage, "now")
            for ledger in session.current().ledgers.all:  # the journal's thread is on the real clock
                ledger.run.destination.flush(time.perf_counter() + 60)
            shutil.copytree(journal.home(), "left")

    fit(EnergyCallback(**NO_WAIT), work, epochs=2)
    new_process()
    shutil.rmtree(store.only_run().info.artifact_uri.removeprefix("file://"))
    shutil.copytree("left", journal.home(), dirs_exist_ok=True)
    monkeypatch.setattr(journal.Journal, "process_lives", False)
    fit(callback := EnergyCallback(**NO_WAIT), lambda _: rig.sleep(0.05), "step=20.ckpt", epochs=2)
    assert (callback.record["tasks"]["train"]["invocations"], callback.record["quality"]) == (40, "killed")
    assert callback.record["total_j"] > (35 + 20) * 0.05 * 205


def test_a_checkpoint_loads_without_the_package_and_a_test_from_it_adds_nothing():
    fit(EnergyCallback(trackers=[], **NO_WAIT), epochs=1)
    done = run_python("""
        import sys, torch
        sys.modules["energy_tracking"] = None
        print(type(torch.load("step=20.ckpt", weights_only=True)["energy_tracking"]))
    """)
    assert done.stdout == "<class 'str'>\n", done.stderr
    pl.Trainer(callbacks=(callback := EnergyCallback(trackers=[])), **QUIET).test(Model(), ckpt_path="step=20.ckpt")
    assert list(callback.record["tasks"]) == ["test"]


@pytest.mark.parametrize(("state", "said"), [('{"format_version": 99}', "Upgrade energy-tracking"), (3, "is not as")])
def test_a_checkpoint_whose_sums_cannot_be_read_still_resumes(recwarn, state, said):
    fit(EnergyCallback(trackers=[], state=False), epochs=1)
    torch.save(torch.load("step=20.ckpt") | {"energy_tracking": state}, "odd.ckpt")
    fit(callback := EnergyCallback(trackers=[]), ckpt_path="odd.ckpt", epochs=2)
    assert callback.record["tasks"]["train"]["invocations"] == 20
    assert sum(said in warning for warning in energy_warnings(recwarn)) == 1


@pytest.mark.real_time
def test_fit_test_and_a_second_process_make_one_record_in_any_order(store):
    run_id = store.client.create_run("0").info.run_id
    trainer = fit(callback := EnergyCallback(run_id=run_id, **NO_WAIT), lambda _: rig.sleep(0.02), epochs=1)
    done = run_python(f"""
        import time
        from energy_tracking import track_energy

        with track_energy(name="export", run_id={run_id!r}, devices="simulated", idle_w=60):
            time.sleep(1)
    """)
    assert list(store.record()["tasks"]) == ["train", "checkpoint", "export"], done.stderr
    trainer.test(Model(), verbose=False)
    assert list(callback.record["tasks"]) == ["train", "checkpoint", "export", "test"]
    assert store.record() == callback.record
    assert store.only_run().data.metrics["energy/total_j"] == approx(callback.record["total_j"], rel=1e-4)
    assert callback.record["total_j"] > 1.4 * 200


def test_sigterm_in_a_trainer_ends_it_as_lightning_would(store):
    with pytest.raises(SystemExit) as ended:
        fit(EnergyCallback(**NO_WAIT), lambda step: signal.raise_signal(signal.SIGTERM) if step == 7 else None)
    assert (ended.value.code, store.record()["tasks"]["train"]["invocations"]) == (None, 8)
    assert "interrupted" in store.only_run().data.tags["energy.quality"]


def test_forked_loader_workers_leave_the_journal_and_the_run_alone(store):
    collate = track_energy(name="collate", **NO_WAIT)(torch.stack)
    loader = DataLoader(
        torch.ones(40, 2), batch_size=4, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    )
    pl.Trainer(callbacks=EnergyCallback(**NO_WAIT), max_epochs=2, **QUIET).fit(Model(), loader)
    assert {task: figures["invocations"] for task, figures in store.record()["tasks"].items()} == {
        "train": 20,
        "checkpoint": 2,
    }
    assert (store.only_run().info.status, journal.folders()) == ("FINISHED", [])


def test_lightning_cli_configures_it(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    options = {
        "devices": "simulated",
        "idle_w": 60,
        "trackers": [],
        "samples": 8,
        "state": False,
        "scope": "From YAML.",
    }
    callbacks = [{"class_path": "energy_tracking.EnergyCallback", "init_args": options}]
    cli = LightningCLI(Model, args={"fit": {"trainer": QUIET | {"max_epochs": 1, "callbacks": callbacks}}})
    record = cli.trainer.callbacks[0].record
    assert (record["tasks"]["train"]["samples"], record["scope"]) == (160, "From YAML.")


def test_autolog_and_the_callback_share_one_run(store):
    mlflow.pytorch.autolog(log_models=False, checkpoint=False)
    with contextlib.ExitStack() as after:
        after.callback(mlflow.pytorch.autolog, disable=True)
        fit(EnergyCallback(**NO_WAIT), epochs=1)
    run = store.only_run()
    assert (run.data.metrics["energy_train/invocations"], run.data.params["epochs"]) == (20, "1")
