"""Which of two real runs is cheaper for the same work, and where the energy went."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from pytest import approx

import pairs
import rig
from energy_tracking import compare, flush, track_energy
from energy_tracking.cli import main
from energy_tracking.runs import session


@pytest.fixture
def job(board):
    def job(name, batch=32, samples=1024, evaluations=4, stall_s=0.0, work=1, task="train", unit=None):
        """A step takes 20 ms, and 2 more for each sample. Returns the true total."""
        train = track_energy(name=task, samples=batch, unit=unit, trackers=[])(board.run)
        evaluate, bursts = track_energy(name="eval", trackers=[])(board.run), []
        for _ in range(samples // batch):
            rig.sleep(stall_s)
            bursts.append(train(200, work * (0.02 + 0.002 * batch)))
        bursts += [evaluate(150, 0.1) for _ in range(evaluations)]
        Path(name).write_text(json.dumps(flush()))
        session._stop()
        return board.joules(bursts[0][0], bursts[-1][1]).total

    return job


def gate(*options):
    done = CliRunner().invoke(main, ["compare", "base.json", "branch.json", "--json", *options], catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("branch", "exit_code", "explained_by"),
    [
        ({}, 0, None),
        ({"batch": 8}, 1, "train"),
        ({"batch": 128}, 0, "train"),
        ({"evaluations": 24}, 1, "eval"),
        ({"stall_s": 0.08}, 1, None),
        ({"task": "fit", "work": 2}, 1, "fit"),
    ],
)
def test_the_headline_is_the_change_in_the_total(job, branch, exit_code, explained_by):
    true_pct = 100 * (job("branch.json", **branch) / job("base.json") - 1)
    code, comparison = gate("--fail-above", "5%", "--strict")
    headline = comparison["runs"][0]["headline"]
    assert (code, headline["per"], headline["difference_pct"]) == (exit_code, "run", approx(true_pct, abs=1))
    if branch:
        assert comparison["ranking"][0] == ("base.json" if exit_code else "branch.json")
        assert headline["tasks"][0]["task"] == explained_by


def test_runs_of_other_lengths_are_compared_per_sample(job):
    job("base.json"), job("branch.json", samples=2048)
    code, comparison = gate("--fail-above", "5")
    assert (code, *map(comparison["runs"][0]["headline"].get, ("per", "verdict"))) == (0, "sample", "cannot_tell")
    assert gate("--fail-above", "5", "--per", "run")[0] == 1


def test_one_figure_can_be_chosen(job):
    job("base.json"), job("branch.json", stall_s=0.08)
    assert [gate("--fail-above", "5", *choice)[0] for choice in ([], ["--above-idle"])] == [1, 0]


def test_units_are_never_compared_and_a_record_with_none_matches_any(job):
    job("base.json", unit="Tokens"), job("branch.json", samples=2048, unit="example"), job("plain.json", samples=512)
    assert gate("--per", "sample", "--strict")[0] == 2
    mixed, plain = (run["headline"] for run in compare("base.json", "branch.json", "plain.json")["runs"])
    assert (mixed["per"], mixed["same_work"]) == ("task", False)
    assert (plain["per"], plain["unit"], "names no unit" in plain["notes"][0]) == ("sample", "token", True)


def test_shares_add_up_to_the_total_and_the_record_says_what_is_inside_what(board):
    with track_energy(name="epoch", trackers=[]):
        for _ in range(4):
            track_energy(name="step", trackers=[])(board.run)(200, 1)
        board.run(100, 2)
    rig.sleep(3)
    track_energy(name="save", trackers=[])(board.run)(50, 1)
    record = flush()
    tasks = record["tasks"]
    assert {name: each["parent"] for name, each in tasks.items()} == {"epoch": None, "step": "epoch", "save": None}
    assert [tasks[name]["own_j"] for name in ("epoch", "step", "save")] == approx([335, 1069, 117], rel=0.02)
    rows = [line.split("|") for line in str(record).splitlines()[3:7]]
    assert (rows[-1][0].strip(), float(rows[-1][-2])) == ("untracked", approx(202, rel=0.02))
    assert sum(float(row[-1].strip(" %")) for row in rows) == approx(100, abs=0.2)
    assert record["waits_j"] == approx(68.6 * 3.5, rel=0.15)


def test_the_same_work_is_not_called_different_and_three_percent_is_found():
    assert {pairs.same_work(seed) for seed in (0, 2)} == {"cannot_tell"}
    assert pairs.three_percent_more(3) == "higher"
