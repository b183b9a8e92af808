"""Which W&B run gets a copy of a run's figures."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

from energy_tracking.errors import absorb
from energy_tracking.export.wandb import WandbExporter
from energy_tracking.options import Options
from energy_tracking.routing.run import Run


class WandbRoutes:
    def __init__(self, new_run: Callable[[], Run], finish: Callable[[Run], None]) -> None:
        """`new_run` gives one that logs nowhere. `finish` closes a run's idle pair and logs it."""
        self._new_run, self._finish = new_run, finish
        self._alone: dict[Any, Run] = {}  # by the W&B run that is their only tracker
        self._default = new_run()  # for decorated calls that ask for W&B alone, with no run open

    def for_call(self, found: Run | None, options: Options, start_in_mlflow: Callable[[], Run]) -> Run | None:
        """Like `joined`, but a call that names W&B always gets a run."""
        run = self.joined(found, options)
        if run is None and "wandb" in (options.trackers or ()):
            return self.joined(start_in_mlflow() if options.uses("mlflow") else self._default, options)
        return run

    @overload
    def joined(self, run: Run, options: Options, target: Any = None) -> Run: ...
    @overload
    def joined(self, run: Run | None, options: Options, target: Any = None) -> Run | None: ...
    def joined(self, run: Run | None, options: Options, target: Any = None) -> Run | None:
        """`run`, mirrored to `target` or the open W&B run. For None, a run in that alone, unless MLflow was named."""
        if not options.uses("wandb"):
            return run
        named = options.trackers or ()
        target = target or WandbExporter.active_run()
        if run is None:
            if target is None or "mlflow" in named:
                return None
            run = self._alone[target] = self._alone.get(target) or self._new_run()
        mirrored = [mirror.run for mirror in run.destination.exporters if isinstance(mirror, WandbExporter)]
        if target is not None and target not in mirrored:
            self._mirror(run, target, ours=False)
        elif "wandb" in named and not mirrored:
            try:
                self._mirror(run, WandbExporter.start_run(), ours=True)
            except Exception as error:  # as when nobody has logged in
                absorb(error, "starting a W&B run")
        return run

    def _mirror(self, run: Run, target: Any, ours: bool) -> None:
        run.destination.add(mirror := WandbExporter(target, ours))

        def finish() -> None:
            try:
                if not run.concluded:
                    self._finish(run)
            except Exception as error:
                absorb(error, "logging to a W&B run as it finished")
            run.destination.remove(mirror)
            self._alone.pop(target, None)

        mirror.before_finish(finish)
