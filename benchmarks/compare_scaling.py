"""How the time of a comparison grows with the number of runs in a SQLite store."""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import functools
import tempfile
import timeit
from pathlib import Path

import mlflow

from energy_tracking import compare
from energy_tracking.export.keys import Keys
from energy_tracking.record.folder import read_record

SAMPLE = Path(__file__).parents[1] / "tests/record/samples/format-1/record.json"
FEW, MANY = 20, 200
MAX_RATIO = 15


def timed_ways(count: int, folder: str) -> dict[str, float]:
    """The best of three, in seconds, in a store of that many runs."""
    uri, record = f"sqlite:///{folder}/{count}.db", read_record(SAMPLE)
    client = mlflow.MlflowClient(uri)
    experiment_id = client.create_experiment("sweep", artifact_location=f"{folder}/{count}")
    names = [f"run-{number}" for number in range(count)]
    for number, name in enumerate(names):
        run_id = client.create_run(experiment_id, run_name=name, tags=Keys().tags(record)).info.run_id
        client.log_param(run_id, "lr", number % (count // 4))
        client.log_dict(run_id, dict(record), "energy/record.json")
    in_store = functools.partial(compare, tracking_uri=uri)
    ways = {
        "by name": lambda: str(in_store(*names)),
        "by experiment": lambda: str(in_store(experiment="sweep")),
        "in groups of 4": lambda: str(in_store(experiment="sweep", group_by="lr")),
    }
    return {way: min(timeit.repeat(call, number=1, repeat=3)) for way, call in ways.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        few, many = timed_ways(FEW, folder), timed_ways(MANY, folder)
    for way in few:
        print(f"{way}: {few[way]:.2f} s for {FEW} runs, {many[way]:.2f} s for {MANY}: {many[way] / few[way]:.1f} times")
    raise SystemExit(any(many[way] > MAX_RATIO * few[way] for way in few))
