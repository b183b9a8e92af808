"""Records and results as short tables."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from energy_tracking.analysis.flags import notes, spoiling
from energy_tracking.analysis.search import verdict_text
from energy_tracking.console import printable
from energy_tracking.record.footprint import footprint_text
from energy_tracking.record.gpus import gpu_names
from energy_tracking.record.host import HOST_KINDS
from energy_tracking.record.table import Table, call, invocation
from energy_tracking.record.totals import Share, task_tree, total_margin_j, untracked_name, with_idle_mj_per_sample

MAX_ROWS = 12
MAX_NAME = 200
MAX_NAMED_GPUS = 2
MISSING = "-"
WITH_IDLE, ABOVE_IDLE = "with idle", "above idle"
STOPPED = {
    "precision": "The margin is within the precision asked for.",
    "max_seconds": "max_seconds ran out before the margin was within the precision asked for.",
}


def number(value: float | None, margin: float | None = None) -> str:
    """The value and its margin, if it has one."""
    return f"{digits(value, margin)} +- {digits(margin, margin)}" if value is not None and margin else digits(value)


def digits(value: float | None, margin: float | None = None) -> str:
    """As far as the first two digits of the margin reach. With none, four significant digits."""
    if value is None:
        return MISSING
    count, scale = (2, margin) if margin else (4, abs(value) or 1)
    decimals = count - 1 - math.floor(math.log10(float(f"{scale:.{count}g}")))
    return f"{round(value, decimals) + 0.0:,.{max(0, decimals)}f}"


def heading(source: str, hardware: Sequence[Mapping[str, Any]]) -> str:
    """Say what was measured: the models, and which GPUs they are if those are few."""
    if source == "simulated":
        return "Simulated energy: no GPU was measured"
    if source == "none":
        return "No energy sensor: times only"
    kind = _kind(hardware[0] if hardware else {}).upper()
    names = gpu_names(each for each in hardware if each.get("index") is not None)
    which = f" ({', '.join(names.values())})" if 0 < len(names) == len(hardware) <= MAX_NAMED_GPUS else ""
    how = ", from power readings" if source == "power_samples" else ""
    return f"{kind} energy on {models_text(hardware)}{which}{how}"


def models_text(hardware: Sequence[Mapping[str, Any]]) -> str:
    """Count the devices of each model."""
    models = Counter(printable(each["name"] or f"an unnamed {_kind(each).upper()}") for each in hardware)
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in models.items())


def quality_note(record: Mapping[str, Any]) -> str:
    spoiled = spoiling(record["flags"])
    verdict = f"Quality: {record['quality']}." + (f" SPOILED by {', '.join(spoiled)}." if spoiled else "")
    return " ".join([verdict, *notes(record["flags"]).values()])


def total_text(record: Mapping[str, Any]) -> str:
    """Give a record's total with its margin."""
    return f"{number(record['total_j'], total_margin_j(record))} J, idle included"


def call_text(figures: Mapping[str, Any]) -> str:
    """Give the energy of one of a task's calls with idle, and above idle if that is known."""
    margin_mj, above_mj = figures["margin_mj_per_task"], figures["idle_adjusted_mj_per_task"]
    text = f"{digits(figures['unadjusted_mj_per_task'], margin_mj)} mJ {WITH_IDLE}"
    return text if above_mj is None else f"{text} ({number(above_mj, margin_mj)} {ABOVE_IDLE})"


def record_table(record: Mapping[str, Any]) -> Table:
    tasks, devices = record["tasks"], record["hardware"]
    waits_j, whole_j = record.get("waits_j"), record.get("whole_gpu_j")
    if not tasks:
        return Table("", note="No task was tracked.")
    sentences = [
        f"Total {total_text(record)}." if record["total_j"] is not None else "",
        f"That is an estimated share of the {digits(whole_j)} J that the GPU drew." if whole_j else "",
        f"Apart from that, {number(waits_j)} J went on measuring idle power." if waits_j else "",
        "Idle power was given, not measured." if record["idle_source"] == "given" else "",
        quality_note(record),
        footprint_text(record.get("footprint")),
    ]
    first = devices[0] if devices else {}
    lines = [*token_lines(record.get("tokens")), *_host_lines(record, record["task"], first), *finding_lines(record)]
    table = task_table(record, MAX_ROWS)
    return table._replace(
        title=heading(record["source"], devices),
        note=_note(sentences, lines),
        names=names_in(record),
    )


