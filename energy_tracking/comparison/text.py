"""A comparison in words and tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from energy_tracking.comparison.difference import (
    CANNOT_TELL,
    HIGHER,
    LOWER,
    NOT_COMPARABLE,
    ONE_SIDE_REPEATED,
    REPEATS,
    RUN_TO_RUN_PCT,
    SINGLE_RUNS,
)
from energy_tracking.comparison.side import FIGURES, Figure
from energy_tracking.record.merge import SENSOR_GAIN_ERROR_PCT
from energy_tracking.record.sheet import Sheet, invocation
from energy_tracking.record.text import MISSING, number

Row: TypeAlias = Mapping[str, Any]

MAX_TASKS = 5
SIMULATED = "Simulated energy: no GPU was measured for these figures"
LABELS = {figure.key: figure.label for figure in FIGURES}
COVERS = {
    SINGLE_RUNS: f"The margins cover single runs, with {RUN_TO_RUN_PCT:g}% allowed for how runs differ.",
    ONE_SIDE_REPEATED: "The margins cover repeats of one side, whose spread is assumed for the other's single run.",
    REPEATS: "The margins cover the spread between repeats.",
}


def sheets(comparison: Mapping[str, Any]) -> list[Sheet]:
    """They end with the verdict, which is where a terminal leaves the reader."""
    return [*([Sheet(SIMULATED)] if comparison["simulated"] else []), *details(comparison), verdict(comparison)]


def verdict(comparison: Mapping[str, Any]) -> Sheet:
    lines = [*comparison["notes"]]
    for run in comparison["runs"]:
        lines += filter(None, [run["summary"], run["winners"]])
    return Sheet("Verdict, on simulated energy" if comparison["simulated"] else "Verdict", note="\n".join(lines))


def details(comparison: Mapping[str, Any]) -> list[Sheet]:
    rows = rows_by_run(comparison)
    return [_detail(comparison["baseline"], run, rows[run["name"]]) for run in comparison["runs"]]


def rows_by_run(comparison: Mapping[str, Any]) -> dict[str, list[Row]]:
    rows = defaultdict(list)
    for row in comparison["comparisons"]:
        rows[row["run"]].append(row)
    return rows


def summary(row: Row, baseline: str) -> str:
    if row["verdict"] == NOT_COMPARABLE:
        return f"{row['run']} is not comparable with {baseline}. {row['reason']}"
    figure = f"(energy above idle, each {invocation(row['task'])})"
    if row["verdict"] == CANNOT_TELL:
        return f"Cannot tell {row['run']} from {baseline}: {percent(row)} {figure}. {row['reason']}"
    return f"{row['run']} is {row['verdict']} than {baseline} by {percent(row).lstrip('+-')} {figure}."


def winners(rows: Sequence[Row], baseline: str) -> str | None:
    """A sentence, if the main task's figures disagree on which side used less."""
    verdicts = {row["figure"]: row["verdict"] for row in rows if row["task"] == rows[0]["task"]}
    ours, theirs = ([figure for figure in FIGURES if verdicts.get(figure.key) == each] for each in (HIGHER, LOWER))
    if not (ours and theirs):
        return None
    return f"The figures pick different winners: {baseline} {_where(ours)}, and {rows[0]['run']} {_where(theirs)}."


def percent(row: Row) -> str:
    if (difference_pct := row["difference_pct"]) is None:
        return MISSING
    return f"{'-' if difference_pct < 0 else '+'}{number(abs(difference_pct), row['margin_pct'])}%"


def _detail(baseline: Mapping[str, Any], run: Mapping[str, Any], rows: Sequence[Row]) -> Sheet:
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    shown = [row for row in rows if row["task"] in tasks[:MAX_TASKS] and row["run_mj"] is not None]
    notes = [
        f"Not comparable. {rows[0]['reason']}" if rows[0]["verdict"] == NOT_COMPARABLE else "",
        *dict.fromkeys(COVERS[row["covers"]] for row in shown if row["margin_pct"] is not None),
        f"Different sensors measured them, so the margins hold each one's gain error of {SENSOR_GAIN_ERROR_PCT:g}%."
        if run["different_sensors"] and shown
        else "",
        f"{len(tasks) - MAX_TASKS:,} more tasks are in the JSON." if len(tasks) > MAX_TASKS else "",
        *(f"{side['name']} is flagged {side['quality']}." for side in (run, baseline) if side["quality"] != "ok"),
        run["work"]["text"],
        f"{run['machine']['text']} {run['software']['text']}",
    ]
    return Sheet(
        f"{_named(run)} against {_named(baseline)}",
        ("figure", "baseline, mJ", "this, mJ", "difference", "verdict"),
        [
            (
                f"{row['task']}: {LABELS[row['figure']]}",
                number(row["baseline_mj"]),
                number(row["run_mj"]),
                percent(row),
                row["verdict"],
            )
            for row in shown
        ],
        "\n".join(filter(None, notes)),
    )


def _where(figures: Sequence[Figure]) -> str:
    """Two figures that share a half of their labels go by that half."""
    halves = [set(figure.label.split(", ")) for figure in figures]
    if len(figures) == 2 and (shared := halves[0] & halves[1]):
        return shared.pop()
    return " and ".join(figure.label.replace(",", "") for figure in figures)


def _named(side: Mapping[str, Any]) -> str:
    return str(side["name"]) + (f" ({side['repeats']} runs)" if side["repeats"] > 1 else "")
