"""What the doctor saw, and the verdict that follows from it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from energy_tracking.analysis.flags import Flags, spoiling
from energy_tracking.analysis.quiet import IdleRule
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.record.table import Table
from energy_tracking.record.text import digits, number
from energy_tracking.tools.doctor.rest import REFERENCE_W, RESOLVED, Rest

EMPTY_W = 1.0  # how far from zero an empty trial may read, beyond its margin
LEAST_LOAD_W = 20.0
REPEATABLE = 0.03  # how far two trials of the load may differ, beyond their margins, as the GPU warms
VERDICTS = {
    "sound": "The sensor is sound.",
    "untested_under_load": "The sensor is sound at rest. torch has no GPU here, so it was not tried under load.",
    "untrustworthy": "Do not trust this GPU's figures until the faults above are mended.",
    "no_sensor": "There is no sensor to examine.",
}


@dataclass(frozen=True)
class Reading:
    """One trial, above idle."""

    mj_per_call: float
    margin_mj: float
    power_w: float
    margin_w: float
    idle_w: float


@dataclass
class Diagnosis:
    """What an examination found of one GPU's sensor."""

    device: DeviceInfo | None
    rest: Rest = field(default_factory=Rest)
    source: str = "none"
    flags: Flags = field(default_factory=dict)
    empty: Reading | None = None
    singly: Reading | None = None
    block: Reading | None = None

    def note(self, task: str, record: Mapping[str, Any]) -> Reading | None:
        """Keep a trial's flags. One that is meant to read nothing rightly does."""
        self.source = record["source"]
        self.flags |= {name: text for name, text in record["flags"].items() if name != "not_above_idle"}
        figures = record["tasks"][task]
        if (energy_mj := figures["idle_adjusted_mj_per_task"]) is None:
            return None
        margin_mj, call_ms = figures["margin_mj_per_task"], 1000 * figures["busy_s"] / figures["invocations"]
        return Reading(energy_mj, margin_mj, energy_mj / call_ms, margin_mj / call_ms, figures["paired_idle_w"])

    @property
    def faults(self) -> list[str]:
        empty, singly, block = self.empty, self.singly, self.block
        faults = [self.flags[name] for name in spoiling(self.flags)]
        if self.device and empty is None:
            faults.append("An empty trial gave no figure. Check the GPU with nvidia-smi.")
        if empty and abs(empty.power_w) > empty.margin_w + EMPTY_W:
            faults.append(f"An empty trial read {empty.power_w:.1f} W above idle. Stop whatever else uses the GPU.")
        if block and block.power_w < LEAST_LOAD_W:
            faults.append(
                f"The matmul read only {block.power_w:.1f} W above idle, where {LEAST_LOAD_W:g} W is the least to "
                "expect. Measure on another GPU."
            )
        elif singly and block:
            slack_mj = math.hypot(singly.margin_mj, block.margin_mj) + REPEATABLE * block.mj_per_call
            if abs(singly.mj_per_call - block.mj_per_call) > slack_mj:
                faults.append(
                    f"The matmul read {digits(singly.mj_per_call)} mJ tracked singly and {digits(block.mj_per_call)} "
                    "mJ in one block. Let the GPU warm up and try again, or track long blocks only."
                )
        return faults

    @property
    def verdict(self) -> str:
        if self.device is None:
            return "no_sensor"
        return "untrustworthy" if self.faults else "sound" if self.block else "untested_under_load"

    @property
    def usable(self) -> bool:
        return self.verdict in ("sound", "untested_under_load")

    def to_json(self) -> dict[str, Any]:
        seen = asdict(self)
        return {
            "verdict": self.verdict,
            **{key: seen[key] for key in ("device", "source")},
            **seen["rest"],
            "idle_w": self.empty.idle_w if self.empty else None,
            "empty_trial": seen["empty"],
            "matmul_singly": seen["singly"],
            "matmul_block": seen["block"],
            "flags": self.flags,
            "faults": self.faults,
        }

    def table(self) -> Table:
        notes = [text for name, text in self.flags.items() if name not in spoiling(self.flags)]
        notes += [*self.faults, *self._advice(), f"Verdict: {VERDICTS[self.verdict]}"]
        if self.usable and (shortest_ms := self.rest.shortest_call_ms):
            notes.append(
                f"By estimate, a lone call at {REFERENCE_W:g} W above idle is resolved to {RESOLVED:.0%} from "
                f"{shortest_ms:.0f} ms up. Shorter calls are too, if they run back to back for that long."
            )
        if self.device is None:
            return Table("", note="\n".join(notes))
        title = f"{self.device}, {self.device.uuid}, source: {self.source}"
        return Table(title, ("check", "reading"), list(self._rows().items()), "\n".join(notes))

    def _advice(self) -> list[str]:
        if (settle_s := self.rest.settle_s) is None or settle_s <= IdleRule.plateau_s:
            return []
        return [f"This GPU takes {settle_s:.1f} s to settle, so pass settle_s={math.ceil(settle_s + 0.5)}."]

    def _rows(self) -> dict[str, str]:
        rest, empty, singly, block = self.rest, self.empty, self.singly, self.block
        return {
            "tick period, ms": digits(rest.tick_period_ms, 1),
            "read latency, median and 95th percentile, ms": ", ".join(
                digits(each, 0.1) for each in (rest.read_latency_ms, rest.read_latency_p95_ms)
            ),
            "effect of reading on the counter, %": number(rest.reading_effect_pct, rest.reading_effect_margin_pct),
            "counter and power reading at rest, W": f"{digits(rest.counter_w, 1)}, {digits(rest.power_reading_w, 1)}",
            "idle power, W": digits(empty.idle_w if empty else None, 1),
            "time to settle after a load, s": digits(rest.settle_s, 1),
            "empty trial, W above idle": number(empty.power_w, empty.margin_w) if empty else digits(None),
            "matmul, W above idle": number(block.power_w, block.margin_w) if block else digits(None),
            **{
                f"matmul {how}, mJ a call": number(each.mj_per_call, each.margin_mj) if each else digits(None)
                for how, each in (("tracked singly", singly), ("in one block", block))
            },
        }
