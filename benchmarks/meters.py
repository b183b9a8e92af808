"""The meters that are compared. Each gives windows to put around work, and at the end what they held."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from energy_tracking import flush, track_energy

Work = Callable[[], object]


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """A folder for whatever a meter writes, and silence."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = folder
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield


class Joules(NamedTuple):
    """Over all the windows. None is a figure that a meter does not give."""

    with_idle: float | None
    above_idle: float | None = None


class Untracked:
    def around(self, work: Work) -> Work:
        return work

    def joules(self) -> Joules:
        return Joules(None)


class Ours(Untracked):
    """With its defaults, logging to a SQLite store where MLflow is installed."""

    def __init__(self) -> None:
        self._trackers, self._run = None if find_spec("mlflow") else [], contextlib.ExitStack()
        if self._trackers is None:
            import mlflow

            mlflow.set_tracking_uri("sqlite:///mlflow.db")
            self._run.enter_context(mlflow.start_run())
        track_energy(name="opening", trackers=self._trackers)(lambda: None)()  # which waits for the idle

    def around(self, work: Work) -> Work:
        return track_energy(name="window", trackers=self._trackers)(work)

    def joules(self) -> Joules:
        with self._run:
            window = flush()["tasks"]["window"]
        return Joules(window["energy_j"], window["idle_adjusted_mj_per_task"] * window["invocations"] / 1000)


class _Windowed(Untracked):
    _total_j = 0.0

    def begin(self) -> None:
        raise NotImplementedError

    def end(self) -> float:
        raise NotImplementedError

    def around(self, work: Work) -> Work:
        def windowed() -> None:
            self.begin()
            work()
            self._total_j += self.end()

        return windowed

    def joules(self) -> Joules:
        return Joules(self._total_j)


class PlainReads(_Windowed):
    """Synchronise, read the counter at both ends, and subtract paired idle."""

    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        self._nvml, self._handle = pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._seconds, self._idle_before_w = 0.0, self._idle_w()

    def begin(self) -> None:
        self._start = self._reading()

    def end(self) -> float:
        (start_s, start_j), (end_s, end_j) = self._start, self._reading()
        self._seconds += end_s - start_s
        return end_j - start_j

    def joules(self) -> Joules:
        return Joules(self._total_j, self._total_j - self._seconds * (self._idle_before_w + self._idle_w()) / 2)

    def _reading(self) -> tuple[float, float]:
        torch.cuda.synchronize()
        before_s, energy_mj = time.perf_counter(), self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
        return (before_s + time.perf_counter()) / 2, energy_mj / 1000

    def _idle_w(self) -> float:
        (start_s, start_j), (end_s, end_j) = (time.sleep(3) or self._reading() for _ in range(2))
        return (end_j - start_j) / (end_s - start_s)


class Zeus(_Windowed):
    def __init__(self) -> None:
        from zeus.monitor import ZeusMonitor

        self._monitor: Any = ZeusMonitor(gpu_indices=[0], cpu_indices=[])

    def begin(self) -> None:
        self._monitor.begin_window("window")

    def end(self) -> float:
        return float(self._monitor.end_window("window").total_energy)


class CodeCarbon(_Windowed):
    """Its offline tracker, as the usual one asks the network where it is. It does not wait for the GPU, so we do."""

    def __init__(self) -> None:
        if not shutil.which("nvidia-smi"):  # without which it does not try NVML
            os.symlink(shutil.which("true") or "true", "nvidia-smi")
            os.environ["PATH"] += os.pathsep + os.getcwd()
        from codecarbon import OfflineEmissionsTracker

        self._tracker: Any = OfflineEmissionsTracker(
            country_iso_code="FRA", gpu_ids=[0], save_to_file=False, log_level="critical"
        )
        self.begin()  # its first task looks the machine over
        self.end()

    def begin(self) -> None:
        self._tracker.start_task()

    def end(self) -> float:
        torch.cuda.synchronize()
        return float(self._tracker.stop_task().gpu_energy) * 3.6e6


METERS: dict[str, type[Untracked]] = {
    "energy-tracking": Ours,
    "Zeus": Zeus,
    "CodeCarbon": CodeCarbon,
    "plain reads": PlainReads,
}
