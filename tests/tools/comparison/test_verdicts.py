import functools
import json
import math

import numpy as np
import pytest
from pytest import approx
from scipy.stats import binom

import rig
from energy_tracking import measure
from energy_tracking.analysis.flags import flag
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.record.merge import merge
from energy_tracking.tools.comparison import compare
from energy_tracking.tools.comparison.difference import difference
from energy_tracking.tools.comparison.side import Estimate
from records import record_of, segment_of
from support import NO_WAIT


def headline(*runs):
    return compare(*runs)["comparisons"][0]


@pytest.mark.parametrize(("mj", "verdict"), [(900, "lower"), (1050, "cannot_tell"), (1060, "higher")])
def test_a_difference_counts_only_beyond_both_runs_margins(mj, verdict):
    row = headline(record_of(1000, margin=30), record_of(mj, margin=40))
    assert (row["task"], row["figure"], row["covers"]) == ("train", "idle_adjusted_mj_per_task", "single_runs")
    assert (row["verdict"], row["difference_pct"]) == (verdict, approx(mj / 10 - 100))
    assert row["margin_pct"] == approx(math.sqrt(3**2 + 4**2 + 1**2))


def test_running_as_much_longer_as_advised_settles_it():
    row = headline(record_of(1000, margin=80), record_of(1040, margin=80))
    assert (row["verdict"], row["run_longer"]) == ("cannot_tell", 19)
    assert "19 times longer" in row["reason"]
    margin = 80 / math.sqrt(row["run_longer"])
    assert headline(record_of(1000, margin), record_of(1040, margin))["verdict"] == "higher"


def test_between_boards_the_gain_error_joins_the_margin():
    assert headline(record_of(1000), record_of(1030))["verdict"] == "higher"
    for elsewhere in ({"uuid": "GPU-b"}, {"source": "power_samples"}):
        row = headline(record_of(1000), record_of(1030, **elsewhere))
        assert (row["verdict"], row["margin_pct"]) == ("cannot_tell", approx(7.25, abs=0.01))
        assert row["run_longer"] is None
        assert "one GPU" in row["reason"]


def test_the_gain_error_cancels_between_groups_that_used_the_same_boards():
    row = headline(*([record_of(mj, uuid=uuid) for uuid in ("GPU-a", "GPU-b")] for mj in (1000, 1030)))
    assert (row["verdict"], row["covers"]) == ("higher", "repeats")


def test_the_spread_of_repeats_sets_the_margin():
    ours, theirs = ([record_of(mean + step) for step in (-20, 0, 20)] for mean in (1000, 1050))
    row = headline(ours, theirs)
    assert (row["verdict"], row["difference_pct"]) == ("cannot_tell", approx(5))
    assert row["margin_pct"] == approx(4.303 * 2 / math.sqrt(3) * math.sqrt(2), rel=1e-3)
    assert "6 repeats of each" in row["reason"]
    alone = headline(ours, theirs[1])
    assert (alone["covers"], alone["verdict"]) == ("repeats_of_one_side", "cannot_tell")
    assert alone["margin_pct"] > row["margin_pct"]


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"flags": flag("profiled", tool="ncu")}, "is flagged profiled"),
        ({"flags": flag("interrupted"), "steps": 3}, "was cut short"),
        ({"device": None}, "ran with no energy sensor"),
    ],
)
def test_a_repeat_that_cannot_be_ranked_is_left_out_and_named(choices, cause):
    comparison = compare([record_of(5000, **choices), record_of(), record_of()], record_of(1100))
    assert (comparison["baseline"]["repeats"], comparison["comparisons"][0]["difference_pct"]) == (2, approx(10))
    assert f"run 1, repeat 1, which {cause}" in comparison["notes"][0]


def test_a_run_that_went_on_after_it_was_stopped_is_ranked():
    stopped = segment_of(steps=50, flags=flag("interrupted"))
    resumed = merge([stopped, segment_of(steps=50, id="t", pair_id="q", opened_s=100)])
    assert compare(record_of(), resumed)["runs"][0]["headline"]["verdict"] == "cannot_tell"


