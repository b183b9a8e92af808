import json
import sys
from pathlib import Path

import mlflow
import pytest
from click.testing import CliRunner

from energy_tracking import flush, track_energy
from energy_tracking.cli import main
from energy_tracking.export import view
from energy_tracking.export.presentation import DESCRIPTION, add_report, present
from energy_tracking.export.stored import Store
from records import log_record, record_of
from support import NO_WAIT, energy_warnings


@pytest.fixture
def with_reports(monkeypatch):
    monkeypatch.delenv("ENERGY_TRACKING_REPORT")


def track():
    with track_energy(name="step", **NO_WAIT):
        pass
    return flush()


def test_a_run_on_a_server_gets_its_report_and_prints_the_link(server, with_reports, capfd):
    mlflow.set_tracking_uri(server.uri)
    with mlflow.start_run(run_name="mine", description="My own words."):
        track()
    printed = capfd.readouterr().err
    assert f"{server.uri}/#/experiments/0/runs?workflowType=machine_learning&viewStateShareKey=gpu-energy" in printed
    assert "Downloading" not in printed
    assert "<h1>mine</h1>" in (server.artifacts() / "report.html").read_text(encoding="utf-8")
    ours, theirs = server.only_run().data.tags[DESCRIPTION].split("\n\n")
    assert (ours.startswith("**Simulated energy:**"), theirs) == (True, "My own words.")


def test_our_line_is_replaced_and_the_users_text_stays(store):
    run_id = log_record(store.client, record_of(), "run")

    def described(record):
        add_report(Store(store.uri), run_id, record, "page")
        return store.only_run().data.tags[DESCRIPTION]

    first = described(record_of(task="[a](b) \\1\nc"))
    assert first.startswith("**GPU energy:** 160.00 ± 0.10 J, idle included; 1,600.0 mJ with idle (1,000.0 ± 1.0 above")
    assert r"each call of \[a\](b) \\1 c." in first
    store.client.set_tag(run_id, DESCRIPTION, f"Before.\n{first}\nAfter.")
    before, ours, after = described(record_of(2000)).splitlines()
    assert (before, "2,000.0" in ours, after) == ("Before.", True, "After.")
    store.client.set_tag(run_id, DESCRIPTION, "x" * 7990)
    assert described(record_of()) == "x" * 7990


def test_a_view_that_nobody_changed_gains_the_first_runs_validation_metrics(store):
    for keys in (["loss"], ["energy_train/samples", "loss", "val_acc"], ["val_f1"]):
        view.add_view(store.client, "0", dict.fromkeys(keys, 1.0))
    state = json.loads(json.loads(store.client.get_experiment("0").tags[view.TAG])["state"])
    assert state["selectedColumns"] == [*view.COLUMNS, "metrics.`val_acc`"]
    assert [each["name"] for each in state["compareRunSections"]] == ["GPU energy", "Model metrics", "energy_train"]


def test_the_view_of_a_run_with_very_many_tasks_fits_a_tag(store):
    view.add_view(store.client, "0", {f"energy_{'long' * 36}{task}/samples": 1.0 for task in range(500)})
    assert len(store.client.get_experiment("0").tags[view.TAG]) < 5000


def test_the_users_views_stay_as_they_are(store):
    store.client.set_experiment_tag("0", "mlflow.sharedViewState.theirs", "{}")
    view.add_view(store.client, "0", {})
    tags = store.client.get_experiment("0").tags
    assert (tags["mlflow.sharedViewState.theirs"], json.loads(tags[view.TAG])["name"]) == ("{}", "GPU energy")
    store.client.set_experiment_tag("0", view.TAG, "changed")
    view.add_view(store.client, "0", {"val_acc": 1.0})
    assert store.client.get_experiment("0").tags[view.TAG] == "changed"


def test_a_link_holds_no_password():
    assert view.view_link("https://me:secret@host/mlflow/", "7").startswith("https://host/mlflow/#/experiments/7/")


def test_a_report_that_cannot_be_drawn_warns_and_can_be_made_later(store, with_reports, monkeypatch, recwarn):
    run_id = log_record(store.client, record_of(), "run")
    for step, energy_mj in ((49, 1600), (99, 1700)):
        store.client.log_metric(run_id, "energy_train/unadjusted_mj_by_step", energy_mj, step=step)
    monkeypatch.setattr(sys, "executable", "no-such-python")
    present(store.uri, run_id)
    (warning,) = energy_warnings(recwarn)
    assert f"energy-tracking report {run_id}" in warning
    assert view.TAG in store.client.get_experiment("0").tags
    for args in ([run_id], ["run", "--output", "here.html"]):
        assert CliRunner().invoke(main, ["report", *args], catch_exceptions=False).exit_code == 0
    page = (store.artifacts() / "report.html").read_text(encoding="utf-8")
    assert "Energy per step" in page
    assert page == Path("here.html").read_text(encoding="utf-8")
