"""What a profiler found: the time by kernel, by CUDA call and by NVTX range. It holds only names and figures."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from energy_tracking.record.reading import parsed, read_json
from energy_tracking.record.segment import FORMAT_VERSION, check_version

FOLDER, FILE = "profile", "profile.json"  # in a run's energy/ folder, with the tool's name between them


@dataclass(frozen=True)
class Row:
    """One line of a profile's table: a name, and its time over all its occurrences."""

    name: str
    total_ns: int
    count: int


@dataclass(frozen=True)
class Kernel(Row):
    """A kernel's line in a profile."""

    # From ncu: means over the launches, weighted by duration. The first two are shares of the GPU's peak throughput.
    compute_pct: float | None = None
    memory_pct: float | None = None
    occupancy_pct: float | None = None
    estimated_mj_per_task: float | None = None


@dataclass(frozen=True)
class Range(Row):
    """A tracked task's line in a profile."""

    first_step: int | None = None
    last_step: int | None = None


@dataclass(frozen=True)
class Baseline:
    """A task's energy in a run with no profiler."""

    run: str
    task: str
    mj_per_task: float
    margin_mj_per_task: float | None
    idle_adjusted: bool
    source: str


@dataclass(frozen=True)
class Profile:
    """The tables that one profiler's report gave."""

    tool: str
    task: str | None = None  # with `steps`, the invocations that the tables are limited to
    steps: str | None = None
    kernels: list[Kernel] = field(default_factory=list)
    cuda_api: list[Row] = field(default_factory=list)
    ranges: list[Range] = field(default_factory=list)
    baseline: Baseline | None = None

    def beside(self, baseline: Baseline) -> Profile:
        """Shares the task's energy out by GPU time, as if every kernel drew the same power."""
        total_ns = sum(kernel.total_ns for kernel in self.kernels)
        kernels = [
            replace(
                kernel, estimated_mj_per_task=baseline.mj_per_task * kernel.total_ns / total_ns if total_ns else None
            )
            for kernel in self.kernels
        ]
        return replace(self, kernels=kernels, baseline=baseline)

    def to_json(self) -> dict[str, Any]:
        known = asdict(self, dict_factory=lambda pairs: {key: value for key, value in pairs if value is not None})
        return {"format_version": FORMAT_VERSION, **known}


R = TypeVar("R", bound=Row)


def largest_first(rows: Iterable[R]) -> list[R]:
    return sorted(rows, key=lambda row: (-row.total_ns, row.name))


def summed(kind: type[R], rows: Iterable[tuple[str, int, int]]) -> list[R]:
    """One row for each name."""
    sums: dict[str, tuple[int, int]] = {}
    for name, total_ns, count in rows:
        before_ns, before = sums.get(name, (0, 0))
        sums[name] = (before_ns + total_ns, before + count)
    return largest_first(kind(name, *figures) for name, figures in sums.items())


def read_profiles(folder: Path) -> list[Profile]:
    """Those in a run's energy/ folder."""
    profiles = []
    for path in sorted((folder / FOLDER).glob(f"*/{FILE}")):
        document = read_json(path)
        check_version(document.get("format_version") if isinstance(document, dict) else None, path)
        profiles.append(parsed(Profile, document, path))
    return profiles
