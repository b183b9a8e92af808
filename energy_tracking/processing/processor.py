"""Opens a pipeline when a run's first task begins, and closes it, each time between idles that all ranks share."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from energy_tracking.analysis.flags import Flags
from energy_tracking.devices.selection import Target
from energy_tracking.engine.idling import Idles
from energy_tracking.engine.measurement import Measurement
from energy_tracking.engine.meter import Meter
from energy_tracking.engine.pairing import Pairing, WantedError
from energy_tracking.processing.pipeline import Pipeline
from energy_tracking.processing.sweep import Sweep
from energy_tracking.record.provenance import environment
from energy_tracking.record.segment import Segment
from energy_tracking.recorder.calls import Probe
from energy_tracking.recorder.gpus import Boards
from energy_tracking.runs import ranks as distributed
from energy_tracking.runs.charts import Charts
from energy_tracking.runs.ranks.coordinator import Coordinator
from energy_tracking.runs.router import Router
from energy_tracking.runs.run import Run
from energy_tracking.runs.task import Task
from energy_tracking.runtime.clock import Clock

PROVISIONAL_S = 40.0  # how long the calls inside a decorated function wait for it to open a run of its own

log = logging.getLogger(__name__)


class Processor:
    """Not thread-safe: the session holds its lock."""

    def __init__(self, clock: Clock, boards: Boards, router: Router) -> None:
        self._clock, self._boards, self._router, self._pairing = clock, boards, router, Pairing(clock)
        self.pipelines: list[Pipeline] = []  # the open ones; replaced, never changed
        self.last_call_raised = False  # no exit hook sees a `sys.exit(1)`, but this is its usual cause
        self._runs: dict[Run, None] = {}  # that have been used, the latest last
        self.probes: dict[Hashable, tuple[Probe, Measurement]] = {}  # prepared tasks, until their run may change
        self._charts: defaultdict[Run, Charts] = defaultdict(Charts)
        self._sweep = Sweep()
        self._coordinator = Coordinator()
        self._joint: Pipeline | None = None  # the one that is part of the whole job's

    def prepare(self, task: Task, run: Run, targets: Sequence[Target], trial: int | None) -> tuple[Probe, Measurement]:
        self.resolve_run()
        pipeline = next((each for each in self.pipelines if each.run is run), None) or Pipeline(
            Measurement(task.options.idle, self._boards, self._clock), run, self._charts[run], self._clock
        )
        measurement = pipeline.measurement
        measurement.add(task, trial)
        meters = measurement.meters_for(task, targets)
        if unopened := [meter for meter in meters if not meter.is_open]:
            environment.describe()  # slow the first time
            self._switch_to(run)
        if task.is_joint and self._router.stage in (None, run):
            self._join_ranks(pipeline, task.nodes)
        if unopened:
            self._open(pipeline, unopened, fresh_idle=trial == 0)
        return measurement.probe(task, meters), measurement

    def collect(self) -> None:
        for pipeline in self.pipelines:
            if pipeline.run.provisional:
                # A lone call has nothing to show until it ends. The other ranks' calls may have.
                until_s = self._clock.now() if pipeline.coordinator.size > 1 else pipeline.measurement.busy_until_s
                self.resolve_run(force=until_s > pipeline.created_s + PROVISIONAL_S)
            pipeline.collect()

    def resolve_run(self, force: bool = False) -> None:
        """Moves a provisional run's pipeline to its real run, if the router can name one by now."""
        for pipeline in self.pipelines:
            if pipeline.run.provisional and (run := self._router.resolve(force)):
                pipeline.charts = self._charts.setdefault(run, self._charts.pop(pipeline.run))
                self._start(run)
                pipeline.move_to(run)
                self.probes.clear()

    def snapshot(self, run: Run, label: str) -> None:
        for pipeline in self.pipelines:
            if pipeline.run is run:
                pipeline.measurement.finish_work(failed=False)
                pipeline.snapshot(label)

    def close(self, run: Run, failed: bool) -> list[Segment]:
        pipelines, is_stage = [each for each in self.pipelines if each.run is run], run is self._router.stage
        return self._close(pipelines, failed, patient=is_stage, share=is_stage and self._sweep.repeats(pipelines))

    def close_all(self, failed: bool, flags: Flags, at_exit: bool, sweeping: bool = False) -> None:
        self.resolve_run(force=True)
        for pipeline in self.pipelines:
            pipeline.measurement.flags |= flags
        if self.pipelines:
            self._close(self.pipelines, failed, at_exit, share=sweeping and self._sweep.repeats(self.pipelines))
        elif self._joint and self._coordinator.rank == 0:
            self._joint.log_late_ranks(wait=at_exit and not failed)
        if self._sweep.sensors and not sweeping:
            if not failed:
                self._sweep.fill_in(self._pairing.idles_after_work(self._sweep.sensors, self._sweep.plan))
            self._sweep.give_up()

    def close_if_quiet(self, flags: Flags, sweeping: bool, is_wanted: Callable[[], bool]) -> bool:
        """Closes nothing if another thread has a call in flight, or comes with one meanwhile. Whether it did close."""
        if any(each.measurement.is_busy_elsewhere for each in self.pipelines):
            return False
        self._pairing.is_wanted = is_wanted if self._coordinator.size == 1 else None  # the other ranks would wait on
        try:
            self.close_all(False, flags, at_exit=False, sweeping=sweeping)
        except WantedError:
            return False
        finally:
            self._pairing.is_wanted = None
        return True

    def refresh(self) -> list[Run]:
        """Logs what has finished, and leaves the pairs open. Returns the runs as `end_runs` does."""
        self.resolve_run(force=True)
        for pipeline in self.pipelines:
            pipeline.refresh()
        return list(self._runs)

    def end_runs(self, interrupted: bool) -> list[Run]:
        """Returns all that have been used, the latest last."""
        runs = list(self._runs)
        if interrupted and runs and not runs[-1].is_active and runs[-1] in self._router.function_runs.values():
            runs[-1].set_status(failed=True)  # it stands for the process, so a flush was not its end
        for run in runs:
            run.end(failed=interrupted or self.last_call_raised)
        return runs

    def shutdown(self) -> None:
        self._coordinator.shutdown()

    def _switch_to(self, run: Run) -> None:
        """One idle closes the earlier runs' pairs and will open the new run's, unless they are short and share one."""
        if run not in self._runs:
            self._close([each for each in self.pipelines if not each.run.provisional], share=True)
            for earlier in self._runs:
                if earlier not in (self._router.stage, *(each.run for each in self.pipelines)):
                    earlier.end(failed=False)
        if not run.provisional:
            self._start(run)

    def _start(self, run: Run) -> None:
        self._runs.pop(run, None)
        self._runs[run] = None
        run.start()

    def _join_ranks(self, pipeline: Pipeline, nodes: int | None) -> None:
        """It takes the place of the last."""
        if self._coordinator.size == 1:
            self._coordinator = distributed.connect(nodes)
        if pipeline is self._joint or self._coordinator.size == 1:
            return
        if last := self._joint:
            last.coordinator = Coordinator()
            if last.run is not pipeline.run:
                self._coordinator.change_run()
        self._joint, pipeline.coordinator = pipeline, self._coordinator
        if pipeline.measurement.meters:  # a function around the Trainer, which began before the other ranks did
            self._coordinator.new_pair()
            self._coordinator.resume_work()

    def _open(self, pipeline: Pipeline, meters: Sequence[Meter], fresh_idle: bool) -> None:
        measurement, coordinator = pipeline.measurement, pipeline.coordinator
        log.debug("Opening an idle pair for %s, with %s", pipeline.run, measurement.plan)
        if not measurement.meters:
            coordinator.new_pair()
        with self._pairing.paused():
            for meter in meters:
                meter.timeline.adopt_timer()  # before the idle, as a CUDA context adds to idle power
            coordinator.wait_to_open()
            idles = self._pairing.opening_idles(meters, measurement.plan, fresh_idle)
            self._sweep.fill_in(idles)
            coordinator.wait_to_work(measurement.idle_length_s)
            self._pairing.open(measurement, meters, idles)
            self.pipelines = list(dict.fromkeys([*self.pipelines, pipeline]))
            pipeline.opened()

    def _close(
        self, pipelines: Sequence[Pipeline], failed: bool = False, patient: bool = False, share: bool = False
    ) -> list[Segment]:
        """Ctrl-C is raised again once the figures are logged, on their opening idle."""
        if not pipelines:
            return []
        log.debug("Closing the idle pair of %s", ", ".join(str(each.run) for each in pipelines))
        share = share and not failed and self._sweep.can_share(pipelines, self._clock.now())
        self.probes.clear()
        idles: dict[Measurement, Idles] = {}
        with self._pairing.paused():
            try:
                quiet_from_s = self._pairing.finish_work([each.measurement for each in pipelines], failed)
                idles = {} if failed else self._closing_idles(pipelines, quiet_from_s, patient, share)
                for each in pipelines:
                    each.coordinator.wait_for_segments(failed, each.measurement.idle_length_s)
            except WantedError:
                raise
            except BaseException:
                self._log_closed(pipelines, idles, cut_short=True, share=False)
                raise
            return self._log_closed(pipelines, idles, failed, share)

    def _log_closed(
        self, pipelines: Sequence[Pipeline], idles: dict[Measurement, Idles], cut_short: bool, share: bool
    ) -> list[Segment]:
        segments = []
        for each in pipelines:
            measurement, closing = each.measurement, idles.get(each.measurement, {})
            kept = measurement.latest_idles if share or not (closing or measurement.plan.waits) else {}
            kept = {sensor: idle and replace(idle, wait=None) for sensor, idle in kept.items()}
            self._sweep.fill_in(closing)
            segments += (own := each.close(closing, self._pairing.idler.remember(kept, measurement.plan)))
            self._sweep.note(each, own, list(kept) if share else [], self._clock.now())
        self.pipelines = [each for each in self.pipelines if each.measurement.meters]
        for each in pipelines:
            each.coordinator.close(cut_short, each.measurement.idle_length_s)
            if each.measurement.meters:
                each.coordinator.resume_work()
        return segments

    def _closing_idles(
        self, pipelines: Sequence[Pipeline], quiet_from_s: float, patient: bool, share: bool
    ) -> dict[Measurement, Idles]:
        """States are hashed after them, as a board cools meanwhile."""
        for coordinator in (each.coordinator for each in pipelines if each.coordinator.size > 1):
            coordinator.wait_to_close(patient)
            quiet_from_s = self._clock.now()  # another rank may have been at work on this board
        if all(sensor.device.info.kind == "gpu" for each in self.pipelines for sensor in each.measurement.sensors):
            for pipeline in pipelines:  # work for the CPU, so not where that is measured
                pipeline.run.prepare_report()
        measurements = [each.measurement for each in pipelines]
        try:
            return {} if share else self._pairing.closing_idles(measurements, quiet_from_s)
        except WantedError:
            measurements = []
            raise
        finally:
            for measurement in measurements:
                measurement.hash_states()
