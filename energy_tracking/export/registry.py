"""The trackers beside MLflow. Each name in `options.TRACKERS` is a module here that has one `RunExporter`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable

from energy_tracking import options
from energy_tracking.export.base import RunExporter


@functools.cache
def exporters() -> dict[str, type[RunExporter]]:
    modules = {importlib.import_module(f"{__package__}.{name}").__name__: name for name in options.TRACKERS}
    return {modules[each.__module__]: each for each in RunExporter.__subclasses__() if each.__module__ in modules}


def active_runs() -> tuple[Hashable, ...]:
    return tuple([exporter.active_run() for exporter in exporters().values()])
