"""Checks the package on this machine's first GPU, and writes one archive of figures and raw traces."""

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
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# In this order, as the habits begin with a cool board. Together they stay under eight minutes, whatever hangs.
LIMITS_S = {"habits": 105, "doctor": 85, "transformer": 130, "gpu-tests": 145}
SIMULATED = "SIMULATED: no GPU was measured. These figures only show that the checks work."


def run(name: str, folder: Path, simulated: bool) -> dict[str, Any]:
    """In a process of its own, which starts with no CUDA context and can be ended."""
    command = [sys.executable, "-u", "-m", "hardware.checks", name, str(folder), *["--simulated"] * simulated]
    with open(log := folder / f"{name}.log", "w") as output:
        try:
            subprocess.run(command, cwd=folder.parent, stdout=output, stderr=output, timeout=LIMITS_S[name])
            trouble = "\n".join(log.read_text(errors="replace").splitlines()[-3:])
        except subprocess.TimeoutExpired:
            trouble = f"It did not end in {LIMITS_S[name]} s."
    if (result := folder / f"{name}.json").exists():
        return json.loads(result.read_text())
    return {"verdict": "failed", "summary": f"{trouble}\nSee {log.name} in the archive."}


def check_all(out: Path, simulated: bool) -> bool:
    started_s, lines, verdicts = time.monotonic(), [], []

    def say(line: str) -> None:
        print(line, flush=True)
        lines.append(line)

    name = f"hardware-{'simulated-' * simulated}{time.strftime('%Y%m%d-%H%M%S')}"
    say(SIMULATED if simulated else "Checking cuda:0 for up to 8 minutes. Leave it alone meanwhile.")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, name)).mkdir()
        for check in LIMITS_S:
            outcome = run(check, folder, simulated)
            verdicts.append(outcome["verdict"])
            say(f"{check}: {outcome['verdict']}\n{textwrap.indent(outcome['summary'], '    ')}")
        passed = "failed" not in verdicts and (simulated or "skipped" not in verdicts)
        ending = f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - started_s:.0f} s"
        say(f"{ending}, on a simulated board." if simulated else f"{ending}.")
        (folder / "summary.txt").write_text("\n".join(lines) + "\n")
        print("Wrote", shutil.make_archive(str(out / name), "gztar", scratch, name))
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hardware", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder for the archive")
    parser.add_argument("--simulated", nargs="?", const="h100-real", metavar="BOARD", help="use one of the rig's")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    sys.path[:0] = paths = [str(ROOT), str(ROOT / "tests/rig")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so that cuda:0 is known before CUDA starts
    if options.simulated:
        import rig

        if options.simulated not in rig.MODELS:
            parser.error(f"the rig's boards are {', '.join(rig.MODELS)}")
        rig.add_board(options.simulated)
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    else:
        import torch

        if not torch.cuda.is_available():
            parser.error(f"torch {torch.__version__} sees no GPU. To try the checks without one, pass --simulated.")
    sys.exit(not check_all(options.out.resolve(), bool(options.simulated)))


if __name__ == "__main__":
    main()
