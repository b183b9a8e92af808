"""How long an experiment of many runs takes to read, in a SQLite store: `python benchmarks/experiments.py [RUNS]`"""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import json
import sqlite3
import sys
import tempfile
import time
import uuid
from pathlib import Path

import mlflow

from energy_tracking import load_runs
from energy_tracking.export.stored import Store
from energy_tracking.options import Tariff
from energy_tracking.tools.experiments.total import total

SAMPLE = Path(__file__).parents[1] / "tests/record/samples/format-1"


def fill(folder, count):
    """With SQL, as MLflow's client would take minutes. Each run is the sample, a day after the last."""
    record = (SAMPLE / "record.json").read_text()
    segments = [json.loads(path.read_text()) for path in SAMPLE.glob("segments/*.json")]
    with sqlite3.connect(folder / "mlflow.db") as database:
        for number in range(count):
            (energy := folder / (run := uuid.uuid4().hex) / "energy/segments").mkdir(parents=True)
            (energy.parent / "record.json").write_text(record)
            for at, segment in enumerate(segments):
                own = {"id": f"{run}-{at}", "process": {"clock_zero_unix_s": 86_400 * number}}
                (energy / f"{at}.json").write_text(json.dumps(segment | own))
            columns = "run_uuid, name, start_time, artifact_uri, experiment_id, status, lifecycle_stage, user_id"
            values = (run, f"run-{number}", number, str(folder / run))
            database.execute(f"insert into runs ({columns}) values (?, ?, ?, ?, 0, 'FINISHED', 'active', '')", values)
            database.execute("insert into tags (key, value, run_uuid) values ('energy.source', 'counter', ?)", [run])
            columns = "key, value, timestamp, step, is_nan, run_uuid"
            database.execute(f"insert into latest_metrics ({columns}) values ('energy/total_j', 1, 0, 0, 0, ?)", [run])
    return count * json.loads(record)["total_j"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        mlflow.MlflowClient(uri := f"sqlite:///{name}/mlflow.db").search_experiments()
        true_j, started_s = fill(Path(name), int(sys.argv[1]) if sys.argv[1:] else 5000), time.perf_counter()
        figures = total(Store(uri), "Default", Tariff())
        summed_s, share = time.perf_counter(), figures["total_j"] / true_j
        print(f"total: {figures['runs']:,} runs in {summed_s - started_s:.0f} s, {share:.2%} of their sum")
        rows = load_runs("Default", tracking_uri=uri)
        print(f"load_runs: {len(rows):,} rows in {time.perf_counter() - summed_s:.0f} s")
