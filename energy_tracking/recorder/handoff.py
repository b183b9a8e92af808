"""What `energy-tracking profile` and the program under it tell each other.

The request goes down in the environment. Notes come back through a file, to which each process appends lines.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

VARIABLE = "ENERGY_TRACKING_PROFILE"
NO_END = sys.maxsize
_NOTES = "notes.jsonl"
_SLICE = re.compile(r"(\d{1,18})?:(\d{1,18})?(?::(0*[1-9]\d{0,17})?)?")


@dataclass(frozen=True)
class Request:
    """What `energy-tracking profile` asks of the program that it starts."""

    folder: str  # private to the command, which removes it
    task: str | None = None  # by default, the whole program is captured
    steps: str = ":"
    on_demand: bool = False  # nothing is captured until the program asks
    tool_path: str | None = None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}


@dataclass
class Notes:
    """What a profiled program leaves for the command that started it."""

    run: tuple[str, str] | None = None  # the tracking URI and id of the run that the capture belongs to
    counts: dict[str, int] = field(default_factory=dict)  # of each task's ranges, in the process with the most


def requested() -> Request | None:
    text = os.environ.get(VARIABLE)
    return Request(**json.loads(text)) if text else None


def parse_steps(text: str) -> range:
    """A slice, or one number. Nothing counts from the end, which is not known while the program runs."""
    if not (match := _SLICE.fullmatch(f"{text}:{int(text) + 1}" if text.isdecimal() else text.replace(" ", ""))):
        raise ValueError(f"{text!r} is not valid. Give a slice with no negative number, like 10:20, 10: or :20.")
    start, stop, stride = match.groups()
    if not (steps := range(int(start or 0), int(stop or NO_END), int(stride or 1))):
        raise ValueError(f"{text!r} holds no step. As in Python, 10:20 means 10 to 19.")
    return steps


def note_run(tracking_uri: str, run_id: str) -> None:
    if tracking_uri.startswith("sqlite:///"):  # the command may be in another folder
        tracking_uri = f"sqlite:///{os.path.abspath(tracking_uri.removeprefix('sqlite:///'))}"
    _note("run", (tracking_uri, run_id))


def note_captured() -> None:
    _note("captured", None)


def note_counts(counts: dict[str, int]) -> None:
    _note("counts", counts)


def read_notes(request: Request) -> Notes:
    notes, captured, file = Notes(), False, Path(request.folder, _NOTES)
    for line in file.read_text().splitlines() if file.exists() else ():
        with contextlib.suppress(ValueError):  # a process was killed in mid-line
            kind, value = json.loads(line)
            captured |= kind == "captured"
            if kind == "run" and not (captured and notes.run):
                notes.run = tuple(value)
            elif kind == "counts":
                notes.counts |= {task: max(count, notes.counts.get(task, 0)) for task, count in value.items()}
    return notes


def _note(kind: str, value: object) -> None:
    if request := requested():
        with contextlib.suppress(OSError), open(Path(request.folder, _NOTES), "a") as file:
            file.write(json.dumps([kind, value]) + "\n")
