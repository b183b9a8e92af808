"""The singular and the plural of what a user calls their samples, and lists in a sentence.

Runs store a unit in the singular.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

# Nouns whose two forms the rules below would get wrong, by their singular.
_PLURALS = {
    **{noun: noun for noun in ("audio", "data", "media", "news", "series", "species")},
    **{noun: f"{noun}s" for noun in ("calorie", "cookie", "die", "movie", "selfie", "tie", "trie")},
    **{noun: f"{noun}s" for noun in ("cache", "epoch", "niche", "tranche")},
    **{noun: f"{noun}s" for noun in ("cpu", "gpu", "emoji", "menu", "roi", "sku", "uri")},
    **{noun: f"{noun}es" for noun in ("alias", "atlas", "bias", "bus", "canvas", "echo", "gas", "lens", "status")},
    **{f"{stem}is": f"{stem}es" for stem in ("analys", "ax", "diagnos", "hypothes", "synthes")},
    "child": "children",
    "corpus": "corpora",
    "index": "indices",
    "leaf": "leaves",
    "matrix": "matrices",
    "nucleus": "nuclei",
    "person": "people",
    "quiz": "quizzes",
    "spectrum": "spectra",
    "stimulus": "stimuli",
    "vertex": "vertices",
    "virus": "viruses",
}
_SINGULARS = {plural: singular for singular, plural in _PLURALS.items()}
# The word that is counted: the one before a preposition, as in "lines of code", or else the last.
_NOUN = re.compile(r"[a-z]+(?= (?:of|per|in) |$)")


def singular(unit: str) -> str:
    """Give a lower-case unit in the singular, whichever form it is in."""
    return _NOUN.sub(lambda noun: _singular(noun[0]), unit, count=1)


def plural(unit: str) -> str:
    """Give the plural of a unit that is in the singular."""
    return _NOUN.sub(lambda noun: _plural(noun[0]), unit, count=1)


def _singular(noun: str) -> str:
    if noun in _SINGULARS:
        return _SINGULARS[noun]
    if noun in _PLURALS or noun.endswith(("ss", "us", "is")) or _is_abbreviation(noun):
        return noun
    if noun.endswith("ies"):
        return noun.removesuffix("ies") + "y"
    if noun.endswith(("sses", "xes", "ches", "shes")):
        return noun.removesuffix("es")
    return noun.removesuffix("s")


def _plural(noun: str) -> str:
    if noun in _PLURALS:
        return _PLURALS[noun]
    if _is_abbreviation(noun):
        return noun
    if re.search(r"[^aeiou]y$", noun):
        return noun.removesuffix("y") + "ies"
    return noun + ("es" if noun.endswith(("s", "x", "ch", "sh")) else "s")


def _is_abbreviation(noun: str) -> bool:
    """Say whether it is one like "ms", "px" or "fps", which has a single form."""
    return len(noun) <= 3 and not re.search(r"[aeiouy]", noun)


def listed(phrases: Sequence[str], most: int = 6, rest: str = "more") -> str:
    """Join the phrases as a sentence would. If there are over `most`, the last place counts the rest."""
    if len(phrases) > most:
        phrases = [*phrases[: most - 1], f"{len(phrases) - most + 1} {rest}"]
    *others, last = phrases
    return f"{', '.join(others)} and {last}" if others else last
