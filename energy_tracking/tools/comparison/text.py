"""A comparison in words and tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from energy_tracking.record.merge import SENSOR_GAIN_ERROR_PCT
from energy_tracking.record.table import Table, call
from energy_tracking.record.text import MISSING, digits, number
from energy_tracking.record.totals import untracked_name
from energy_tracking.tools.comparison.difference import (
    CANNOT_TELL,
    HIGHER,
    LOWER,
    NOT_COMPARABLE,
    NOT_REACHED,
    ONE_SIDE_REPEATED,
    REPEATS,
    RUN_TO_RUN_PCT,
    SINGLE_RUNS,
)
from energy_tracking.tools.comparison.likeness import count_text
from energy_tracking.tools.comparison.quality import value_text
from energy_tracking.tools.comparison.race import SEED_PCT
from energy_tracking.tools.comparison.side import FIGURES, RUN, SAMPLE, TARGET, TOKEN, mean
from energy_tracking.tools.comparison.target import Target
from energy_tracking.units import listed, plural

Row: TypeAlias = Mapping[str, Any]

MAX_TASKS = 5
MORE = "For each task's figures, and for what else differed, add --details (in Python, details=True)."
EXPLAINS = 0.15  # of the largest change in a task: a smaller one is not named
BY_KEY = {figure.key: figure for figure in FIGURES}
COVERS = {
    SINGLE_RUNS: f"The margins cover single runs, with {RUN_TO_RUN_PCT:g}% allowed for how runs differ.",
    ONE_SIDE_REPEATED: "The margins cover repeats of one side, whose spread is assumed for the other's single run.",
    REPEATS: "The margins cover the spread between repeats.",
}


def tables(comparison: Mapping[str, Any], with_details: bool) -> list[Table]:
    """Give the answer, and after it either the details or how to ask for them."""
    return [verdict(comparison), *check(comparison), *(details(comparison) if with_details else [Table(MORE)])]


def check(comparison: Mapping[str, Any]) -> list[Table]:
    """Say how the check against a limit went, if one was asked for."""
    if comparison["passed"] is None:
        return []
    title = "The check passed" if comparison["passed"] else "The check did not pass"
    return [Table(title, note="\n".join([*comparison["failures"], *comparison["unjudged"]]), names=_names(comparison))]


def verdict(comparison: Mapping[str, Any]) -> Table:
    """The runs, cheapest first, and a paragraph on each."""
    baseline, runs = comparison["baseline"], comparison["runs"]
    places = {name: place for place, name in enumerate(comparison["ranking"])}
    ranked = sorted([baseline, *runs], key=lambda side: places.get(side["name"], len(places)))
    headlines = [run["headline"] for run in runs if run["headline"]["run_mj"] is not None]
    energy = "Simulated energy" if comparison["simulated"] else "Energy"
    if comparison["until"]:
        return _to_target(comparison, ranked, energy)
    paragraphs = [" ".join([run["summary"], *_reasons(run, baseline)]) for run in ranked if run is not baseline]
    measure = headlines[0] if headlines else None
    if measure is None:
        title = f"{energy}, idle included. No run can be ranked"
    else:
        same_work = " for the same work" if all(each["same_work"] for each in headlines) else ""
        title = f"{energy}{same_work}, {_idle(measure['above_idle'])}, cheapest first"
    # The figure that ranks them has a column of its own, unless it is the total.
    own_column = measure if measure and (measure["per"] != RUN or measure["above_idle"]) else None
    return Table(
        title,
        (
            "run",
            "total, J",
            "time, s",
            "work",
            *([_heading(own_column)] if own_column else []),
            *comparison["metrics"],
            "difference",
            "verdict",
        ),
        [_ranked(side, own_column, comparison["metrics"]) for side in ranked],
        "\n".join([*_ranked_by(comparison, measure), *paragraphs, *_warnings(comparison)]),
        _names(comparison),
    )


def details(comparison: Mapping[str, Any]) -> list[Table]:
    """Make a table for each run, which holds its tasks' figures against the baseline's."""
    rows = rows_by_run(comparison)
    return [_detail(comparison["baseline"], run, rows[run["name"]]) for run in comparison["runs"]]


def rows_by_run(comparison: Mapping[str, Any]) -> dict[str, list[Row]]:
    rows = defaultdict(list)
    for row in comparison["comparisons"]:
        rows[row["run"]].append(row)
    return rows


def summary(run: Row, first: Row, target: str | None) -> str:
    """Say how a run differs from the baseline, which is `first`."""
    name, headline, baseline = run["name"], run["headline"], first["name"]
    if headline["verdict"] == NOT_REACHED:
        return _fell_short(run, target)
    if headline["verdict"] == NOT_COMPARABLE:
        return f"{name} is not comparable with {baseline}. {headline['reason']}"
    amounts = " against ".join(
        f"{_amount(headline, headline[each])} {_unit(headline)}" for each in ("run_mj", "baseline_mj")
    )
    scope = {RUN: "in all", TARGET: f"to reach {target}"}.get(headline["per"]) or f"per {_counted(headline)}"
    figure = f"{amounts} {scope}, {_idle(headline['above_idle'])}"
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


def percent(row: Row) -> str:
    """Write a difference and its margin. The difference keeps its own first digits, however wide the margin."""
    difference_pct, margin_pct = row["difference_pct"], row["margin_pct"]
    if difference_pct is None:
        return MISSING
    sign, size_pct = "-" if difference_pct < 0 else "+", abs(difference_pct)
    if not margin_pct:
        return f"{sign}{number(size_pct)}%"
    return f"{sign}{digits(size_pct, min(margin_pct, max(size_pct, 1)))} +- {digits(margin_pct, margin_pct)}%"


def _ranked(side: Row, own_column: Row | None, metrics: Iterable[str]) -> tuple[str, ...]:
    headline = side.get("headline")
    cells = [_named(side), number(side["total_j"]), number(side["duration_s"]), _work(side)]
    if own_column:
        cells.append(_amount(own_column, headline["run_mj"] if headline else own_column["baseline_mj"]))
    cells += _last_values(side, metrics)
    if headline is None:
        return (*cells, "", f"baseline, {side['ending']}" if side["ending"] else "baseline")
    return (*cells, percent(headline), side["ending"] or in_words(headline["verdict"]))


def _last_values(side: Row, metrics: Iterable[str]) -> list[str]:
    return [value_text(side["metrics"][key]) if key in side["metrics"] else MISSING for key in metrics]


def _to_target(comparison: Mapping[str, Any], ranked: Sequence[Row], energy: str) -> Table:
    """Make the ranking by energy to a target."""
    target, baseline = Target(**comparison["until"]), comparison["baseline"]
    others = [key for key in comparison["metrics"] if key != target.metric]
    rows, paragraphs = [], []
    for side in ranked:
        found, headline = side["target"], side.get("headline")
        reached = f"{found['repeats_reached']} of {side['repeats']}" if found["reached"] is not None else MISSING
        cells = [_named(side), number(found["energy_j"], found["margin_j"]), number(found["seconds"]), reached]
        cells += [digits(found["best"]), *_last_values(side, others)]
        if headline:
            rows.append([*cells, percent(headline), in_words(headline["verdict"])])
            paragraphs.append(" ".join([side["summary"], *headline["notes"]]))
        elif found["reached"] is False:
            rows.append([*cells, "", "baseline, not reached"])
            paragraphs.append(_fell_short(side, str(target)))
        else:
            rows.append([*cells, "", "baseline"])
        paragraphs += found["notes"]
    if any(side["target"]["reached"] and side["repeats"] == 1 for side in (baseline, *comparison["runs"])):
        paragraphs.append(
            f"A single run's margin allows {SEED_PCT:g}% for how seeds differ. Repeats, pooled with --group-by, "
            "would narrow it."
        )
    return Table(
        f"{energy} to reach {target}, idle included, cheapest first",
        ("run", "energy, J", "time, s", "reached", f"best {target.metric}", *others, "difference", "verdict"),
        rows,
        "\n".join([*paragraphs, *_warnings(comparison)]),
        _names(comparison),
    )


def _names(comparison: Mapping[str, Any]) -> list[str]:
    """List the names of the runs and of their tasks."""
    sides = [comparison["baseline"], *comparison["runs"]]
    return [*(side["name"] for side in sides), *(row["task"] for row in comparison["comparisons"])]


def _warnings(comparison: Mapping[str, Any]) -> list[str]:
    """Say what changes how the ranking is to be read. Runs of which the same is true share a sentence."""
    baseline, ranked = comparison["baseline"], set(comparison["ranking"])  # any other's own sentence says why it is not
    by_quality, by_machine = defaultdict(list), defaultdict(list)
    for side in (baseline, *comparison["runs"]):
        if side["name"] in ranked and side["quality"] != "ok":
            by_quality[side["quality"]].append(side["name"])
        if side["name"] in ranked and side.get("different_sensors") and not side["machine"]["same"]:
            by_machine[side["machine"]["text"]].append(side["name"])
    return [
        *(
            f"{listed(names)} {'are' if names[1:] else 'is'} flagged {quality.replace(',', ', ')}."
            for quality, names in by_quality.items()
        ),
        *(f"For {listed(names)}, {text[0].lower()}{text[1:]}" for text, names in by_machine.items()),
        *comparison["notes"],
    ]


def _fell_short(side: Row, target: str | None) -> str:
    found = side["target"]
    if count := found["repeats_reached"]:
        energy_j = mean(each["energy_j"] for each in found["repeats"])
        return (
            f"{side['name']} reached {target} in only {count} of {side['repeats']} repeats, so it is not ranked by "
            f"energy. Where it did, that took a mean of {number(energy_j)} J."
        )
    best = "no value was a number" if found["best"] is None else f"its best was {digits(found['best'])}"
    return f"{side['name']} never reached {target} in its {number(side['total_j'])} J: {best}."


def _work(side: Row) -> str:
    samples = side["samples"]
    count, noun = (samples, side["unit"] or SAMPLE) if samples else (side["invocations"], call(side["task"]))
    return MISSING if count is None else f"{count_text(count)} {noun if count == 1 else plural(noun)}"


def _ranked_by(comparison: Mapping[str, Any], measure: Row | None) -> list[str]:
    """Say what the runs are ranked by and why, unless it is their totals."""
    if measure and measure["per"] == TOKEN:
        return [
            "The runs had different numbers of tokens, so each is ranked by its energy of generating for one output "
            "token and as many prompt tokens as the baseline had for each."
        ]
    if measure is None or measure["per"] == RUN or not measure["whole_run"]:
        return []
    if comparison["per_is_given"]:
        why = "As asked,"
    elif measure["per"] == SAMPLE:
        why = f"The runs did different numbers of {plural(measure['unit'] or SAMPLE)}, so"
    else:
        why = f"The runs did different numbers of {plural(call(measure['task']))} and have no samples in common, so"
    return [f"{why} each is ranked by its whole energy, all tasks included, per {_counted(measure)}."]


def _reasons(run: Row, baseline: Row) -> list[str]:
    """Give the sentences that follow a run's summary."""
    if (headline := run["headline"])["run_mj"] is None:
        return []
    sentences = []
    if not headline["same_work"]:
        sentences.append("The work may differ, as the counts do not show it to be the same.")
    if (headline["per"] != RUN or headline["above_idle"]) and None not in (run["total_j"], baseline["total_j"]):
        run_total, baseline_total = (f"{number(side['total_j'])} J for {_work(side)}" for side in (run, baseline))
        sentences.append(f"The totals with idle are {run_total} against {baseline_total}.")
    if changes := _task_changes(headline, run["name"], baseline["name"]):
        scope = "" if headline["per"] == RUN else f", {_per(headline['per'], headline)}"
        more = " and more" if len(changes) > MAX_TASKS else ""
        sentences.append(f"By task{scope}: {', '.join(changes[:MAX_TASKS])}{more}.")
    return [*sentences, *headline["notes"]]


