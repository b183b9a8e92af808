"""What an audit found, as JSON and as a table."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from energy_tracking.analysis.flags import Flags, doubts, notes, spoiling
from energy_tracking.record.table import Table
from energy_tracking.record.text import digits, number

ROUNDING = 1e-7  # of a figure: what the arithmetic on stored readings can lose
MAX_SHOWN = 10


class Row(NamedTuple):
    """A trial, or else a task over the whole run."""

    trial: int | None
    task: str | None
    invocations: int
    idle_adjusted_mj_per_task: float | None
    margin_mj_per_task: float | None
    unadjusted_mj_per_task: float | None
    paired_idle_w: float | None


class Difference(NamedTuple):
    """A figure as it was stated, beside what recomputing it gave."""

    place: str
    stated: float | None
    recomputed: float | None


@dataclass
class Findings:
    """What an audit of one result found."""

    name: str
    recomputed_from: str
    simulated: bool = False
    trials: list[Row] = field(default_factory=list)
    flags: Flags = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)
    figures_checked: int = 0

    @property
    def passed(self) -> bool:
        return not self.differences and not spoiling(self.flags)

    def check(self, place: str, stated: float | None, recomputed: float | None, within: float = 0.0) -> None:
        self.figures_checked += 1
        if stated is None or recomputed is None:
            agree = stated is recomputed
        else:
            agree = math.isclose(stated, recomputed, rel_tol=ROUNDING, abs_tol=within)
        if not agree:
            self.differences.append(Difference(place, stated, recomputed))

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "trials": [row._asdict() for row in self.trials],
            "differences": [difference._asdict() for difference in self.differences],
            "spoiled_by": spoiling(self.flags),
            "passed": self.passed,
        }

    def table(self) -> Table:
        rows = [
            (
                " ".join(str(part) for part in (row.task, row.trial) if part is not None),
                f"{row.invocations:,}",
                number(row.idle_adjusted_mj_per_task, row.margin_mj_per_task),
                digits(row.unadjusted_mj_per_task, row.margin_mj_per_task),
                digits(row.paired_idle_w),
            )
            for row in self.trials
        ]
        spoiled, differences = spoiling(self.flags), self.differences
        lines = [f"{', '.join(each.causes)}{' (spoils)' * each.spoils}: {each}" for each in doubts(self.flags)]
        lines += notes(self.flags).values()
        lines += [
            f"{place} is {stated}, but recomputes to {again}." for place, stated, again in differences[:MAX_SHOWN]
        ]
        agreement = (
            f"{len(differences)} of {self.figures_checked} figures differ" if differences else "The figures agree"
        )
        lines.append(
            f"{'PASSED' if self.passed else 'FAILED'}. {agreement}, and {'a' if spoiled else 'no'} flag spoils them."
        )
        return Table(
            f"{self.name}, recomputed from its {self.recomputed_from}{' (simulated)' * self.simulated}",
            ("", "invocations", "mJ above idle", "mJ with idle", "idle W"),
            rows,
            "\n".join(lines),
        )
