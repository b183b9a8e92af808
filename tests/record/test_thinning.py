from pathlib import Path

import numpy as np

from energy_tracking.analysis.data import READING, SPAN, TELEMETRY
from energy_tracking.record import thinning, trace
from energy_tracking.record.folder import read_trace
from traces import span


def part(number):
    """Ten minutes, in which two tasks take turns."""
    readings, telemetry = np.zeros(trace.MAX_READINGS, READING), np.zeros(600, TELEMETRY)
    for rows in (readings, telemetry):
        rows["time_s"] = 600 * (number + np.arange(len(rows)) / len(rows))
    readings["energy_mj"] = 200_000 * readings["time_s"]
    spans = [span(at % 2, at, at + 0.5, samples=8) for at in range(600 * number, 600 * (number + 1))]
    (made := trace.TracePart("s", number)).add(readings, np.array(spans, SPAN), telemetry)
    return made


def stored(parts, ranks=1):
    files, folder = thinning.TraceFiles(), Path("trace")
    folder.mkdir(exist_ok=True)
    for number in range(parts):
        name, render = files.add(part(number), ["a", "b"], ranks)
        (folder / name).write_bytes(render())
    return read_trace(Path(), "s"), sorted(path.name for path in folder.iterdir())


def test_a_trace_is_whole_until_the_ranks_have_spent_their_shares(monkeypatch):
    monkeypatch.setattr(thinning, "WHOLE_BYTES", 2 * part(0).size_bytes)
    assert (stored(2)[0].thinned, stored(2, ranks=2)[0].thinned) == (False, True)


def test_a_thinned_trace_keeps_its_counts_and_its_energy_in_few_files(monkeypatch):
    monkeypatch.setattr(thinning, "WHOLE_BYTES", part(0).size_bytes)
    found, names = stored(50)
    assert names == ["s-0000.npz", "s-0001.npz", "s-0038.npz"]
    assert (len(found.readings), len(found.spans), len(found.telemetry)) == (
        5000 + 49 * 60,
        600 + 49 * 20,
        600 + 49 * 10,
    )
    assert (found.readings["energy_mj"] == 200_000 * found.readings["time_s"]).all()
    for task in (0, 1):
        spans = found.spans[found.spans["task"] == task]
        assert (spans["invocations"].sum(), spans["samples"].sum()) == (50 * 300, 50 * 300 * 8)
        assert (spans["start_s"][-1], spans["end_s"][-1]) == (29_940 + task, 29_998.5 + task)