def _task_changes(headline: Row, run: str, baseline: str) -> list[str]:
    """Name the tasks that explain a real difference, and those that only one side has."""
    changes, tasks = [], headline["tasks"]
    untracked = untracked_name([row["task"] for row in tasks])
    for row in tasks:
        only_in = run if row["baseline_j"] is None else baseline if row["run_j"] is None else None
        is_large = abs(row["difference_mj"]) >= EXPLAINS * abs(tasks[0]["difference_mj"])
        if only_in or (is_large and headline["verdict"] != CANNOT_TELL):
            amount = ("-" if row["difference_mj"] < 0 else "+") + _amount(headline, abs(row["difference_mj"]))
            where = f" (only in {only_in})" if only_in else ""
            changes.append(f"{row['task'] or untracked} {amount} {_unit(headline)}{where}")
    return changes


def _amount(headline: Row, energy_mj: float | None) -> str:
    """Write an energy in the headline's unit."""
    return number(energy_mj / 1000 if energy_mj and _unit(headline) == "J" else energy_mj)


def _unit(headline: Row) -> str:
    return "J" if headline["per"] in (RUN, TARGET) else "mJ"


def _heading(headline: Row) -> str:
    return "above idle, J" if headline["per"] == RUN else f"{_per(headline['per'], headline)}, mJ"


