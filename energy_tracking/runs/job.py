"""Which run the job's ranks measure together."""

from __future__ import annotations

from energy_tracking.options import USUAL_WAIT_S
from energy_tracking.record.chart_data import ChartData
from energy_tracking.record.provenance import environment
from energy_tracking.runs.ledgers import Ledgers
from energy_tracking.runs.ranks.coordinator import Coordinator
from energy_tracking.runs.ranks.follower import Follower
from energy_tracking.runs.ranks.leader import Leader
from energy_tracking.runs.run import Run
from energy_tracking.runs.task import Task


class Job:
    """This process's link to the other ranks. It serves one run at a time, and any other run is this rank's alone."""

    def __init__(self) -> None:
        self._coordinator = Coordinator()
        self._run: Run | None = None

    def coordinator_for(self, task: Task, run: Run, stage: Run | None, ledgers: Ledgers) -> Coordinator:
        """Give the run's coordinator. If the task is the whole job's, its run becomes the one that the ranks share."""
        if task.is_joint and stage in (None, run) and run is not self._run:
            if self._coordinator.size == 1 and (size := environment.world_size()) > 1:
                rank = environment.global_rank()
                self._coordinator = Follower(rank, size) if rank else Leader(size)
            if self._coordinator.size > 1:
                self._share(run, ledgers)
        return self._coordinator if run is self._run else Coordinator()

    def rename(self, provisional: Run, real: Run) -> None:
        if self._run is provisional:
            self._run = real

    def log_late_ranks(self, wait: bool) -> None:
        """On rank 0, add what the other ranks have measured since its own run was closed."""
        coordinator, run = self._coordinator, self._run
        if run is None or coordinator.rank:
            return
        if wait:
            coordinator.wait_to_close(patient=True)
            coordinator.wait_for_segments(failed=False, idle_s=USUAL_WAIT_S)
        if segments := coordinator.gather([], closing=True):
            run.log_charts(coordinator.reduce_charts(ChartData(), closing=True))
            run.log_segments(None, segments)
        coordinator.close(failed=True, idle_s=0)

    def shutdown(self) -> None:
        self._coordinator.shutdown()

    def _share(self, run: Run, ledgers: Ledgers) -> None:
        if self._run:
            self._coordinator.change_run()
            if earlier := ledgers.of_run(self._run):
                earlier.coordinator = Coordinator()
        self._run = run
        if ledgers.of_run(run):  # a function around the Trainer, which began before the other ranks did
            self._coordinator.new_pair()
            self._coordinator.resume_work()
