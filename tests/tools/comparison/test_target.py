"""Energy to a target and quality beside energy, on runs whose figures are chosen."""

import itertools
import json
import math
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from mlflow.entities import Metric
from pytest import approx

from convergence import (
    HeldTraining,
    log_segments,
    log_training,
    real_epochs,
    real_trainings,
    steady_segment,
    values_by_epoch,
)
from energy_tracking import compare, load_runs
from energy_tracking.analysis.flags import flag
from energy_tracking.cli import main
from energy_tracking.export.stored import Store
from energy_tracking.export.user_metrics import higher_is_better, validation_metrics
from energy_tracking.record.folder import read_segments
from energy_tracking.tools.comparison.race import Race
from energy_tracking.tools.comparison.side import Side
from energy_tracking.tools.comparison.target import Target
from records import record_of
from support import ROOT

UNTIL = "val_acc>=0.9"


def run(*args):
    return CliRunner().invoke(main, ["compare", *args], catch_exceptions=False)


def sides(comparison):
    return {side["name"]: side for side in (comparison["baseline"], *comparison["runs"])}


@pytest.fixture
def base(store):
    """A run that reaches the target for 6,000 J."""
    return log_training(store.client, "base", [0.5, 0.7, 0.9, 0.95])


def test_runs_are_ranked_by_the_energy_to_their_first_meeting_and_those_that_never_learned_come_last(store, base):
    log_training(store.client, "stuck", [0.1, 0.12, 0.11], watts=100)
    log_training(store.client, "close", [0.8, 0.89])
    log_training(store.client, "quick", [0.91, 0.7, *[0.99] * 8])
    done = run("--experiment", "Default", "--until", UNTIL, "--json")
    comparison = json.loads(done.stdout)
    assert comparison["ranking"] == ["quick", "base", "close", "stuck"]
    quick, stuck = (sides(comparison)[name] for name in ("quick", "stuck"))
    found = [quick["target"][key] for key in ("reached", "energy_j", "seconds", "margin_j")]
    assert found == [True, approx(2000), approx(10), approx(400, rel=0.01)]
    assert (quick["headline"]["verdict"], quick["headline"]["difference_pct"]) == ("lower", approx(-200 / 3))
    assert [stuck["target"][key] for key in ("reached", "energy_j", "seconds", "best")] == [False, None, None, 0.12]
    assert stuck["headline"]["verdict"] == "not_reached"
    printed = str(compare(experiment="Default", until=UNTIL))
    assert "stuck never reached val_acc >= 0.9 in its 3,000 J: its best was 0.1200." in printed
    assert "Repeats, pooled with --group-by, would narrow it." in printed


@pytest.mark.parametrize(
    ("until", "energy_j"),
    [("val/x y>=0.5", 2000), (" val/x y > .5 ", 4000), ("val/x y <=3e-1", 6000), ("val/x y< 0.3", 8000)],
)
def test_each_sign_works_however_it_is_spaced(store, until, energy_j):
    for name in "ab":
        log_training(store.client, name, [0.5, 0.6, 0.3, 0.2], key="val/x y")
    assert compare("a", "b", until=until)["baseline"]["target"]["energy_j"] == approx(energy_j)


@pytest.mark.parametrize(
    "until", ["val_acc", "val_acc=0.9", "val_acc=>0.9", ">=0.9", "val_acc>=90%", "val_acc>nan", ""]
)
def test_a_target_that_cannot_be_read_is_refused_with_an_example(until):
    done = run("a", "b", "--until", until)
    assert (done.exit_code, '"val_acc>=0.9". In a shell, put it in quotes' in done.stderr) == (2, True)


@pytest.mark.parametrize("option", [("--until", "val_ac>0.9"), ("--metric", "val_ac")])
def test_an_unknown_metric_lists_the_runs_own(store, base, option):
    store.client.log_metric(base, "energy/total_j", 1)
    log_training(store.client, "other", [1], key="loss")
    done = run("base", "other", *option)
    assert (done.exit_code, "Give one of their metrics: val_acc, loss." in done.stderr) == (2, True)


def test_a_float32_meets_the_target_that_it_stands_for(store, base):
    log_training(store.client, "single", [float(np.float32(0.9)), 0.95])
    reached_j = [compare("single", "base", until=f"val_acc{sign}0.9")["baseline"]["target"] for sign in (">=", ">")]
    assert [each["energy_j"] for each in reached_j] == [approx(2000), approx(4000)]


