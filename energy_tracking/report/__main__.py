"""The other end of `draw_apart`."""

import json
import sys
from pathlib import Path

from energy_tracking.record.layout import read_record
from energy_tracking.report.run import run_report

request = json.load(sys.stdin)
page = run_report(request["name"], read_record(Path("record.json")), Path(), request["series"])
sys.stdout.buffer.write(page.encode())
