import threading

from energy_tracking.trackers import writer
from energy_tracking.trackers.base import Batch, Metric, TrackerError
from support import energy_warnings


class Tracker:
    """Takes batches once it is let go, after failing as told."""

    def __init__(self, *failures):
        self.batches, self.failures = [], list(failures)
        self.called, self.let_go = threading.Event(), threading.Event()

    def send(self, batch):
        self.called.set()
        self.let_go.wait()
        if self.failures:
            raise self.failures.pop()
        self.batches.append([metric.step for metric in batch.metrics])


def point(step):
    return Batch([Metric("key", 1.0, step, 0)])


def test_a_hung_tracker_blocks_nobody_and_later_gets_the_newest_points_in_one_batch(monkeypatch, recwarn):
    monkeypatch.setattr(writer, "MAX_METRICS", 3)
    sender, tracker = writer.Writer(), Tracker()
    sender.submit(tracker, point(0))
    tracker.called.wait()
    for step in range(1, 6):
        sender.submit(tracker, point(step))
    assert not sender.drain(tracker, 0.01)
    tracker.let_go.set()
    assert sender.drain(tracker, 30)
    assert tracker.batches == [[0], [3, 4, 5]]
    assert len(energy_warnings(recwarn)) == 2  # points were dropped, and the wait ran out


def test_an_outage_is_retried_and_a_refusal_is_not(monkeypatch, recwarn):
    monkeypatch.setattr(writer, "RETRY_S", 0.01)
    flaky = Tracker(TrackerError("down", passing=True), TrackerError("down", passing=True))
    refusing, sender = Tracker(TrackerError("no such run", passing=False)), writer.Writer()
    for tracker in (flaky, refusing):
        tracker.let_go.set()
        sender.submit(tracker, point(0))
    assert (sender.drain(flaky, 30), sender.drain(refusing, 30)) == (True, False)
    assert (flaky.batches, refusing.batches) == ([[0]], [])
    assert sorted(energy_warnings(recwarn)) == ["down", "no such run"]
