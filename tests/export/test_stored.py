import json
from pathlib import Path

import mlflow
import pytest

from energy_tracking import flush, track_energy
from energy_tracking.errors import InputError
from energy_tracking.export.stored import open_run
from support import NO_WAIT

ODD_NAME = """it's 100% "odd" é"""


def tracked_run(name):
    with mlflow.start_run(run_name=name) as run:
        mlflow.log_param("lr", 0.1)
        with track_energy(name="step", **NO_WAIT):
            pass
        return run.info.run_id, flush()


def test_a_run_opens_by_id_name_file_or_folder(store):
    run_id, record = tracked_run(ODD_NAME)
    store.client.create_run("0", run_name=ODD_NAME.replace("'", "x"), tags={"energy.source": "counter"})
    Path(ODD_NAME).mkdir()  # as for its checkpoints
    for source in (run_id, ODD_NAME):
        run = open_run(source, store.uri)
        assert (run.name, run.run_id, run.params, run.record) == (ODD_NAME, run_id, {"lr": "0.1"}, record)
    folder = run.folder()
    for source in (folder, folder.parent, str(folder / "record.json")):
        assert (open_run(source).record, open_run(source).folder()) == (record, folder)
    Path("alone.json").write_text(json.dumps(record), encoding="utf-16")
    assert (open_run("alone.json").record, open_run("alone.json").folder()) == (record, None)


def test_a_run_that_cannot_be_told_is_refused_with_the_cause(store):
    twins = [store.client.create_run("0", run_name="twin", tags={"energy.source": "counter"}) for _ in range(2)]
    store.client.create_run("0", run_name="untracked")
    causes = {
        "twin": f"2 runs are named 'twin'.*{twins[0].info.run_id}",
        "untracked": "has no energy record",
        twins[0].info.run_id: "Could not fetch energy/record.json",
        "f" * 32: "no run's id or name",
        "' OR 1=1 --": "no run's id or name",
        "gone.json": "gone.json cannot be read",
    }
    for source, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            open_run(source, store.uri)


def test_looking_for_a_run_creates_no_store():
    with pytest.raises(InputError, match="no MLflow store"):
        open_run("anything", "sqlite:///mlflow.db")
    assert not Path("mlflow.db").exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda record: record.pop("tasks"), "is not a record"),
        (lambda record: record.update(format_version=99), "format version 99"),
        (lambda record: record["tasks"]["step"].update(margin_mj_per_task="3"), "tasks.step.margin_mj_per_task"),
        (lambda record: record.update(total_j=float("nan")), "total_j"),
    ],
)
def test_a_spoiled_record_is_refused_with_the_place(spoil, cause):
    with track_energy(name="step", trackers=[], **NO_WAIT):
        pass
    record = flush()
    spoil(record)
    Path("record.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=cause):
        open_run("record.json")
