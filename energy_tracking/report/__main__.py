"""The other end of `render_in_subprocess`. It draws one report after another, as its imports take longer than any."""

import json
import sys
from pathlib import Path

from energy_tracking.record.folder import read_record
from energy_tracking.report.run import run_report

for line in sys.stdin:
    request = json.loads(line)
    folder = Path(request["folder"])
    try:
        reply = {"page": run_report(request["name"], read_record(folder / "record.json"), folder, request["series"])}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(reply), flush=True)