def test_one_ranking_uses_one_measure():
    comparison = compare(record_of(), record_of(900), record_of(800, steps=200), record_of(batch=None, steps=7))
    headlines = [run["headline"] for run in comparison["runs"]]
    assert {each["per"] for each in headlines} == {"sample"}
    assert comparison["ranking"] == ["run 3", "run 2", "run 1"]
    assert "run 4 has no count of samples" in headlines[2]["reason"]
    assert "The totals with idle are 280.0 J for 6,400 samples against 160.0 J for 3,200 samples." in str(comparison)


def test_a_run_without_samples_does_not_make_the_others_go_by_steps():
    comparison = compare(record_of(), record_of(1500, steps=50, batch=64), record_of(batch=None, steps=7))
    assert (comparison["ranking"], comparison["runs"][0]["headline"]["per"]) == (["run 2", "run 1"], "run")


def test_steps_of_unknown_size_are_not_ranked_against_the_totals():
    baseline, fewer_and_larger = record_of(batch=None), record_of(3000, batch=None, steps=25)
    comparison = compare(baseline, fewer_and_larger, record_of(1100, batch=None, steps=200))
    assert comparison["ranking"] == ["run 1", "run 3"]
    assert "lower in all but higher per step" in comparison["runs"][0]["summary"]
    verdicts = [
        compare(baseline, fewer_and_larger, per=per)["runs"][0]["headline"]["verdict"] for per in ("run", "task")
    ]
    assert verdicts == ["lower", "higher"]


def test_a_command_that_was_repeated_less_often_is_compared_per_execution():
    thrice, twice = (
        record_of(mj, task="command", batch=None, steps=steps, trial=0) for mj, steps in ((1000, 3), (1200, 2))
    )
    found = compare(thrice, twice)["runs"][0]["headline"]
    assert (found["per"], found["verdict"], found["same_work"]) == ("task", "higher", True)


def test_a_renamed_main_task_still_leads_the_figures():
    row = headline(record_of(), record_of(1100, task="fit"))
    assert (row["task"], row["difference_pct"]) == ("train", approx(10))


def test_a_difference_keeps_its_digits_beside_a_wide_margin():
    assert "+3.3 +- 130%" in str(compare(record_of(1000, margin=920), record_of(1033, margin=920), details=True))


def test_tokens_are_not_called_a_batch_size():
    runs = (record_of(batch=batch, units={"train": "token"}) for batch in (512, 1024))
    assert (
        "tokens 102,400 against 51,200 and tokens per step 1,024 against 512"
        in compare(*runs)["runs"][0]["work"]["text"]
    )


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"source": "simulated"}, "simulated"),
        ({"flags": flag("profiled", tool="nsys")}, "flagged profiled"),
        ({"flags": {"from_a_later_release": "Something new."}}, "flagged from_a_later_release"),
        ({"task": "decode", "steps": 7}, "no task in common"),
        ({"task": "evaluate"}, "no task in common"),
        ({"flags": flag("interrupted")}, "cut short"),
        ({"flags": flag("killed")}, "was killed or is still running"),
        ({"device": None}, "no energy sensor"),
        ({"device": DeviceInfo("cpu-0", "counter", "Xeon", kind="cpu")}, "a GPU and the other a CPU"),
        ({"idle_before": None, "idle_after": None}, "no figure above idle"),
    ],
)
def test_what_cannot_be_compared_says_why(choices, cause):
    odd = record_of(2000, **choices)
    for runs in ((record_of(), odd), (odd, record_of())):
        comparison = compare(*runs, details=True)
        row = comparison["comparisons"][0]
        assert (row["verdict"], row["difference_pct"], row["margin_pct"]) == ("not_comparable", None, None)
        assert cause in row["reason"]
        assert row["reason"] in str(comparison)


