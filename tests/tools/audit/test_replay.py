import json
from pathlib import Path

import mlflow
import pytest
from click.testing import CliRunner
from pytest import approx

from energy_tracking import flush, measure, track_energy
from energy_tracking.cli import main
from support import ADJUSTED, QUICK, ROOT


def audit(source):
    done = CliRunner().invoke(main, ["audit", str(source), "--json"], catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout) if done.stdout else done.stderr


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def scale(holder, key, factor):
    holder[key] *= factor


def tracked_run(board):
    with mlflow.start_run(run_name="tracked"):
        for _ in range(20):
            track_energy(name="heavy", **QUICK)(board.launch)(250, 0.07)
            track_energy(name="light", **QUICK)(board.launch)(60, 0.04)
        return flush()


@pytest.mark.parametrize("settings", [{}, {"counter_error": 3}], ids=["counter", "power_samples"])
def test_a_run_is_recomputed_from_its_trace(board, cuda, store, settings):
    board.set(**settings)
    record = tracked_run(board)
    code, findings = audit("tracked")
    assert (code, findings["recomputed_from"]) == (0, "segments, 1 of 1 with a whole trace"), findings
    expected = {task: approx(figures[ADJUSTED], rel=0.01) for task, figures in record["tasks"].items()}
    assert {row["task"]: row[ADJUSTED] for row in findings["trials"]} == expected


def test_a_figure_changed_at_any_level_is_caught(board, cuda, store):
    Path("alone.json").write_text(json.dumps(tracked_run(board)))
    assert audit("alone.json")[0] == 0
    edit(Path("alone.json"), lambda record: scale(record["tasks"]["heavy"], ADJUSTED, 0.8))
    assert audit("alone.json")[0] == 1

    folder = store.artifacts()
    (segment,) = (folder / "segments").iterdir()
    edit(segment, lambda stored: scale(stored["tasks"]["heavy"], "energy_j", 0.8))
    code, findings = audit(folder / "record.json")
    places = {each["place"] for each in findings["differences"]}
    assert (code, {f"heavy's {ADJUSTED}", f"by the trace, heavy's {ADJUSTED}"} <= places) == (1, True)

    segment.unlink()
    code, message = audit(folder)
    assert (code, segment.name in message) == (2, True)


def test_the_trials_of_a_logged_measurement_are_listed_and_its_flags_count(board, cuda, store):
    board.add_process(1, None, sm_percent=40), board.add_process(2, None, sm_percent=40)
    result = measure(lambda: board.launch(180, 0.02), 2, 0.6, trackers=["mlflow"], **QUICK)
    code, findings = audit(store.only_run().info.run_id)
    assert (code, findings["spoiled_by"], findings["differences"]) == (1, ["gpu_shared"], [])
    assert [row[ADJUSTED] for row in findings["trials"]] == approx(result["summary"][ADJUSTED]["values"], rel=0.01)


def test_runs_stored_by_every_release_agree_with_their_traces():
    records = sorted((ROOT / "tests").glob("**/record.json"))
    assert records
    assert [audit(record)[1]["differences"] for record in records] == [[]] * len(records)
