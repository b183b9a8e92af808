"""With the real nsys, which records ranges without a GPU."""

import contextlib
import csv
import json
import signal
from pathlib import Path

import psutil
import pytest

from energy_tracking import EnergyWarning, profile

SECRET = "hunter2-0c7e51"
FIT = """
    import lightning, torch
    from lightning.pytorch.loggers import MLFlowLogger
    from energy_tracking import EnergyCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def training_step(self, batch):
            return self.layer(batch).sum()
        validation_step = training_step
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        max_epochs=4, enable_checkpointing=False, enable_progress_bar=False,
        logger=MLFlowLogger("own", tracking_uri="sqlite:///mlflow.db"),
        callbacks=[EnergyCallback(devices="simulated", idle_w=60, breakdown=True)],
    )
    data = torch.utils.data.DataLoader(torch.ones(7, 4))
    trainer.fit(Model(), data, data)
    print("fit ended after", trainer.global_step)
"""
LOOP = """
    from energy_tracking import track_energy

    @track_energy(name="step", devices="simulated", idle_w=60, trackers=[])
    def step(): pass

    for _ in range(5):
        step()
    print("read", input())
"""


def files(folder):
    return [file for file in Path(folder).rglob("*") if file.is_file()]


def test_steps_of_a_lightning_fit(run, nsys, store, monkeypatch, invoke):
    monkeypatch.setenv("API_TOKEN", SECRET)
    monkeypatch.setenv("ENERGY_TRACKING_REPORT", "1")
    done = run("--tool", "nsys", "--tool-path", nsys.path, "--steps", "10:20", "--report", "fit", program=FIT)
    assert done.returncode == 0, done.stderr
    assert "fit ended after 28" in done.stdout
    assert "nsys-ui" in done.stderr

    logged = store.only_run()
    assert (logged.info.status, logged.data.metrics["energy_train/invocations"]) == ("FINISHED", 28)
    assert "profiled" in logged.data.tags["energy.quality"]
    # An epoch ends after step 13, and its validation lies inside the capture.
    artifacts = store.artifacts()
    with open(artifacts / "profile/nsys/ranges.csv") as table:
        ranges = {row["name"]: (row["count"], row["first_step"], row["last_step"]) for row in csv.DictReader(table)}
    phases = ("train.data", "train.forward", "train.backward", "train.optimizer")
    assert ranges == dict.fromkeys(("train", *phases), ("10", "10", "19"))
    assert "10 to 19" in (artifacts / "report.html").read_text()

    assert SECRET.encode() in Path("fit.nsys-rep").read_bytes()
    assert Path("fit.nsys-rep").stat().st_mode & 0o077 == 0
    assert not [file for file in [*files(artifacts), Path("mlflow.db")] if SECRET.encode() in file.read_bytes()]
    assert not list(Path().glob(".energy-profile-*"))

    # The capture itself, and not only the table, is of those steps.
    whole = json.loads(
        invoke("profile", "--import", "fit.nsys-rep", "--tool-path", nsys.path, "--json", "--no-log").stdout
    )
    (train,) = [row for row in whole["ranges"] if row["name"] == "train"]
    assert (train["count"], train["first_step"], train["last_step"]) == (10, 10, 19)

    compared = json.loads(invoke("compare", logged.info.run_id, logged.info.run_id, "--json").stdout)
    assert compared["comparisons"][0]["verdict"] == "not_comparable"


def test_a_whole_program_keeps_its_input_and_exit_code(run, nsys, store):
    program = LOOP + "    raise SystemExit(3)"
    done = run("--tool-path", nsys.path, "--json", "--upload-report", "-t", "nvtx", program=program, stdin="yes\n")
    assert done.returncode == 3
    assert "read yes" in done.stderr
    assert [(row["name"], row["count"]) for row in json.loads(done.stdout)["ranges"]] == [("step", 5)]
    assert store.only_run().data.tags["energy.quality"] == "profiled"
    assert len(list(store.artifacts().glob("profile/nsys/nsys-*.nsys-rep"))) == 1


def test_steps_beyond_the_programs_end_are_cut_short(run, nsys):
    done = run("--tool-path", nsys.path, "--task=step", "--steps=3:9", "--json", "--no-log", program=LOOP, stdin="\n")
    assert "ran only 5 times" in done.stderr
    (row,) = json.loads(done.stdout)["ranges"]
    assert (row["count"], row["first_step"], row["last_step"]) == (2, 3, 4)


@pytest.mark.parametrize(
    ("choice", "program", "remedy"),
    [
        (["--task=step", "--steps=5:9"], LOOP, "'step' ran 5 times, counted from 0, so give --steps below 5"),
        (["--steps=1:3"], LOOP, "No task is named 'train'. Give --task one of 'step'"),
        (["--steps=1:3"], "", "The program tracked no task"),
    ],
    ids=["steps", "task", "untracked"],
)
def test_a_range_that_never_fired(run, nsys, choice, program, remedy):
    done = run("--tool-path", nsys.path, *choice, program=program, stdin="\n")
    assert done.returncode == 2
    assert f"never fired, so nsys captured nothing. {remedy}" in done.stderr


def test_an_option_that_nsys_refuses(run, nsys):
    done = run("--tool-path", nsys.path, "--no-such-option", program="")
    assert done.returncode == 1
    assert "nsys exited with 1 and captured nothing" in done.stderr


WAITING = """
    import os, signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    print("waiting", os.getpid(), flush=True)
    time.sleep(120)
"""


def wait_for_the_program(process):
    line = next((line for line in process.stdout if line.startswith("waiting")), None)
    assert line, (process.wait(), process.stderr.read())
    return int(line.split()[1])


def test_a_signal_reaches_the_program(start, nsys):
    process = start("--tool-path", nsys.path, "--no-log", program=WAITING)
    wait_for_the_program(process)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=100)
    assert process.returncode == 7


def test_nothing_is_left_when_nsys_itself_is_killed(start, nsys, profilers_left):
    process = start("--tool-path", nsys.path, "--no-log", program=WAITING)
    program = psutil.Process(wait_for_the_program(process))
    try:
        psutil.Process(process.pid).children()[0].kill()
        assert process.wait(timeout=100) == 128 + signal.SIGKILL
        assert not profilers_left()
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            program.kill()


BLOCKS = """
    from energy_tracking import profile, track_energy

    step = track_energy(name="step", devices="simulated", idle_w=60, trackers=[])(lambda: None)
    step()
    for calls in (2, 3):
        with profile("loop", report=f"100%h-{calls}") as capture:
            with profile("inner"):
                for _ in range(calls):
                    step()
        print("found", capture.report.name, {row["name"]: row["count"] for row in capture.tables["ranges"]})
"""


def test_blocks_in_a_program_launched_for_them(run, nsys):
    done = run("--tool-path", nsys.path, "--on-demand", program=BLOCKS)
    assert done.returncode == 0, done.stderr
    assert "found 100%h-2.nsys-rep {'loop': 1, 'step': 2}" in done.stdout
    assert "found 100%h-3.nsys-rep {'loop': 1, 'step': 3}" in done.stdout
    assert "cannot be nested" in done.stderr


def test_a_block_runs_with_a_warning_in_any_other_process():
    with pytest.warns(EnergyWarning, match="not started under a profiler.*--on-demand"), profile("x") as capture:
        ran = True
    assert ran
    assert (capture.report, capture.tables) == (None, None)
