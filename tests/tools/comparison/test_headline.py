"""Which of two real runs is cheaper for the same work, and where the energy went."""

import itertools
import json
import random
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
    job("base.json"), job("branch.json", samples=2048, evaluations=8)
    code, comparison = gate("--fail-above", "5")
    assert (code, *map(comparison["runs"][0]["headline"].get, ("per", "verdict"))) == (0, "sample", "cannot_tell")
    assert gate("--fail-above", "5", "--per", "run")[0] == 1


@pytest.mark.parametrize("task", ["train_step", "update"])
def test_a_few_more_samples_do_not_hide_more_evaluation(job, task):
    base_j, branch_j = job("base.json", task=task), job("branch.json", task=task, samples=1056, evaluations=60)
    code, comparison = gate("--fail-above", "5")
    headline = comparison["runs"][0]["headline"]
    assert (code, comparison["ranking"]) == (1, ["base.json", "branch.json"])
    assert headline["difference_pct"] == approx(100 * (branch_j / 1056 / (base_j / 1024) - 1), abs=1)
    assert (headline["task"], headline["tasks"][0]["task"], comparison["comparisons"][0]["task"]) == (
        task,
        "eval",
        task,
    )
    assert f"ranked by its whole energy, all tasks included, per sample of {task}" in str(
        compare("base.json", "branch.json")
    )


def test_evaluation_that_outweighs_training_does_not_count_the_work(board):
    def run(steps, evaluations):
        for name, calls in (("update", steps), ("evaluate", evaluations)):
            for _ in range(calls):
                track_energy(name=name, samples=32, trackers=[])(board.run)(200, 0.1)
        return flush(reset=True)

    baseline, other = run(10, 20), run(10, 40)
    baseline["task"] = "evaluate"  # as an earlier release chose it
    comparison = compare(baseline, other)
    headline = comparison["runs"][0]["headline"]
    assert (headline["task"], headline["per"], headline["verdict"]) == ("update", "run", "higher")
    assert comparison["comparisons"][0]["task"] == "update"


@pytest.mark.parametrize("batch", [32, None])
def test_it_does_not_guess_which_of_two_tasks_counts_the_work(board, batch):
    def run(updates, scores):
        for name, calls, samples in (("update", updates, batch), ("score", scores, 32)):
            for _ in range(calls):
                track_energy(name=name, samples=samples, trackers=[])(board.run)(200, 0.1)
        return flush(reset=True)

    baseline, more_scoring, longer = run(10, 20), run(10, 40), run(20, 40)
    unknown, known = (each["headline"] for each in compare(baseline, more_scoring, longer)["runs"])
    assert (unknown["verdict"], "--task" in unknown["reason"]) == ("not_comparable", True)
    assert (known["verdict"], known["difference_pct"]) == ("cannot_tell", approx(0, abs=1))
    assert compare(baseline, more_scoring, task="update")["runs"][0]["headline"]["verdict"] == "higher"
    with pytest.raises(ValueError, match="no task 'fit'"):
        compare(baseline, longer, task="fit")