def _counted(headline: Row) -> str:
    """Name what the energy is divided among, such as "token of train"."""
    if headline["per"] == TOKEN:
        return "output token at the baseline's mix"
    return f"{_noun(headline['per'], headline)} of {headline['task']}"


def _detail(baseline: Mapping[str, Any], run: Mapping[str, Any], rows: Sequence[Row]) -> Table:
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    shown = [row for row in rows if row["task"] in tasks[:MAX_TASKS] and row["run_mj"] is not None]
    shown.sort(key=lambda row: (tasks.index(row["task"]), BY_KEY[row["figure"]].adjusted))  # with idle comes first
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
        run["work"]["text"],
        f"{run['machine']['text']} {run['software']['text']}",
    ]
    labelled = [(f"per {row['kind']} token, with idle", row) for row in run["tokens"]]
    labelled += [(f"{row['task']}: {_label(row)}", row) for row in shown]
    return Table(
        f"{_named(run)} against {_named(baseline)}" + (", over the whole runs" if run["target"] else ""),
        ("figure", "baseline, mJ", "this, mJ", "difference", "verdict"),
        [
            (
                label,
                number(row["baseline_mj"]),
                number(row["run_mj"]),
                percent(row),
                in_words(row["verdict"]),
            )
            for label, row in labelled
        ],
        "\n".join(filter(None, notes)),
        [baseline["name"], run["name"], run["work"]["text"]],
    )


def _per(kind: str, row: Row) -> str:
    return f"per {_noun(kind, row)}"


def _noun(kind: str, row: Row) -> str:
    if kind == TOKEN:
        return "output token"
    return (row["unit"] or SAMPLE) if kind == SAMPLE else call(row["task"])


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
