"""Writes the parts of the manual that follow from the code: the flags, the options and the schemas.

Run `python docs/generate.py` after a change to any of those. A test fails while one is out of date.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import docstring_parser
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from energy_tracking import EnergyCallback, autolog, measure, track_energy
from energy_tracking.analysis.flag_table import NOTES, REMEDIES, Kind
from energy_tracking.asgi import EnergyMiddleware
from energy_tracking.options import Options
from energy_tracking.record import layout
from energy_tracking.record.segment import Segment

DOCS = Path(__file__).parent
COMMENTED_FIELD = re.compile(r"^    (\w+): .*?  # (.*)$", re.MULTILINE)

# The sentence above each table of options, and the function that declares them.
OPTION_TABLES: dict[str, Callable[..., Any]] = {
    "The callbacks, `track_energy`, `measure`, `autolog`, `tune`, `track_generate` and `EnergyMiddleware` share these. "
    "All are keywords.": Options.checked,
    "Lightning's callback adds these. Hugging Face's callback and `autolog` take [most of them](api.md).": (
        EnergyCallback
    ),
    "`track_energy` adds these:": track_energy,
    "`measure` takes `name` and `synchronize` too, is `strict` by default, and adds these:": measure,
    "`autolog` adds this:": autolog,
    "`EnergyMiddleware` has `wait=False` by default, and adds this:": EnergyMiddleware,
}


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [headings, *rows]]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def flag_tables() -> Iterator[str]:
    def rows(kinds: dict[str, Kind]) -> list[list[str]]:
        return [[f"`{name}`" + (" **spoils**" if kind.spoils else ""), kind.when] for name, kind in kinds.items()]

    for remedy in REMEDIES:
        yield from (f"### {remedy.title}", remedy.advice, table(["Flag", "What happened"], rows(remedy.flags)))
    yield "### Notes"
    yield "A note says what a sound figure covers. It needs no remedy, and the quality stays `ok`."
    yield table(["Note", "What it says"], rows(NOTES))


def option_tables() -> Iterator[str]:
    for sentence, function in OPTION_TABLES.items():
        parameters = inspect.signature(function).parameters
        rows = [
            [f"`{each.arg_name}`", f"`{parameters[each.arg_name].default!r}`", each.description.removesuffix(".")]
            for each in docstring_parser.parse(function.__doc__).params
        ]
        yield from (sentence, table(["Option", "Default", "Meaning"], rows))


class CommentedSchema(GenerateJsonSchema):
    """Describes each field by the comment beside it in the source."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return self._commented(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return self._commented(super().typed_dict_schema(schema), schema["cls"])

    def _commented(self, described: dict[str, Any], kind: type) -> dict[str, Any]:
        for declaring in [kind, *filter(inspect.isclass, getattr(kind, "__orig_bases__", ()))]:
            for name, comment in COMMENTED_FIELD.findall(inspect.getsource(declaring)):
                described["properties"][name]["description"] = comment
        return described


def schema(kind: type) -> str:
    described = TypeAdapter(kind).json_schema(schema_generator=CommentedSchema)
    return json.dumps({"$schema": CommentedSchema.schema_dialect, **described}, indent=1) + "\n"


def with_part(page: str, name: str, paragraphs: Iterator[str]) -> str:
    """Give the page with those paragraphs between its two marks."""
    start, end = f"<!-- generated: {name} -->", "<!-- end -->"
    before, rest = (DOCS / page).read_text().split(start)
    return "\n\n".join([before + start, *paragraphs, end + rest.split(end)[1]])


def generated() -> dict[str, str]:
    """Give what each file should hold, by its path in the manual."""
    return {
        "doubts.md": with_part("doubts.md", "flags", flag_tables()),
        "reference.md": with_part("reference.md", "options", option_tables()),
        "schemas/record.json": schema(layout._Record),
        "schemas/segment.json": schema(Segment),
    }


if __name__ == "__main__":
    for path, content in generated().items():
        (DOCS / path).write_text(content)
