"""`energy-tracking demo`: three configurations of one model, side by side."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
import sysconfig
import warnings
from pathlib import Path
from typing import Any, NamedTuple, cast

import click
import lightning
import torch
from lightning.pytorch.loggers import MLFlowLogger
from torch.utils.data import DataLoader

from energy_tracking import console, session
from energy_tracking.callback import EnergyCallback
from energy_tracking.cli.digits import Perceptron, digits
from energy_tracking.comparison import compare
from energy_tracking.comparison.text import verdict
from energy_tracking.record.text import heading, number

STORE = "mlflow.db"
EXPERIMENT = "energy-tracking-demo"
CONFIGURATIONS = {
    "narrow": {"width": 64, "batch_size": 32},
    "wide": {"width": 512, "batch_size": 32},
    "wide-big-batch": {"width": 512, "batch_size": 256},
}
SIMULATED: dict[str, Any] = {"devices": "simulated", "settle_s": 0.5, "idle_s": 1.5}  # it has no clocks to settle


class Outcome(NamedTuple):
    record: dict[str, Any]
    accuracy: float
    run_id: str


def run_demo(epochs: int) -> None:
    for chatty in ("lightning.pytorch", "pytorch_lightning", "mlflow", "mlflow.store"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    if no_gpu := _why_no_gpu():
        console.say(f"Training on the CPU, with a simulated GPU: {no_gpu}. Its energy follows from time alone.")
    outcomes = {name: _train_and_predict(name, epochs, simulated=bool(no_gpu)) for name in CONFIGURATIONS}
    click.echo(f"\n{_side_by_side(outcomes)}\n")
    click.echo(f"To see the runs and their reports in MLflow:\n    {_command()} ui")
    click.echo(f"To compare them in full:\n    {_command()} compare --experiment {EXPERIMENT}\n")
    click.echo(verdict(compare(*(outcome.run_id for outcome in outcomes.values()), tracking_uri=_store())).text())


def _why_no_gpu() -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no real one"
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return session.current().boards.select((0,))[0].no_sensor


def _train_and_predict(name: str, epochs: int, simulated: bool) -> Outcome:
    configuration = CONFIGURATIONS[name]
    console.say(f"\n== {name}: {', '.join(f'{key}={value}' for key, value in configuration.items())}")
    lightning.seed_everything(0, verbose=False)
    logger = MLFlowLogger(EXPERIMENT, run_name=name, tracking_uri=_store())
    logger.log_hyperparams({**configuration, "epochs": epochs})
    callback = EnergyCallback(**(SIMULATED if simulated else {}))
    trainer = lightning.Trainer(
        accelerator="cpu" if simulated else "cuda",
        devices=1,
        max_epochs=epochs,
        logger=logger,
        callbacks=[callback],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, (seen, unseen) = Perceptron(configuration["width"]), digits()
    trainer.fit(model, DataLoader(seen, configuration["batch_size"], shuffle=True))
    predictions = trainer.predict(model, DataLoader(unseen, configuration["batch_size"]))
    accuracy = (torch.cat(cast(list[torch.Tensor], predictions)) == unseen.tensors[1]).float().mean().item()
    logger.log_metrics({"accuracy": accuracy})
    if callback.record is None:
        raise click.ClickException("Nothing was tracked. Unset ENERGY_TRACKING_DISABLED, or see the warnings above.")
    return Outcome(callback.record, accuracy, str(logger.run_id))


def _side_by_side(outcomes: dict[str, Outcome]) -> str:
    columns = [_column(outcome) for outcome in outcomes.values()]
    rows = [(label, *(column[label] for column in columns)) for label in columns[0]]
    record = next(iter(outcomes.values())).record
    title = heading(record["source"], [board["name"] for board in record["hardware"]])
    return f"{title}\n{console.table(('', *outcomes), rows)}"


def _column(outcome: Outcome) -> dict[str, str]:
    train, predict = (outcome.record["tasks"][task] for task in ("train", "predict"))
    return {
        "training steps": f"{train['invocations']:,}",
        "mJ above idle, a step": number(train["idle_adjusted_mj_per_task"], train["margin_mj_per_task"]),
        "mJ above idle, a sample": number(train["idle_adjusted_mj_per_sample"]),
        "mJ above idle, a prediction": number(predict["idle_adjusted_mj_per_sample"]),
        "total J, idle included": number(outcome.record["total_j"]),
        "accuracy": f"{outcome.accuracy:.1%}",
        "quality": outcome.record["quality"],
    }


def _store() -> str:
    return f"sqlite:///{Path(STORE).absolute()}"


def _command() -> str:
    """`make demo` leaves its environment off the PATH."""
    installed = os.path.join(sysconfig.get_path("scripts"), "energy-tracking")
    return "energy-tracking" if shutil.which("energy-tracking") == installed else shlex.quote(installed)
