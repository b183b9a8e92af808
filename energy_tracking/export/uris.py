"""What can be read from a tracking URI, and what may be shown or stored of it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

_DATABASE = re.compile(r"(postgres|mysql|mssql)[\w+]*://")
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_SECRET_OPTION = re.compile(r"pass|pwd|token|secret|key|odbc_connect", re.IGNORECASE)


def as_uri(given: str | os.PathLike[str]) -> str:
    """Turn the path of a SQLite file into its URI. MLflow would take it for a folder."""
    text = os.fspath(given)
    if "://" in text or text.startswith("file:"):
        return text
    path = os.path.expanduser(text)
    is_sqlite = os.path.isfile(path) or (path.lower().endswith(_SQLITE_SUFFIXES) and not os.path.isdir(path))
    return f"sqlite:///{path}" if is_sqlite else path


def is_database(uri: str) -> bool:
    return bool(database_file(uri) or _DATABASE.match(uri))


def public_uri(uri: str) -> str:
    """Without its user, its password and any option that may be a secret. It is parsed as MLflow would parse it."""
    try:
        if _DATABASE.match(uri):
            from sqlalchemy import URL, make_url

            url = make_url(uri)
            if "@" in (url.database or ""):
                raise ValueError("a password with '@' and '/' was taken for a host and a database")
            uri = str(URL.create(url.drivername, None, None, url.host, url.port, url.database, url.query))
        parts = urlsplit(uri)
        parts.port  # noqa: B018 (raises if a password with "/" was taken for a port)
    except (ValueError, ImportError):  # mlflow-skinny has no SQLAlchemy
        return f"{uri.partition('://')[0]}://..."
    address = uri.partition("?")[0].replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
    options = [option for option in parts.query.split("&") if not _SECRET_OPTION.search(option.partition("=")[0])]
    return f"{address}?{'&'.join(options)}".removesuffix("?")


def without_secrets(text: str, uri: str = "") -> str:
    """Makes each URI in a message public. Naming `uri` finds that one even if it has spaces."""
    text = text.replace(uri, public_uri(uri))
    return re.sub(r"\w[\w+]*://\S*[\w/]", lambda found: public_uri(found[0]), text)


def database_file(uri: str) -> Path | None:
    """None unless the store is a SQLite file."""
    return Path(uri.removeprefix("sqlite:///").partition("?")[0]) if uri.startswith("sqlite:///") else None
