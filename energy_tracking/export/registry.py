"""The trackers beside MLflow. Each name in `options.TRACKERS` is that of its library, and of a module here that has
one `RunExporter`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Hashable

from energy_tracking import options
from energy_tracking.export.base import RunExporter


@functools.cache
def exporters() -> dict[str, type[RunExporter]]:
    modules = {importlib.import_module(f"{__package__}.{name}").__name__: name for name in options.TRACKERS}
    return {modules[each.__module__]: each for each in RunExporter.__subclasses__() if each.__module__ in modules}


def active_runs() -> tuple[Hashable, ...]:
    """A tracker whose library has not been imported has no run."""
    runs: tuple[Hashable, ...] = ()
    for name in options.TRACKERS:
        if name in sys.modules and name != "mlflow":
            runs += (exporters()[name].active_run(),)
    return runs
