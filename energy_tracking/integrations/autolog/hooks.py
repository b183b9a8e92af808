"""The hooks in torch, IPython and MLflow that tell each thread's `Loop` what its script is doing."""

from __future__ import annotations

import functools
import io
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from types import FrameType
from typing import Any

from energy_tracking.errors import LimitError, warn_and_continue
from energy_tracking.integrations import loader_waits
from energy_tracking.integrations.autolog.chain import Settings
from energy_tracking.integrations.autolog.gradients import site_of, watch_gradients
from energy_tracking.integrations.autolog.loop import Loop
from energy_tracking.integrations.autolog.patches import Patches
from energy_tracking.integrations.autolog.stretches import TRAIN
from energy_tracking.options import Options, PowerLimitOptions, is_disabled
from energy_tracking.runs import session
from energy_tracking.runs.task import Task
from energy_tracking.runtime import process

FRAMES_SEARCHED = 12


class Hooks:
    """Follows the plain loops of one process. They are put in as the first optimiser is made or stepped."""

    def __init__(
        self, options: Options, wish: PowerLimitOptions, every_n_steps: int | None, breakdown: bool, patches: Patches
    ) -> None:
        if options.samples is None and options.unit is None:
            options = replace(options, unit="sample")
        train = Task(TRAIN, options, every_n_steps=every_n_steps or 1, tracked_by="autolog")
        train.has_power_limit = wish.power_limit is not None
        self._settings, self._patches = Settings(train, wish, breakdown), patches
        torch = sys.modules["torch"]
        self._loops: dict[Loop, _Fetches] = {}
        self._own = _OwnLoop()
        self._has_inner_steps: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

        wrap = patches.wrap
        wrap(torch.nn.Module, "train", self._around_train)
        wrap(torch, "save", self._around_save)
        watch_gradients(patches, self._turned_gradients_off, self._turned_gradients_on)
        if breakdown:
            wrap(torch.autograd, "backward", self._around_backward)
        patches.when_imported("mlflow.tracking.client", self._follow_runs)
        if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
            for event in ("pre_run_cell", "post_run_cell"):
                shell.events.register(event, self.stop)
                patches.on_undo(functools.partial(shell.events.unregister, event, self.stop))
        session.before_flush.append(self._stop_for_flush)
        patches.on_undo(functools.partial(session.before_flush.remove, self._stop_for_flush))
        patches.on_undo(self._close)
        process.around_fork(after_in_child=self._forget)

    def made(self, optimizer: Any) -> None:
        self._tell(self._loop(), Loop.made, optimizer)

    def stepped(self, optimizer: Any) -> None:
        may_be_inner = self._has_inner_steps.get(optimizer, True)
        if may_be_inner:  # which is slow to find out, and shows at an optimiser's first step
            is_inner = _is_inner_step()
            self._has_inner_steps.setdefault(optimizer, is_inner)
            if is_inner:
                return
        self._tell(self._loop(), Loop.stepped, optimizer)

    def stop(self, *_: object) -> None:
        """End this thread's loop."""
        self._tell(self._own.loop, Loop.stop)

    def _loop(self) -> Loop | None:
        """Give this thread's loop, which is made if it has none."""
        if (loop := self._own.loop) and not loop.session.is_over:
            return loop
        if is_disabled() or sys.modules["torch"].utils.data.get_worker_info():
            return None
        if threading.current_thread().name.startswith("Dummy-") and self._loops:
            return next(reversed(self._loops))  # on autograd's thread, a backward hook takes the step
        for ended in [each for each in list(self._loops) if not each.thread.is_alive() or each.session.is_over]:
            self._drop(ended)
        loop = self._own.loop = Loop(session.current(), self._settings)
        self._loops[loop] = _Fetches(loop, self._tell)
        loader_waits.listen(self._loops[loop])
        loop.session.recorders.holds.add(loop.hold)
        return loop

    def _tell(self, loop: Loop | None, event: Callable[..., None], *details: Any) -> None:
        if loop is None or loop.session.is_over:
            return
        try:
            with loop.lock:
                event(loop, *details)
        except LimitError:
            raise
        except Exception as error:
            warn_and_continue(error, "following the loop", strict=self._settings.train.options.strict)

    def _around_train(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if self._own.is_in_train:
            return original(module, *args, **kwargs)
        self._own.is_in_train = True
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._own.is_in_train = False
        self._tell(self._own.loop, Loop.set_mode, module, module.training, site_of(_caller()))
        return result

    def _around_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._tell(self._own.loop, Loop.enter_phase, "backward")
        result = original(*args, **kwargs)
        self._tell(self._own.loop, Loop.enter_phase, "optimizer")
        return result

    def _around_save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        file = args[1] if len(args) > 1 else kwargs.get("f")
        loop = None if isinstance(file, io.BytesIO) else self._own.loop  # which is how a tensor is pickled
        self._tell(loop, Loop.began_saving)
        try:
            return original(*args, **kwargs)
        finally:
            self._tell(loop, Loop.ended_saving)

    def _turned_gradients_off(self, site: Hashable) -> bool:
        """Tell the thread's loop, and say whether that must also hear when they are turned on again."""
        if (loop := self._own.loop) is None or loop.is_fetching or loop.repeats(site):
            return False
        self._tell(loop, Loop.turned_gradients_off, site)
        return loop.is_in_block

    def _turned_gradients_on(self) -> None:
        self._tell(self._own.loop, Loop.turned_gradients_on)

    def _follow_runs(self, client: Any) -> None:
        def around_ending(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.stop()
            return original(*args, **kwargs)

        self._patches.wrap(client.MlflowClient, "set_terminated", around_ending, is_brief=False)

    def _stop_for_flush(self) -> None:
        self.stop()
        if threading.current_thread() is threading.main_thread():
            self._stop_others()

    def _stop_others(self) -> None:
        """End the loops of other threads at their last steps, but for any that is in the midst of one of its hooks."""
        for loop in list(self._loops):
            if loop is not self._own.loop and loop.lock.acquire(blocking=False):
                try:
                    self._tell(loop, Loop.stop, False)
                finally:
                    loop.lock.release()

    def _drop(self, loop: Loop) -> None:
        if fetches := self._loops.pop(loop, None):
            self._tell(loop, Loop.stop, loop is self._own.loop)
            loader_waits.stop_listening(fetches)
            loop.session.recorders.holds.discard(loop.hold)

    def _close(self) -> None:
        for loop in list(self._loops):
            self._drop(loop)
        self._forget()

    def _forget(self) -> None:
        self._loops, self._own = {}, _OwnLoop()


class _OwnLoop(threading.local):
    """What one thread has of its own."""

    loop: Loop | None = None
    is_in_train = False  # a module's method, which calls that of each module inside it


class _Fetches:
    """Tells a loop of its thread's waits for DataLoaders."""

    def __init__(self, loop: Loop, tell: Callable[..., None]) -> None:
        self._loop, self._tell = loop, tell
        self._started_s = 0.0

    def start_loading(self) -> None:
        self._loop.is_fetching, self._started_s = True, self._loop.session.clock.now()

    def end_loading(self, iterator: Any, batch: Any) -> None:
        self._loop.is_fetching = False
        if batch is loader_waits.NO_BATCH:
            self._tell(self._loop, Loop.ended_pass, iterator)
        else:
            self._tell(self._loop, Loop.fetched, iterator, batch, self._loop.session.clock.now() - self._started_s)


def _caller() -> FrameType:
    """Give the frame that called the function which a hook stands in for."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"] != Patches.__module__:
        frame = frame.f_back
    return frame.f_back or frame


def _is_inner_step() -> bool:
    """An optimiser that calls its base class's `step`, or another optimiser's, passes torch's hooks twice."""
    frame: FrameType | None = sys._getframe()
    steps = 0
    for _ in range(FRAMES_SEARCHED):
        if frame is None:
            break
        steps += frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        frame = frame.f_back
    return steps > 1
