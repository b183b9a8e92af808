"""The packages that only some features need, and the one message that says which to install.

energy-tracking-skinny has none of them. Code imports them as it would any other, and the ways into the package turn a
failed import into that message with `needed_by`. `require` gives it ahead of work that would otherwise be wasted.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator

from energy_tracking.errors import MissingPackageError
from energy_tracking.units import listed

REPORTS = ("matplotlib", "jinja2")
HUGGING_FACE = ("accelerate", "torch", "transformers")

# For each module that may be absent, all that a feature which imports it goes on to need.
_NEEDS = {
    "accelerate": HUGGING_FACE,
    "jinja2": REPORTS,
    "markupsafe": REPORTS,
    "matplotlib": REPORTS,
    "mlflow": ("mlflow",),
    "pandas": ("mlflow", "pandas"),
    "pytorch_lightning": ("lightning",),
    "sqlalchemy": ("sqlalchemy",),
    "torch": ("torch",),
    "transformers": HUGGING_FACE,
}
# Where pip knows a module by another name, or should get it at a version that another package chooses.
_PIP_NAMES = {"alembic": "mlflow", "sklearn": "scikit-learn", "sqlalchemy": "mlflow"}


def are_installed(*modules: str) -> bool:
    """Say whether all of those top-level modules are there, without importing them."""
    found = (sys.modules.get(name) or importlib.util.find_spec(name) for name in modules)
    # A folder such as ./wandb is found too, as a namespace package, which has no file.
    return all(getattr(each, "__file__", None) or getattr(each, "origin", None) for each in found)


def require(feature: str, *modules: str) -> None:
    """Raise MissingPackageError unless those are installed. `feature` is the subject of its sentence."""
    if names := list(dict.fromkeys(_PIP_NAMES.get(each, each) for each in modules if not are_installed(each))):
        missing = f"{listed(names, most=len(names))}, which {'are' if names[1:] else 'is'}"
        raise MissingPackageError(f"{feature} needs {missing} not installed. Run: pip install {' '.join(names)}")


@contextlib.contextmanager
def needed_by(feature: str) -> Iterator[None]:
    """Meanwhile, an import of an optional package that is absent raises MissingPackageError."""
    try:
        yield
    except ModuleNotFoundError as error:
        try:
            require(feature, *_NEEDS.get((error.name or "").partition(".")[0], ()))
        except MissingPackageError as missing:
            raise missing from None  # which module of ours imported it is of no use to the reader
        raise