def token_figure_texts(tokens: Mapping[str, Any] | None) -> dict[str, str]:
    """Give the energy of each kind of token with its margin, by what it is for."""
    if not tokens:
        return {}
    kinds = {"prompt": "prompt token", "output": "output token"}
    if tokens["output_mj_per_token"] is None:
        kinds = {"with_prefill": "output token, prefill included"}
    return {
        what: f"{number(tokens[f'{kind}_mj_per_token'], tokens[f'{kind}_margin_mj'])} mJ"
        for kind, what in kinds.items()
        if tokens[f"{kind}_mj_per_token"] is not None
    }


def token_count_text(tokens: Mapping[str, Any]) -> str:
    """Give the counts of tokens, and the batch size and the lengths that their energy depends on."""
    prompt, cached, output = (tokens[f"{kind}_tokens"] for kind in ("prompt", "cached_prompt", "output"))
    counts = f"{output:,.0f} output tokens"
    counts = counts if prompt is None else f"{prompt:,.0f} prompt tokens and {counts}"
    counts += f", with {cached:,.0f} more prompt tokens from a cache." if cached else "."
    names = {
        "batch size": "mean_batch_size",
        "prompt length": "mean_prompt_length",
        "output length": "mean_output_length",
    }
    means = [f"{name} {tokens[key]:,.1f}" for name, key in names.items() if tokens[key] is not None]
    return f"{counts} Mean {', '.join(means)}." if means else counts


def token_lines(tokens: Mapping[str, Any] | None) -> list[str]:
    """Say what a record's `tokens` block holds."""
    if not tokens:
        return []
    figures = " and ".join(f"{text} per {what}" for what, text in token_figure_texts(tokens).items())
    lines = [figures and f"With idle, {figures}.", tokens["no_split_reason"], token_count_text(tokens)]
    return [printable(line) for line in lines if line]


def finding_lines(record: Mapping[str, Any]) -> list[str]:
    lines = [verdict_text(record["tuning"])] if record.get("tuning") else []
    for each in record.get("findings", ()):
        saving_j, total_j = each["saving_j"], record["total_j"]
        saving = f"Save up to about {saving_j:,.0f} J ({saving_j / total_j:.0%}). " if saving_j and total_j else ""
        lines.append(f"{saving}{each['evidence']} {each['remedy']}")
    return lines


def tuning_table(tuning: Mapping[str, Any], source: str) -> Table:
    """Give all that a search tried, the cheapest first, and its verdict."""
    figures, unit = ("power_limit_w", "mj_per_sample", "ms_per_sample"), tuning.get("unit", "sample")
    return Table(
        f"{'Simulated energy' if source == 'simulated' else 'Energy'} by candidate, idle included",
        ("candidate", "limit, W", f"mJ/{unit}", f"ms/{unit}", "status"),
        [
            (str(row["name"]), *(number(row[key]) for key in figures), row["status"].replace("_", " "))
            for row in tuning["candidates"]
        ],
        verdict_text(tuning),
    )


def names_in(record: Mapping[str, Any]) -> list[str]:
    """List what the user has named in a record, which is to be shown as it was typed."""
    candidates = (record.get("tuning") or {}).get("candidates", ())
    return [*record["tasks"], *(row["name"] for row in candidates)]


def task_table(record: Mapping[str, Any], max_rows: int) -> Table:
    """Give each task's figures for one call, and its whole energy with that of the tasks indented under it."""
    tasks, total_j, tree = record["tasks"], record["total_j"], task_tree(record)
    units = {figures.get("unit") or "sample" for figures in tasks.values() if figures["samples"]}
    unit = min(units) if len(units) == 1 else "sample"
    each = "call" if any(call(name) == "call" for name in tasks) else "step"
    headings = {
        "name": "task",
        "count": f"{each}s",
        "with_idle": f"mJ/{each}\n{WITH_IDLE}",
        "per_sample": f"mJ/{unit}\n{WITH_IDLE}",
        "above_idle": f"mJ/{each}\n{ABOVE_IDLE}",
        "time": f"ms/{each}",
        "whole": f"J in all\n{WITH_IDLE}",
        "share": "share",
    }
    named = [(share.task, share) for share in tree if share.task is not None]
    rows = [
        _task_cells(tasks[name], unit) | _share_cells(name[:MAX_NAME], share.depth, share.whole_j, total_j)
        for name, share in named[:max_rows]
    ]
    rows += _left_out_rows([share for _, share in named[max_rows:]], total_j)
    rows += [_share_cells(untracked_name(tasks), 0, share.whole_j, total_j) for share in tree if share.task is None]
    if len(tree) == len(named):  # the tasks overlapped, so their shares do not add up
        del headings["share"]
    return _table_of_known(headings, rows)


