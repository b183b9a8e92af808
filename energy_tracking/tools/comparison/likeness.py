"""Whether two sides did the same work, and apart from that whether machine and software were the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from energy_tracking.export.stored import StoredRun
from energy_tracking.record.table import call
from energy_tracking.record.text import digits
from energy_tracking.tools.comparison.side import SAMPLE, Side
from energy_tracking.tools.comparison.work import Basis
from energy_tracking.units import listed, plural

Facts: TypeAlias = dict[str, frozenset[str]]  # for each, the values that a side's runs have

MAX_VALUE = 60
HASHES = {"state_before": "state before", "state_after": "state after", "predictions": "predictions"}
OPAQUE = {*HASHES.values(), "boards"}  # whose values tell a reader nothing


class Likeness:
    """Of other sides to one baseline, whose facts it gathers once."""

    def __init__(self, baseline: Side) -> None:
        self._baseline = baseline
        self._of_baseline = functools.cache(functools.partial(_facts, baseline))

    def work(self, other: Side, basis: Basis) -> dict[str, Any]:
        unit = None if len(basis.units) > 1 else basis.unit or SAMPLE
        agreeing, differing = self._split(other, _work, (basis.ours.task, basis.theirs.task), unit)
        if differing:
            how = "was done differently" if unit and plural(unit) in agreeing else "was not the same"
            text = f"The work {how}: {listed(differing)}."
            text += f" The runs agree in {listed(agreeing)}." if agreeing else ""
        elif set(agreeing) & OPAQUE:
            text = f"The work was the same: the runs agree in {listed(agreeing)}."
        elif agreeing:
            text = f"The work looks the same in {listed(agreeing)}, but there is no hash to confirm it."
        else:
            text = "There is no count or hash to tell whether the work was the same."
        if params := self._split(other, _params)[1]:
            text += f" The params differ: {listed(params)}."
        return {"same": not differing if agreeing or differing else None, "text": text}

    def machine(self, other: Side) -> dict[str, Any]:
        return _verdict("The machine", self._split(other, _machine)[1])

    def software(self, other: Side) -> dict[str, Any]:
        return _verdict("The software", self._split(other, _software)[1])

    def _split(self, other: Side, read: Callable[..., Mapping[str, object]], *args: Any) -> tuple[list[str], list[str]]:
        """The names of the facts that agree, and a phrase for each that differs. One that a side lacks is neither."""
        ours, theirs = self._of_baseline(read, *args), _facts(other, read, *args)
        common = [name for name in ours if name in theirs]
        return (
            [name for name in common if ours[name] == theirs[name]],
            [
                f"different {name}" if name in OPAQUE else f"{name} {_shown(theirs[name])} against {_shown(ours[name])}"
                for name in common
                if ours[name] != theirs[name]
            ],
        )


def power_limits(baseline: Side, other: Side) -> list[str]:
    """A sentence, if their limits differ and held either of them back."""
    sides = [(side.name, *map(side.gpu_mean, ("power_limit_w", "power_capped_pct"))) for side in (other, baseline)]
    if len({limit_w for _, limit_w, _ in sides if limit_w}) < 2 or not any(capped for _, _, capped in sides):
        return []
    each = [
        f"{name} {limit_w:.0f} W" + (f" (at it {pct:.0f}% of the time)" if pct else "") for name, limit_w, pct in sides
    ]
    return [f"Their power limits differ, which is part of the difference: {', '.join(each)}."]


def count_text(count: float) -> str:
    """Write a whole count in full. A mean, or any other fraction, gets no more than four significant digits."""
    written = f"{count:,.0f}" if count >= 1000 else digits(count)
    return written.rstrip("0").rstrip(".") if "." in written else written


def _facts(side: Side, read: Callable[..., Mapping[str, object]], *args: Any) -> Facts:
    values: dict[str, set[str]] = {}
    for run in side.runs:
        for name, value in read(run, *args).items():
            if value is not None:
                values.setdefault(name, set()).add(str(value))
    return {name: frozenset(each) for name, each in values.items()}


def _work(run: StoredRun, names: tuple[str, str], unit: str | None) -> dict[str, object]:
    """Read the task that has either of those names. `unit` is None where the sides' samples are in different ones."""
    tasks = run.record["tasks"]
    if (figures := tasks.get(names[0]) or tasks.get(names[1])) is None:
        return {}
    step, steps, samples = call(names[0]), figures["invocations"], figures["samples"]
    counts = {plural(step): count_text(steps)}
    if unit is None:
        counts["unit"] = figures.get("unit")
    elif samples and steps:
        size = "mean batch size" if unit == SAMPLE else f"{plural(unit)} per {step}"
        counts |= {plural(unit): count_text(samples), size: count_text(samples / steps)}
    if prompt_tokens := run.record.get("tokens", {}).get("prompt_tokens"):
        counts["prompt tokens"] = count_text(prompt_tokens)
    if run.record.get("timed_repeats"):
        # `measure` repeats a task for a time, so its counts say how fast the task is and not what it does.
        counts = {name: count for name, count in counts.items() if name not in (plural(step), plural(unit or SAMPLE))}
    return counts | {name: figures[key] for key, name in HASHES.items()}


def _params(run: StoredRun) -> dict[str, object]:
    return dict(run.params)


def _machine(run: StoredRun) -> dict[str, object]:
    gpus = run.record["hardware"]
    each = functools.partial(_each, gpus)
    return {
        "model": each("name"),
        "number of GPUs": len(gpus),
        "boards": each("uuid"),
        "driver": each("driver"),
        "power limit in W": _each(run.record.get("boards", ()), "power_limit_w") or each("power_limit_w"),
    }


def _each(gpus: Iterable[Mapping[str, Any]], field: str) -> str | None:
    values = [gpu[field] for gpu in gpus if gpu.get(field) is not None]
    return ", ".join(sorted({each if isinstance(each, str) else count_text(each) for each in values})) or None


def _software(run: StoredRun) -> dict[str, object]:
    record = run.record
    versions = {
        "energy-tracking" if name == "version" else name: each for name, each in record.get("software", {}).items()
    }
    settings = {name: value for name, value in record.get("settings", {}).items() if name != "seed"}
    facts = versions | settings | {"platform": record.get("platform")}
    return facts | {name: each for name, each in record.get("packages", {}).items() if name not in facts}


def _verdict(subject: str, differing: list[str]) -> dict[str, Any]:
    text = f"{subject} differed: {listed(differing)}." if differing else f"{subject} was the same."
    return {"same": not differing, "text": text}


def _shown(values: Iterable[str]) -> str:
    text = " or ".join(sorted(values))
    return text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]}..."
