"""Lightning has each class in two namespaces. Installing lightning brings both, and pytorch-lightning only its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytorch_lightning

from energy_tracking import packages

if TYPE_CHECKING or packages.are_installed("lightning"):
    import lightning.pytorch

    NAMESPACES = (lightning.pytorch, pytorch_lightning)

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
        """A callback that the Trainers of both namespaces take."""

else:
    NAMESPACES, Callback = (pytorch_lightning,), pytorch_lightning.Callback
