"""Opens a run that was logged earlier, from MLflow or from a file."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from energy_tracking import packages
from energy_tracking.console import printable
from energy_tracking.errors import InputError
from energy_tracking.export import mlflow_runs, mlflow_store
from energy_tracking.export.files import read_series
from energy_tracking.export.keys import FOLDER, RECORD, charted_series
from energy_tracking.export.uris import database_file, public_uri
from energy_tracking.export.user_metrics import History, user_metrics
from energy_tracking.record.cumulative import Cumulative, cumulative, need_trace
from energy_tracking.record.folder import SEGMENTS, TRACE, UNFINISHED, read_record, read_segments
from energy_tracking.record.merge import Record
from energy_tracking.record.segment import Segment
from energy_tracking.report.drawing import Series

if TYPE_CHECKING:
    from mlflow.entities import Run
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

RUN_ID = re.compile(r"[0-9a-f]{32}")
FAILED = ("FAILED", "KILLED")  # MLflow's statuses for a run that did not reach its end
# A NaN comes as an infinity. Without the order, SQLite would search that key's points of all runs for each run.
POINTS_QUERY = (
    "SELECT timestamp, step, CASE WHEN is_nan THEN 9e999 ELSE value END FROM metrics "
    "WHERE run_uuid = ? AND key = ? ORDER BY step"
)
LOCK_WAIT_S = 20.0  # for a job that is writing to a SQLite store, as long as MLflow waits
MAX_LISTED, MAX_EXPERIMENTS_LISTED = 5, 20


class StoredRun:
    """A run that was logged earlier. Its `store`, `run_id` and MLflow `status` are None for a file."""

    def __init__(
        self,
        name: str,
        record: Record,
        *,
        folder: Path | None = None,
        store: Store | None = None,
        logged: Run | None = None,
    ) -> None:
        self.name, self.record, self.store = printable(name), record, store
        self.run_id: str | None = logged.info.run_id if logged else None
        self.status: str | None = logged.info.status if logged else None
        self.params: dict[str, str] = dict(logged.data.params) if logged else {}
        self.metrics = user_metrics(logged.data.metrics) if logged else {}  # the last value of each
        self._folder, self._logged = folder, logged

    def folder(self) -> Path | None:
        """A local copy of its energy/ artifacts, which lasts as long as this object. None for a record on its own."""
        if self._folder is None and self.store and self.run_id:
            self._download = tempfile.TemporaryDirectory(prefix="energy-")
            self._folder = self.store.download(self.run_id, FOLDER, self._download.name)
        return self._folder

    def series(self) -> Series:
        """The points by step of its largest tasks. A record on its own has none."""
        if self.store and self.run_id:
            return self.store.series(self.run_id, self.record["tasks"])
        return read_series(self._folder, self.record["tasks"]) if self._folder else {}

    @property
    def earlier_run_ids(self) -> set[str]:
        """The other MLflow runs whose training it resumed, and whose energy it holds too."""
        attempts = [each.attempt for each in self._segments if each.attempt] if self.record.get("resumes") else []
        return {each.earlier_run_id for each in attempts if each.earlier_run_id} - {self.run_id}

    def history(self, metric: str) -> History:
        """Read one of the user's metrics, through all the attempts at its training. A file has no points."""
        if not (self.store and self.run_id):
            return History.of([])
        return self.store.history([*sorted(self.earlier_run_ids), self.run_id], metric)

    def cumulative(self) -> Cumulative | None:
        """Read how its total grew over time, or return None if it lacks some of the segments that say so."""
        if not (self.store and self._logged) or {*self.record.get("segments", ())} - {s.id for s in self._segments}:
            return None
        if not need_trace(self._segments):
            return cumulative(self._segments)
        with self.store.artifacts(self._logged, TRACE) as folder:
            return cumulative(self._segments, folder)

    @cached_property
    def _segments(self) -> list[Segment]:
        """Empty where they cannot be read, so that one damaged run does not hold up a sweep's comparison."""
        if self.store and self._logged:
            with contextlib.suppress(InputError), self.store.artifacts(self._logged, SEGMENTS, UNFINISHED) as folder:
                return [each.brief() for each in read_segments(folder)]
        return []


def open_run(source: str | os.PathLike[str], tracking_uri: str | None = None) -> StoredRun:
    """`source` is a record file, a folder that holds one, or the id or name of an MLflow run."""
    if file := record_file(source):
        beside = file.name == RECORD and any((file.parent / part).is_dir() for part in (SEGMENTS, UNFINISHED))
        return StoredRun(str(source), read_record(file), folder=file.parent if beside else None)
    store = Store(tracking_uri)
    return store.opened(store.find(str(source)))


