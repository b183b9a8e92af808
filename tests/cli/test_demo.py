import logging

import pytest
import torch
from click.testing import CliRunner

from energy_tracking.cli import main


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the demo measures it")
def test_the_demo_logs_three_runs_and_calls_them_simulated(store, caplog):
    for logger in ("lightning.pytorch", "pytorch_lightning", "mlflow", "mlflow.store"):
        caplog.set_level(logging.INFO, logger)  # restores them afterwards
    done = CliRunner().invoke(main, ["demo", "--epochs", "2"], catch_exceptions=False)
    runs = store.runs()
    assert [run.info.run_name for run in runs] == ["narrow", "wide", "wide-big-batch"]
    assert [run.data.metrics["energy_train/invocations"] for run in runs] == [90, 90, 12]
    assert {run.data.tags["energy.source"] for run in runs} == {"simulated"}
    assert all(run.data.metrics["energy/task_mj"] > 0 and run.data.metrics["accuracy"] > 0.5 for run in runs)
    assert "Simulated energy" in done.stdout
    assert "mlflow server --backend-store-uri sqlite:///mlflow.db" in done.stdout
    assert f"/#/experiments/{runs[0].info.experiment_id}/runs" in done.stdout
