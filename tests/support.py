"""What several test files share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import mlflow
import pytest

from energy_tracking import EnergyWarning

ROOT = Path(__file__).parents[1]
QUICK_START = (ROOT / "tests/startup/sitecustomize.py").read_text()  # for a test with a sitecustomize of its own
ADJUSTED, UNADJUSTED = "idle_adjusted_mj_per_task", "unadjusted_mj_per_task"

QUICK = {"settle_s": 0.15, "idle_s": 0.8}
OFFLINE = QUICK | {"trackers": []}
NO_WAIT = {"devices": "simulated", "idle_w": 60}


class Store:
    def __init__(self, uri):
        self.uri, self.client = uri, mlflow.MlflowClient(uri)

    def runs(self):
        experiments = [experiment.experiment_id for experiment in self.client.search_experiments()]
        return self.client.search_runs(experiments, order_by=["start_time"])

    def only_run(self):
        (run,) = self.runs()
        return run

    def history(self, key):
        points = self.client.get_metric_history(self.only_run().info.run_id, key)
        return sorted((point.step, point.value) for point in points)

    def artifacts(self, run=None):
        """That run's, or the only run's, as a local folder."""
        return Path(self.client.download_artifacts((run or self.only_run()).info.run_id, "energy", os.getcwd()))

    def record(self, run=None):
        return json.loads((self.artifacts(run) / "record.json").read_text())


def recording(path):
    """A real recording, which is read in place."""
    if not (found := ROOT.parent / "shared/data" / path).exists():
        pytest.skip(f"{path} belongs to others, and is not beside this checkout")
    return found


def skip_unless_downloadable(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(model, "config.json")
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


def true_mj(board, bursts):
    """The mean energy above idle of those (start, end) pairs."""
    return 1000 * sum(board.joules(*burst).above_idle for burst in bursts) / len(bursts)


def energy_warnings(recwarn):
    return [str(warning.message) for warning in recwarn if warning.category is EnergyWarning]


def run_python(source, **environment):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
