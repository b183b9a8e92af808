"""Makes a profile of any file that either profiler writes."""

from __future__ import annotations

import json
import re
import tempfile
from pathlib import Path

from energy_tracking.errors import InputError
from energy_tracking.record.profile import Profile
from energy_tracking.record.reading import MAX_BYTES
from energy_tracking.tools.profiling.database import read_database
from energy_tracking.tools.profiling.ncu_tables import ncu_profile
from energy_tracking.tools.profiling.nsys_tables import nsys_profile
from energy_tracking.tools.profiling.tables import Table, csv_tables, json_tables
from energy_tracking.tools.profiling.tools import SUFFIXES, Tool, find_tool, said

SQLITE_HEADER = b"SQLite format 3\0"
TOOLS = {suffix: tool for tool, suffix in SUFFIXES.items()} | {".qdrep": "nsys", ".ncu-repz": "ncu"}


def import_file(
    path: Path, *, task: str | None = None, steps: str = ":", tool_path: str | None = None, mark: str | None = None
) -> Profile:
    """Only nsys's reports and databases can be limited to a task's `steps`. The others are taken whole."""
    try:
        with path.open("rb") as file:
            head = file.read(len(SQLITE_HEADER))
            if head == SQLITE_HEADER:
                return read_database(path, path, task, steps)
            if name := TOOLS.get(path.suffix.lower()):
                return read_report(find_tool(name, tool_path), path, task, steps)
            data = head + file.read(MAX_BYTES)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB. Give the report itself, or a summary table.")
    return read_text(_decoded(data), path, mark)


def read_report(tool: Tool, report: Path, task: str | None = None, steps: str = ":") -> Profile:
    if tool.name == "ncu":
        return ncu_profile(ncu_report_tables(tool, report)) or Profile("ncu")
    with tempfile.TemporaryDirectory(prefix="energy-") as folder:  # the export holds the environment too
        database = Path(folder, "report.sqlite")
        done = tool.run("export", "--type=sqlite", "--quiet=true", f"--output={database}", report.absolute())
        if done.returncode or not database.exists():
            raise InputError(f"{tool} cannot read {report}: {said(done)}. If a newer nsys wrote it, give --tool-path.")
        return read_database(database, report, task, steps)


def ncu_report_tables(tool: Tool, report: Path) -> list[Table]:
    done = tool.run("--import", report.absolute(), "--csv", "--page=raw", "--print-units=base")
    if done.returncode:
        raise InputError(f"{tool} cannot read {report}: {said(done)}. If a newer ncu wrote it, give --tool-path.")
    return csv_tables(done.stdout, str(report), mark=".")


def read_text(text: str, origin: object, mark: str | None = None) -> Profile:
    tables = csv_tables(text, str(origin), mark) or json_tables(text, str(origin))
    if profile := ncu_profile(tables) or nsys_profile(tables):
        return profile
    if error := re.search(r"^==ERROR== (.*)", text, re.MULTILINE):
        raise InputError(f"{origin} holds no table, as ncu failed: {error[1].strip()} Mend that, and profile again.")
    raise InputError(
        f"{origin} holds no table of kernels, CUDA calls or ranges with their names, times and counts. Give a report, "
        "or the output of `nsys stats --report cuda_gpu_kern_sum --format csv` or of `ncu --csv`."
    )


def _decoded(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # Excel's plain CSV
