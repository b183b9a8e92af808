import contextlib
import json
import re
import shutil

import mlflow
import pytest
import yaml
from click.testing import CliRunner
from pytest import approx

from energy_tracking import flush, load_runs, track_energy
from energy_tracking.cli import main
from records import record_of


def total(*options, experiment="sweep"):
    return CliRunner().invoke(main, ["total", "--experiment", experiment, *options], catch_exceptions=False)


@pytest.fixture
def sweep(board, store):
    """A tracked parent around two trials, of which one fails, and a run with no figure. Returns the true joules."""
    mlflow.set_experiment("sweep")
    bursts = []
    with mlflow.start_run(run_name="parent"), track_energy(name="search", idle_w=67.3):
        for trial in range(2):
            with contextlib.suppress(ZeroDivisionError), mlflow.start_run(run_name=f"trial-{trial}", nested=True):
                mlflow.log_param("lr", trial)
                with track_energy(name="epoch", idle_w=67.3):
                    step = track_energy(name="eval/loss (fp16)", samples=8, idle_w=67.3)(board.run)
                    bursts += [step(200, 1) for _ in range(30)]
                1 / trial
    flush()
    with mlflow.start_run(run_name="untracked"):
        pass
    return board.joules(bursts[0][0], bursts[-1][1]).total


def test_a_row_for_each_run_and_task(sweep):
    rows = load_runs(experiment="sweep").set_index(["run_name", "task"])
    step = rows.loc["trial-1", "eval/loss (fp16)"]
    assert (len(rows), step["parent"], step["params.lr"], step["samples"]) == (5, "epoch", "1", 240)
    assert (step["energy_j"], rows.loc["trial-0", "epoch"]["status"]) == (approx(30 * 268.6, rel=0.01), "FAILED")


def test_failed_and_nested_runs_count_and_each_joule_once(sweep, store):
    assert sum(run.data.metrics.get("energy/total_j", 0) for run in store.runs()) > 1.9 * sweep
    figures = json.loads(total("--json", "--pue", "1.5", "--grams-co2-per-kwh", "400", "--price-per-kwh", "2").stdout)
    energy_kwh = 1.5 * sweep / 3.6e6
    assert [figures[key] for key in ("energy_kwh", "co2_g", "cost", "gpu_hours")] == approx(
        [energy_kwh, 400 * energy_kwh, 2 * energy_kwh, 61 / 3600], rel=0.02
    )
    assert (figures["runs"], figures["runs_without_figures"]) == (3, ["untracked"])
    assert "Not counted, as they have no energy figure: untracked." in total().stdout


def test_the_total_shows_its_margin(sweep):
    shown = re.search(r"energy, J +\| +(\S+) \+- (\S+)", total().stdout)
    total_j, margin_j = (float(each.replace(",", "")) for each in shown.groups())
    assert total_j == approx(sweep, rel=0.01)
    assert 0 < margin_j < 0.05 * sweep


def test_the_model_card_has_the_block_that_the_hub_reads(sweep):
    paragraph, block = total("--model-card", "--grams-co2-per-kwh", "0.01").stdout.split("\n\n")
    assert "3 runs" in paragraph
    emissions = yaml.safe_load(block)["co2_eq_emissions"]
    assert emissions["emissions"] == approx(0.01 * sweep / 3.6e6, rel=0.02)
    assert emissions["hardware_used"] == "1 x NVIDIA A100-SXM4-80GB"


def test_a_servers_artifacts_are_fetched(board, server):
    mlflow.set_tracking_uri(server.uri)
    with mlflow.start_run(), track_energy(name="step", idle_w=67.3):
        board.run(200, 9)
    flush()
    figures = json.loads(total("--json", "--tracking-uri", server.uri, experiment="Default").stdout)
    assert (figures["gpu_hours"], len(load_runs("Default"))) == (approx(9 / 3600, rel=0.01), 1)


def test_simulated_runs_stay_out_and_one_without_artifacts_counts_as_logged(store):
    for name, source in (("made-up", "simulated"), ("bare", "counter")):
        run = store.client.create_run("0", run_name=name, tags={"energy.source": source})
        store.client.log_metric(run.info.run_id, "energy/total_j", record_of()["total_j"])
        shutil.rmtree(run.info.artifact_uri, ignore_errors=True)
    figures = json.loads(total("--json", experiment="Default").stdout)
    assert (figures["total_j"], figures["gpu_hours"], figures["simulated"]) == (160, None, False)
    assert (figures["runs_simulated"], figures["runs_without_segments"]) == (["made-up"], ["bare"])


@pytest.mark.parametrize("name", ["", "typo", "empty"])
def test_an_empty_or_unknown_experiment_is_refused_with_those_that_exist(store, name):
    store.client.create_experiment("empty")
    done = total(experiment=name)
    assert (done.exit_code, "'empty', 'Default'" in done.stderr) == (2, True)
    with pytest.raises(ValueError, match="Default"):
        load_runs(name)
