"""However a job ends, its figures so far are logged and its exit code is its own."""

import signal
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from pytest import approx

from energy_tracking.cli import main
from energy_tracking.export import journal
from jobs import HERE, Job, notes, wait_until


@pytest.fixture
def start():
    started = []

    def start(ending, steps=20):
        started.append(job := Job(HERE / "steps.py", ending))
        wait_until(lambda: len(notes("steps")) >= steps or job.process.poll() is not None)
        return job

    yield start
    for job in started:
        job.kill()


def sync():
    result = CliRunner().invoke(main, ["sync"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize(
    ("ending", "sent", "code", "status"),
    [
        ("error", None, 1, "FAILED"),
        ("flush", signal.SIGINT, -signal.SIGINT, "FAILED"),
        ("flush", signal.SIGTERM, -signal.SIGTERM, "FAILED"),
        ("stuck", signal.SIGTERM, -signal.SIGTERM, "FAILED"),
        ("own_handler", signal.SIGTERM, 7, "FINISHED"),
    ],
)
def test_the_figures_so_far_are_logged(store, start, ending, sent, code, status):
    job = start(ending)
    if ending in ("error", "stuck"):
        Path("stop").touch()
        wait_until(lambda: ending == "error" or notes("stuck"))
    if sent:
        job.process.send_signal(sent)
    output = job.ends_with(code)
    run, step = store.only_run(), store.record()["tasks"]["step"]
    assert (run.info.status, run.data.tags["energy.quality"]) == (status, "interrupted" if status == "FAILED" else "ok")
    assert len(notes("steps")) <= step["invocations"] <= len(notes("steps")) + 1  # the call that was cut short
    assert run.data.metrics["energy/task_mj"] == approx(150 * step["wall_ms_per_task"], rel=0.1)
    assert ("LookupError: the job's own" in output, journal.folders()) == (ending == "error", [])


def test_after_sigkill_sync_recovers_all_but_the_last_seconds_even_from_half_written_files(store, start):
    job = start("flush")
    wait_until(lambda: store.runs() and store.only_run().data.metrics.get("energy_step/invocations"))
    time.sleep(3)
    job.kill()
    killed_s = time.perf_counter()
    (folder,) = journal.folders()
    last = max(folder.glob("*-fallback"))
    last.write_bytes(last.read_bytes()[:500])
    (folder / "9999999999-80-points").write_text('{"metrics": [["energy_st')

    assert "killed, and the run is flagged so. What was half written is left out." in sync()
    run, record, ends_s = store.only_run(), store.record(), notes("steps")
    assert (run.info.status, run.data.tags["energy.quality"], journal.folders()) == ("KILLED", "killed", [])
    assert killed_s - 30 < ends_s[record["tasks"]["step"]["invocations"] - 1]
    assert 150 * (killed_s - 10 - ends_s[0]) < record["total_j"] < 210 * (killed_s + 1 - ends_s[0])


def test_one_long_call_that_is_killed_before_it_has_a_run_still_gets_one(store, start):
    job = start("one_call", steps=1)
    wait_until(lambda: list(journal.home().glob("*/*-fallback")))
    time.sleep(0.5)
    job.kill()
    lasted_s = time.perf_counter() - notes("steps")[0]
    assert store.runs() == []
    sync()
    assert store.only_run().data.tags["energy.quality"] == "killed"
    assert 210 * 1.5 < store.only_run().data.metrics["energy/total_j"] < 210 * (lasted_s + 0.2)  # it reports at 2 s
