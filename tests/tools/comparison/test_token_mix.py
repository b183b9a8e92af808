"""Runs that generate text are priced at the baseline's mix of prompt and output tokens."""

from dataclasses import replace

import pytest
from pytest import approx

from energy_tracking import compare
from energy_tracking.record.merge import merge
from energy_tracking.record.tokens import Split, Tokens
from energy_tracking.tools.comparison.page import comparison_page
from records import IDLE_W, segment_of

OUTPUT = 10_000


def served(prompt_tokens, prompt_mj=10, output_mj=200, has_split=True, task="serve", batch_size=4):
    prompt_j = prompt_tokens * prompt_mj / 1000
    energy_j = prompt_j + OUTPUT * output_mj / 1000
    tokens = Tokens(prompt_tokens, OUTPUT, energy_j, 2, Split(prompt_j, 4, 5), batch_size=batch_size)
    if not has_split:
        tokens = replace(tokens, split=None, no_split_reason="The traffic never varied.")
    return merge([segment_of(10 * (energy_j - IDLE_W), task=task, batch=OUTPUT / 100, tokens=tokens)])


def headline(*runs, **options):
    return compare(*runs, **options)["runs"][0]["headline"]


def test_longer_prompts_are_no_waste_though_their_total_is_higher():
    short, long = served(50_000), served(200_000)
    comparison = compare(short, long, fail_above="5%", details=True)
    found = comparison["runs"][0]["headline"]
    assert (found["per"], found["verdict"], comparison["passed"]) == ("token", "cannot_tell", True)
    assert (found["baseline_mj"], found["run_mj"]) == approx((250, 250))
    assert headline(short, long, per="run")["difference_pct"] == approx(60)
    for shown in (str(comparison), comparison_page(comparison)):
        assert "per output token at the baseline" in shown
        assert "prompt tokens 200,000 against 50,000" in shown


def test_shorter_prompts_hide_no_dearer_tokens():
    comparison = compare(served(200_000), served(50_000, prompt_mj=14, batch_size=2), fail_above="5%")
    [run] = comparison["runs"]
    assert (run["headline"]["difference_pct"], run["headline"]["verdict"]) == (approx(20), "higher")
    assert [(row["kind"], row["verdict"]) for row in run["tokens"]] == [("prompt", "higher"), ("output", "cannot_tell")]
    assert (comparison["passed"], "batch size 2.0 against 4.0" in str(comparison)) == (False, True)
    print(comparison)


def test_a_run_with_no_split_is_ranked_only_at_its_own_mix():
    split, unsplit = served(50_000, output_mj=150), served(200_000, has_split=False)
    assert headline(unsplit, split)["run_mj"] == approx(350)
    assert headline(served(201_000), unsplit)["run_mj"] == approx(400)
    found = headline(split, unsplit)
    assert (found["verdict"], "The traffic never varied." in found["reason"]) == ("not_comparable", True)


@pytest.mark.parametrize(("task", "prompt_tokens"), [("serve", 50_000), ("train", 200_000)])
def test_the_same_tokens_and_a_training_go_by_the_whole_run(task, prompt_tokens):
    comparison = compare(served(50_000, task=task), served(prompt_tokens, output_mj=100, task=task))
    [run] = comparison["runs"]
    assert (run["headline"]["per"], run["tokens"][1]["difference_pct"]) == ("run", approx(-50))
