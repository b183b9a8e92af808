"""What comes before a run's first call on a GPU: the ranks meet, the idle is seen, and the sensor is judged."""

from __future__ import annotations

from collections.abc import Sequence

from energy_tracking.analysis.data import EDGE_S
from energy_tracking.errors import surviving
from energy_tracking.options import IdlePlan
from energy_tracking.recorder.recorder import Recorder
from energy_tracking.recorder.recorders import Recorders
from energy_tracking.runs.ledgers import Ledgers
from energy_tracking.runs.ranks.coordinator import Coordinator
from energy_tracking.runs.waiting import Waiting, needs_opening_wait
from energy_tracking.runtime.clock import Clock


def open_gpus(
    new: Sequence[Recorder],
    used: Sequence[Recorder],
    plan: IdlePlan,
    coordinator: Coordinator,
    recorders: Recorders,
    ledgers: Ledgers,
    clock: Clock,
    is_fresh: bool = False,
) -> Waiting:
    """Get the GPUs that are `new` to a run ready, and return the wait that this took on all that it has `used`.

    `is_fresh` asks for an opening idle of the run's own, as the protocol of `measure` does.
    """
    unused = [each for each in new if not ledgers.on(each)]  # only these may change their source
    for recorder in unused:
        if recorder.sampler and plan.measures:
            recorder.sampler.retry_counter()
        recorders.follow_source(recorder)
    with recorders.calls.lock:
        for recorder in new:
            recorder.timeline.adopt_timer()  # before the idle, as a CUDA context adds to idle power
    coordinator.wait_to_open()

    def owed() -> list[Recorder]:
        return [each for each in new if plan.measures and plan.waits and (is_fresh or needs_opening_wait(each, plan))]

    for recorder in owed():
        with surviving("timing the GPU"):
            recorder.timeline.timer.synchronize()
    with Waiting(recorders, used, clock) as waiting:
        quiet_from_s, waited = clock.now(), owed()
        waiting.for_idle(waited, plan, quiet_from_s, is_opening=True)
        for recorder in new:
            if recorder.sensor:  # a span needs the updates before it
                clock.sleep_until(recorder.sensor.started_s + EDGE_S + recorder.lag_s)
        for recorder in unused:
            if recorder.sensor:
                recorder.sensor.judge_counter(quiet_from_s if recorder in waited else recorder.timeline.busy_until_s)
        if changed := [each for each in unused if not ledgers.on(each) and recorders.follow_source(each)]:
            waiting.for_idle([each for each in changed if each in owed()], plan, quiet_from_s, is_opening=True)
        for recorder in owed():
            if recorder in waiting.drawn or waiting.is_undisturbed(recorder):
                recorder.waited_for.add(plan)
        coordinator.wait_to_work(plan.longest_wait_s)
    return waiting
