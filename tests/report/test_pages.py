"""What a reader sees in a browser, on each kind of report. `SCREENSHOTS=FOLDER` keeps a picture of each."""

import json
import os
import re
import socket
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest

import rig
from browser import check_on_a_phone, chromium, new_page
from energy_tracking import compare, flush, track_energy, tune
from energy_tracking.export.presentation import DESCRIPTION, add_report
from energy_tracking.export.stored import open_run
from energy_tracking.record.merge import merge
from energy_tracking.record.segment import Process
from energy_tracking.report.run import run_report
from energy_tracking.runs import session
from energy_tracking.tools.comparison.page import comparison_page
from records import log_record, record_of

ODD = "noise 1 +- 0.5 a +- b :smile: http://127.0.0.1/a_b www.example.org me@example.org"
JAPANESE = "大規模言語モデルの事前学習における勾配累積ありの一回分の学習ステップと検証"


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield new_page(browser, 1440, 900)


@pytest.fixture
def show(tab, request):
    """Open a page, check that it fits a wide screen and a phone, and give the tab."""

    def open_page(html):
        tab.set_viewport_size({"width": 1440, "height": 900})
        tab.set_content(html)
        for width in (1440, 390) if (folder := os.environ.get("SCREENSHOTS")) else ():
            tab.set_viewport_size({"width": width, "height": 900})
            tab.screenshot(path=Path(folder, f"{request.node.name}-{width}.png"), full_page=True)
        tab.set_viewport_size({"width": 1440, "height": 900})
        check_on_a_phone(tab)
        tab.set_viewport_size({"width": 1440, "height": 900})
        return tab

    return open_page


