"""`energy-tracking demo`: three configurations of one model, side by side."""

from __future__ import annotations

import logging
import math
import os
import shlex
import shutil
import sysconfig
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import lightning
import torch
from lightning.pytorch.loggers import MLFlowLogger
from mlflow.entities import Metric
from torch.utils.data import DataLoader
from typing_extensions import override

from energy_tracking import console
from energy_tracking.cli.digits import Perceptron, digits
from energy_tracking.integrations.lightning import EnergyCallback
from energy_tracking.record.provenance.environment import clock_zero_unix_s
from energy_tracking.record.text import number
from energy_tracking.runs import session
from energy_tracking.runtime.clock import Clock
from energy_tracking.runtime.virtual_clock import VirtualClock
from energy_tracking.tools.comparison import compare
from energy_tracking.tools.comparison.text import verdict

STORE = "mlflow.db"
EXPERIMENT = "energy-tracking-demo"
CONFIGURATIONS = {
    "narrow": {"width": 64, "batch_size": 32},
    "wide": {"width": 512, "batch_size": 32},
    "wide-big-batch": {"width": 512, "batch_size": 256},
}
BASELINE = "wide"
TARGET = 0.95  # of accuracy
LAUNCH_S, FLOP_PER_S = 0.004, 1e10  # of the simulated GPU: what any batch takes, and how fast it then computes


def run_demo(epochs: int) -> None:
    for chatty in ("lightning.pytorch", "pytorch_lightning", "mlflow", "mlflow.store"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    if no_gpu := _why_no_gpu():
        console.say(
            f"Training on the CPU, with a simulated GPU: {no_gpu}. Its clock is simulated too, and follows the "
            "model's arithmetic."
        )
        torch.set_num_threads(1)  # on a busy machine, several spend minutes waiting for each other
    clock = VirtualClock() if no_gpu else session.clock
    run_ids = {name: _train(name, epochs, clock, simulated=bool(no_gpu)) for name in CONFIGURATIONS}
    click.echo(f"\nTo see the runs and their reports in MLflow:\n    {_command()} ui")
    click.echo(f"To compare them in full:\n    {_command()} compare --experiment {EXPERIMENT} --details")
    click.echo(f"To add them up:\n    {_command()} total --experiment {EXPERIMENT}\n")
    in_order = [run_ids.pop(BASELINE), *run_ids.values()]
    click.echo(verdict(compare(*in_order, tracking_uri=_store())).text())
    to_target = compare(*in_order, until=f"accuracy>={TARGET}", tracking_uri=_store())
    click.echo(
        f"\n{verdict(to_target).text()}\n\nWhich model reaches {TARGET:.0%} for the least energy? {_answer(to_target)}"
    )


def _answer(comparison: Mapping[str, Any]) -> str:
    targets = {side["name"]: side["target"] for side in (comparison["baseline"], *comparison["runs"])}
    if not (arrived := [name for name in comparison["ranking"] if targets[name]["reached"]]):
        return "None of them did. Give more --epochs."
    (best, *others), simulated = arrived, "simulated " if comparison["simulated"] else ""
    answer = f"{best}, with {number(targets[best]['energy_j'])} {simulated}J."
    if others:
        first, second = targets[best], targets[others[0]]
        if second["energy_j"] - first["energy_j"] <= math.hypot(first["margin_j"], second["margin_j"]):
            answer += f" With another seed, it might be {others[0]}."
    return answer


class _Logger(MLFlowLogger):
    """Stamps metrics by the clock that the energy is measured on, which without a GPU is a simulated one."""

    @override
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        timestamp_ms = round(1000 * (clock_zero_unix_s() + session.clock.now()))
        self.experiment.log_batch(self.run_id, [Metric(key, metrics[key], timestamp_ms, step or 0) for key in metrics])


def _why_no_gpu() -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no real one"
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return session.current().gpus.select((0,))[0].no_sensor


def _train(name: str, epochs: int, clock: Clock, simulated: bool) -> str:
    """Returns the run's id."""
    configuration = CONFIGURATIONS[name]
    console.say(f"\n== {name}: {', '.join(f'{key}={value}' for key, value in configuration.items())}")
    session.restart_on(clock)  # so that each run has idles of its own, and its table is final
    lightning.seed_everything(0, verbose=False)
    logger = _Logger(EXPERIMENT, run_name=name, tracking_uri=_store())
    logger.log_hyperparams({**configuration, "epochs": epochs})
    callback = EnergyCallback(devices="simulated" if simulated else None)
    trainer = lightning.Trainer(
        accelerator="cpu" if simulated else "cuda",
        devices=1,
        max_epochs=epochs,
        logger=logger,
        callbacks=[callback],
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, (seen, unseen), batch_size = Perceptron(configuration["width"]), digits(), configuration["batch_size"]
    if simulated:
        model.layers.register_forward_hook(_take_simulated_time)
    trainer.fit(model, DataLoader(seen, batch_size, shuffle=True), DataLoader(unseen, batch_size))
    if callback.record is None:
        raise click.ClickException("Nothing was tracked. Unset ENERGY_TRACKING_DISABLED, or see the warnings above.")
    console.say(f"Accuracy: {trainer.callback_metrics['accuracy']:.1%}")
    return str(logger.run_id)


def _take_simulated_time(layers: torch.nn.Module, _: object, outputs: torch.Tensor) -> None:
    flop = 2 * sum(weights.numel() for weights in layers.parameters()) * len(outputs)
    passes = 3 if layers.training else 1  # the backward pass costs two forward ones
    session.clock.sleep(LAUNCH_S + passes * flop / FLOP_PER_S)


def _store() -> str:
    return f"sqlite:///{Path(STORE).absolute()}"


def _command() -> str:
    """`make demo` leaves its environment off the PATH."""
    installed = os.path.join(sysconfig.get_path("scripts"), "energy-tracking")
    return "energy-tracking" if shutil.which("energy-tracking") == installed else shlex.quote(installed)
