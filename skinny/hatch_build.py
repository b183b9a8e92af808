"""Builds energy-tracking-skinny from the one copy of the source."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from hatchling.version.core import VersionFile

PACKAGE = "energy_tracking"


def source_root(project: str) -> Path:
    """Give the folder that holds the package: this one in an sdist, and the one above in a checkout."""
    here = Path(project).resolve()
    return here if (here / PACKAGE).is_dir() else here.parent


class Version(MetadataHookInterface):
    """Takes the version from the package."""

    def update(self, metadata: dict[str, Any]) -> None:
        metadata["version"] = VersionFile(str(source_root(self.root)), f"{PACKAGE}/__init__.py").read(pattern=True)


class Source(BuildHookInterface):
    """Puts the package into a wheel or an sdist."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":  # where a copy would hide later edits
            build_data["force_include"][str(source_root(self.root) / PACKAGE)] = PACKAGE