def record_file(source: str | os.PathLike[str]) -> Path | None:
    """None if `source` is rather a run's id or name. A folder of checkpoints may well have that name too."""
    path = Path(source)
    if os.path.isdir(path):
        found = next((file for file in (path / RECORD, path / FOLDER / RECORD) if file.is_file()), None)
    else:
        is_file = os.path.exists(path) or not isinstance(source, str) or path.suffix.lower() == ".json"
        found = path if is_file else None
    if found is None:
        packages.require(f"{str(source)!r} is no record file, nor a folder with one. Finding a run by name", "mlflow")
    return found


class Store:
    """An MLflow store. Whatever goes wrong with it is an InputError."""

    def __init__(self, tracking_uri: str | os.PathLike[str] | None = None, create: bool = False) -> None:
        self.uri = mlflow_store.absolute(tracking_uri or mlflow_runs.tracking_uri())
        if (file := database_file(self.uri)) and not (create or file.is_file()):
            raise InputError(
                f"There is no MLflow store at {file}. Run this where the job ran, or give --tracking-uri or "
                "MLFLOW_TRACKING_URI."
            )
        self._place = file.parent if file else _local_path(self.uri)  # None for a server
        with self.asking("open it"):
            self.client = mlflow_store.connect(self.uri)

    def __str__(self) -> str:
        return public_uri(self.uri)

    @contextlib.contextmanager
    def asking(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = mlflow_store.cause(error, self.uri)
            raise InputError(f"MLflow at {self}: could not {purpose} ({cause}). Check the tracking URI.") from error

    def find(self, id_or_name: str) -> Run:
        with self.asking(f"look up {id_or_name!r}"):
            if RUN_ID.fullmatch(id_or_name) and (run := self._with_id(id_or_name)):
                return run
            # MLflow's filters have no escapes, so odd characters become wildcards and the match is made here.
            pattern = re.sub(r"[^A-Za-z0-9 .-]", "_", id_or_name)
            experiments = [each.experiment_id for each in _all_pages(self.client.search_experiments)]
            similar = self._search(experiments, f"attributes.run_name LIKE '{pattern}'")
        runs = [run for run in similar if run.info.run_name == id_or_name]
        runs = [run for run in runs if is_tracked(run)] or runs
        if not runs:
            raise InputError(
                f"{id_or_name!r} is no record file, and no run's id or name in {self}. Check the spelling."
            )
        if len(runs) > 1:
            ids = ", ".join(run.info.run_id for run in runs[::-1][:MAX_LISTED])
            raise InputError(f"{len(runs)} runs are named {id_or_name!r}. Give an id. The newest come first: {ids}.")
        return runs[0]

    def runs_of(self, experiment: str | int) -> list[Run]:
        """The oldest first, of which at least one was tracked. `experiment` is a name, or else an id."""
        experiment = str(experiment)
        with self.asking(f"list the runs of {experiment!r}"):
            known = _all_pages(self.client.search_experiments)
            ids = {each.experiment_id: each.experiment_id for each in known}
            ids |= {each.name: each.experiment_id for each in known}
            found = ids.get(experiment) or ids.get(experiment.strip())
            runs = self._search([found]) if found else []
        if not any(map(is_tracked, runs)):
            problem = (
                f"No run of {experiment!r} has energy figures" if found else f"There is no experiment {experiment!r}"
            )
            names = ", ".join(repr(each.name) for each in known[:MAX_EXPERIMENTS_LISTED])
            more = " and older ones" * (len(known) > MAX_EXPERIMENTS_LISTED)
            raise InputError(f"{problem} in {self}. Its experiments are {names}{more}.")
        return runs

    def tracked_experiments(self) -> dict[str, str]:
        """The names of those that have a run with energy figures, by id, the newest first."""
        with self.asking("list the experiments"):
            return {
                each.experiment_id: each.name
                for each in _all_pages(self.client.search_experiments)
                if self.client.search_runs([each.experiment_id], "tags.energy.source LIKE '%'", max_results=1)
            }

    def files(self, run_id: str) -> list[str]:
        """The paths of what stands in the run's energy folder."""
        return [file.path for file in self._repository(run_id).list_artifacts(FOLDER)]

    def opened(self, run: Run) -> StoredRun:
        run_id, name = run.info.run_id, run.info.run_name or run.info.run_id
        if not is_tracked(run) and run.info.status in FAILED:
            raise InputError(f"Run {name!r} failed before it logged any energy. Run it to its end.")
        if not is_tracked(run):
            raise InputError(f"Run {name!r} has no energy record. Give a run that was tracked, and has ended.")
        with self.artifacts(run, RECORD) as folder:
            if not (folder / RECORD).is_file():
                raise InputError(
                    f"Could not fetch {FOLDER}/{RECORD} of run {run_id}. Check that the run has ended, and that its "
                    "artifacts can be reached from here."
                )
            record = read_record(folder / RECORD, f"The record of run {name!r}")
        return StoredRun(name, record, store=self, logged=run)

    @contextlib.contextmanager
    def artifacts(self, run: Run, *names: str) -> Iterator[Path]:
        """A folder with those of the run's energy/ artifacts that it has. Local ones are read in place."""
        if local := self._local_artifacts(run):
            yield local / FOLDER
            return
        with self.asking(f"list the artifacts of run {run.info.run_id}"):
            paths = self.files(run.info.run_id)
        with tempfile.TemporaryDirectory(prefix="energy-") as folder:
            for name in (name for name in names if f"{FOLDER}/{name}" in paths):
                self.download(run.info.run_id, f"{FOLDER}/{name}", folder).rename(Path(folder, name))
            yield Path(folder)

    def series(self, run_id: str, tasks: Iterable[str]) -> Series:
        with self.asking(f"read the metrics of run {run_id}"):
            keys = charted_series(self.client.get_run(run_id).data.metrics, tasks)
            histories = {task: self.client.get_metric_history(run_id, key) for task, key in keys.items()}
        # A step that was redone after a resume has two points, of which the later stands.
        return {
            task: sorted({point.step: point.value for point in sorted(points, key=attrgetter("timestamp"))}.items())
            for task, points in histories.items()
        }

    def history(self, run_ids: Iterable[str], metric: str) -> History:
        """Read a metric's points from those runs. A run that is not in this store has none."""
        with self.asking(f"read the metric {metric!r}"):
            return History.of(chain.from_iterable(self._points(run_id, metric) for run_id in run_ids))

    def download(self, run_id: str, artifact: str, into: str) -> Path:
        try:
            with no_progress_bar():
                return Path(self._repository(run_id).download_artifacts(artifact, into))  # type: ignore[no-untyped-call]
        except Exception as error:
            raise InputError(
                f"Could not fetch {artifact} of run {run_id} ({mlflow_store.cause(error, self.uri)}). Check that the "
                "run has ended, and that its artifacts can be reached from here."
            ) from error

    def _points(self, run_id: str, metric: str) -> list[tuple[int, int, float]]:
        if file := database_file(self.uri):
            # MLflow makes two objects of each point, which takes many times as long as reading it.
            with contextlib.closing(sqlite3.connect(file, timeout=LOCK_WAIT_S)) as database:
                rows = database.execute(POINTS_QUERY, (run_id, metric)).fetchall()
            if rows and isinstance(rows[-1][1], bytes):  # as SQLite stores a NumPy integer, which it sorts last
                return [(ms, _as_integer(step), value) for ms, step, value in rows]
            return rows
        points = self.client.get_metric_history(run_id, metric) if self._with_id(run_id) else []
        return [(point.timestamp, point.step, point.value) for point in points]

    def _repository(self, run_id: str) -> ArtifactRepository:
        """Give the place from which the run's artifacts are read."""
        from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

        if self._place and (local := self._local_artifacts(self.client.get_run(run_id))):
            return LocalArtifactRepository(local.absolute().as_uri())
        return mlflow_store.files_of(self.client, run_id)

    def _local_artifacts(self, run: Run) -> Path | None:
        """Find the folder of the run's artifacts, or return None if they are not on this machine's disk.

        MLflow keeps their absolute path, which is stale once the project has been moved. So each tail of that path is
        tried in the store's folder and in those above it. A tail holds the run's id, so it fits no other run.
        """
        logged, run_id = _local_path(run.info.artifact_uri), run.info.run_id
        if not (logged and self._place) or run_id not in logged.parts or os.path.isfile(logged / FOLDER / RECORD):
            return logged
        tails = [Path(*logged.parts[start:]) for start in range(1, logged.parts.index(run_id) + 1)]
        moved = (folder / tail for folder in (self._place, *self._place.parents) for tail in tails)
        return next((each for each in moved if os.path.isfile(each / FOLDER / RECORD)), logged)

    def _with_id(self, run_id: str) -> Run | None:
        try:
            return self.client.get_run(run_id)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _search(self, experiment_ids: Sequence[str], condition: str = "") -> list[Run]:
        return _all_pages(self.client.search_runs, experiment_ids, condition, order_by=["attributes.start_time ASC"])


@contextlib.contextmanager
def no_progress_bar() -> Iterator[None]:
    """MLflow draws one for every download, and only this variable stops it."""
    name = "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"
    if name in os.environ:
        yield
        return
    os.environ[name] = "false"
    try:
        yield
    finally:
        os.environ.pop(name, None)


def is_tracked(run: Run) -> bool:
    return "energy.source" in run.data.tags


def _as_integer(step: int | bytes) -> int:
    return int.from_bytes(step, "little", signed=True) if isinstance(step, bytes) else step


def _local_path(uri: str) -> Path | None:
    parts = urlsplit(uri)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    return None if parts.scheme else Path(uri)


def _all_pages(search: Any, *args: Any, **kwargs: Any) -> list[Any]:
    found = list(page := search(*args, **kwargs))
    while page.token:
        found += (page := search(*args, **kwargs, page_token=page.token))
    return found
