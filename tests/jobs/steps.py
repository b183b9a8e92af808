"""Tracked steps on the simulated board, until a file named "stop" is there."""

import os
import time

from energy_tracking import flush, session, track_energy
from energy_tracking.export import queue
from energy_tracking.export.base import Exporter
from energy_tracking.export.keys import SERIES, is_reading
from energy_tracking.processing import pipeline
from jobs import note

queue.PATIENCE_S = float(os.environ.get("PATIENCE_S", queue.PATIENCE_S))
pipeline.REFRESH_S = 2
tracked = track_energy(name="step", devices="simulated", idle_w=60, run_id=os.environ.get("RUN_ID"))


class Witness(Exporter):
    """Notes every point as it is made."""

    quiet = True

    def export(self, batch):
        for metric in batch.metrics:
            if SERIES.fullmatch(metric.key) or is_reading(metric.key):
                note("points", metric)


def steps():
    while not os.path.exists("stop"):
        with tracked:
            time.sleep(0.05)
        if (run := session.current().router.function_runs.get("mlflow")) and len(run.destination.exporters) == 1:
            run.destination.add(Witness())
        note("steps", time.perf_counter())


steps()
note("record", flush())
