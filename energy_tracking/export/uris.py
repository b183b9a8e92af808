"""What can be read from a tracking URI, and what may be shown or stored of it."""

from __future__ import annotations

import re
from pathlib import Path

_SECRET = re.compile(
    r"(?<=://)[^/\s]*@|(?<=[?&])[^=&\s]*(?:pass|pwd|token|secret|key|odbc_connect)[^=&\s]*=[^&\s]*&?", re.IGNORECASE
)


def without_secrets(text: str) -> str:
    """Each URI in it loses its user, its password and any option that may be a secret."""
    return _SECRET.sub("", text).rstrip("?&")


def database_file(uri: str) -> Path | None:
    """None unless the store is a SQLite file."""
    return Path(uri.removeprefix("sqlite:///").partition("?")[0]) if uri.startswith("sqlite:///") else None
