"""Three unchanged scripts under `energy-tracking run --autolog`, on a simulated A100: `python benchmarks/autolog.py`"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
TRUE_MJ = 50 * (200 + 17)  # a step above idle, with the clocks that it raises

if __name__ == "__main__":
    errors = []
    for kind in ("loop", "lightning", "transformers"):
        with tempfile.TemporaryDirectory() as folder:
            tool = [Path(sys.executable).with_name("energy-tracking"), "run", "--autolog", "--record", "record.json"]
            command = [sys.executable, TESTS / "rig/rig.py", "a100", "--", *tool, "--devices", "all", "--"]
            command += [sys.executable, TESTS / "jobs/unchanged.py", kind, "200"]
            quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1", "XDG_STATE_HOME": folder}
            subprocess.run(command, cwd=folder, env=os.environ | quiet, check=True)
            train = json.loads(Path(folder, "record.json").read_text())["tasks"]["train"]
        errors.append(train["idle_adjusted_mj_per_task"] / TRUE_MJ - 1)
        print(f"Simulated, {kind}: {train['invocations']} steps, each {errors[-1]:+.2%} off the truth.", flush=True)
    sys.exit(max(map(abs, errors)) > 0.02)
