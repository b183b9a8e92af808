"""Names come from drivers, file systems and other people, and none may break or steer what shows it."""

import mlflow
import pynvml
import pytest
from click.testing import CliRunner
from prometheus_client import CollectorRegistry, generate_latest

import rig
from energy_tracking import console, flush, track_energy
from energy_tracking.cli import main
from energy_tracking.export.stored import open_run
from energy_tracking.prometheus import EnergyCollector
from support import NO_WAIT


def test_a_board_whose_name_cannot_be_read_is_called_unnamed(board, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda handle: b"\xf8\x95".decode())
    with track_energy(idle_w=67.3, trackers=[]):
        board.run(200, 1)
    record = flush()
    assert (record["hardware"][0]["name"], "on an unnamed GPU" in str(record)) == (None, True)


@pytest.mark.parametrize(
    ("name", "shown"), [("caf\udce9", r"caf\udce9"), ("\x1b[2Jstep\n", r"\x1b[2Jstep\n"), ("étape 学習", "étape 学習")]
)
def test_a_tasks_name_is_spelled_out_wherever_it_is_shown(store, name, shown):
    registry = CollectorRegistry()
    registry.register(EnergyCollector())
    with track_energy(name=name, **NO_WAIT):
        rig.sleep(15)
    record = flush()
    assert list(record["tasks"]) == [shown]
    assert shown.replace("\\", "\\\\").encode() in generate_latest(registry)
    audited = CliRunner().invoke(main, ["audit", store.only_run().info.run_id])
    assert (audited.exit_code, shown in audited.output) == (0, True)


def test_neither_a_runs_name_nor_a_cell_steers_the_terminal(store):
    with mlflow.start_run(run_name="\x1b[2Jbest") as run, track_energy(**NO_WAIT):
        rig.sleep(1)
    flush()
    assert open_run(run.info.run_id, store.uri).name == r"\x1b[2Jbest"
    assert r"\x1b[2J" in console.table(["task"], [["\x1b[2J"]])
