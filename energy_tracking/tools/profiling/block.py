"""`with profile("name"):`"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from energy_tracking import console
from energy_tracking.errors import InputError, warn_once
from energy_tracking.options import check_text
from energy_tracking.record.profile_tables import profile_tables
from energy_tracking.recorder import ranges
from energy_tracking.tools.profiling import reports
from energy_tracking.tools.profiling.arguments import check_for_cell
from energy_tracking.tools.profiling.recorder import Recorder


class Capture:
    """After the block, `report` is the raw report's path and `tables` what was found. Both are None if it failed."""

    def __init__(self) -> None:
        self.report: Path | None = None
        self.tables: dict[str, object] | None = None


@contextlib.contextmanager
def profile(
    name: str, *, report: str | os.PathLike[str] | None = None, options: Sequence[str] = ()
) -> Iterator[Capture]:
    """Capture the block with the profiler that launched this process, and print its kernels.

    The process comes from `energy-tracking profile --on-demand`, or is a kernel from `energy-tracking kernel`. In any
    other, the block runs with one warning. `options` go to the profiler. See docs/profiling.md.
    """
    check_text("name", name)
    if isinstance(options, str):
        raise TypeError(f"options={options!r} is not valid. Give a list, with one argument in each item.")
    if tool := ranges.attached():
        check_for_cell(tool, options)
    capture, recorder = Capture(), Recorder(name, report, options)
    try:
        recorder.start(tool)
    except InputError as error:
        warn_once(f"{name!r} runs without a capture. {error}", key=str(error))
        started = False
    else:
        started = True
    try:
        yield capture
    finally:
        if started:
            _finish(recorder, capture)


def _finish(recorder: Recorder, capture: Capture) -> None:
    try:
        found, capture.report = recorder.stop()
    except InputError as error:
        warn_once(str(error))
        return
    capture.tables = found.to_json()
    for table in profile_tables(found):
        console.say(table.text())
    console.say(reports.how_to_open(found.tool, capture.report))
