"""A comparison in words and tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from energy_tracking.record.merge import SENSOR_GAIN_ERROR_PCT
from energy_tracking.record.table import Table, call, invocation, plural
from energy_tracking.record.text import MISSING, number
from energy_tracking.record.totals import UNTRACKED
from energy_tracking.tools.comparison.difference import (
    CANNOT_TELL,
    HIGHER,
    LOWER,
    NOT_COMPARABLE,
    ONE_SIDE_REPEATED,
    REPEATS,
    RUN_TO_RUN_PCT,
    SINGLE_RUNS,
)
from energy_tracking.tools.comparison.side import FIGURES, RUN, SAMPLE

Row: TypeAlias = Mapping[str, Any]

MAX_TASKS = 5
SIMULATED = "Simulated energy: no GPU was measured for these figures"
EXPLAINS = 0.15  # of the largest change in a task: a smaller one is not named
BY_KEY = {figure.key: figure for figure in FIGURES}
COVERS = {
    SINGLE_RUNS: f"The margins cover single runs, with {RUN_TO_RUN_PCT:g}% allowed for how runs differ.",
    ONE_SIDE_REPEATED: "The margins cover repeats of one side, whose spread is assumed for the other's single run.",
    REPEATS: "The margins cover the spread between repeats.",
}


def tables(comparison: Mapping[str, Any]) -> list[Table]:
    return [*([Table(SIMULATED)] if comparison["simulated"] else []), verdict(comparison), *details(comparison)]


def verdict(comparison: Mapping[str, Any]) -> Table:
    """The runs, cheapest first, and a paragraph on each."""
    baseline, runs = comparison["baseline"], comparison["runs"]
    places = {name: place for place, name in enumerate(comparison["ranking"])}
    ranked = sorted([baseline, *runs], key=lambda side: places.get(side["name"], len(places)))
    headlines = [run["headline"] for run in runs]
    energy = "Simulated energy" if comparison["simulated"] else "Energy"
    same_work = " for the same work" * all(each["same_work"] for each in headlines if each["run_mj"] is not None)
    paragraphs = [" ".join([run["summary"], *_reasons(run, baseline)]) for run in ranked if run is not baseline]
    return Table(
        f"{energy}{same_work}, {_idle(headlines[0]['above_idle'])}, cheapest first",
        ("run", "total, J", "time, s", "work", "compared", "difference", "verdict"),
        [_ranked(side) for side in ranked],
        "\n".join([*paragraphs, *comparison["notes"]]),
    )


def details(comparison: Mapping[str, Any]) -> list[Table]:
    rows = rows_by_run(comparison)
    return [_detail(comparison["baseline"], run, rows[run["name"]]) for run in comparison["runs"]]


def rows_by_run(comparison: Mapping[str, Any]) -> dict[str, list[Row]]:
    rows = defaultdict(list)
    for row in comparison["comparisons"]:
        rows[row["run"]].append(row)
    return rows


def summary(name: str, headline: Row, baseline: str) -> str:
    if headline["verdict"] == NOT_COMPARABLE:
        return f"{name} is not comparable with {baseline}. {headline['reason']}"
    unit, scale = ("J", 1000) if headline["per"] == RUN else ("mJ", 1)
    amounts = " against ".join(f"{number(headline[each] / scale)} {unit}" for each in ("run_mj", "baseline_mj"))
    what = {RUN: "in all", SAMPLE: f"per {headline['unit'] or SAMPLE} of {headline['task']}"}
    figure = f"{amounts} {what.get(headline['per']) or 'per ' + invocation(headline['task'])}"
    figure += f", {_idle(headline['above_idle'])}"
    if headline["verdict"] == CANNOT_TELL:
        return f"Cannot tell {name} from {baseline}: {percent(headline)} ({figure}). {headline['reason']}"
    return f"{name} is {headline['verdict']} than {baseline} by {percent(headline).lstrip('+-')} ({figure})."


def winners(rows: Sequence[Row], baseline: str) -> str | None:
    """A sentence, if the main task's figures disagree on which side used less."""
    main = [row for row in rows if row["task"] == rows[0]["task"]]
    ours, theirs = ([_label(row) for row in main if row["verdict"] == each] for each in (HIGHER, LOWER))
    if not (ours and theirs):
        return None
    return f"The figures pick different winners: {baseline} {_where(ours)}, and {rows[0]['run']} {_where(theirs)}."


def in_words(verdict: str) -> str:
    return verdict.replace("_", " ")


def per(headline: Row) -> str:
    return "whole run" if headline["per"] == RUN else _per(headline["per"], headline)


