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
from energy_tracking.tools.comparison import compare
from energy_tracking.tools.comparison.difference import difference
from energy_tracking.tools.comparison.side import Estimate
from records import record_of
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


def test_a_spoiled_repeat_is_left_out_and_named():
    comparison = compare(
        [record_of(), record_of(), record_of(5000, flags=flag("profiled", tool="ncu"))], record_of(1100)
    )
    assert (comparison["baseline"]["repeats"], comparison["comparisons"][0]["difference_pct"]) == (2, approx(10))
    assert "flagged profiled" in comparison["notes"][0]


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"source": "simulated"}, "simulated"),
        ({"flags": flag("profiled", tool="nsys")}, "flagged profiled"),
        ({"flags": {"from_a_later_release": "Something new."}}, "flagged from_a_later_release"),
        ({"task": "decode"}, "no task in common"),
        ({"device": None}, "no energy sensor"),
        ({"device": DeviceInfo("cpu-0", "counter", "Xeon", kind="cpu")}, "a GPU and the other a CPU"),
        ({"idle_before": None, "idle_after": None}, "no figure above idle"),
    ],
)
def test_what_cannot_be_compared_says_why(choices, cause):
    odd = record_of(2000, **choices)
    for runs in ((record_of(), odd), (odd, record_of())):
        comparison = compare(*runs)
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


@pytest.mark.parametrize("sizes", [(2, 2), (3, 3), (2, 12), (1, 4)])
def test_repeats_of_one_configuration_are_rarely_called_different(sizes):
    chance, trials = np.random.default_rng(sizes), 4000

    def repeats(count):
        values = chance.normal(1000, 40, count)
        return Estimate(values.mean(), 1, values.std(ddof=1) if count > 1 else None, count)

    alarms = sum(difference(*map(repeats, sizes), unshared=0).verdict != "cannot_tell" for _ in range(trials))
    assert alarms <= binom.ppf(0.999, trials, 0.05)  # against a lone run the rate is 5% exactly, and else lower
