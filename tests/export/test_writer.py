import threading
import time

import pytest

from energy_tracking.export import journal, writer
from energy_tracking.export.base import Address, Batch, Metric, TrackerError
from energy_tracking.export.outbox import Outbox
from support import energy_warnings


class Tracker:
    """Takes batches once it is let go, after failing as told."""

    def __init__(self, *failures):
        self.batches, self.failures = [], list(failures)
        self.called, self.let_go = threading.Event(), threading.Event()

    def address(self):
        return Address("sqlite:///nowhere.db", "1")

    def send(self, batch):
        self.called.set()
        self.let_go.wait()
        if self.failures:
            raise self.failures.pop()
        self.batches.append([metric.step for metric in batch.metrics])


@pytest.fixture
def sender():
    yield (sender := writer.Writer())
    sender.stop()


def point(step):
    return Batch([Metric("key", 1.0, step, 0)])


def within(seconds):
    return time.perf_counter() + seconds


def test_points_are_gathered_until_something_cannot_wait(sender, monkeypatch):
    monkeypatch.setattr(writer, "GATHER_S", 3600)
    outbox = Outbox(tracker := Tracker())
    tracker.let_go.set()
    for step in range(3):
        sender.submit(outbox, point(step))
        assert not tracker.called.wait(0.05)
    sender.submit(outbox, Batch(tags={"energy.task": "train"}))
    assert tracker.called.wait(30)
    assert sender.drain(outbox, within(30))
    assert tracker.batches == [[0, 1, 2]]


def test_a_hung_tracker_blocks_neither_the_job_nor_its_journal(sender, capsys, monkeypatch):
    monkeypatch.setattr(writer, "GATHER_S", 0)
    outbox = Outbox(tracker := Tracker())
    sender.submit(outbox, point(0))
    tracker.called.wait()
    for step in range(1, 6):
        sender.submit(outbox, point(step))
    assert not sender.drain(outbox, within(0.01))
    assert f"They are in {outbox.journal.folder}. Run `energy-tracking sync`" in capsys.readouterr().err
    assert len(journal.Journal.found(outbox.journal.folder).points()[0].metrics) == 6
    tracker.let_go.set()
    assert sender.drain(outbox, within(30))
    assert (tracker.batches, journal.folders()) == ([[0], [1, 2, 3, 4, 5]], [])


def test_a_tracker_that_has_used_up_its_time_is_not_waited_for_again(sender, monkeypatch):
    monkeypatch.setattr(writer, "PATIENCE_S", 0.05), monkeypatch.setattr(writer, "LAST_CHANCE_S", 0.05)
    sender.submit(outbox := Outbox(Tracker()), point(0))
    assert not sender.drain(outbox, within(3600))
    outbox.tracker.let_go.set()


def test_an_outage_is_waited_out_and_a_refusal_is_not_but_is_kept(sender, monkeypatch, recwarn):
    monkeypatch.setattr(writer, "RETRY_S", 0.01)
    flaky = Outbox(Tracker(*[TrackerError("Down.", passing=True)] * 2))
    refusing = Outbox(Tracker(*[TrackerError("No such run.", passing=False)] * 9))
    for outbox in (flaky, refusing):
        outbox.tracker.let_go.set()
        sender.submit(outbox, point(0))
    assert (sender.drain(flaky, within(30)), sender.drain(refusing, within(3600))) == (True, False)
    assert (flaky.tracker.batches, journal.folders()) == ([[0]], [refusing.journal.folder])
    assert sorted(warning.split(".")[0] for warning in energy_warnings(recwarn)) == ["Down", "No such run"]
