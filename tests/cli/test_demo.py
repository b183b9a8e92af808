"""What a new user does first: the demo, `energy-tracking ui`, and the link that it prints."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import mlflow
import psutil
import pytest
import torch
from click.testing import CliRunner
from playwright.sync_api import expect

from browser import PATIENCE_MS, check_on_a_phone, chromium, new_page
from energy_tracking import compare, tune
from energy_tracking.analysis.flags import flag
from energy_tracking.cli import main
from energy_tracking.export.view import view_link
from energy_tracking.tools.comparison.page import comparison_page
from jobs import command_line
from records import record_of
from support import Store

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the demo measures it")
expect.set_options(timeout=PATIENCE_MS)

COMMAND = [sys.executable, "-c", "from energy_tracking.cli import main; main()"]
COLUMNS = ("energy/total_j", "energy/unit_mj", "energy.source", "energy.quality", "energy/samples")
COMPARE = ["compare", "wide", "narrow", "wide-big-batch"]
RUN_NAMES = ".ag-row a"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        for name in [name for name in os.environ if name.startswith(("ENERGY_", "MLFLOW_TRACKING_"))]:
            patch.delenv(name)
        place = {"cwd": folder, "env": dict(os.environ), "text": True}
        done = command_line("demo", "--epochs", 4)
    assert done.returncode == 0, done.stderr
    runs = Store(f"sqlite:///{folder}/mlflow.db").runs()
    return SimpleNamespace(output=done.stdout, progress=done.stderr, runs=runs, place=place)


@pytest.fixture(scope="module")
def ui(demo):
    with subprocess.Popen([*COMMAND, "ui"], stdout=subprocess.PIPE, **demo.place) as process:
        family = []
        try:
            experiment, _, link = process.stdout.readline().strip().partition(": ")
            assert experiment == "energy-tracking-demo"
            family = psutil.Process(process.pid).children(recursive=True)
            yield SimpleNamespace(link=link, address=link.partition("/#")[0], family=family)
        finally:
            process.terminate()
            process.wait()
            survivors = [each for each in family if _is_alive(each)]
            for each in survivors:
                each.kill()
    assert (process.returncode, survivors) == (0, [])


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def tab():
    """One for all, whose cache then holds MLflow's scripts. Its first visit opens MLflow's assistant."""
    with chromium() as browser:
        yield new_page(browser, 1280, 800)


@pytest.fixture
def page(tab, request):
    (page := tab).goto("about:blank")
    page.set_viewport_size({"width": 1280, "height": 800})
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(2000)
        page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    assert page.outside == []


def test_the_demo_logs_three_runs_and_calls_them_simulated(demo):
    runs = demo.runs
    assert [run.info.run_name for run in runs] == ["narrow", "wide", "wide-big-batch"]
    assert [run.data.metrics["energy_train/invocations"] for run in runs] == [180, 180, 24]
    assert {run.data.tags["energy.source"] for run in runs} == {"simulated"}
    assert all(run.data.metrics["energy/task_mj"] > 0 and run.data.metrics["accuracy"] > 0.5 for run in runs)
    assert "Simulated energy" in demo.output


def test_the_demo_has_a_table_for_each_run_and_ends_with_a_ranking_that_follows_the_arithmetic(demo):
    before, _, ranking = demo.output.partition("\nSimulated energy for the same work, idle included, cheapest first\n")
    assert (len(re.findall(r"^-+\|", demo.progress, re.MULTILINE)), "energy-tracking ui" in before) == (3, True)
    assert [line.split()[0] for line in ranking.splitlines()[2:5]] == ["narrow", "wide-big-batch", "wide"]
    weights = 64 * 512 + 512 * 512 + 512 * 10 + 1034
    computing_s = 2 * weights * (3 * 1437 + 360) / 1e10
    big_s, wide_s = (computing_s + 0.004 * batches for batches in (6 + 2, 45 + 12))
    found = re.search(r"wide-big-batch is lower than wide by ([\d.]+)", ranking)
    assert float(found[1]) == pytest.approx(100 * (1 - big_s / wide_s), abs=0.6)


def test_the_demo_shows_accuracy_and_ends_with_its_question(demo):
    assert "But narrow, the cheaper, is also the worse one: it ends with accuracy" in demo.output
    winners = [run.info.run_name for run in demo.runs if run.data.metrics["accuracy"] >= 0.95]
    answer = f"{winners[0]}, with" if winners else "None of them did."  # in four epochs, `wide` only just does
    assert demo.output.splitlines()[-1].startswith(f"Which model reaches 95% for the least energy? {answer}")


def test_the_server_listens_on_loopback_alone(ui):
    listening = [each for process in ui.family for each in process.net_connections() if each.status == "LISTEN"]
    assert {f"http://{each.laddr.ip}:{each.laddr.port}" for each in listening} == {ui.address}
    assert ui.address.startswith("http://127.0.0.1:")


def test_for_a_server_that_runs_already_ui_only_prints_the_link(ui):
    done = CliRunner().invoke(main, ["ui", "--tracking-uri", ui.address], catch_exceptions=False)
    assert done.stdout == f"energy-tracking-demo: {ui.link}\n"


def test_a_port_that_is_taken_is_refused(store):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = CliRunner().invoke(main, ["ui", "--port", str(taken.getsockname()[1])], catch_exceptions=False)
    assert (done.exit_code, "is taken" in done.stderr) == (2, True)


def cut_short(elements):
    """The texts that are wider than a box which they stand in."""
    expect(elements.first).to_be_visible()
    return elements.evaluate_all(
        """all => all.filter(each => {
            const text = document.createRange()
            text.selectNodeContents(each)
            const {right} = text.getBoundingClientRect()
            const boxes = [each, each.parentElement, each.closest('.ag-cell') ?? each]
            return boxes.some(box => right > box.getBoundingClientRect().right + 1)
        }).map(each => each.textContent)"""
    )


def test_a_first_visit_shows_the_runs_sorted_by_their_total_beside_the_assistant(demo, ui, page):
    page.goto(ui.link)
    expect(page.get_by_text("MLflow Assistant").first).to_be_visible()
    for key in COLUMNS[:3]:
        expect(page.locator(".ag-header-cell", has_text=key)).to_be_in_viewport(ratio=0.99)
    for row, total_j in enumerate(sorted(run.data.metrics["energy/total_j"] for run in demo.runs)):
        expect(page.locator(f'.ag-row[row-index="{row}"] [col-id*="energy/total_j"]')).to_have_text(f"{total_j:g}")
    assert cut_short(page.locator(RUN_NAMES)) == []


def test_after_the_click_that_ui_advises_the_columns_outlast_back_and_reload(demo, ui, page):
    page.set_viewport_size({"width": 1600, "height": 800})
    page.goto(ui.link)
    page.get_by_role("button", name="Override saved view").click()
    page.get_by_role("link", name="narrow").click()
    expect(page.get_by_role("link", name="Report")).to_be_attached()
    for move in (page.go_back, page.reload):
        move()
        for key in COLUMNS:
            expect(page.locator(".ag-header-cell", has_text=key)).to_be_attached()


def test_a_wide_window_has_every_column_and_whole_names(ui, page):
    page.set_viewport_size({"width": 1920, "height": 800})
    page.goto(ui.link)
    for key in (*COLUMNS, "accuracy"):
        expect(page.locator(f'.ag-row[row-index="0"] [col-id*="{key}"]')).to_be_in_viewport(ratio=0.99)
    assert cut_short(page.locator(RUN_NAMES)) == []
    expect(page.locator(".ag-header-cell", has_text="energy.tune")).to_have_count(0)


def test_the_view_lists_tunes_best_candidate_first_and_marks_it(ui, page, clock):
    mlflow.set_tracking_uri(ui.address)
    experiment_id = mlflow.set_experiment("tuning").experiment_id
    try:
        candidates = {"eager": lambda: clock.sleep(0.5), "compiled-max-autotune": lambda: clock.sleep(0.25)}
        tune(candidates, power_limits=[150], devices="simulated")
        page.set_viewport_size({"width": 1920, "height": 800})
        page.goto(view_link(ui.address, experiment_id))
        names = ["best: 150 W, compiled-max-autotune", "baseline: 300 W, eager", "300 W, compiled-max-autotune"]
        for row, name in enumerate(names, start=1):  # under the search's own run
            expect(page.locator(f'.ag-row[row-index="{row}"] a')).to_have_text(name)
            expect(page.locator(f'.ag-row[row-index="{row}"] [col-id*="tune.source"]')).to_have_text("simulated")
        assert cut_short(page.locator(RUN_NAMES)) == []
    finally:
        mlflow.delete_experiment(experiment_id)  # as the other tests know only the demo's


def test_the_view_has_bars_and_accuracy_against_energy_with_whole_titles_beside_the_assistant(demo, ui, page):
    page.set_viewport_size({"width": 1280, "height": 1800})
    page.goto(f"{ui.link}&compareRunsMode=CHART")
    expect(page.locator("[data-testid*=section-header]").first).to_contain_text("GPU energy")
    expect(page.locator(".js-plotly-plot").first.locator(".bars .point")).to_have_count(3)
    expect(page.get_by_text("MLflow Assistant").first).to_be_visible()
    titles = page.locator("h4[title]")
    expect(titles).to_contain_text(["energy/total_j", "energy/unit_mj", "accuracy", "epoch"])  # the last is MLflow's
    assert cut_short(titles) == []

    plot = page.locator(".js-plotly-plot", has_text="energy/cumulative_j").first
    expect(plot.locator(".scatterlayer .trace").first).to_be_attached()
    ends_j = plot.evaluate("plot => plot.data.filter(line => line.x?.length).map(line => line.x.at(-1))")
    assert sorted(set(ends_j)) == pytest.approx(
        sorted(run.data.metrics["energy/total_j"] for run in demo.runs), rel=0.01
    )


def test_the_compare_page_shows_the_metrics_and_tags_that_differ(demo, ui, page):
    runs = demo.runs[:2]
    ids, experiments = json.dumps([run.info.run_id for run in runs]), json.dumps([runs[0].info.experiment_id])
    page.goto(f"{ui.address}/#/compare-runs?runs={quote(ids)}&experiments={quote(experiments)}")
    expect(page.locator("tr", has_text="energy.driver")).to_have_count(1)
    for switch in page.get_by_role("switch").all():
        switch.click()
    expect(page.locator("tr", has_text="energy.driver")).to_have_count(0)
    expect(page.get_by_role("link", name="energy/task_mj")).to_have_count(1)
    for run in runs:
        expect(page.locator("tr", has_text="energy.train.state_after")).to_contain_text(
            run.data.tags["energy.train.state_after"]
        )


def test_a_runs_description_links_to_its_report(demo, ui, page):
    run = demo.runs[1].info
    page.goto(f"{ui.address}/#/experiments/{run.experiment_id}/runs/{run.run_id}?workflowType=machine_learning")
    link = page.locator("p", has_text="Simulated energy:").get_by_role("link", name="Report")
    page.goto(f"{ui.address}/{link.get_attribute('href')}")
    report = page.frame_locator("iframe.mlflow-html-iframe")
    expect(report.locator("h1")).to_have_text("wide")
    expect(report.locator("svg").first).to_contain_text("idle window")


@pytest.mark.parametrize(
    "command",
    [["report", "wide", "-o"], [*COMPARE, "--html"], [*COMPARE, "--until", "accuracy>=0.8", "--html"]],
    ids=["report", "compare", "compare-until"],
)
def test_the_pages_fit_a_phone(demo, page, command):
    store = f"sqlite:///{demo.place['cwd']}/mlflow.db"
    CliRunner().invoke(main, [*command, "page.html", "--tracking-uri", store], catch_exceptions=False)
    page.set_content(Path("page.html").read_text(encoding="utf-8"))
    check_on_a_phone(page)


def test_a_comparisons_page_leads_with_the_answer_and_rounds_its_counts(page):
    other = record_of(1100, batch=22.4 / 3, flags=flag("idle_unpaired"))
    page.set_content(comparison_page(compare(record_of(), other, fail_above=0.05)))
    expect(page.locator("h2")).to_contain_text(["cheapest first", "The check did not pass", "run 2 against run 1"])
    expect(page.locator("p.notice", has_text="run 2 is flagged idle_unpaired")).to_be_in_viewport()
    shown = page.locator("body").inner_text()
    assert ("samples 746.7 against 3,200" in shown, re.findall(r"\d\.\d{5}", shown)) == (True, [])
