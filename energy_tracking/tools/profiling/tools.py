"""Finds nsys and ncu, checks their versions, and runs their short commands."""

from __future__ import annotations

import glob
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from energy_tracking.errors import InputError

SUFFIXES = {"nsys": ".nsys-rep", "ncu": ".ncu-rep"}
PRODUCTS = {"nsys": "Nsight Systems", "ncu": "Nsight Compute"}
OLDEST_NSYS = (2024, 1, 1)
NCU_WITH_REPORTS = (2024, 3)
VERSION_TIMEOUT_S, TIMEOUT_S = 30, 3600  # exporting a report of gigabytes takes minutes

ROOT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")
ROOTS = ("/usr/local/cuda", "/usr/local/cuda-*", "/opt/nvidia", "/usr/local", "/opt/conda", "/usr/lib")
WINDOWS_ROOT = "C:/Program Files/NVIDIA Corporation"
# conda's nsys is not in bin/, but inside its Nsight Compute.
_PRODUCT_FOLDERS = ("", "[Nn][Ss]ight*/", "nsight*/*/")
_INNER_FOLDERS = ("", "bin/", "target-*/", "host/target-*/")


@dataclass(frozen=True)
class Tool:
    """An installed nsys or ncu."""

    name: str
    path: str
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {_dotted(self.version)}"

    @property
    def writes_reports(self) -> bool:
        return self.name == "nsys" or self.version >= NCU_WITH_REPORTS

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        """The exit code proves little, so the caller checks for what it wanted."""
        return _run(self.path, arguments, TIMEOUT_S)


def find_tool(name: str, given: str | os.PathLike[str] | None = None) -> Tool:
    """`given` is the program, or a folder that it was installed into. If so, nothing else is tried."""
    refusal = None
    for path in _candidates(name, given):
        try:
            return _checked(name, path)
        except InputError as error:  # a newer one may be installed too
            refusal = refusal or error
    if refusal:
        raise refusal
    if given:
        raise InputError(f"There is no {name} at {given}. Give --tool-path the program, or its installation's folder.")
    raise InputError(
        f"{name} was not found on PATH, nor in the usual CUDA, Nsight and conda folders. Install NVIDIA "
        f"{PRODUCTS[name]} (`conda install -c conda-forge nsight-compute` has both nsys and ncu), or give --tool-path."
    )


def said(done: subprocess.CompletedProcess[str]) -> str:
    """For a message."""
    text = " ".join(f"{done.stderr} {done.stdout}".split())
    return f"it said {text[:300]!r}" if text else f"it exited with {done.returncode}"


def parse_version(text: str) -> tuple[int, ...] | None:
    match = re.search(r"version (20\d\d)\.(\d+)(?:\.(\d+))?", text, re.IGNORECASE)
    return tuple(int(part or 0) for part in match.groups()) if match else None


def _candidates(name: str, given: str | os.PathLike[str] | None) -> Iterator[str]:
    if given and os.path.isdir(given):
        yield from _under(glob.escape(os.fspath(given)), name)
    elif found := shutil.which(given or name):
        yield os.fspath(found)
    if not given:
        prefixes = [*filter(None, map(os.environ.get, ROOT_VARIABLES)), sys.prefix]
        for root in (*map(glob.escape, prefixes), *ROOTS, WINDOWS_ROOT):
            yield from _under(root, name)


def _under(root: str, name: str) -> Iterator[str]:
    for product in _PRODUCT_FOLDERS:
        for inner in _INNER_FOLDERS:
            for folder in sorted(glob.glob(f"{root}/{product}{inner}"), reverse=True):  # the newest first
                if found := shutil.which(name, path=folder):
                    yield found


def _checked(name: str, path: str) -> Tool:
    done = _run(path, ["--version"], VERSION_TIMEOUT_S)
    version = parse_version(done.stdout)
    if version is None or PRODUCTS[name] not in done.stdout:  # npm has an ncu too
        raise InputError(f"{path} is not NVIDIA's {name}: asked for its version, {said(done)}. Give --tool-path.")
    if name == "nsys" and version < OLDEST_NSYS:
        raise InputError(
            f"{path} is nsys {_dotted(version)}, and {_dotted(OLDEST_NSYS)} or later is needed. Install a newer "
            "Nsight Systems, or give --tool-path."
        )
    return Tool(name, str(Path(path).absolute()), version)


def _run(path: str, arguments: Iterable[object], timeout_s: float) -> subprocess.CompletedProcess[str]:
    # Inside a profiled process, LD_PRELOAD would have the profiler profile itself.
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"} | {"LC_ALL": "C"}
    try:
        return subprocess.run(
            [path, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{path} did not run ({error}). Check its installation, or give --tool-path.") from error


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
