import threading
import time

import pytest

from energy_tracking.export import journal, queue
from energy_tracking.export.base import Address, Batch, Exporter, ExportError, Metric
from energy_tracking.export.destination import Destination
from support import energy_warnings


class Tracker(Exporter):
    """Takes batches unless it hangs, after failing as told."""

    def __init__(self, *failures, uri="", hangs=False):
        self.uri, self.batches, self.failures = uri, [], list(failures)
        self.called, self.let_go = threading.Event(), threading.Event()
        if not hangs:
            self.let_go.set()

    def __str__(self):
        return "Tracker"

    def address(self):
        return Address("sqlite:///nowhere.db", "1")

    def export(self, batch):
        self.called.set()
        self.let_go.wait()
        if self.failures:
            cause = self.failures.pop()
            raise ExportError(self, cause, retryable=cause == "down")
        self.batches.append([metric.step for metric in batch.metrics])


@pytest.fixture
def to():
    """Makes the destination of a run in these trackers."""

    def destination(*trackers):
        made = Destination(shared)
        for tracker in trackers:
            made.add(tracker)
        return made

    shared = queue.ExportQueue()
    yield destination
    shared.shutdown()


def point(step):
    return Batch([Metric("key", 1.0, step, 0)])


def within(seconds):
    return time.perf_counter() + seconds


def test_points_are_gathered_until_something_cannot_wait(to):
    run = to(tracker := Tracker())
    tracker.gather_s = 3600
    for step in range(3):
        run.submit(point(step))
        assert not tracker.called.wait(0.05)
    run.submit(Batch(tags={"energy.task": "train"}))
    assert tracker.called.wait(30)
    run.flush(within(30))
    assert tracker.batches == [[0, 1, 2]]


def test_a_hung_tracker_blocks_neither_the_job_nor_its_journal_nor_another_tracker(to, capsys):
    run = to(hung := Tracker(hangs=True), sound := Tracker(uri="another"))
    run.submit(point(0))
    assert hung.called.wait(30)
    for step in range(1, 6):
        run.submit(point(step))
    run.remove(sound)
    run.flush(within(0.01))
    assert [step for batch in sound.batches for step in batch] == list(range(6))
    (folder,) = journal.folders()
    assert f"(no answer). They are in {folder}. Run `energy-tracking sync`" in capsys.readouterr().err
    assert len(journal.Journal.found(folder).points()[0].metrics) == 6
    hung.let_go.set()
    run.remove(hung)
    assert (hung.batches, journal.folders()) == ([[0], [1, 2, 3, 4, 5]], [])


def test_two_threads_that_flush_both_wait_and_one_speaks(to, capsys):
    run = to(tracker := Tracker(hangs=True))
    run.submit(point(0))
    threads = [threading.Thread(target=run.flush, args=[within(30)]) for _ in range(2)]
    for thread in threads:
        thread.start()
        thread.join(0.05)
    assert [thread.is_alive() for thread in threads] == [True, True]
    tracker.let_go.set()
    for thread in threads:
        thread.join()
    assert capsys.readouterr().err == "Logged to Tracker\n"


@pytest.mark.parametrize("hangs", [True, False])
def test_a_dead_tracker_is_waited_for_once_and_not_for_each_run_of_a_sweep(to, monkeypatch, recwarn, hangs):
    monkeypatch.setattr(queue, "PATIENCE_S", 0.3), monkeypatch.setattr(queue, "LAST_CHANCE_S", 0.01)
    trackers, start_s = [Tracker(*["down"] * 99, hangs=hangs) for _ in range(30)], time.perf_counter()
    for run in map(to, trackers):
        run.submit(point(0))
        run.flush(within(3600))
    assert 0.3 <= time.perf_counter() - start_s < 0.3 * len(trackers)
    assert len(energy_warnings(recwarn)) == (0 if hangs else 1)
    trackers[0].failures.clear(), trackers[0].let_go.set()


def test_an_outage_is_waited_out_and_a_refusal_is_not_but_is_kept(to, monkeypatch, recwarn, capsys):
    monkeypatch.setattr(queue, "RETRY_S", 0.01)
    run = to(flaky := Tracker("down", "down"), Tracker(*["no such run"] * 9))
    run.submit(point(0))
    run.flush(within(3600))
    assert (flaky.batches, len(journal.folders())) == ([[0]], 1)
    assert "(no such run). They are" in capsys.readouterr().err
    assert sorted(warning.split(". ")[0] for warning in energy_warnings(recwarn)) == [
        "Could not log to Tracker (down)",
        "Could not log to Tracker (no such run)",
    ]