@pytest.mark.parametrize("kind", ["store", "server"])
def test_nan_and_infinity_meet_no_target(request, kind):
    store = request.getfixturevalue(kind)
    for name, values in {
        "recovers": [math.nan, -math.inf, 0.2],
        "diverges": [0.9, math.nan],
        "void": [math.nan],
    }.items():
        log_training(store.client, name, values, key="val_loss")
    comparison = compare(experiment="Default", until="val_loss<=0.25", tracking_uri=store.uri)
    found = [(side["target"]["energy_j"], side["target"]["best"]) for side in sides(comparison).values()]
    assert found == [(approx(6000), 0.2), (None, 0.9), (None, None)]
    assert json.loads(json.dumps(comparison, allow_nan=False))["runs"][0]["metrics"] == {"val_loss": None}


def test_a_step_that_was_logged_as_a_numpy_integer_is_read(store, base):
    other = log_training(store.client, "other", [0.1, 0.2])
    (*_, last) = store.client.get_metric_history(other, "val_acc")
    store.client.log_batch(other, [Metric("val_acc", 0.9, last.timestamp + 1, 7)])
    with Store().client._tracking_client.store.engine.begin() as database:
        database.exec_driver_sql("UPDATE metrics SET step = ? WHERE step = 7", (np.int64(7).tobytes(),))
    assert compare("other", "base", until=UNTIL)["baseline"]["target"]["repeats"][0]["step"] == 7


def test_single_runs_need_a_wide_gap_and_repeats_a_narrow_one(store):
    for size, epochs in ((32, (50, 51, 52)), (64, (44, 45, 46))):
        for seed, count in enumerate(epochs):
            log_training(store.client, f"{size}-{seed}", [0.5] * (count - 1) + [0.9], batch_size=size)
    single = compare("32-0", "64-0", until=UNTIL)["runs"][0]
    assert (single["headline"]["verdict"], "Repeat each run with other seeds" in single["summary"]) == (
        "cannot_tell",
        True,
    )
    pooled = compare(experiment="Default", group_by="batch_size", until=UNTIL)["runs"][0]
    assert (pooled["headline"]["verdict"], pooled["target"]["energy_j"]) == ("lower", approx(90_000))
    assert pooled["target"]["margin_j"] == approx(4.303 * 2000 / math.sqrt(3), rel=0.001)


def test_a_group_with_one_lucky_seed_does_not_win_and_is_no_baseline(store):
    for size, courses in ((8, [[0.9], [0.5], [0.6]]), (16, [[0.5, 0.9]] * 2), (4, [[0.8]] * 2)):
        for values in courses:
            log_training(store.client, "run", values, batch_size=size)
    comparison = compare(experiment="Default", group_by="batch_size", until=UNTIL)
    assert comparison["ranking"] == ["batch_size=16", "batch_size=8", "batch_size=4"]
    assert (comparison["baseline"]["name"], comparison["runs"][0]["target"]["repeats_reached"]) == ("batch_size=16", 1)
    assert "reached val_acc >= 0.9 in only 1 of 3 repeats" in comparison["runs"][0]["summary"]
    named = compare("4", "16", experiment="Default", group_by="batch_size", until=UNTIL)
    assert (named["ranking"][0], "baseline, not reached" in str(named)) == ("batch_size=16", True)


def test_a_run_that_crashed_counts_if_it_had_got_there_and_a_spoiled_one_never_does(store, base):
    for name, value, its_flag in (
        ("after", 0.9, "interrupted"),
        ("before", 0.5, "interrupted"),
        ("spoiled", 0.9, "profiled"),
    ):
        segment = steady_segment(20, flags=flag(its_flag, tool="ncu"))
        log_segments(store.client, name, [segment], {"val_acc": [(10, value)]})
    log_segments(store.client, "silent", [steady_segment(20)], {})
    log_segments(store.client, "pretrained", [steady_segment(20)], {"val_acc": [(-1, 0.95)]})
    killed = steady_segment(20, flags=flag("killed"), finished=False, closed_s=23)
    log_segments(store.client, "killed", [killed], {"val_acc": [(45, 0.9)]})
    comparison = compare(experiment="Default", until=UNTIL)
    assert comparison["ranking"] == ["after", "base"]
    causes = ["was cut short", "flagged profiled", "logged no val_acc", "before its tracked work", "was killed"]
    for side, cause in zip(comparison["runs"][1:], causes, strict=True):
        assert (side["headline"]["verdict"], side["target"]["reached"]) == ("not_comparable", None)
        assert cause in side["summary"]
    assert "holds no metrics" in compare("base", record_of(), until=UNTIL)["runs"][0]["summary"]


