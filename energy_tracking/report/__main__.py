"""The other end of `draw_apart`."""

import json
import sys
from pathlib import Path

from energy_tracking.record.layout import read_record
from energy_tracking.report.run import run_report

if line := sys.stdin.readline():  # none comes if the job ends with its tracker down
    request = json.loads(line)
    folder = Path(request["folder"])
    page = run_report(request["name"], read_record(folder / "record.json"), folder, request["series"])
    sys.stdout.buffer.write(page.encode())
