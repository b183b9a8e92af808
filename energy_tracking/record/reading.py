"""Opens the JSON that users hand in, and says where a bad file goes wrong."""

from __future__ import annotations

import functools
import json
import re
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar, overload

from energy_tracking.errors import InputError

T = TypeVar("T")

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 64
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_NO_BRACKET = re.compile(r"[^\[\]{}]+")


def read_json(path: Path) -> Any:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = b"" if (too_large := path.stat().st_size > MAX_BYTES) else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    if too_large or len(data) > MAX_BYTES:  # a pipe has no size until it is read
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, which no record is. Check the path.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text at byte {error.start}. Save it as UTF-8.") from error
    brackets = _NO_BRACKET.sub("", _STRING.sub("", text))
    if any(depth > MAX_DEPTH for depth in accumulate(1 if each in "[{" else -1 for each in brackets)):
        raise InputError(f"{path} is nested over {MAX_DEPTH} deep, which no record is. Check the path.")
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). It may be cut short, so fetch it again.") from error


@overload
def parsed(kind: type[T], document: object, origin: object) -> T: ...
@overload
def parsed(kind: object, document: object, origin: object) -> Any: ...
def parsed(kind: Any, document: object, origin: object) -> Any:
    """The document as that type, with any extra keys ignored. `origin` names it in an error."""
    from pydantic import ValidationError  # only here, so that a machine without it can still measure

    try:
        return _adapter(kind).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        raise InputError(
            f"{origin} cannot be read{place and ' at '}{place}: {first['msg']}. Use the file as it was written."
        ) from error


@functools.cache  # building one takes far longer than using it
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
