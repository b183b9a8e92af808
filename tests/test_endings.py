"""However a job ends, its exit code is its own, its figures so far are logged, and its run's status is true."""

import asyncio
import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest
from click.testing import CliRunner
from pytest import approx

import rig
from energy_tracking import console, flush, track_energy
from energy_tracking.cli import main
from energy_tracking.export import journal
from energy_tracking.runs import session
from energy_tracking.runtime import process
from jobs import Job, use_virtual_clock

TERMINATED = -signal.SIGTERM
INTERRUPTED = "idle_unpaired,interrupted"


def steps(count=40, **options):
    if session.existing() is None:
        use_virtual_clock()
    for _ in range(count):
        with track_energy(name="step", devices="simulated", **options):
            rig.sleep(0.05)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def raises():
    raise LookupError("the job's own")


def exits_with_3():
    sys.exit(3)


def flushes_and_raises():
    flush()
    raises()


def is_stuck():
    threading.Timer(0.2, terminate).start()
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):  # like a collective whose peer is dead, the second never returns to Python
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def has_a_handler():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    terminate()


def is_terminated_in_the_closing_idle():
    def say(line):
        if "after the work" in line:
            terminate()

    console.say = say
    flush()


def has_had_a_handler():
    signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))  # as a Trainer has, after its fit
    is_terminated_in_the_closing_idle()


def after_steps(ending):
    steps()
    ending()


@pytest.mark.parametrize(
    ("ending", "code", "status", "quality"),
    [
        (raises, 1, "FAILED", INTERRUPTED),
        (exits_with_3, 3, "FAILED", INTERRUPTED),
        (flushes_and_raises, 1, "FAILED", "ok"),
        (terminate, TERMINATED, "FAILED", INTERRUPTED),
        (is_stuck, TERMINATED, "FAILED", INTERRUPTED),
        (has_a_handler, 0, "FINISHED", "ok"),
        (has_had_a_handler, TERMINATED, "FAILED", INTERRUPTED),
    ],
)
def test_the_figures_so_far_are_logged(store, ending, code, status, quality):
    output = Job(after_steps, ending).ends_with(code)
    run = store.only_run()
    assert (run.info.status, run.data.tags["energy.quality"], journal.folders()) == (status, quality, [])
    assert run.data.metrics["energy_step/invocations"] == 40
    assert run.data.metrics["energy/task_mj"] == approx(150 * 50, rel=0.05)
    assert ("LookupError: the job's own" in output) == (code == 1)


SCRIPT = """
import signal, sys, time
from energy_tracking import track_energy

try:
    with track_energy(name="step", devices="simulated", idle_w=60):
        {inside}
except MemoryError:
    raise SystemExit(1)
{after}
"""


def test_a_main_script_too_fails_by_ctrl_c_or_by_an_exit_after_its_last_call_raised(store):
    """Only a new interpreter ends as a script does."""
    interrupted = Job("-c", SCRIPT.format(inside="pass", after="signal.raise_signal(signal.SIGINT)"))
    caught = Job("-c", SCRIPT.format(inside="raise MemoryError", after=""))
    assert "Simulated energy" in interrupted.ends_with(-signal.SIGINT)
    caught.ends_with(1)
    found = sorted((run.info.status, "interrupted" in run.data.tags["energy.quality"]) for run in store.runs())
    assert found == [("FAILED", True), ("FAILED", True)]


@pytest.mark.parametrize(
    ("errors", "status"), [([MemoryError], "FAILED"), ([MemoryError, None], "FINISHED"), ([SystemExit(0)], "FINISHED")]
)
def test_only_the_last_call_decides_and_only_by_a_failure(store, errors, status):
    for error in errors:
        with contextlib.suppress(MemoryError, SystemExit), track_energy(devices="simulated", idle_w=60):
            if error:
                raise error
    flush()
    assert store.only_run().info.status == status


def chains(number, frame, earlier):
    if callable(earlier):
        return earlier(number, frame)
    signal.signal(number, earlier)
    os.kill(os.getpid(), number)


