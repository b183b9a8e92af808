"""Each check, and the bounds within which it passes. `python -m hardware.checks NAME FOLDER` runs one."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pytest

from energy_tracking.analysis.response import TAILS_S
from energy_tracking.runs import session
from energy_tracking.tools.doctor import examine
from energy_tracking.tools.doctor.diagnosis import LEAST_LOAD_W
from hardware import habits, machines, settling, tail

MAX_ERROR_PCT = 2.0
MAX_SLOWDOWN_PCT = 2.0
MAX_TAIL_ERROR_S = 0.008  # between the package's tail and the one that is fitted here
MAX_SCATTER = 0.05  # of the load's power. If a first-order tail leaves more, the sensor responds in some other way
NO_COUNTER = "The counter cannot be read, does not move, or is unfit for use."


class Outcome(NamedTuple):
    """What one check has found."""

    verdict: str  # "passed", "failed" or "skipped"
    summary: str
    figures: dict[str, Any]

    @classmethod
    def of(cls, summary: str, faults: list[str], figures: dict[str, Any]) -> Outcome:
        """Make an outcome that has passed unless there are faults, each of which gets a line of the summary."""
        return cls("failed" if faults else "passed", "\n".join([summary, *faults]), figures)


def check_habits(machine: machines.Machine, folder: Path) -> Outcome:
    """Check that the GPU can be recorded, and that its counter is updated with some period."""
    figures = habits.measure(machine, folder)
    fitted = figures["rig_settings"]
    names = ("idle_w", "context_w", "leak_w_per_c", "awake_s", "period_s")
    shown = ", ".join(f"{name} {fitted[name]:g}" for name in names if name in fitted)
    faults = [] if "period_s" in fitted else [NO_COUNTER]
    return Outcome.of(f"{figures['name']}: {shown}", faults, figures)


def check_tail(machine: machines.Machine, folder: Path) -> Outcome:
    """Check that the counter has a tail which the package can learn, and that it has learned it."""
    figures = tail.measure(machine, folder)
    if figures is None:
        return Outcome("failed", NO_COUNTER, {})
    tail_s, learned_s, load_w = figures["tail_s"], figures["learned_tail_s"], figures["load_w"]
    if load_w < LEAST_LOAD_W:
        return Outcome("failed", f"The bursts read only {load_w:.1f} W above idle, so they show no tail.", figures)

    faults = []
    if figures["scatter_w"] > MAX_SCATTER * load_w:
        faults.append(f"No tail explains the counter to within {MAX_SCATTER:.0%} of the load.")
    elif tail_s < tail.TAILS_S[-1]:  # or else it may be any length beyond that
        figures["rig_settings"] = {"tail_s": tail_s}
    if tail_s > TAILS_S[-1]:
        faults.append(f"The package tries no tail over {1000 * TAILS_S[-1]:.0f} ms.")
    if abs(learned_s - tail_s) > MAX_TAIL_ERROR_S:
        faults.append(f"The two tails differ by more than {1000 * MAX_TAIL_ERROR_S:.0f} ms.")
    summary = (
        f"The tail is {1000 * tail_s:.0f} ms, and the package learned {1000 * learned_s:.0f} ms. "
        f"The fit leaves {figures['scatter_w']:.1f} W of scatter, under bursts of {load_w:.0f} W."
    )
    return Outcome.of(summary, faults, figures)


def check_settling(machine: machines.Machine, folder: Path) -> Outcome:
    """Check that the GPU is back at its idle power by the time that the package would measure it."""
    figures = settling.measure(machine, folder)
    if figures is None:
        return Outcome("failed", NO_COUNTER, {})
    settling_s, allowed_s, load_w = figures["settling_s"], figures["allowed_s"], figures["load_w"]
    if load_w < LEAST_LOAD_W:
        return Outcome("failed", f"The work read only {load_w:.1f} W above idle, so its end cannot be seen.", figures)

    faults = []
    if settling_s > allowed_s:
        faults.append("Idle power may read too high on this GPU. Pass a longer settle_s.")
    summary = (
        f"Power settles at {figures['idle_w']:.1f} W within {settling_s:.2f} s of the work. "
        f"The package allows {allowed_s:g} s."
    )
    return Outcome.of(summary, faults, figures)


def check_doctor(machine: machines.Machine, folder: Path) -> Outcome:
    """Check that `energy-tracking doctor` finds the sensor sound."""
    diagnosis = examine("0", machine.load)
    print(diagnosis.table().text())
    summary = " ".join(diagnosis.faults) or f"The sensor is {diagnosis.verdict}."
    return Outcome("passed" if diagnosis.verdict == "sound" else "failed", summary, diagnosis.to_json())


def check_transformer(machine: machines.Machine, folder: Path) -> Outcome:
    """Check that a training step's energy agrees with the counter, and that tracking does not slow the step."""
    from hardware import training  # only here, as Lightning takes seconds to import

    figures = training.measure(machine, folder)
    error_pct, slowdown_pct, record = figures["error_pct"], figures["slowdown_pct"], figures["record"]
    if error_pct is None:
        return Outcome("failed", f"There is no figure. Quality: {record['quality']}.", figures)

    faults = []
    if abs(error_pct) > MAX_ERROR_PCT:
        faults.append(f"The figure is more than {MAX_ERROR_PCT:g}% from the counter's.")
    if abs(slowdown_pct) > MAX_SLOWDOWN_PCT:
        faults.append(f"The time of a step changes by more than {MAX_SLOWDOWN_PCT:g}%.")
    if record["spoiled"]:
        faults.append("A flag spoils the run.")
    summary = (
        f"{figures['step_mj']:,.0f} mJ a step with idle, {error_pct:+.2f}% from the counter's window over "
        f"{figures['steps']:,} steps. Slowdown: {slowdown_pct:+.2f}%. Quality: {record['quality']}."
    )
    return Outcome.of(summary, faults, figures)


