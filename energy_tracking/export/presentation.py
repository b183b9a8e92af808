"""What makes a logged run readable in MLflow's UI: its report, its description, the saved view, and joules by step.

All of it is made from what the store holds, so it is the same after a resume, a `sync` or a second process.
"""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from energy_tracking import console
from energy_tracking.analysis.flags import spoiling
from energy_tracking.analysis.search import verdict_text
from energy_tracking.errors import InputError, warn_once
from energy_tracking.export.keys import CUMULATIVE, FOLDER, RECORD, REPORT
from energy_tracking.export.stored import Store
from energy_tracking.export.uris import without_secrets
from energy_tracking.export.user_metrics import user_metrics, validation_metrics
from energy_tracking.export.view import add_view, artifact_link, view_link
from energy_tracking.record.folder import read_record
from energy_tracking.record.table import invocation, markdown_text, typeset
from energy_tracking.record.text import call_text, names_in, total_text
from energy_tracking.record.tuning import is_search
from energy_tracking.report.drawing import is_wanted, render_in_subprocess

if TYPE_CHECKING:
    from mlflow.entities import Run

MAX_CUMULATIVE_POINTS = 2500  # as many as MLflow charts of one run
DESCRIPTION = "mlflow.note.content"
MAX_DESCRIPTION = 8000  # beyond which MLflow would cut the user's text
OUR_LINE = re.compile(rf"^\*\*[\w ]+:\*\* .*\[Report\]\(#/\S*/{FOLDER}/{REPORT}\S*\)$", re.MULTILINE)


def present(tracking_uri: str, run_id: str) -> None:
    """For a run that has just ended. Its figures are safe by now, so a failure here only warns."""
    with _or_warn("the view of them", "energy-tracking ui"):
        store = Store(tracking_uri)
        run = store.client.get_run(run_id)
        add_view(store.client, experiment_id := run.info.experiment_id, run.data.metrics)
        if tracking_uri.startswith(("http://", "https://")):
            console.say(f"See this experiment's energy at {view_link(tracking_uri, experiment_id)}")
        with contextlib.suppress(InputError):  # a run with no record yet has nothing to draw
            _log_cumulative(store, run)
    if is_wanted():
        with _or_warn("their report", f"energy-tracking report {run_id}"):
            _draw_report(Store(tracking_uri), run_id)


def add_report(store: Store, run_id: str, record: Mapping[str, Any], page: str) -> None:
    """Stores the page, and links to it from the first line of the run's description."""
    store.client.log_text(run_id, page, f"{FOLDER}/{REPORT}")
    run = store.client.get_run(run_id)
    line = f"{_summary(record)} [Report]({artifact_link(run.info.experiment_id, run_id, f'{FOLDER}/{REPORT}')})"
    before = run.data.tags.get(DESCRIPTION, "")
    after, replaced = OUR_LINE.subn(lambda _: line, before, count=1)
    if not replaced:
        after = f"{line}\n\n{before}" if before else line
    if after != before and len(after) <= MAX_DESCRIPTION:
        store.client.set_tag(run_id, DESCRIPTION, after)


def _log_cumulative(store: Store, run: Run) -> None:
    """Log the energy so far at each step of the first validation metric, as MLflow joins two metrics by their steps."""
    from mlflow.entities import Metric

    metrics = validation_metrics(user_metrics(run.data.metrics))
    if not metrics or (used := store.opened(run).cumulative()) is None:
        return
    history, logged = (store.history([run.info.run_id], key) for key in (metrics[0], CUMULATIVE))
    is_new = history.unix_s > logged.unix_s.max(initial=0)  # a run may end several times
    new = list(zip(history.unix_s[is_new], history.step[is_new], used.energy_at_j(history.unix_s[is_new]), strict=True))
    thinned = new[:: -1 - len(new) // MAX_CUMULATIVE_POINTS]  # from the end, so that the last one stays
    points = [
        Metric(CUMULATIVE, round(float(joules), 3), round(1000 * at_s), int(step)) for at_s, step, joules in thinned
    ]
    store.client.log_batch(run.info.run_id, metrics=points, synchronous=True)


def _draw_report(store: Store, run_id: str) -> None:
    if f"{FOLDER}/{RECORD}" in store.files(run_id):
        with tempfile.TemporaryDirectory(prefix="energy-") as download:
            folder = store.download(run_id, FOLDER, download)
            record, name = read_record(folder / RECORD), store.client.get_run(run_id).info.run_name or run_id
            add_report(
                store,
                run_id,
                record,
                render_in_subprocess(name, folder, store.series(run_id, record["tasks"])).decode(),
            )


@contextlib.contextmanager
def _or_warn(what: str, command: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_once(without_secrets(f"The figures are logged, but not {what} ({error}). Run `{command}`."), key=what)


def as_description(markdown: str) -> str:
    """MLflow's renderer shows the backslash before some characters, and takes them as entities instead."""
    return re.sub(r"\\(.)", lambda escaped: f"&#{ord(escaped[1])};" if escaped[1] in "<&$" else escaped[0], markdown)


def _summary(record: Mapping[str, Any]) -> str:
    title = "Simulated energy" if record["source"] == "simulated" else "GPU energy"
    main = record["tasks"].get(record["task"], {})
    parts = [] if record["total_j"] is None else [total_text(record)]
    if main.get("unadjusted_mj_per_task") is None:
        parts.append("not measured")
    elif not is_search(record):
        parts.append(f"{call_text(main)} for each {invocation(record['task'])}")
    found = f"{verdict_text(record['tuning'])} In all, " if record.get("tuning") else ""
    spoiled = "SPOILED, so do not rely on these figures. " * bool(spoiling(record["flags"]))
    sentence = f"{spoiled}{found}{'; '.join(parts)}. Quality: {record['quality']}."
    return f"**{title}:** {as_description(markdown_text(typeset(sentence, names_in(record))))}"
