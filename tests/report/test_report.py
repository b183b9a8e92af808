import io
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from pytest import approx

from browser import check_on_a_phone, chromium, new_page
from energy_tracking.analysis.data import READING, SPAN, TELEMETRY
from energy_tracking.analysis.flags import flag
from energy_tracking.analysis.totals import Totals
from energy_tracking.cli import main
from energy_tracking.record.folder import read_segments
from energy_tracking.record.merge import merge
from energy_tracking.record.segment import Checks, Process
from energy_tracking.report.drawing import render_in_subprocess
from energy_tracking.report.history import read_history
from energy_tracking.report.run import run_report
from records import idle, record_of, segment_of
from support import ROOT
from traces import NO_TELEMETRY, Trace

HOSTILE = "</title></svg><script>document.title='run'</script> $\\nonsense$ 漢\x00\ud800"
WEEK_S = 7 * 86_400


def store_segment(segment, readings, spans, telemetry=NO_TELEMETRY):
    for part in ("segments", "trace"):
        Path(part).mkdir(exist_ok=True)
    Path(f"segments/{segment.id}.json").write_text(json.dumps(segment.to_json()))
    np.savez(
        archive := io.BytesIO(), format_version=1, stamps=readings, spans=spans, telemetry=telemetry,
        tasks=np.array(list(segment.tasks), str),
    )  # fmt: skip
    Path(f"trace/{segment.id}-0000.npz").write_bytes(archive.getvalue())
    return segment


def rows(columns, **known):
    table = np.full(len(next(iter(known.values()))), math.nan, columns)
    for name, values in known.items():
        table[name] = values
    return table


def two_loads(**settings):
    return Trace(awake_w=0, **settings).run(0, 200, 4).run(1, 100, 4)


def history_here():
    return read_history(Path(), read_segments(Path()), ["GPU-a"])


@pytest.mark.parametrize("source", ["counter", "power_samples"])
def test_the_history_holds_the_true_power_the_tasks_and_the_idles(source):
    trace = two_loads(source=source)
    store_segment(trace.segment(), trace.readings(), trace.spans())
    history = history_here()
    time_s, power_w = history.lines("power_w")["GPU-a"]
    for start_s, end_s, true_w in ((0.3, 2.5, 67), (3.5, 6.5, 267), (7.5, 10.5, 167), (11.5, 16.5, 67)):
        assert power_w[(time_s > start_s) & (time_s < end_s)] == approx(true_w, rel=0.04)
    assert np.ravel(history.idles) == approx([0, 3, 14, 17], abs=0.3)
    for task, truth_s in (("0", (3, 7)), ("1", (7, 11))):
        assert history.edges_s[:-1][history.running[task]][[0, -1]] == approx(truth_s, abs=0.35)


def test_a_counter_that_resets_draws_no_spike():
    trace = two_loads()
    segment, readings = trace.segment(), trace.readings()
    readings["energy_mj"][readings["time_s"] > 8] -= 7e10
    store_segment(segment, readings, trace.spans())
    power_w = history_here().lines("power_w")["GPU-a"][1]
    assert 55 < np.nanmin(power_w) < np.nanmax(power_w) < 300


def test_a_resume_a_day_later_follows_on_without_the_pause():
    trace = two_loads()
    for name, zero_s in (("first", 1e9), ("second", 1e9 + 86_400)):
        store_segment(trace.segment(id=name, process=Process(zero_s)), trace.readings(), trace.spans())
    history = history_here()
    assert history.edges_s[-1] == approx(34, abs=0.5)
    assert np.ravel(history.idles)[4:] == approx([17, 20, 31, 34], abs=0.5)