def check_workers(machine: machines.Machine, folder: Path) -> Outcome:
    """Check that fits with DataLoader workers can follow each other, and that each has its own figures."""
    from hardware import workers  # only here, as Lightning takes seconds to import

    fits, steps = workers.measure(machine), workers.EPOCHS * workers.BATCHES
    faults = []
    for number, fit in enumerate(fits, start=1):
        if "error" in fit:
            faults.append(f"Fit {number} failed: {fit['error']}")
        elif fit["steps"] != steps:
            faults.append(f"Fit {number} counted {fit['steps']} of its {steps} steps.")
        elif fit["step_mj"] is None:
            faults.append(f"Fit {number} has no figure.")
    summary = f"{len(fits) - len(faults)} of {len(fits)} fits with {workers.WORKERS} workers ran and were measured."
    return Outcome.of(summary, faults, {"fits": fits})


def run_gpu_tests(folder: Path) -> Outcome:
    """Run the tests that need real CUDA."""
    report = folder / "gpu-tests.xml"
    arguments = [str(Path(__file__).parent), "-m", "gpu", "-v", "-p", "no:cacheprovider", f"--junitxml={report}"]
    exit_code = pytest.main(arguments)
    tests: dict[str, list[str]] = {"passed": [], "failed": [], "skipped": []}
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {each.tag for each in case}
        if tags & {"failure", "error"}:
            tests["failed"].append(case.attrib["name"])
        else:
            tests["skipped" if "skipped" in tags else "passed"].append(case.attrib["name"])

    lines = [", ".join(f"{len(names)} {verdict}" for verdict, names in tests.items())]
    lines += [f"failed: {name}" for name in tests["failed"]]
    if exit_code:
        return Outcome("failed", "\n".join(lines), tests)
    return Outcome("passed" if tests["passed"] else "skipped", "\n".join(lines), tests)


ON_A_MACHINE: dict[str, Callable[[machines.Machine, Path], Outcome]] = {
    "habits": check_habits,
    "tail": check_tail,
    "settling": check_settling,
    "doctor": check_doctor,
    "transformer": check_transformer,
    "workers": check_workers,
}


@contextlib.contextmanager
def simulated_machine(model: str, virtual_clock: bool) -> Iterator[machines.Simulated]:
    """Give this process a simulated GPU of its own, on the real clock or on one that never waits."""
    import rig
    from virtual_clock import VirtualClock

    os.environ.pop("NVML_RIG_STATE", None)  # which would name a parent's simulated GPUs
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    with contextlib.ExitStack() as stack:
        if virtual_clock:
            real_clock = session.clock
            session.restart_on(stack.enter_context(rig.on_clock(VirtualClock())))
            stack.callback(session.restart_on, real_clock)
        rig.add_board(model)
        yield machines.Simulated()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hardware.checks", description="Run one check in this process.")
    parser.add_argument("name", choices=[*ON_A_MACHINE, "gpu-tests"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--simulated", metavar="GPU")
    parser.add_argument("--virtual-clock", action="store_true")
    options = parser.parse_args()

    if options.name == "gpu-tests":  # they get no stand-in for CUDA, which must never pass them
        outcome = run_gpu_tests(options.folder)
    elif options.simulated:
        with simulated_machine(options.simulated, options.virtual_clock) as machine:
            outcome = ON_A_MACHINE[options.name](machine, options.folder)
    else:
        outcome = ON_A_MACHINE[options.name](machines.Real(), options.folder)
    result = {"simulated": bool(options.simulated), **outcome._asdict()}
    (options.folder / f"{options.name}.json").write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
