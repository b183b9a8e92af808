"""GPU energy per training step, prediction or function, and how far to trust the figure."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from energy_tracking import errors, packages
from energy_tracking.errors import EnergyWarning, MeasurementError, RepeatError

if TYPE_CHECKING:
    from energy_tracking.integrations.autolog import autolog
    from energy_tracking.integrations.decorator import flush, snapshot, track_energy
    from energy_tracking.integrations.handle import current_call
    from energy_tracking.integrations.lightning import EnergyCallback
    from energy_tracking.integrations.protocol import measure
    from energy_tracking.tools.comparison import compare
    from energy_tracking.tools.experiments.table import load_runs
    from energy_tracking.tools.inventory import gpus
    from energy_tracking.tools.profiling.block import profile
    from energy_tracking.tools.tuning.bench import tune

__version__ = "0.2.0"
__all__ = [
    "EnergyCallback",
    "EnergyWarning",
    "MeasurementError",
    "RepeatError",
    "autolog",
    "compare",
    "current_call",
    "flush",
    "gpus",
    "load_runs",
    "measure",
    "profile",
    "snapshot",
    "track_energy",
    "tune",
]

# Loaded on first use: the callback alone brings seconds of torch and Lightning imports.
_MODULES = {
    "EnergyCallback": "integrations.lightning",
    "autolog": "integrations.autolog",
    "tune": "tools.tuning.bench",
    "compare": "tools.comparison",
    "current_call": "integrations.handle",
    "snapshot": "integrations.decorator",
    "flush": "integrations.decorator",
    "track_energy": "integrations.decorator",
    "gpus": "tools.inventory",
    "load_runs": "tools.experiments.table",
    "measure": "integrations.protocol",
    "profile": "tools.profiling.block",
}
_NEEDING = {"EnergyCallback": "pytorch_lightning", "load_runs": "pandas"}

errors.configure_logging()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with packages.needed_by(f"{__name__}.{name}"):
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def load_ipython_extension(shell: Any) -> None:
    """For `%load_ext energy_tracking`."""
    importlib.import_module(f"{__name__}.cli.magics").register(shell)


def __dir__() -> list[str]:
    # `help` fetches every name, and would stop at one whose package is absent.
    absent = {name for name, module in _NEEDING.items() if not packages.are_installed(module)}
    return sorted({*globals(), *__all__} - absent)
