"""Only for pickles: a callback from release 0.1.0 names two classes here. Each loads as the dict of its attributes."""

import sys
from typing import Any


class CallbackRuns(dict[str, Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


Relay = CallbackRuns
sys.modules[f"{__name__}.callback_runs"] = sys.modules[f"{__name__}.spawning"] = sys.modules[__name__]