def chains_to_the_default():
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: chains(number, frame, earlier))
    terminate()


def ends_gracefully_and_chains_to_any_function():
    def handle(number, frame):
        if callable(earlier):
            earlier(number, frame)
        sys.exit(7)

    earlier = signal.signal(signal.SIGTERM, handle)
    terminate()


def serves_with_asyncio():
    async def serve():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stopped := asyncio.Event()).set)
        steps(1, trackers=[], samples=1, strict=True)  # a new kind of call, so that the session looks at the handler
        os.kill(os.getpid(), signal.SIGTERM)
        await stopped.wait()

    asyncio.run(serve())
    sys.exit(7)


def outlives_a_child_that_it_terminates_at_once():
    for _ in range(5):
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))).start()
        child.terminate(), child.join()
        assert child.exitcode == TERMINATED
    sys.exit(7)


def cannot_log():
    process.SIGTERM_GRACE_S = 0.2
    with session.current()._lock:
        terminate()


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (chains_to_the_default, TERMINATED),
        (ends_gracefully_and_chains_to_any_function, 7),
        (serves_with_asyncio, 7),
        (outlives_a_child_that_it_terminates_at_once, 7),
        (cannot_log, TERMINATED),
    ],
)
def test_sigterm_ends_the_job_as_it_would_without_us(ending, code):
    Job(lambda: (steps(trackers=[]), ending())).ends_with(code)


def test_a_pools_worker_that_is_dismissed_has_not_failed(store):
    def job():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(steps, [20, 20])

    Job(job).ends_with(0)
    run = store.only_run()
    assert (run.info.status, run.data.tags["energy.quality"]) == ("FINISHED", "ok")
    assert run.data.metrics["energy_step/invocations"] == 40


def die_once_journalled():
    """The journal's thread is on the real clock."""
    for ledger in session.current().ledgers.all:
        ledger.run.destination.flush(time.perf_counter() + 60)
    os.kill(os.getpid(), signal.SIGKILL)


def sync():
    result = CliRunner().invoke(main, ["sync"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_after_sigkill_sync_recovers_all_but_the_last_seconds_even_from_half_written_files(store):
    Job(lambda: (steps(1000, idle_w=60), die_once_journalled())).ends_with(-signal.SIGKILL)
    (folder,) = journal.folders()
    last = max(folder.glob("*-fallback"))
    last.write_bytes(last.read_bytes()[:500])
    (folder / "9999999999-80-points").write_text('{"metrics": [["energy_st')

    assert "killed, and the run is flagged so. What was half written is left out." in sync()
    run, record = store.only_run(), store.record()
    assert (run.info.status, run.data.tags["energy.quality"], journal.folders()) == ("KILLED", "killed", [])
    assert record["tasks"]["step"]["invocations"] >= (50 - 30) / 0.05
    assert 210 * (50 - 20) < record["total_j"] < 210 * 50


def test_one_long_call_that_is_killed_before_it_has_a_run_still_gets_one(store):
    def job():
        use_virtual_clock()
        with track_energy(devices="simulated", idle_w=60):
            rig.sleep(100)
            die_once_journalled()

    Job(job).ends_with(-signal.SIGKILL)
    assert store.runs() == []
    sync()
    assert store.only_run().data.tags["energy.quality"] == "killed"
    assert 210 * 90 < store.only_run().data.metrics["energy/total_j"] < 210 * 100


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("sys.exit('the loss is NaN')", 1, "FAILED"),
        ("with open(sys.executable): exit(2)", 2, "FAILED"),
        ("try: sys.exit(1)\nexcept SystemExit as error: assert error.code == 1\nsys.exit(0)", 0, "FINISHED"),
        ("raise SystemExit(3)", 3, "FAILED"),
        ("import asyncio\nasync def main(): sys.exit(4)\nasyncio.run(main())", 4, "FAILED"),
    ],
)
def test_a_main_scripts_exit_code_decides_its_runs_status(store, ending, code, status):
    Job("-c", SCRIPT.format(inside="pass", after=ending)).ends_with(code)
    assert store.only_run().info.status == status