def test_a_flag_that_only_qualifies_is_mentioned():
    comparison = compare(record_of(), record_of(1100, flags=flag("mig")))
    assert comparison["comparisons"][0]["verdict"] == "higher"
    assert "run 2 is flagged mig" in str(comparison)


def test_a_baseline_at_or_under_idle_still_gives_the_right_direction():
    assert headline(record_of(-5, margin=10), record_of(500))["verdict"] == "higher"
    assert headline(record_of(0), record_of(500))["verdict"] == "not_comparable"


@pytest.mark.parametrize(
    ("other", "verdicts", "winners"),
    [
        ({"mj": 1500, "batch": 64}, ["higher", "lower", "higher", "lower"], "run 1 per step, and run 2 per sample"),
        ({"mj": 900, "step_s": 0.02}, ["lower", "lower", "higher", "higher"], "run 1 with idle, and run 2 above idle"),
    ],
)
def test_figures_that_pick_different_winners_are_pointed_out(other, verdicts, winners):
    comparison = compare(record_of(), record_of(**other))
    assert [row["verdict"] for row in comparison["comparisons"]] == verdicts
    assert comparison["runs"][0]["winners"] == f"The figures pick different winners: {winners}."
    assert compare(record_of(), record_of(1500))["runs"][0]["winners"] is None


def test_work_machine_and_software_are_judged_apart():
    baseline = record_of(state=("aa", "bb"))
    moved, changed, unhashed = record_of(state=("aa", "bb"), uuid="GPU-b"), record_of(steps=50, batch=64), record_of()
    changed["software"] = {"torch": "2.5"}
    runs = compare(baseline, moved, changed, record_of(state=("aa", "cc")), unhashed)["runs"]
    same = [[run[aspect]["same"] for aspect in ("work", "machine", "software")] for run in runs]
    assert same == [[True, False, True], [False, True, False], [False, True, True], [True, True, True]]
    assert (
        "steps 50 against 100 and mean batch size 64 against 32. The runs agree in samples" in runs[1]["work"]["text"]
    )
    assert "torch 2.5 against 2.13" in runs[1]["software"]["text"]
    assert "different state after" in runs[2]["work"]["text"]
    assert "no hash to confirm it" in runs[3]["work"]["text"]


def test_results_of_measure_can_be_compared():
    first = measure(lambda: rig.sleep(0.01), trials=1, target_seconds=0.5, **NO_WAIT)
    second = json.loads(json.dumps(first))
    second["summary"]["idle_adjusted_mj_per_task"]["mean"] *= 3
    second["trials"][0]["invocations"] //= 3
    comparison = compare(first, second)
    assert (comparison["simulated"], comparison["comparisons"][0]["difference_pct"]) == (True, approx(200))
    assert comparison["runs"][0]["work"]["same"] is None


def test_results_of_measure_with_other_batch_sizes_are_compared_per_sample():
    small, large = (
        measure(functools.partial(rig.sleep, call_s), 2, 2, samples=samples, unit="token", **NO_WAIT)
        for call_s, samples in ((0.1, 8), (0.15, 16))
    )
    assert (small["unit"], small["trials"][0]["samples"]) == ("token", 8 * small["trials"][0]["invocations"])
    found = compare(small, json.loads(json.dumps(large)))["runs"][0]["headline"]
    assert (found["per"], found["verdict"], found["difference_pct"]) == ("sample", "lower", approx(-25, abs=1))


@pytest.mark.parametrize("sizes", [(2, 2), (3, 3), (2, 12), (1, 4)])
def test_repeats_of_one_configuration_are_rarely_called_different(sizes):
    chance, trials = np.random.default_rng(sizes), 4000

    def repeats(count):
        values = chance.normal(1000, 40, count)
        return Estimate(values.mean(), 1, values.std(ddof=1) if count > 1 else None, count)

    alarms = sum(difference(*map(repeats, sizes), unshared=0).verdict != "cannot_tell" for _ in range(trials))
    assert alarms <= binom.ppf(0.999, trials, 0.05)  # against a lone run the rate is 5% exactly, and else lower