def test_a_week_on_many_boards_with_many_tasks_stays_under_2_mb():
    chance, time_s = np.random.default_rng(0), np.arange(0, WEEK_S, 10.0)
    tasks = {f"task {number} " * 50: Totals(1000, None, 500, 500, 500, 500, 1e5) for number in range(1000)}
    start_s = np.sort(chance.uniform(3, WEEK_S, 4000))
    spans = rows(SPAN, task=chance.integers(0, 10, len(start_s)), start_s=start_s, end_s=start_s + 1)
    segments = []
    for board in range(10):
        readings = rows(READING, time_s=time_s, energy_mj=np.cumsum(chance.uniform(1e6, 4e6, len(time_s))))
        statuses = {name: chance.uniform(40, 80, len(time_s) // 6) for name in TELEMETRY.names[1:]}
        segment = segment_of(id=f"s{board}", uuid=f"GPU-{board}", closed_s=WEEK_S, idle_after=idle(WEEK_S - 3))
        segment = replace(segment, tasks=tasks, checks=dict.fromkeys(tasks, Checks("a" * 64, "b" * 64)))
        segments.append(store_segment(segment, readings, spans, rows(TELEMETRY, time_s=time_s[::6], **statuses)))
    series = {task: list(enumerate(chance.uniform(1, 9, 100_000))) for task in "abcd"}
    page = run_report("week", merge(segments), Path(), series)
    print(f"{len(page.encode()):,} bytes")
    assert len(page.encode()) < 2_000_000
    assert all(words in page for words in ("Time, days", "2 more GPUs are not drawn", "950 more tasks"))


def test_in_a_browser_names_stay_text_nothing_is_fetched_and_a_phone_suffices():
    trace = two_loads()
    segment = trace.segment(scope=HOSTILE, flags=flag("profiled", tool=HOSTILE) | flag("mig"))
    segment = replace(segment, tasks=dict(zip((HOSTILE, "w" * 300), segment.tasks.values(), strict=True)))
    segment = replace(segment, checks={HOSTILE: Checks("ab" * 32)}, device=replace(segment.device, name=HOSTILE))
    telemetry = rows(TELEMETRY, time_s=np.arange(20.0), temperature_c=50, graphics_clock_mhz=1400)
    Path("record.json").write_text(
        json.dumps(merge([store_segment(segment, trace.readings(), trace.spans(), telemetry)]))
    )
    html = render_in_subprocess(HOSTILE, Path.cwd(), {HOSTILE: [(10, 5.0), (20, 6.0)]}).decode()
    assert not re.search(r"https?:|<script", html)
    with chromium() as browser:
        page = new_page(browser, 900, 668)
        page.set_content(html)
        assert page.locator("h1").inner_text().startswith("</title></svg><script>")
        assert page.locator("h2").all_inner_texts() == [
            "Power over time", "Energy per call", "Where the energy went", "Temperature and clocks",
            "Hardware", "Hashes",
        ]  # fmt: skip
        assert page.locator(".notice.bad").inner_text().endswith("Flagged profiled.")
        assert (page.locator("svg:visible").count(), page.locator("script").count(), page.outside) == (3, 0, [])
        assert page.evaluate("document.documentElement.scrollWidth") <= 900
        check_on_a_phone(page)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (record_of(source="simulated"), "Simulated energy: no GPU was measured"),
        (record_of(device=None, tasks={"step": Totals(3, wall_s=1)}), "No energy sensor"),
        (record_of(idle_before=None, idle_after=None), "with idle, each train step"),
        (record_of(-20, margin=50), "-20 ± 50 mJ"),
        (merge([]), "No energy sensor"),
    ],
    ids=["simulated", "no sensor", "no idle", "under idle", "no task"],
)
def test_a_record_alone_gives_a_report_of_what_it_has(record, words):
    Path("run.json").write_text(json.dumps(record))
    assert CliRunner().invoke(main, ["report", "run.json"], catch_exceptions=False).exit_code == 0
    page = Path("run.html").read_text(encoding="utf-8")
    assert words in page
    assert not re.search(r"\b(None|nan)\b|Power over time", page)


def test_what_the_first_release_stored_gets_a_report():
    shutil.copytree(ROOT / "tests/record/samples/format-1", "energy")
    assert CliRunner().invoke(main, ["report", "energy"], catch_exceptions=False).exit_code == 0
    assert "idle window" in Path("energy/report.html").read_text(encoding="utf-8")
