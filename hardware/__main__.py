"""Check the package on this machine's first GPU, and write one archive of figures and raw readings."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# The checks run in this order, as `habits` begins with a cool GPU. Each is ended at its limit.
LIMITS_S = {
    "habits": 110,
    "tail": 60,
    "settling": 60,
    "doctor": 90,
    "transformer": 130,
    "workers": 60,
    "gpu-tests": 200,
}
TOTAL_LIMIT_S = 460  # so that the archive is written within eight minutes, whatever hangs
SIMULATED = "SIMULATED: no GPU was measured. These figures only show that the checks work."


def run_check(name: str, folder: Path, limit_s: float, simulation: Sequence[str]) -> dict[str, Any]:
    """Run one check in a process of its own, which starts with no CUDA context and can be ended."""
    if limit_s <= 0:
        return {"verdict": "failed", "summary": "It was not run, as the earlier checks took all the time."}
    command = [sys.executable, "-u", "-m", "hardware.checks", name, str(folder), *simulation]
    log, result = folder / f"{name}.log", folder / f"{name}.json"
    with open(log, "w") as output:
        try:
            subprocess.run(command, cwd=folder.parent, stdout=output, stderr=output, timeout=limit_s)
            trouble = "\n".join(log.read_text(errors="replace").splitlines()[-3:])
        except subprocess.TimeoutExpired:
            trouble = f"It did not end in {limit_s:.0f} s."
    if result.exists():
        return json.loads(result.read_text())
    return {"verdict": "failed", "summary": f"{trouble}\nSee {log.name} in the archive."}


def run_checks(names: Sequence[str], folder: Path, simulation: Sequence[str]) -> bool:
    """Run those checks, print their verdicts, and say whether all passed.

    `simulation` holds the arguments that put a check on a simulated GPU. It is empty on a real one.
    """

    def say(line: str) -> None:
        print(line, flush=True)
        with open(folder / "summary.txt", "a") as summary:
            print(line, file=summary)

    say(SIMULATED if simulation else "Checking cuda:0 for up to 8 minutes. Leave it alone meanwhile.")
    started_s = time.monotonic()
    verdicts: set[str] = set()
    rig_settings: dict[str, float] = {}
    for name in names:
        check_started_s = time.monotonic()
        left_s = started_s + TOTAL_LIMIT_S - check_started_s
        outcome = run_check(name, folder, min(LIMITS_S[name], left_s), simulation)
        verdicts.add(outcome["verdict"])
        rig_settings |= outcome.get("figures", {}).get("rig_settings", {})
        say(f"{name}: {outcome['verdict']} ({time.monotonic() - check_started_s:.0f} s)")
        say(textwrap.indent(outcome["summary"], "    "))
    if rig_settings:
        (folder / "rig_settings.json").write_text(json.dumps(rig_settings, indent=1))
        say(f"rig_settings: {json.dumps(rig_settings)}")

    # The tests of real CUDA are rightly skipped on a simulated GPU, and only there.
    passed = verdicts <= ({"passed", "skipped"} if simulation else {"passed"})
    where = ", on a simulated GPU" if simulation else ""
    say(f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - started_s:.0f} s{where}.")
    return passed


def check_and_archive(names: Sequence[str], out: Path, simulation: Sequence[str]) -> bool:
    """Run those checks, pack what they wrote into one archive in `out`, and say whether all passed."""
    prefix = "hardware-simulated" if simulation else "hardware"
    name = f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        folder.mkdir()
        try:
            return run_checks(names, folder, simulation)
        finally:  # after Ctrl-C too, the finished checks are worth keeping
            print("Wrote", shutil.make_archive(str(out / name), "gztar", scratch, name))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hardware", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), metavar="DIR", help="the folder for the archive")
    parser.add_argument("--only", nargs="+", choices=LIMITS_S, default=LIMITS_S, help="run only these checks")
    parser.add_argument("--simulated", nargs="?", const="h100-real", metavar="GPU", help="use a simulated GPU")
    parser.add_argument("--virtual-clock", action="store_true", help="with --simulated, do not wait in real time")
    options = parser.parse_args()

    # The checks' processes import the package from this checkout, so it need not be installed.
    paths = [str(ROOT), str(ROOT / "tests/rig")]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so that cuda:0 is known before CUDA starts

    simulation = []
    if options.simulated:
        import rig

        if options.simulated not in rig.MODELS:
            parser.error(f"the simulated GPUs are {', '.join(rig.MODELS)}")
        simulation = ["--simulated", options.simulated]
        if options.virtual_clock:
            simulation.append("--virtual-clock")
    elif options.virtual_clock:
        parser.error("a real GPU runs in real time, so --virtual-clock needs --simulated")
    else:
        import torch

        if not torch.cuda.is_available():
            parser.error(f"torch {torch.__version__} sees no GPU. To try the checks without one, pass --simulated.")

    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"the folder for the archive cannot be made: {error}")
    names = [name for name in LIMITS_S if name in options.only]
    sys.exit(0 if check_and_archive(names, options.out.resolve(), simulation) else 1)


if __name__ == "__main__":
    main()
