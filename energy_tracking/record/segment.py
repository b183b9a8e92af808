"""The unit of storage: one run's part of one device up to a flush, with the nearest idles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from energy_tracking.analysis.baseline import Baseline, Idles, pair
from energy_tracking.analysis.data import Z_95, CounterValue, Window
from energy_tracking.analysis.flags import Flags, flag
from energy_tracking.analysis.idle import Idle
from energy_tracking.analysis.totals import Totals, Usage
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.errors import InputError
from energy_tracking.options import Tariff
from energy_tracking.record.reading import parsed
from energy_tracking.record.tokens import Tokens
from energy_tracking.record.upgrade import upgrade

FORMAT_VERSION = 1
WITHIN = "ENERGY_TRACKING_WITHIN"


@dataclass(frozen=True)
class Checks:
    """The hashes taken around one task."""

    state_before: str | None = None
    state_after: str | None = None
    state_must_repeat: bool = False
    predictions: str | None = None


@dataclass(frozen=True)
class Process:
    """The process that measured a segment."""

    clock_zero_unix_s: float  # add it to a time in the segment for the time of day
    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class Attempt:
    """One call of fit. A resume is a further attempt at the same training."""

    training_id: str
    started_unix_s: float
    # By segment and task, the earlier attempts' sums at the checkpoint that this one began from.
    kept: dict[str, dict[str, Totals]] = field(default_factory=dict)
    earlier_run_id: str | None = None  # the MLflow run that wrote that checkpoint


@dataclass(frozen=True)
class LoaderSettings:
    """How a DataLoader was set up, so that no finding advises what is already so."""

    workers: int
    has_persistent_workers: bool


@dataclass(frozen=True)
class Segment:
    """One run's part of one device, in one process and up to a flush, with the nearest idles."""

    id: str
    pair_id: str  # shared by the segments that saw the same invocations on different devices
    device: DeviceInfo | None
    clock: str  # "cuda" or "host"
    opened_s: float  # on its process's `perf_counter` clock, as are all its times
    closed_s: float
    idle_before: Idle | None
    idle_after: Idle | None
    given_idle_w: float | None  # the power that was given in place of those idles
    opening_idle_w: float | None  # which recomputing from the trace starts from
    tick_period_s: float | None  # between the sensor's updates, as the fit found it
    total_j: float  # from its first span's start to its last one's end
    tasks: dict[str, Totals]
    checks: dict[str, Checks]
    flags: Flags
    scope: str | None
    trial: int | None  # its number, under `measure`
    environment: dict[str, Any]  # what the record says of the software
    # Each later field needs a default, for the segments that were stored before it.
    finished: bool = True  # if not, these are the sums so far, and a later version may replace them
    process: Process | None = None
    busy_until_s: float | None = None  # when its last span ended
    joint_id: str | None = None  # shared by the segments that the ranks of one job measured together
    attempt: Attempt | None = None
    aliases: dict[str, str] = field(default_factory=dict)  # the task behind a name such as step#1, in stored ones
    readings: dict[str, float] = field(default_factory=dict)  # the means of its telemetry
    peaks: dict[str, float | None] = field(default_factory=dict)
    tariff: Tariff | None = None
    pauses: list[Idle] = field(default_factory=list)  # in the work, which stand in for an idle in another state
    reading_w: float = 0.0  # what our own reads drew, and was taken out of its sums but not of its idles
    by_protocol: bool = False  # if so, paired idle is subtracted as it is, and the corrections only widen the margin
    usage: dict[str, Usage] | None = None  # by task
    units: dict[str, str] = field(default_factory=dict)  # what each task's samples are, where that is known
    after_work_w: float | None = None  # in the second after its last span, with the clocks still up
    tuning: dict[str, Any] | None = None  # what a search for a power limit found
    within: str | None = None  # the task of another process, `energy-tracking run`, that all its tasks are inside
    revision: int = 0  # of two versions with one id, the higher replaces the lower
    waits: list[Window] = field(default_factory=list)  # for idle power, by its process
    reading_error_w: float = 0.0  # the standard deviation of `reading_w`
    shared_j: float = 0.0  # what the device drew for other runs and other programs, during the time of `total_j`
    busy_until_mj: float | None = None  # the counter at `busy_until_s`
    is_replayable: bool = True  # whether its trace holds all the spans that decided its sums
    loading_s: dict[str, float] = field(default_factory=dict)  # by task, that the host waited for a loader's batches
    loaders: dict[str, LoaderSettings] = field(default_factory=dict)  # by task, the one that it waited for last
    tracked_by: str | None = None  # "lightning", "transformers", "autolog" or "watch"; None for any other way
    has_power_limit: bool = False  # whether a limit, or a search for one, was asked for
    may_queue_work: bool = False  # whether it has a function or a block that was given no `synchronize`
    has_side_streams: bool = False  # whether such a function or block may have used several of torch's streams
    stopped_by: str | None = None  # "budget", if that ended its attempt at a training
    progress: list[tuple[float, float]] = field(default_factory=list)  # times, and the joules charged by then
    tokens: Tokens | None = None  # fitted from outside a server, for all its GPUs. One segment of a pair has them
    generated: Tokens | None = None  # the counts of its calls of a model's `generate`, whose energy is in `tasks`

    @classmethod
    def from_json(cls, document: Any, origin: object = "The segment") -> Segment:
        """`origin` names the document in an InputError."""
        check_version(document.get("format_version") if isinstance(document, dict) else None, origin)
        parsed(cls, document, origin)  # so that `upgrade` can rely on the layout
        return parsed(cls, upgrade("segment", document), origin)

    @property
    def source(self) -> str:
        return self.device.source if self.device else "none"

    @property
    def idles(self) -> Idles:
        return Idles.of(self.idle_before, self.idle_after, self.pauses)

    @property
    def paired(self) -> Baseline | None:
        if self.given_idle_w is not None:
            return Baseline(self.given_idle_w, doubt_w=self.reading_error_w)
        return pair(self.idle_before, self.idle_after) or pair(*self.idles.of_work)

    def baseline(self, totals: Totals) -> Baseline | None:
        """Give what is subtracted from one of its tasks: this program's part of the GPU's idle power."""
        whole = self._gpu_baseline(totals)
        return whole and replace(whole, power_w=whole.power_w * totals.conditions.idle_share)

    def _gpu_baseline(self, totals: Totals) -> Baseline | None:
        if (paired := self.paired) is None or self.given_idle_w is not None:
            return paired
        followed = self.idles.baseline(totals.conditions, totals.busy_s)
        if followed and self.by_protocol:
            return replace(paired, doubt_w=followed.doubt_w + abs(followed.power_w - paired.power_w) / Z_95)
        return followed and replace(followed, power_w=followed.power_w - self.reading_w)

    @property
    def first(self) -> CounterValue | None:
        """The start of its first span that the sensor covered."""
        firsts = [totals.first for totals in self.tasks.values() if totals.first]
        return min(firsts, key=lambda reading: reading.time_s, default=None)

    @property
    def rank(self) -> int:
        return self.process.rank if self.process else 0

    @property
    def joint(self) -> str:
        """What it has in common with all that were measured with it, on any rank."""
        return self.joint_id or self.pair_id

    def usage_of(self, task: str) -> Usage:
        return (self.usage or {}).get(task) or Usage()

    def unix_s(self, time_s: float) -> float:
        """One of its times as a time of day. A segment that does not name its process comes before all that do."""
        return time_s + (self.process.clock_zero_unix_s if self.process else 0.0)

    def cut_off(self) -> Segment:
        """As it stands if its process never finishes it."""
        return self if self.finished else replace(self, flags=self.flags | flag("killed"))

    def brief(self) -> Segment:
        """Without the list of packages, which is most of its size."""
        return replace(self, environment={key: self.environment[key] for key in self.environment if key != "packages"})

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def latest(segments: Iterable[Segment]) -> list[Segment]:
    """Keep the newest version of each, the oldest segment first. Of two that are alike, the later given stays."""
    newest: dict[str, Segment] = {}
    for segment in segments:
        newest[segment.id] = max(segment, newest.get(segment.id, segment), key=version)
    return sorted(newest.values(), key=lambda each: (each.unix_s(each.opened_s), each.rank))


def updated(earlier: Iterable[Segment], now: Sequence[Segment]) -> list[Segment]:
    """`now` has all that are being measured. An unfinished one that it lacks was of a GPU that the job never used."""
    ids = {segment.id for segment in now}
    return latest([*(segment for segment in earlier if segment.finished or segment.id in ids), *now])


def version(segment: Segment) -> tuple[bool, int, float]:
    """Give the key by which the versions of one segment are ordered."""
    return segment.finished, segment.revision, segment.total_j


def segments_to_json(segments: Iterable[Segment]) -> list[dict[str, Any]]:
    return [segment.to_json() for segment in segments]


def segments_from_json(documents: Any, origin: object) -> list[Segment]:
    if not isinstance(documents, list):
        raise InputError(f"{origin} is not a list of segments. Use the file as it was written.")
    return [Segment.from_json(document, origin) for document in documents]


def check_version(stated: object, origin: object) -> None:
    if type(stated) is not int:
        raise InputError(f"{origin} has no format_version, so energy-tracking did not write it. Check the path.")
    if stated > FORMAT_VERSION:
        raise InputError(
            f"{origin} has format version {stated}, and this release reads up to {FORMAT_VERSION}. Upgrade "
            "energy-tracking."
        )