def test_metrics_that_were_written_late_widen_the_margin_or_are_refused(store, base):
    values = [0.5] * 84 + [0.9] * 16
    in_tens = [
        (10 * math.ceil(epoch / 10) + epoch % 10 / 1000 + 0.01 * (epoch % 10 == 0), value)
        for epoch, value in enumerate(values, 1)
    ]
    log_segments(store.client, "batches", [steady_segment(101)], {"val_acc": in_tens})
    at_the_end = [(105 + 0.01 * epoch, value) for epoch, value in enumerate(values)]
    log_segments(store.client, "afterwards", [steady_segment(100)], {"val_acc": at_the_end})
    log_segments(store.client, "once", [steady_segment(100)], {"val_acc": [(105, 0.9)]})
    batches, afterwards, once = (comparison := compare(experiment="Default", until=UNTIL))["runs"]
    assert batches["target"]["margin_j"] == approx(0.2 * 18_000 + 2000, rel=0.01)
    assert "logged val_acc in batches, so up to 11% of its figure" in str(comparison)
    assert (afterwards["target"]["energy_j"], "many steps of val_acc at once" in afterwards["summary"]) == (None, True)
    assert (once["target"]["energy_j"], once["target"]["notes"]) == (approx(20_000), [])


def test_each_gpu_counts_once_and_the_time_between_attempts_not_at_all(store, base):
    first = steady_segment(20, joint_id="job")
    its_twin = replace(first, id="twin", process=replace(first.process, rank=1, ranks=2))
    other_gpu = steady_segment(20, 100, uuid="GPU-b", joint_id="job")
    later = steady_segment(20, 300, after_s=3600)
    log_segments(store.client, "job", [first, its_twin, other_gpu, later], {"val_acc": [(10, 0.5), (3605, 0.9)]})
    found = compare("job", "base", until=UNTIL)["baseline"]["target"]
    assert (found["energy_j"], found["seconds"]) == (approx(20 * 300 + 5 * 300), approx(25))


@pytest.mark.parametrize("has_trace", [True, False])
@pytest.mark.parametrize("release", ["a7c1921", "965a982"])
def test_a_run_of_an_earlier_release_is_read_from_its_trace_or_said_to_be_estimated(store, release, has_trace):
    stored = ROOT / "tests/export/stored" / release
    folder = shutil.copytree(stored / "energy", "energy", ignore=None if has_trace else shutil.ignore_patterns("*.npz"))
    (segment,) = read_segments(Path(folder))
    run_id = store.client.create_run("0", tags=json.loads((stored / "run.json").read_text())["tags"]).info.run_id
    store.client.log_artifacts(run_id, folder, "energy")
    middle_s = segment.unix_s((segment.first.time_s + segment.busy_until_s) / 2)
    store.client.log_metric(run_id, "val_acc", 0.9, round(1000 * middle_s))
    found = compare(run_id, run_id, until=UNTIL)["baseline"]["target"]
    assert found["energy_j"] == approx(segment.total_j / 2, rel=0.15)  # it is a second of work, or ten updates
    assert any("estimated at its mean power" in note for note in found["notes"]) != has_trace


def test_a_run_that_lost_a_segment_is_not_given_the_energy_of_the_rest(store, base):
    segments = [steady_segment(10), steady_segment(10, after_s=20)]
    run_id = log_segments(store.client, "torn", segments, {"val_acc": [(25, 0.9)]})
    next(Path(store.client.get_run(run_id).info.artifact_uri).rglob(f"{segments[0].id}.json")).unlink()
    assert "has no segments that say when" in compare("base", "torn", until=UNTIL)["runs"][0]["summary"]


def test_the_check_goes_by_the_energy_to_the_target(store, base):
    log_training(store.client, "alike", [0.5, 0.7, 0.9], watts=220)
    log_training(store.client, "slow", [0.5] * 9 + [0.9])
    log_training(store.client, "stuck", [0.5])
    codes = [run("base", name, "--until", UNTIL, "--fail-above", "5").exit_code for name in ("alike", "slow", "stuck")]
    assert codes == [0, 1, 1]
    assert run("stuck", "base", "--until", UNTIL, "--fail-above", "5").exit_code == 2
    assert run("base", "slow", "--until", UNTIL, "--per", "sample").exit_code == 2


def test_names_tell_which_metrics_are_of_quality_and_which_way_is_better():
    keys = ["loss", "train_acc", "lr", "epoch", "eval_runtime", "eval_samples_per_second", "val_acc_step", "value"]
    of_quality = ["accuracy", "eval_f1", "val/top5", "test_wer", "val_top1_error", "valid_loss", "val_thing"]
    assert validation_metrics(keys + of_quality[::-1]) == of_quality
    assert [higher_is_better(key) for key in of_quality] == [True, True, True, False, False, False, None]


