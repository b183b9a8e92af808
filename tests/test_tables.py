"""What a user reads of one run."""

import pickle
import re

import pytest
from pytest import approx

import rig
from energy_tracking import flush, measure, snapshot, track_energy
from energy_tracking.record.merge import Record
from energy_tracking.record.text import record_table
from support import OFFLINE, run_python

IDLE_W = 67.3  # the rig's A100


def rows_of(text):
    """Give each row of a printed table by its name, as cells by their whole heading."""
    upper, lower, _, *rows = [line.split("|") for line in text.splitlines() if "|" in line]
    headings = [" ".join(f"{top} {bottom}".split()) for top, bottom in zip(upper, lower, strict=True)]
    return {row[0].rstrip(): dict(zip(headings[1:], map(str.strip, row[1:]), strict=True)) for row in rows}


def figure(cell):
    return float(cell.split()[0].rstrip("%").replace(",", ""))


def work(board, name="train_step", **options):
    for _ in range(10):
        with track_energy(name=name, **OFFLINE | options):
            board.run(200, 0.3)


def test_a_table_leads_with_what_is_paid_for_and_each_heading_says_whether_idle_is_in_it(board):
    work(board, samples=20, unit="queries")
    record = flush()
    row = rows_of(str(record))["train_step"]
    assert [each for each in row if "J" in each] == [
        "mJ/step with idle",
        "mJ/query with idle",
        "mJ/step above idle",
        "J in all with idle",
    ]
    assert figure(row["mJ/step with idle"]) == approx(300 * (200 + IDLE_W), rel=0.02)
    assert figure(row["mJ/query with idle"]) == approx(300 * (200 + IDLE_W) / 20, rel=0.02)
    assert figure(row["mJ/step above idle"]) == approx(300 * 200, rel=0.02)
    assert figure(re.search(r"Total \S+ \+- (\S+) J", str(record))[1]) == approx(record["total_margin_j"], rel=0.05)
    assert max(len(line) for line in str(record).splitlines() if "|" in line) <= 90
    assert "<th>mJ/query<br>with idle</th>" in record._repr_html_()


def test_a_server_that_was_never_quiet_has_its_energy_per_token(board):
    work(board, name="/generate", samples=20, unit="token", wait=False)
    row = rows_of(str(snapshot()))["/generate"]
    assert figure(row["mJ/token with idle"]) == approx(300 * (200 + IDLE_W) / 20, rel=0.03)
    assert "mJ/call above idle" not in row


def test_the_trials_of_measure_lead_with_idle_included_too(board):
    result = measure(lambda: board.run(200, 0.1), target_seconds=2, samples=4, unit="images", **OFFLINE)
    mean = rows_of(str(result))["mean"]
    assert list(mean) == ["calls", "mJ/call with idle", "mJ/image with idle", "mJ/call above idle", "ms/call"]
    assert figure(mean["mJ/image with idle"]) == approx(100 * (200 + IDLE_W) / 4, rel=0.02)


@pytest.mark.parametrize("inner_tasks", [2, 14])
def test_a_parent_shows_its_whole_energy_and_the_rows_that_are_not_indented_sum_to_the_total(board, inner_tasks):
    with track_energy(name="epoch", **OFFLINE):
        for number in range(inner_tasks):
            with track_energy(name=f"part {number}", **OFFLINE):
                board.run(200, 6 / inner_tasks)
    with track_energy(name="evaluate", **OFFLINE):
        board.run(200, 2)
    rig.sleep(0.5)
    shares = {name: figure(row["share"]) for name, row in rows_of(record_table(flush()).text()).items()}
    assert shares["epoch"] == approx(75, abs=1)
    assert sum(share for name, share in shares.items() if name.startswith(" ")) == approx(75, abs=1)
    assert sum(share for name, share in shares.items() if not name.startswith(" ")) == approx(100, abs=0.2)


def tables_in(capsys):
    return "".join(capsys.readouterr()).count("\nTotal ")


def test_the_table_of_a_flush_is_printed_once_whoever_prints_it(board, capsys):
    work(board), print(flush())
    assert tables_in(capsys) == 1
    work(board)
    flush()
    assert tables_in(capsys) == 1
    work(board)
    kept = flush()
    assert tables_in(capsys) == 0
    work(board), print(flush())  # which first shows the one that was kept
    assert tables_in(capsys) == 2
    assert (type(copy := pickle.loads(pickle.dumps(kept))), copy) == (Record, kept)


def test_a_record_that_is_kept_and_never_printed_is_shown_at_exit():
    done = run_python("""
        import time
        from energy_tracking import flush, track_energy
        with track_energy(devices="simulated", idle_w=60, trackers=[]):
            time.sleep(0.3)
        record = flush()
    """)
    assert (done.returncode, done.stderr.count("\nTotal ")) == (0, 1), done.stderr
