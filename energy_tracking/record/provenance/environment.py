"""The software and settings of this process. Never its environment variables, or a git remote."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
import subprocess
import sys
import time
from typing import Any

GIT_TIMEOUT_S = 5

_group: dict[str, int] = {}  # kept, as a job may destroy its process group before its figures are logged


def describe() -> dict[str, Any]:
    """None stands for what is not installed or not in use."""
    torch, packages = sys.modules.get("torch"), _packages()
    return {
        "software": {
            "python": platform.python_version(),
            "torch": str(torch.__version__) if torch else packages.get("torch"),
            "cuda": torch.version.cuda if torch else None,
            "numpy": packages.get("numpy"),
            "lightning": packages.get("lightning"),
            "nvidia_ml_py": packages.get("nvidia-ml-py"),
            "version": getattr(sys.modules["energy_tracking"], "__version__", None),
        },
        "settings": {"git": _git_commit(), **(_torch_settings(torch) if torch else {})},
        "platform": platform.platform(),
        "packages": packages,
    }


def global_rank() -> int:
    """As torch.distributed or the launcher gives it. A process that neither knows is rank 0."""
    # Slurm also sets its rank for jobs that are independent of each other, so it does not count here.
    ranks = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK"))
    return _in_group().get("rank", next((int(rank) for rank in ranks if rank.isdecimal()), 0))


def world_size() -> int:
    size = os.environ.get("WORLD_SIZE", "")
    return _in_group().get("size", int(size) if size.isdecimal() else 1)


@functools.cache
def clock_zero_unix_s() -> float:
    """The time of day at which `perf_counter` read 0."""
    return time.time() - time.perf_counter()


def _in_group() -> dict[str, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        _group.update(rank=distributed.get_rank(), size=distributed.get_world_size())
    return _group


def _torch_settings(torch: Any) -> dict[str, Any]:
    return {
        "seed": torch.initial_seed(),
        "precision": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "tf32_matmul": _uses_tf32(torch.backends.cuda.matmul),
        "tf32_cudnn": _uses_tf32(torch.backends.cudnn),
    }


def _uses_tf32(backend: Any) -> bool:
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:  # the job set it the newer way, after which torch refuses the older
        return bool(getattr(backend, "conv", backend).fp32_precision == "tf32")


@functools.cache
def _packages() -> dict[str, str]:
    found = (package.metadata for package in reversed(list(importlib.metadata.distributions())))
    versions = {
        about["Name"].lower().replace("_", "-"): about["Version"] for about in found if about and "Name" in about
    }
    return dict(sorted(versions.items()))


def _git_commit() -> str | None:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return _commit_in(os.getcwd()) or (_commit_in(os.path.dirname(os.path.abspath(script))) if script else None)


@functools.cache
def _commit_in(folder: str) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=GIT_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