def test_the_shared_validation_metrics_stand_beside_the_energy_and_the_cheaper_run_is_called_worse(store):
    for name, watts, metrics in (
        ("base", 200, {"val_acc": 0.9, "val_loss": 0.3, "val_f1": 0.5, "loss": 0.1}),
        ("worse", 100, {"val_acc": 0.8, "val_loss": 0.5, "loss": 0.2}),
        ("better", 100, {"val_acc": 0.95, "val_loss": 0.2}),
        ("dearer", 300, {"val_acc": 0.95, "val_loss": 0.4}),
        ("diverged", 100, {"val_acc": 0.9, "val_loss": math.nan}),
    ):
        log_segments(
            store.client, name, [steady_segment(10, watts)], {key: [(1, 0), (9, metrics[key])] for key in metrics}
        )
    comparison = compare(experiment="Default")
    assert comparison["baseline"]["metrics"] == {"val_acc": 0.9, "val_loss": 0.3}
    assert [each["summary"].partition(" But ")[2] for each in comparison["runs"]] == [
        "worse, the cheaper, is also the worse one: it ends with val_acc 0.8000 against 0.9000, "
        "val_loss 0.5000 against 0.3000.",
        "",
        "base, the cheaper, is worse in part: it ends with val_acc 0.9000 against 0.9500.",
        "diverged, the cheaper, is also the worse one: it ends with val_loss NaN against 0.3000.",
    ]
    heading, _, *rows = run("base", "better", "--metric", "loss").stdout.splitlines()[1:5]
    assert [line.split("|")[4].strip() for line in (heading, *rows)] == ["loss", "-", "0.1000"]
    assert load_runs("Default")["metrics.val_acc"].tolist() == [0.9, 0.8, 0.95, 0.95, 0.9]


def test_the_page_draws_each_run_on_its_way_and_the_front(store, base):
    log_training(store.client, "<b>_stuck", [0.1, math.nan, 0.2])
    page = run("base", "<b>_stuck", "--until", UNTIL, "--html").stdout
    curves, finals = (chart.partition("</svg>")[0] for chart in page.split('<svg class="wide"')[1:])
    assert all(words in curves for words in ("so far", "target", "base", "&lt;b&gt;_stuck"))
    assert ("Pareto front" in finals, "<b>_" in page, "not drawn" in page) == (True, False, False)


@pytest.mark.parametrize(
    ("job", "until", "cheapest", "per_epoch", "ratio"),
    [
        (("cifar100", "adadelta"), "val_acc>=0.60", 128, 2048, 6.78),
        (("cifar100", "adadelta"), "val_acc>=0.65", 32, 2048, None),
        (("librispeech", "adamw"), "val_wer<=60", 56, 128, 1.84),
    ],
)
def test_real_trainings_give_their_worked_values(store, job, until, cheapest, per_epoch, ratio):
    epochs = real_epochs()
    for (*its_job, size, _), seeds in real_trainings().items():
        for seed, met in seeds.items() if tuple(its_job) == job and (*job, size) in epochs else ():
            values = values_by_epoch(met, "wer" in until)
            log_training(store.client, seed, values, *epochs[(*job, size)], key=until[:7], batch_size=size)
    done = run("--experiment", "Default", "--group-by", "batch_size", "--until", until, "--json")
    comparison = json.loads(done.stdout)
    best, other = (sides(comparison)[f"batch_size={size}"]["target"] for size in (cheapest, per_epoch))
    assert comparison["ranking"][0] == f"batch_size={cheapest}"
    assert (other["energy_j"] and round(other["energy_j"] / best["energy_j"], 2)) == ratio


def test_real_seeds_of_one_setting_are_seldom_called_different(store):
    reader, alone, in_twos = Store(), Counter(), Counter()
    for (dataset, *_), seeds in real_trainings().items():
        is_error = dataset == "librispeech"
        runs = [HeldTraining(reader, seed, values_by_epoch(met, is_error)) for seed, met in seeds.items()]
        for value in next(iter(seeds.values())):
            race = Race(Target("val_acc", "<=" if is_error else ">=", value))
            singles = [Side("seed", [each], race.defect) for each in runs]
            twos = [Side("two", runs[first : first + 2], race.defect) for first in range(0, len(runs) - 1, 2)]
            for verdicts, its_sides in ((alone, singles), (in_twos, twos)):
                for pair in itertools.combinations(its_sides, 2):
                    if (arrived := sum(map(race.has_arrived, pair))) == 2:
                        verdicts[race.headline(*pair)["verdict"]] += 1
                    verdicts["one fell short"] += arrived == 1
    print(f"Single seeds: {dict(alone)}. Two against two: {dict(in_twos)}.")
    assert alone.total() > 8000
    assert alone["cannot_tell"] > 0.9 * alone.total()
    assert in_twos["lower"] + in_twos["higher"] < 0.1 * in_twos.total()
