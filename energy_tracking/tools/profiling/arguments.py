"""Checks the options that users pass on to a profiler."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from energy_tracking.errors import InputError


def _options(text: str) -> frozenset[str]:
    return frozenset(f"--{name}" for name in text.split())


SHORT = {
    "nsys": {
        "-b": "--backtrace", "-c": "--capture-range", "-d": "--duration", "-e": "--env-var", "-f": "--force-overwrite",
        "-n": "--inherit-environment", "-o": "--output", "-p": "--nvtx-capture", "-s": "--sample", "-t": "--trace",
        "-w": "--show-output", "-x": "--stop-on-exit", "-y": "--delay", "-Y": "--start-later",
    },
    "ncu": {
        "-c": "--launch-count", "-f": "--force-overwrite", "-i": "--import", "-k": "--kernel-name", "-o": "--export",
        "-s": "--launch-skip",
    },
}  # fmt: skip
OUTPUT = {"nsys": "--output", "ncu": "--export"}

_OUTPUT = "energy-tracking reads the profiler's output. Give --report to say where the report goes"
_SESSION = "energy-tracking runs the session, and lets the program run to its end. Leave the option out"
_RANGE = "energy-tracking sets the capture range. Choose it with --task and --steps, or by the cell"
OWNED = {
    "nsys": {
        _OUTPUT: _options("output force-overwrite export"),
        _SESSION: _options("session session-new kill stop-on-exit inherit-environment command-file"),
        _RANGE: _options("capture-range capture-range-end nvtx-capture delay duration start-later"),
    },
    "ncu": {
        _OUTPUT: _options("export force-overwrite import log-file csv page print-units open-in-ui"),
        _SESSION: _options("mode kill"),
        _RANGE: _options("nvtx-include nvtx-exclude profile-from-start range-filter"),
    },
}
# As `nsys launch --help` and `nsys start --help` divide them.
NSYS_AT_LAUNCH = _options(
    "trace env-var show-output wait run-as resolve-symbols trace-fork-before-exec cudabacktrace cuda-event-trace "
    "cuda-flush-interval cuda-graph-trace cuda-memory-usage cuda-trace-all-apis cuda-um-cpu-page-faults "
    "cuda-um-gpu-page-faults dask hotkey-capture mpi-impl nccl-trace nvtx-domain-include nvtx-domain-exclude "
    "opengl-gpu-workload osrt-backtrace-stack-size osrt-backtrace-threshold osrt-threshold python-backtrace "
    "python-functions-trace python-sampling python-sampling-frequency pytorch vulkan-gpu-workload"
)
NSYS_AT_START = _options(
    "sample backtrace cpuctxsw cpu-core-events debug-symbols event-sample event-sampling-interval ftrace gpuctxsw "
    "gpu-metrics-devices gpu-metrics-frequency gpu-metrics-set gpu-video-devices nic-metrics os-events "
    "samples-per-backtrace sampling-period stats"
)
# ncu settles what it collects at launch. These pick among the launches that it has collected.
NCU_FILTERS = _options("kernel-name kernel-name-base kernel-id launch-count launch-skip devices")
_WHOLE_NAMES = ("--nvtx",)  # that are also the start of a longer one


def check_for_command(tool: str, options: Sequence[str], on_demand: bool = False) -> None:
    _refuse_owned(tool, options)
    for written, name in _named(tool, options):
        if on_demand and tool == "nsys" and _is_among(name, NSYS_AT_START):
            raise InputError(f"{written} belongs to each capture, not to the launch. Give it to %%nsys or profile().")


def check_for_cell(tool: str, options: Sequence[str]) -> None:
    _refuse_owned(tool, options)
    for written, name in _named(tool, options):
        if _is_among(name, NSYS_AT_LAUNCH) if tool == "nsys" else not _is_among(name, NCU_FILTERS):
            raise InputError(
                f"{written} works only when {tool} launches the process. Give it to `energy-tracking kernel --tool "
                f"{tool}` and restart the kernel, or to `energy-tracking profile --on-demand`."
            )


def with_defaults(tool: str, options: Sequence[str], defaults: Mapping[str, str]) -> list[str]:
    """Both tools refuse an option that is given twice."""
    given = [name for _, name in _named(tool, options)]
    kept = [f"{name}={value}" for name, value in defaults.items() if not any(_is_among(each, [name]) for each in given)]
    return [*kept, *options]


def _refuse_owned(tool: str, options: Sequence[str]) -> None:
    if options and not options[0].startswith("-"):
        raise InputError(f"{options[0]!r} is no option of {tool}'s. A command goes after --.")
    for written, name in _named(tool, options):
        for reason, owned in OWNED[tool].items():
            if _is_among(name, owned):
                raise InputError(f"{written} cannot be passed to {tool}: {reason}.")


def _named(tool: str, options: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each option as it was written, and its long name."""
    for option in options:
        if match := re.match(r"--[^=]+|-[A-Za-z]", option):
            yield match[0], SHORT[tool].get(match[0], match[0])


def _is_among(name: str, names: Collection[str]) -> bool:
    """Both tools take the start of a name for the whole."""
    return name not in _WHOLE_NAMES and any(each.startswith(name) for each in names)
