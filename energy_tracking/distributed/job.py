"""Which of a process's measurements is part of its job's."""

from __future__ import annotations

from energy_tracking.distributed.leader import Leader
from energy_tracking.distributed.member import Member
from energy_tracking.distributed.team import Team
from energy_tracking.engine.charts import Drawn
from energy_tracking.engine.measurement import Measurement
from energy_tracking.provenance import environment


class Job:
    def __init__(self) -> None:
        self._team: Team | None = None
        self._enlisted: Measurement | None = None

    def enlist(self, measurement: Measurement) -> None:
        """It takes the place of the last."""
        rank, size = environment.global_rank(), environment.world_size()
        if measurement is self._enlisted or size == 1:
            return
        self._team = team = self._team or (Member(rank, size) if rank else Leader(size))
        if self._enlisted:
            self._enlisted.team = Team()
        measurement.team, self._enlisted = team, measurement
        if measurement.meters:  # a function around the Trainer, which began before the other ranks did
            team.follow(measurement.run)
            team.work()

    def log_latecomers(self, wait: bool) -> None:
        """Adds what the other ranks have measured since this one closed its pair."""
        if not isinstance(team := self._team, Leader) or self._enlisted is None:
            return
        if wait:
            team.arrive_to_close(patient=True)
            team.gather(failed=False, idle_s=self._enlisted.plan.settle_s + self._enlisted.plan.idle_s)
        if segments := team.share([], closing=True):
            self._enlisted.run.log_drawn(team.pool(Drawn(), closing=True))
            self._enlisted.run.log_segments(segments)
        team.leave_closed(failed=True, idle_s=0)

    def stop(self) -> None:
        if self._team:
            self._team.stop()
