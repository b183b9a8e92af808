"""What `energy-tracking run` tells the Python processes of its command, and how they hand their figures back.

The request goes down in the environment. Segments come back through a folder, so that no tracker is needed for them.
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from energy_tracking.export.base import Batch, Exporter, ExportError
from energy_tracking.export.files import write_whole
from energy_tracking.export.keys import FOLDER
from energy_tracking.record.folder import SEGMENTS, UNFINISHED, read_segments
from energy_tracking.record.segment import Segment

VARIABLE = "ENERGY_TRACKING_RUN"  # which integrations/autolog/startup/sitecustomize.py reads too


@dataclass(frozen=True)
class Enclosing:
    """The `energy-tracking run` around a process."""

    folder: str  # private to it, and removed when it ends
    autolog: dict[str, Any] | None = None  # the keywords for `autolog`. With them, it shows the figures of all
    run_key: str | None = None  # while its own run is not chosen yet: the key of any that the package has to start
    run: tuple[str, str] | None = None  # or else that run's tracking URI and id
    journal: str | None = None  # the name under which it keeps its unfinished segments in that run

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    def handed_back(self) -> list[Segment]:
        return read_segments(Path(self.folder, FOLDER))


def enclosing() -> Enclosing | None:
    """Give the `energy-tracking run` that this process is under, unless there is none or it has ended."""
    text = os.environ.get(VARIABLE)
    found = Enclosing(**json.loads(text)) if text else None
    return found if found and os.path.isdir(found.folder) else None


class HandBack(Exporter):
    """Leaves a run's segments where the enclosing `energy-tracking run` finds them."""

    quiet = True
    keeps_unfinished = True

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def __str__(self) -> str:
        return "energy-tracking run"

    def export(self, batch: Batch) -> None:
        for path, render in batch.artifacts.items():
            file = self._folder / path
            # A daemon can outlive the command, and with it the folder.
            if file.parent.name in (SEGMENTS, UNFINISHED) and self._folder.is_dir():
                try:
                    write_whole(file, render())
                except OSError as error:
                    raise ExportError(self, str(error), "Set TMPDIR to a folder with free space.") from error
