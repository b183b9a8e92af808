"""Tells a Trainer's callback or a plain loop of its waits for DataLoaders.

The time between two of a Trainer's hooks would not do: it also holds loggers, other callbacks and waits for other
ranks. Torch has no hook around a fetch, so its iterators' `__next__` is wrapped for as long as somebody listens.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

from energy_tracking.devices.simulated import SimulatedDevice
from energy_tracking.integrations import compiling
from energy_tracking.record.segment import LoaderSettings
from energy_tracking.recorder.calls import own_calls

NO_BATCH = object()  # what a fetch gives that has ended its pass, or has failed


class Listener(Protocol):
    """Is told when its thread waits for a DataLoader. Neither method may raise."""

    def start_loading(self) -> None: ...

    def end_loading(self, iterator: Any, batch: Any) -> None: ...


_listeners: dict[int, list[weakref.ref[Listener]]] = {}  # by thread
_fetching: set[int] = set()  # the threads that are in a fetch
_wrapper: Any = None


def listen(listener: Listener) -> None:
    """Tell the listener of this thread's fetches. Those of a thread that loads ahead keep nobody waiting."""
    global _wrapper
    _listeners.setdefault(threading.get_ident(), []).append(weakref.ref(listener))
    if _wrapper is None and (iterator_class := _iterator_class()):
        _wrapper = iterator_class.__next__ = _timed(iterator_class.__next__)


def stop_listening(listener: Listener) -> None:
    """Take the wrapper away with the last listener, unless somebody else has wrapped it since."""
    global _wrapper
    for references in list(_listeners.values()):
        references[:] = [each for each in references if each() not in (listener, None)]
    if _wrapper and not any(_listeners.values()) and _iterator_class().__next__ is _wrapper:
        _iterator_class().__next__, _wrapper = _wrapper.__wrapped__, None


def settings_of(iterator: Any) -> LoaderSettings:
    return LoaderSettings(getattr(iterator, "_num_workers", 0), getattr(iterator, "_persistent_workers", False))


def loader_of(iterator: Any) -> Any:
    """Give what an iterator has kept of its DataLoader, to which it has no reference."""
    sampler, collate = iterator._index_sampler, iterator._collate_fn
    return SimpleNamespace(dataset=iterator._dataset, batch_sampler=sampler, collate_fn=collate)


def _iterator_class() -> Any:
    return getattr(sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", None)


def _simulated_gpus() -> list[SimulatedDevice]:
    """Give the simulated GPU once for each of this thread's calls on it. Unlike a real one, it must be told to wait."""
    devices = (target.device for call in own_calls() for target in call.factory.chosen)
    return [device for device in devices if isinstance(device, SimulatedDevice)]


def _timed(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def tell_and_fetch(iterator: Any) -> Any:
        thread = threading.get_ident()
        if thread in _fetching:  # one loader draws on another
            return fetch(iterator)
        listeners = [listener for each in _listeners.get(thread, ()) if (listener := each())]
        for listener in listeners:
            listener.start_loading()
        _fetching.add(thread)
        batch, stalled = NO_BATCH, _simulated_gpus()
        for gpu in stalled:
            gpu.stall(+1)
        try:
            batch = fetch(iterator)
            return batch
        finally:
            for gpu in stalled:
                gpu.stall(-1)
            _fetching.discard(thread)
            for listener in listeners:
                listener.end_loading(iterator, batch)

    @functools.wraps(fetch)
    def timed_fetch(iterator: Any) -> Any:
        return compiling.unwatched(tell_and_fetch)(iterator)

    return timed_fetch
