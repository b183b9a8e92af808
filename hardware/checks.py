"""Each check, and the bounds within which it passes. `python -m hardware.checks NAME FOLDER` runs one."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pytest

from energy_tracking.tools.doctor import examine
from hardware import habits, machines

MAX_ERROR_PCT = 2.0
MAX_SLOWDOWN_PCT = 2.0


class Outcome(NamedTuple):
    verdict: str  # "passed", "failed" or "skipped"
    summary: str
    figures: dict[str, Any]


def _verdict(passed: bool) -> str:
    return "passed" if passed else "failed"


def board_habits(machine: machines.Machine, folder: Path) -> Outcome:
    figures = habits.record(machine, folder)
    fitted = figures["rig_settings"]
    names = ("idle_w", "context_w", "leak_w_per_c", "awake_s", "period_s")
    shown = ", ".join(f"{name} {fitted[name]:g}" for name in names if name in fitted)
    return Outcome(_verdict("period_s" in fitted), f"{figures['name']}: {shown}", figures)


def doctor(machine: machines.Machine, folder: Path) -> Outcome:
    diagnosis = examine("0", machine.load)
    print(diagnosis.sheet().text())
    summary = " ".join(diagnosis.faults) or f"The sensor is {diagnosis.verdict}."
    return Outcome(_verdict(diagnosis.verdict == "sound"), summary, diagnosis.to_json())


def transformer(machine: machines.Machine, folder: Path) -> Outcome:
    from hardware import training  # Lightning takes seconds to import

    figures = training.compare(machine, folder)
    error_pct, slowdown_pct, record = figures["error_pct"], figures["slowdown_pct"], figures["record"]
    if error_pct is None:
        return Outcome("failed", f"There is no figure. Quality: {record['quality']}.", figures)
    return Outcome(
        _verdict(abs(error_pct) <= MAX_ERROR_PCT and abs(slowdown_pct) <= MAX_SLOWDOWN_PCT and not record["spoiled"]),
        f"{figures['step_mj']:,.0f} mJ a step with idle, {error_pct:+.2f}% from the counter's window over "
        f"{figures['steps']:,} steps. Slowdown: {slowdown_pct:+.2f}%. Quality: {record['quality']}.",
        figures,
    )


def gpu_tests(folder: Path) -> Outcome:
    report = folder / "gpu-tests.xml"
    code = pytest.main(
        [str(Path(__file__).parent), "-m", "gpu", "-v", "-p", "no:cacheprovider", f"--junitxml={report}"]
    )
    tests: dict[str, list[str]] = {"passed": [], "failed": [], "skipped": []}
    for case in ElementTree.parse(report).iter("testcase"):
        skipped, failed = case.find("skipped") is not None, any(each.tag in ("failure", "error") for each in case)
        tests["skipped" if skipped else _verdict(not failed)].append(case.attrib["name"])
    lines = [", ".join(f"{len(names)} {verdict}" for verdict, names in tests.items())]
    lines += [f"{verdict}: {name}" for verdict in ("failed", "skipped") for name in tests[verdict]]
    return Outcome("failed" if code else "passed" if tests["passed"] else "skipped", "\n".join(lines), tests)


ON_A_MACHINE: dict[str, Callable[[machines.Machine, Path], Outcome]] = {
    "habits": board_habits,
    "doctor": doctor,
    "transformer": transformer,
}


def main(name: str, folder: Path, simulated: bool) -> None:
    if name in ON_A_MACHINE:
        outcome = ON_A_MACHINE[name](machines.Simulated() if simulated else machines.Real(), folder)
    else:
        outcome = gpu_tests(folder)  # which the stand-in for CUDA must never pass
    (folder / f"{name}.json").write_text(json.dumps({"simulated": simulated, **outcome._asdict()}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), "--simulated" in sys.argv)