@pytest.fixture
def boards(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.cluster.internal")
    return [rig.add_board("a100-tunable") for _ in range(4)]


def stored_report(store):
    run = open_run(store.runs()[0].info.run_id)
    page = run_report(run.name, run.record, run.folder(), run.series())
    add_report(run.store, run.run_id, run.record, page)
    return page


def rows_under(page, heading):
    """Give the cells of a section's table, by the first of each row."""
    rows = page.locator(f"h2:text-is('{heading}') ~ .sheet").first.locator("tbody tr").all()
    cells = [row.locator("td").evaluate_all("cells => cells.map(c => [c.dataset.label, c.innerText])") for row in rows]
    return {first[1].strip(): dict(rest) for first, *rest in cells}


def uneven_ranks(boards):
    segments = []
    for rank, (board, work_s) in enumerate(zip(boards, (0.05, 0.15), strict=True)):
        for _ in range(40):
            with track_energy(name="train_step", trackers=[], devices=board.uuid):
                board.run(200, work_s)
            rig.sleep(0.15 - work_s)
        flush()
        (run,) = session.current()._runs
        segments += [replace(each, joint_id="job", process=Process(0, rank, 2)) for each in run.own_segments]
        session._stop()
    return segments


def test_ranks_gpus_are_called_what_nvidia_smi_calls_them_and_earlier_records_get_no_number(boards, show):
    segments = uneven_ranks(boards[2:])
    page = show(run_report("ranks", merge(segments), None, {}))
    ranks = {name: row["Ranks"] for name, row in rows_under(page, "GPUs").items()}
    assert ranks == {"GPU 2 on node7": "0", "GPU 3 on node7": "1"}
    assert "GPU 3 on node7, of rank 1, took 200% longer" in page.locator(".notice").first.inner_text()

    earlier = merge([replace(each, device=replace(each.device, index=None, host=None)) for each in segments])
    for device in earlier["hardware"]:
        del device["index"], device["host"]
    page.set_content(run_report("earlier", earlier, None, {}))
    assert set(rows_under(page, "GPUs")) == {board.uuid[:12] for board in boards[2:]}
    assert not re.search(r"GPU \d", page.inner_text("body"))


def test_a_gpu_has_one_name_and_one_figure_for_its_work_and_an_unused_one_is_found(boards, store, show):
    for _ in range(60):
        with track_energy(name="train_step", devices=[3, 2], samples=32):
            boards[2].run(220, 0.1)
    flush()
    page = show(stored_report(store))
    gpus, text = rows_under(page, "GPUs"), page.inner_text("body")
    busy = re.search(r"GPU 2 on node7 was (\d+)% busy", text)[1]
    assert (gpus["GPU 2 on node7"]["Busy, %"], int(busy) > 95) == (busy, True)
    assert gpus["GPU 2 on node7"]["MHz"] == "1,410"  # the clock at work, which is far lower at rest
    assert {name: row["Stands out"] for name, row in gpus.items()} == {"GPU 2 on node7": "", "GPU 3 on node7": "unused"}
    share = float(gpus["GPU 3 on node7"]["J in all with idle"]) / store.record()["total_j"]
    assert f"GPU 3 on node7 drew {share:.0%} of the total, and was never seen over 2% busy" in text
    for chart in ("Power, W", "Temperature"):
        legend = page.locator("svg:visible", has_text=chart).text_content()
        assert re.findall(r"GPU \d on node7", legend) == list(gpus)
    run = store.only_run().data
    assert [run.tags[f"energy.gpu_{n}"] for n in (0, 1)] == ["GPU 3 on node7", "GPU 2 on node7"]
    assert [max(v for _, v in store.history(f"system/energy_gpu_{n}/utilization_pct")) for n in (0, 1)] == [0, 100]


def test_a_searchs_result_is_in_its_runs_report_and_description(boards, store, show):
    board = boards[0]
    candidates = {JAPANESE: lambda: board.run(230, 0.06), "noise 1 +- 0.5": lambda: board.run(230, 0.05)}
    result = tune(candidates, power_limits=[200], devices=0, unit="image")
    page = show(stored_report(store))
    saving = f"{result['saving_pct']:.1f} ± {result['margin_pct']:.1f}%"
    verdict = f"noise 1 +- 0.5 at 200 W saves {saving}"
    assert page.locator(".notice").first.inner_text().startswith(verdict)
    assert verdict in store.runs()[0].data.tags[DESCRIPTION]
    assert page.locator(".tiles b").first.inner_text() == saving
    assert "Pareto front" in page.locator("svg:visible").first.text_content()
    statuses = page.locator(".sheet").first.locator("td[data-label=status]").all_inner_texts()
    assert statuses == [row["status"].replace("_", " ") for row in result["candidates"]]
    assert [file.name for file in store.artifacts(store.runs()[0]).glob("*.html")] == ["report.html"]


def test_names_stay_as_typed_in_a_report_a_notebook_and_a_terminal(board, store, show):
    names = [ODD, JAPANESE, "untracked"]
    with mlflow.start_run(run_name=f"{JAPANESE} {ODD}"):
        for name, watts in [*zip(names, (250, 150, 100), strict=True)] * 3:
            with track_energy(name=name):
                board.run(watts, 1)
            rig.sleep(0.3)
        record = flush()
    page = show(stored_report(store))
    assert (page.inner_text("h1"), page.locator("a").count()) == (f"{JAPANESE} {ODD}", 0)
    tasks = rows_under(page, "Where the energy went")
    assert list(tasks) == [*names, "between tasks"]
    assert " ± " in tasks[ODD]["mJ/call above idle"]
    assert "between tasks" in page.locator("svg:visible", has_text="whole run").text_content()

    page.set_content(record._repr_html_())
    assert page.locator("td:first-child").all_inner_texts() == [*names, "between tasks"]
    assert all(word in str(record) for word in ("1 +- 0.5", ":smile:", "between tasks"))


def test_names_stay_as_typed_in_a_comparison(show):
    for name, energy_mj in (("noise 1 +- 0.5", 1000), (JAPANESE, 900), ("noise 2 +- 0.5 :smile:", 800)):
        Path(f"{name}.json").write_text(json.dumps(record_of(energy_mj)))
    text = show(comparison_page(compare(*sorted(Path().glob("*.json"))))).inner_text("body")
    assert set(re.findall(r"noise \d \S+", text)) == {"noise 1 +-", "noise 2 +-"}
    assert text.count(" +- ") == len(re.findall(r"noise \d", text))  # so every margin has its proper sign


def test_a_name_stays_as_typed_in_mlflows_description(server, tab):
    record = record_of(task=ODD)
    run = open_run(log_record(server.client, record, "run"), server.uri)
    add_report(run.store, run.run_id, record, "page")
    tab.goto(f"{server.uri}/#/experiments/0/runs/{run.run_id}?workflowType=machine_learning")
    line = tab.locator("p", has_text="GPU energy:")
    assert f"(1,000.0 ± 1.0 above idle) for each call of {ODD}. Quality" in line.inner_text()
    assert line.locator("a").all_inner_texts() == ["Report"]
    tab.goto("about:blank")
