"""The examples, as they are written, on the simulated GPU."""

import re
import runpy
import sys

import pytest
from torch.nn.modules.module import register_module_forward_hook

import rig
from support import ROOT, skip_unless_downloadable

pytestmark = pytest.mark.usefixtures("as_a_reader")


@pytest.fixture
def run_example(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        printed = "".join(capsys.readouterr())
        assert "Simulated energy" in printed
        return printed

    return run


def test_lightning_callback(store, run_example):
    run_example("lightning_callback.py")
    metrics = store.only_run().data.metrics
    assert (metrics["energy_train/invocations"], metrics["energy_predict/state_unchanged"]) == (384, 1)


def test_plain_loop(store, run_example):
    run_example("plain_loop.py")
    metrics = store.only_run().data.metrics
    assert (metrics["energy_step/samples"], metrics["energy_evaluate/invocations"]) == (40960, 10)


def test_measure_task(run_example):
    assert "Predictions repeated: True" in run_example("measure_task.py")


def test_energy_to_target(store, run_example, loggers_on_clock):
    ranking = run_example("energy_to_target.py").partition("to reach val_acc >= 0.9, idle included, cheapest first")[2]
    assert re.findall(r"^batch_size=(\d+) \(3 runs\).*3 of 3", ranking, re.MULTILINE) == ["256", "32"]


def test_the_check_in_a_test_passes_until_the_model_gets_slower(run_example):
    def layers_taking(seconds):
        return register_module_forward_hook(lambda *_: rig.sleep(seconds))

    check = runpy.run_path(str(ROOT / "examples/test_energy.py"))["test_inference_uses_no_more_energy"]
    with layers_taking(0.03):  # so that few real products of matrices fill a measurement
        run_example("test_energy.py")
        check()
    with layers_taking(0.04), pytest.raises(AssertionError, match="over 5%"):
        check()


@pytest.mark.pretrained
def test_finetune_resnet(store, run_example):
    pytest.importorskip("timm", reason="timm is not installed, and the package does not depend on it")
    skip_unless_downloadable("timm/resnet18.a1_in1k")
    run_example("finetune_resnet.py", "--batch-size", "64", "--epochs", "1")
    metrics = store.only_run().data.metrics
    assert (metrics["energy_train/invocations"], metrics["energy_train/samples"]) == (23, 1438)
    assert (metrics["energy_validation/samples"], metrics["accuracy"] > 0.3) == (359, True)


@pytest.mark.pretrained
def test_finetune_distilbert(store, run_example):
    skip_unless_downloadable("distilbert/distilbert-base-uncased")
    run_example("finetune_distilbert.py", "--batch-size", "16", "--epochs", "1")
    metrics = store.only_run().data.metrics
    assert (metrics["energy_train/invocations"], metrics["energy_validation/samples"]) == (3, 16)
    assert metrics["energy_train/samples"] == metrics["num_input_tokens_seen"]


@pytest.mark.pretrained
def test_generate(store, run_example):
    skip_unless_downloadable("distilbert/distilgpt2")
    run_example("generate.py", "--prompts", "8", "--new-tokens", "4")
    alone, together = (run.data.metrics for run in store.runs())
    assert [each["energy/mean_batch_size"] for each in (alone, together)] == [1, 8]
    assert alone["energy/prompt_tokens"] == together["energy/prompt_tokens"]
    assert alone["energy/output_mj_per_token"] > 4 * together["energy/output_mj_per_token"]


def test_sweep(store, run_example):
    assert " J: {'width'" in run_example("sweep.py")
    assert [run.data.tags.get("energy.quality") for run in store.runs()] == [None, *["ok"] * 6]