def result_table(result: Mapping[str, Any]) -> Table:
    summary, gpu = result["summary"], result["hardware"]
    margin_mj = summary["idle_adjusted_mj_per_task"]["margin"]
    headings = {
        "name": "trial",
        "count": "calls",
        "with_idle": f"mJ/call\n{WITH_IDLE}",
        "per_sample": f"mJ/{result.get('unit') or 'sample'}\n{WITH_IDLE}",
        "above_idle": f"mJ/call\n{ABOVE_IDLE}",
        "time": "ms/call",
    }

    def cells(figures: Mapping[str, Any]) -> dict[str, str]:
        return {
            "with_idle": digits(figures["unadjusted_mj_per_task"], margin_mj),
            "per_sample": per_sample_text(figures, margin_mj),
            "above_idle": digits(figures["idle_adjusted_mj_per_task"], margin_mj),
            "time": digits(figures["wall_ms_per_task"]),
        }

    trials = result["trials"]
    rows = [cells(trial) | {"name": str(trial["trial"]), "count": f"{trial['invocations']:,}"} for trial in trials]
    # Every call has the same samples, so the first trial's counts hold for the mean.
    means = trials[0] | {figure: summary[figure]["mean"] for figure in summary}
    rows.append(cells(means) | {"name": "mean", "above_idle": number(means["idle_adjusted_mj_per_task"], margin_mj)})
    sentences = [STOPPED.get(result["stopped_by"], ""), quality_note(result), footprint_text(result["footprint"])]
    return _table_of_known(headings, rows)._replace(
        title=heading(result["source"], [gpu | {"name": gpu["gpu"]}]),
        note=_note(sentences, _host_lines(result, None, gpu)),
    )


def _table_of_known(headings: Mapping[str, str], rows: Sequence[Mapping[str, str]]) -> Table:
    """Make a table of the columns in which any row has a figure."""
    columns = [column for column in headings if any(row.get(column, MISSING) != MISSING for row in rows)]
    return Table("", [headings[each] for each in columns], [[row.get(each, "") for each in columns] for row in rows])


def _note(sentences: Iterable[str], lines: Iterable[str]) -> str:
    return "\n".join([" ".join(filter(None, sentences)), *lines])


def _task_cells(figures: Mapping[str, Any], unit: str) -> dict[str, str]:
    """Give a task's figures for one call. The one per sample names its unit if that is not the column's."""
    margin_mj = figures["margin_mj_per_task"]
    per_sample = per_sample_text(figures, margin_mj)
    if per_sample != MISSING and (its_unit := figures.get("unit") or "sample") != unit:
        per_sample += f"/{its_unit}"
    return {
        "count": f"{figures['invocations']:,}",
        "with_idle": digits(figures["unadjusted_mj_per_task"], margin_mj),
        "per_sample": per_sample,
        "above_idle": number(figures["idle_adjusted_mj_per_task"], margin_mj),
        "time": digits(figures["cuda_ms_per_task"] or figures["wall_ms_per_task"]),
    }


def per_sample_text(figures: Mapping[str, Any], margin_mj: float | None) -> str:
    """Give the energy of a sample with idle, to the digits that the margin of a call supports."""
    samples = figures.get("samples")
    sample_margin_mj = margin_mj * figures["invocations"] / samples if margin_mj and samples else None
    return digits(with_idle_mj_per_sample(figures), sample_margin_mj)


def _share_cells(name: str, depth: int, energy_j: float | None, total_j: float | None) -> dict[str, str]:
    cells = {"name": "  " * depth + name, "whole": MISSING, "share": MISSING}
    if energy_j is not None and total_j:
        cells |= {"whole": digits(energy_j, total_j / 100), "share": f"{energy_j / total_j:.1%}"}
    return cells


def _left_out_rows(shares: Sequence[Share], total_j: float | None) -> Iterator[dict[str, str]]:
    """Sum up the tasks that there is no room for. Those inside the last that is shown stay indented under it."""
    inner = list(itertools.takewhile(lambda share: share.depth > 0, shares))
    for group in (inner, shares[len(inner) :]):
        if group:
            depth = min(share.depth for share in group)
            energy_j = sum(share.whole_j or 0 for share in group if share.depth == depth)
            yield _share_cells(
                f"{len(group):,} more {'task' if len(group) == 1 else 'tasks'}", depth, energy_j, total_j
            )


def _kind(device: Mapping[str, Any]) -> str:
    return str(device.get("kind", "gpu"))


def _host_lines(record: Mapping[str, Any], task: str | None, first_device: Mapping[str, Any]) -> Iterator[str]:
    relation = "apart" if _kind(first_device) == "gpu" else "of that"
    for kind in HOST_KINDS:
        if (section := record.get(kind)) and (tasks := section["tasks"]):
            name = task if task and task in tasks else next(iter(tasks))
            total = f"Total {total_text(section)}. {quality_note(section)}"
            yield f"{kind.upper()}, {relation}: {call_text(tasks[name])} for each {invocation(name)}. {total}"
