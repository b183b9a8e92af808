"""Records with chosen figures, and MLflow runs that hold them."""

from energy_tracking.analysis.data import CounterValue, Window
from energy_tracking.analysis.idle import Idle
from energy_tracking.analysis.totals import Totals
from energy_tracking.devices.base import DeviceInfo
from energy_tracking.export.keys import Keys
from energy_tracking.record.merge import merge
from energy_tracking.record.segment import Checks, Segment

IDLE_W = 60


def idle(start_s):
    return Idle(Window.starting(CounterValue(start_s, 0), 3, 3 * IDLE_W), 3, error_w=0, swing_w=0, power_reading_w=None)


def segment_of(
    mj=1000, *, task="train", steps=100, batch=32, step_s=0.01, uuid="GPU-a", source="counter", state=None, **changes
):
    """Its steps use `mj` above idle."""
    busy_s = steps * step_s
    energy_j = steps * mj / 1000 + IDLE_W * busy_s
    totals = Totals(steps, batch and steps * batch, busy_s, busy_s, busy_s, busy_s, energy_j)
    fields = {
        "id": "s", "pair_id": "p", "device": DeviceInfo(uuid, source, "A100", driver="580"), "clock": "cuda",
        "opened_s": 3, "closed_s": 9 + busy_s, "idle_before": idle(0), "idle_after": idle(6 + busy_s),
        "given_idle_w": None, "opening_idle_w": IDLE_W, "tick_period_s": 0.1, "total_j": energy_j,
        "tasks": {task: totals}, "checks": {task: Checks(*state)} if state else {}, "flags": {}, "scope": None,
        "trial": None, "environment": {"software": {"torch": "2.13"}, "settings": {"seed": 0}, "packages": {}},
    }  # fmt: skip
    return Segment(**fields | changes)


def record_of(mj=1000, margin=1, **choices):
    record = merge([segment_of(mj, **choices)])
    for figures in record["tasks"].values():
        figures["margin_mj_per_task"] = figures["idle_adjusted_mj_per_task"] and margin
    return record


def log_record(client, record, name, experiment_id="0", **params):
    run_id = client.create_run(experiment_id, run_name=name, tags=Keys().tags(record)).info.run_id
    client.log_dict(run_id, dict(record), "energy/record.json")
    for key, value in params.items():
        client.log_param(run_id, key, value)
    return run_id
