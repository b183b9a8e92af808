"""Ordinary scripts under autolog, held against the simulated GPU's true energy."""

import pytest
import torch
from pytest import approx

from energy_tracking import autolog, flush
from plain_loops import SCRIPTS, Truth
from support import energy_warnings

# The scripts that spend so much on these. Rollouts are no evaluation that a user could leave out.
FINDINGS = {
    "whole_graph_with_evaluation_after_each_step": {"evaluation"},
    "long_test_after_the_training": {"evaluation"},
}
# Its cycle of 0.4 s keeps time with the sensor's updates, so the line between its tasks cannot be seen.
QUALITY = {"whole_graph_with_evaluation_after_each_step": "tasks_unresolved"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_has_its_true_energy_and_counts_and_no_false_finding(name, cuda, recwarn):
    torch.manual_seed(0)
    autolog(trackers=[])
    counts = SCRIPTS[name](truth := Truth())
    truth("end")
    record, true_j = flush(), truth.joules()
    tasks = record["tasks"]
    assert {task: (each["invocations"], each["samples"]) for task, each in tasks.items()} == counts
    assert record["total_j"] == approx(sum(true_j.values()), rel=0.01)
    for task, figures in tasks.items():
        margin_j = figures["margin_mj_per_task"] * figures["invocations"] / 1000
        assert figures["energy_j"] == approx(true_j[task], abs=max(margin_j, 0.02 * true_j[task])), task
    assert record["quality"] == QUALITY.get(name, "ok")
    assert len(energy_warnings(recwarn)) == (name in QUALITY)
    assert {each["kind"] for each in record["findings"]} - {"try_power_limit"} == FINDINGS.get(name, set())