def percent(row: Row) -> str:
    if (difference_pct := row["difference_pct"]) is None:
        return MISSING
    return f"{'-' if difference_pct < 0 else '+'}{number(abs(difference_pct), row['margin_pct'])}%"


def _ranked(side: Row) -> tuple[str, ...]:
    headline, samples, calls = side.get("headline"), side["samples"], side["invocations"]
    count, noun = (samples, side["unit"] or SAMPLE) if samples else (calls, call(side["task"]))
    work = MISSING if count is None else f"{count:,.10g} {noun if count == 1 else plural(noun)}"
    described = (_named(side), number(side["total_j"]), number(side["duration_s"]), work)
    if headline is None:
        return (*described, "", "", "baseline")
    compared = MISSING if headline["run_mj"] is None else per(headline)
    return (*described, compared, percent(headline), in_words(headline["verdict"]))


def _reasons(run: Row, baseline: Row) -> list[str]:
    """What follows a run's summary."""
    if (headline := run["headline"])["run_mj"] is None:
        return []
    sentences, tasks = [], headline["tasks"]
    if not headline["same_work"]:
        sentences.append("The work may differ, as the counts do not show it to be the same.")
    if headline["per"] != RUN and None not in (run["total_j"], baseline["total_j"]):
        sentences.append(f"The totals are {number(run['total_j'])} J against {number(baseline['total_j'])} J.")
    explains = headline["per"] == RUN and headline["verdict"] != CANNOT_TELL
    named = [
        f"{row['task'] or UNTRACKED} {row['difference_j']:+,.{int(abs(row['difference_j']) < 100)}f} J"
        + (f" (only in {run['name']})" * (row["baseline_j"] is None))
        + (f" (only in {baseline['name']})" * (row["run_j"] is None))
        for row in tasks
        if None in (row["baseline_j"], row["run_j"])
        or (explains and abs(row["difference_j"]) >= EXPLAINS * abs(tasks[0]["difference_j"]))
    ]
    if named:
        sentences.append(f"By task: {', '.join(named[:MAX_TASKS])}{' and more' * (len(named) > MAX_TASKS)}.")
    return [*sentences, *headline["notes"]]


def _detail(baseline: Mapping[str, Any], run: Mapping[str, Any], rows: Sequence[Row]) -> Table:
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    shown = [row for row in rows if row["task"] in tasks[:MAX_TASKS] and row["run_mj"] is not None]
    warmth_pct = run["headline"]["warmth_pct"] or 0
    notes = [
        rows[0]["reason"] if rows[0]["verdict"] == NOT_COMPARABLE and rows[0]["reason"] not in run["summary"] else "",
        run["winners"],
        *dict.fromkeys(COVERS[row["covers"]] for row in shown if row["margin_pct"] is not None),
        f"One ran on a warmer GPU, for which the headline's margin holds {warmth_pct:.1f}%." * (warmth_pct >= 0.5),
        f"Different sensors measured them, so the margins hold each one's gain error of {SENSOR_GAIN_ERROR_PCT:g}%."
        if run["different_sensors"] and shown
        else "",
        f"{len(tasks) - MAX_TASKS:,} more tasks are in the JSON." if len(tasks) > MAX_TASKS else "",
        *(f"{side['name']} is flagged {side['quality']}." for side in (run, baseline) if side["quality"] != "ok"),
        run["work"]["text"],
        f"{run['machine']['text']} {run['software']['text']}",
    ]
    return Table(
        f"{_named(run)} against {_named(baseline)}",
        ("figure", "baseline, mJ", "this, mJ", "difference", "verdict"),
        [
            (
                f"{row['task']}: {_label(row)}",
                number(row["baseline_mj"]),
                number(row["run_mj"]),
                percent(row),
                in_words(row["verdict"]),
            )
            for row in shown
        ],
        "\n".join(filter(None, notes)),
    )


def _per(kind: str, row: Row) -> str:
    return f"per {(row['unit'] or SAMPLE) if kind == SAMPLE else call(row['task'])}"


def _idle(above: bool) -> str:
    return "above idle" if above else "idle included"


def _label(row: Row) -> str:
    figure = BY_KEY[row["figure"]]
    return f"{_per(figure.per, row)}, {'above' if figure.adjusted else 'with'} idle"


def _where(labels: Sequence[str]) -> str:
    """Two figures that share a half of their labels go by that half."""
    halves = [set(label.split(", ")) for label in labels]
    if len(labels) == 2 and (shared := halves[0] & halves[1]):
        return shared.pop()
    return " and ".join(label.replace(",", "") for label in labels)


def _named(side: Mapping[str, Any]) -> str:
    return str(side["name"]) + (f" ({side['repeats']} runs)" if side["repeats"] > 1 else "")