def random_run(board, chance, samples):
    """Train on that many samples, with a random batch size, power, stalls, and other tasks of any size."""
    batch, watts, sample_s = chance.choice([8, 16, 32]), chance.uniform(80, 300), chance.uniform(0.001, 0.006)
    name, stall_s = chance.choice(["train_step", "update"]), chance.choice([0, 0, 0.2])
    other = track_energy(
        name=chance.choice(["evaluate", "save", "score"]), samples=chance.choice([None, 64]), trackers=[]
    )
    other_share = chance.choice([0, 0.1, 0.5])
    for _ in range(samples // batch):
        rig.sleep(chance.uniform(0, stall_s))
        track_energy(name=name, samples=batch, trackers=[])(board.run)(watts, batch * sample_s)
        if chance.random() < other_share:
            other(board.run)(chance.uniform(50, 300), 0.3)
    return flush(reset=True)


@pytest.mark.parametrize("seed", [0, 1, 16])
def test_of_two_runs_with_equal_samples_the_one_with_the_higher_total_is_never_first(board, seed):
    chance, judged = random.Random(seed), 0
    equal = [random_run(board, chance, 256) for _ in range(6)]
    longer = random_run(board, chance, 512)
    for first, second in itertools.permutations(equal, 2):
        margin_j = first["total_margin_j"] + second["total_margin_j"]
        if abs(first["total_j"] - second["total_j"]) <= margin_j:
            continue
        cheaper_first = ["run 1", "run 2"] if first["total_j"] < second["total_j"] else ["run 2", "run 1"]
        for runs in ((first, second), (first, second, longer)):  # a third run of another length changes the measure
            comparison = compare(*runs)
            if "run 2" in comparison["ranking"]:
                judged += 1
                assert [name for name in comparison["ranking"] if name != "run 3"] == cheaper_first
            else:
                assert comparison["runs"][0]["headline"]["reason"] in str(comparison)
    assert judged >= 20


def test_uneven_steps_widen_the_margin_above_idle_and_stalls_do_not(board):
    def run(seed, longest_step_s, longest_stall_s):
        chance = random.Random(seed)
        for _ in range(30):
            rig.sleep(chance.uniform(0, longest_stall_s))
            track_energy(name="step", trackers=[])(board.run)(200, chance.uniform(0.2, longest_step_s))
        return flush(reset=True)

    uneven = compare(run(1, 2, 0), run(2, 2, 0))["comparisons"][0]
    # A step's length has a standard deviation of 47% of its mean, and each run has 30.
    assert (uneven["verdict"], uneven["margin_pct"]) == ("cannot_tell", approx(1.96 * 47 * (2 / 30) ** 0.5, rel=0.3))
    assert "idles" not in uneven["reason"]
    stalled = run(3, 0.2, 1)["tasks"]["step"]
    assert stalled["scatter_above_idle_j"] < 0.005 * stalled["energy_j"] < 0.1 * stalled["margin_j"]


def test_a_run_that_raised_is_not_ranked(board):
    def run(steps, failed):
        for _ in range(steps):
            track_energy(name="step", samples=8, trackers=[])(board.run)(200, 0.1)
        return session.current().flush(failed=failed, reset=True)

    comparison = compare(run(20, failed=False), run(5, failed=True), run(20, failed=False))
    assert (sorted(comparison["ranking"]), comparison["runs"][0]["ending"]) == (["run 1", "run 3"], "cut short")
    assert "run 2 was cut short" in str(comparison)


def test_one_figure_can_be_chosen(job):
    job("base.json"), job("branch.json", stall_s=0.08)
    assert [gate("--fail-above", "5", *choice)[0] for choice in ([], ["--above-idle"])] == [1, 0]


def test_units_are_never_compared_and_a_record_with_none_matches_any(job):
    job("base.json", unit="Tokens"), job("branch.json", samples=2048, unit="example"), job("plain.json", samples=512)
    assert gate("--per", "sample", "--strict")[0] == 2
    mixed, plain = (run["headline"] for run in compare("base.json", "branch.json", "plain.json")["runs"])
    assert (mixed["verdict"], "different units" in mixed["reason"]) == ("not_comparable", True)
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
    rows = [line.split("|") for line in str(record).splitlines() if line.endswith("%")]
    assert (rows[-1][0].strip(), float(rows[-1][-2])) == ("untracked", approx(202, rel=0.02))
    assert sum(float(row[-1].strip(" %")) for row in rows if not row[0].startswith(" ")) == approx(100, abs=0.2)
    assert record["waits_j"] == approx(68.6 * 3.5, rel=0.15)


def test_the_same_work_is_not_called_different_and_three_percent_is_found():
    assert {pairs.same_work(seed) for seed in (0, 2)} == {"cannot_tell"}
    assert pairs.three_percent_more(3) == "higher"
