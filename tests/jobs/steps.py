"""Tracked steps on the simulated board, until a file named "stop" is there. Its argument is how it then ends."""

import ctypes
import os
import signal
import sys
import time

from energy_tracking import flush, session, track_energy
from energy_tracking.engine import measurement
from energy_tracking.export import queue
from energy_tracking.export.base import Exporter
from energy_tracking.export.keys import SERIES, is_reading
from jobs import note

ending = sys.argv[1]
queue.PATIENCE_S = float(os.environ.get("PATIENCE_S", queue.PATIENCE_S))
measurement.REFRESH_S = 2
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
        if (run := session.current().runs.default) and len(run.destination.exporters) == 1:
            run.destination.add(Witness())
        note("steps", time.perf_counter())


if ending == "own_handler":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
if ending == "one_call":
    with tracked:
        note("steps", time.perf_counter())
        time.sleep(600)
steps()
if ending == "error":
    raise LookupError("the job's own")
if ending == "stuck":
    note("stuck", True)
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):  # like a collective whose peer is dead, the second never returns to Python
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
note("record", flush())
