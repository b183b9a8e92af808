"""Installs a Jupyter kernel that starts under a profiler, as neither can attach to a process that is running."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from energy_tracking import packages
from energy_tracking.errors import InputError
from energy_tracking.tools.profiling.tools import Tool


def install_kernel(tool: Tool, options: Sequence[str], name: str, prefix: str | None) -> tuple[str, str]:
    """Its name as Jupyter shows it, and its folder. With no `prefix`, it is for this user."""
    packages.require("A kernel", "ipykernel")
    from jupyter_client.kernelspec import KernelSpecManager

    ours = [sys.executable, "-c", "from energy_tracking.cli import main; main()", "profile", "--on-demand"]
    kernel = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    shown = f"Python under {tool.name} ({name})"
    spec = {
        "argv": [*ours, f"--tool={tool.name}", f"--tool-path={tool.path}", *options, "--", *kernel],
        "display_name": shown,
        "language": "python",
        "interrupt_mode": "message",  # a signal would reach the profiler, and end its session
    }
    with tempfile.TemporaryDirectory() as parent:
        (folder := Path(parent, "kernel")).mkdir()  # with the usual permissions, which are copied
        (folder / "kernel.json").write_text(json.dumps(spec, indent=1))
        try:
            return shown, KernelSpecManager().install_kernel_spec(str(folder), name, user=not prefix, prefix=prefix)
        except (OSError, ValueError) as error:
            raise InputError(f"The kernel cannot be installed ({error}). Check --name and --prefix.") from error
