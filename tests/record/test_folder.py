"""Every folder under samples/ was written by a release, on a simulated board, and must never be changed."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from energy_tracking.analysis.data import READING
from energy_tracking.errors import InputError
from energy_tracking.record import folder
from energy_tracking.record.folder import read_record, read_segments, read_trace, read_trace_part
from energy_tracking.record.merge import merge
from energy_tracking.record.segment import FORMAT_VERSION, Segment, latest

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SAMPLES / "format-1", tmp_path / "energy")


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


def rewrite(path, **changes):
    with np.load(path) as arrays:
        np.savez(path, **dict(arrays) | changes)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_sample_of_each_version_opens_whole(version):
    sample = SAMPLES / f"format-{version}"
    stored, segments = read_record(sample / "record.json"), read_segments(sample)
    merged = merge(segments)
    assert (merged["segments"], merged["total_j"]) == (stored["segments"], approx(stored["total_j"]))
    for task, figures in stored["tasks"].items():
        figures.pop("margin_mj_per_task")  # which a release may work out better
        assert figures.pop("inside") == merged["tasks"][task]["inside"]
        assert {name: merged["tasks"][task][name] for name in figures} == approx(figures)
    for segment in segments:
        assert holds(segment.to_json(), json.loads((sample / "segments" / f"{segment.id}.json").read_text()))
        trace = read_trace(sample, segment.id)
        assert (trace.tasks, trace.thinned) == (list(segment.tasks), False)
        assert trace.spans["invocations"].sum() == sum(totals.invocations for totals in segment.tasks.values())


def test_a_stored_note_keeps_its_message_and_is_no_longer_a_doubt(copy):
    stored = json.loads((copy / "record.json").read_text())
    stored |= {"flags": {"tasks_overlap": "They overlapped.", "mig": "It is split."}, "quality": "mig,tasks_overlap"}
    stored["cpu"] = stored | {"flags": {"tasks_overlap": "They overlapped."}, "quality": "tasks_overlap"}
    (copy / "record.json").write_text(json.dumps(stored))
    record = read_record(copy / "record.json")
    assert (record["flags"], record["quality"], record["cpu"]["quality"]) == (stored["flags"], "mig", "ok")


def test_a_segment_survives_json():
    segment = read_segments(SAMPLES / "format-1")[0]
    assert Segment.from_json(json.loads(json.dumps(segment.to_json()))) == segment


def test_a_finished_segment_replaces_its_earlier_versions():
    done = read_segments(SAMPLES / "format-1")[0]
    early, late = (replace(done, finished=False, revision=done.revision + step) for step in (-1, 1))
    assert (latest([late, early]), latest([early, done, late])) == ([late], [done])


def test_a_column_that_a_trace_lacks_is_nan(monkeypatch):
    monkeypatch.setattr(folder, "READING", np.dtype([*READING.descr, ("later", float)]))
    readings = read_trace_part(next(SAMPLES.glob("format-1/trace/*"))).readings
    assert np.isnan(readings["later"]).all()
    assert (readings["energy_mj"] > 7e10).all()


def test_a_newer_version_says_to_upgrade(copy):
    segment, part = next(copy.glob("segments/*")), next(copy.glob("trace/*"))
    segment.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    rewrite(part, format_version=FORMAT_VERSION + 1)
    for read, path in ((read_segments, copy), (read_trace_part, part)):
        with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}, .* Upgrade"):
            read(path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:2000]),
        lambda path: path.write_bytes(b""),
        lambda path: rewrite(path, stamps=np.zeros(3)),
        lambda path: rewrite(path, tasks=np.array([], str)),
        lambda path: rewrite(path, tasks=np.array([{}])),
    ],
)
def test_a_spoiled_trace_is_named(copy, spoil):
    spoil(part := next(copy.glob("trace/*")))
    with pytest.raises(InputError, match=f"{part.name} is not part of a trace"):
        read_trace_part(part)


@pytest.mark.parametrize(("text", "said"), [("[]", "no format_version"), ('{"format_version": 1}', "at id")])
def test_a_spoiled_segment_is_named(copy, text, said):
    next(copy.glob("segments/*")).write_text(text)
    with pytest.raises(InputError, match=said):
        read_segments(copy)
