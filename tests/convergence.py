"""MLflow runs whose metrics and joules follow a chosen course, and such runs made from real trainings."""

import csv
import uuid
from collections import defaultdict
from dataclasses import replace

from mlflow.entities import Metric

from energy_tracking.analysis.data import CounterValue
from energy_tracking.export.stored import StoredRun
from energy_tracking.export.user_metrics import History
from energy_tracking.record.cumulative import cumulative
from energy_tracking.record.merge import merge
from energy_tracking.record.segment import Process
from records import IDLE_W, log_record, segment_of
from support import recording

START_S = 1_700_000_000  # the time of day at which the work of these runs begins
OPENED_S = 3  # the same moment on a segment's clock


def steady_segment(seconds, watts=200, after_s=0, **changes):
    """Make a segment of steady work, which begins so long after `START_S`."""
    end_s = OPENED_S + seconds
    fields = {
        "id": uuid.uuid4().hex, "pair_id": uuid.uuid4().hex, "process": Process(START_S + after_s - OPENED_S),
        "busy_until_s": end_s, "progress": [(OPENED_S, 0.0), (end_s, watts * seconds)],
    }  # fmt: skip
    segment = segment_of(10 * seconds * (watts - IDLE_W), step_s=seconds / 100, **fields | changes)
    return replace(segment, tasks={"train": replace(segment.tasks["train"], first=CounterValue(OPENED_S, 0))})


def log_segments(client, name, segments, metrics, experiment_id="0", **params):
    """Log a run. Each of its metrics is a list of the seconds since `START_S` and the values, a step apart."""
    run_id = log_record(client, merge(segments), name, experiment_id, **params)
    for segment in segments:
        client.log_dict(run_id, segment.to_json(), f"energy/segments/{segment.id}.json")
    points = [
        Metric(key, value, round(1000 * (START_S + at_s)), step)
        for key, course in metrics.items()
        for step, (at_s, value) in enumerate(course)
    ]
    client.log_batch(run_id, points)
    return run_id


def log_training(client, name, values, epoch_s=10, watts=200, key="val_acc", experiment_id="0", **params):
    """Log a run of steady epochs, each of which ends with one of the values."""
    course = [(epoch * epoch_s, value) for epoch, value in enumerate(values, start=1)]
    segment = steady_segment(epoch_s * len(values), watts)
    return log_segments(client, name, [segment], {key: course}, experiment_id, **params)


class HeldTraining(StoredRun):
    """What `log_training` would give back from that store, for a test that needs too many runs to log them."""

    def __init__(self, store, name, values, epoch_s=10):
        self.segment = steady_segment(epoch_s * len(values))
        self.points = [(1000 * (START_S + epoch_s * (step + 1)), step, value) for step, value in enumerate(values)]
        super().__init__(name, merge([self.segment]), store=store)

    def history(self, metric):
        return History.of(self.points)

    def cumulative(self):
        return cumulative([self.segment])


def real_trainings():
    """Read, for each setting of the Zeus paper and each of its seeds, the epoch at which it met each target."""
    trainings = defaultdict(lambda: defaultdict(dict))
    with recording("convergence/epochs-to-target.csv").open() as file:
        for row in csv.DictReader(file):
            setting = row["dataset"], row["optimizer"], row["batch_size"], row["learning_rate"]
            trainings[setting][row["run"]][float(row["target_metric"])] = float(row["target_epoch"])
    return trainings


def real_epochs():
    """Read the seconds and watts of an epoch of each data set, optimizer and batch size, at the highest limit."""
    with recording("convergence/v100-power.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: float(row["power_limit"]))
    return {
        (row["dataset"], row["optimizer"], row["batch_size"]): (
            float(row["time_per_epoch"]),
            float(row["average_power"]),
        )
        for row in rows
    }


def values_by_epoch(epochs_to_target, is_error):
    """Give the hardest target that had been met by each epoch, up to one epoch after the last."""
    met = {target: epoch for target, epoch in epochs_to_target.items() if epoch > 0}  # NaN stands for never
    best, untrained = (min, 100.0) if is_error else (max, 0.0)
    return [
        best((target for target in met if met[target] <= epoch), default=untrained)
        for epoch in range(1, int(max(met.values(), default=1)) + 2)
    ]
