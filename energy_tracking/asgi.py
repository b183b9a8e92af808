"""`EnergyMiddleware`, for FastAPI, Starlette, Django and other ASGI apps."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from dataclasses import replace
from typing import Any, TypeAlias

from typing_extensions import Unpack

from energy_tracking.errors import warn_and_continue
from energy_tracking.integrations.function import TrackedFunction
from energy_tracking.integrations.generation.requests import collect_tokens, count_tokens
from energy_tracking.integrations.routes import Routes
from energy_tracking.integrations.server_life import flush_in_background, stop_watcher, warm_up
from energy_tracking.options import Keywords, Options, check_switch, lists_options
from energy_tracking.runs import session
from energy_tracking.runtime import background

__all__ = ["EnergyMiddleware"]

_Scope: TypeAlias = MutableMapping[str, Any]

MAX_REMEMBERED = 4096  # paths
QUIET_S = 1.0  # after a request, by when the GPU has done its work


class EnergyMiddleware:
    """Tracks each HTTP request, to the end of its reply, as a call of a task that is named for its route's template.

    Where a template takes several methods, all but GET are named like "POST /notes". Outside Starlette, FastAPI and
    Django, the task is "request". A request counts the tokens of a tracked `generate`, or those that its handler gives
    with `current_call().samples = n`. One that raises keeps its energy, and does not fail the run.

    The run is logged when the server shuts down. With no lifespan events, as under Django, that is after SIGTERM, once
    the last request has ended. The shared options are in docs/reference.md.

    Args:
        exclude: The routes to leave out, as a list or as "/health,/metrics".
    """

    @lists_options
    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        *,
        exclude: str | Iterable[str] | None = (),
        wait: bool = False,
        **options: Unpack[Keywords],
    ) -> None:
        checked = Options.checked(**options)
        idle = replace(checked.idle, waits=check_switch("wait", wait))
        # A request that gives no count, such as one that is refused, has made no tokens.
        self._options = replace(checked, idle=idle, samples=checked.samples or 0)
        self._excluded = _check_exclude(exclude)
        self._routes = Routes(app)
        self._sites: dict[str, TrackedFunction] = {}
        self._site_by_request: dict[tuple[str, ...], TrackedFunction | None] = {}
        self._has_lifespan = False
        self._when_quiet: asyncio.TimerHandle | None = None
        self.app = app

    async def __call__(self, scope: _Scope, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self._follow_lifespan(scope, receive, send)
        elif scope["type"] != "http" or (site := self._site(scope)) is None:
            await self.app(scope, receive, send)
        elif self._has_lifespan:
            await self._track(site, scope, receive, send)
        else:
            stop_watcher.begin_request()
            try:
                await self._track(site, scope, receive, send)
            finally:
                await stop_watcher.end_request()

    async def _follow_lifespan(self, scope: _Scope, receive: Any, send: Any) -> None:
        async def flush_and_send(message: _Scope) -> None:
            self._has_lifespan = message["type"] == "lifespan.startup.complete"
            if message["type"].startswith("lifespan.shutdown"):
                await flush_in_background()
            await send(message)

        warm_up(self._options)
        await self.app(scope, receive, flush_and_send)

    async def _track(self, site: TrackedFunction, scope: _Scope, receive: Any, send: Any) -> None:
        await site.begin_async(handle := site.new((scope,)))

        if self._options.unit in (None, "token") and not self._options.samples:
            collect_tokens(handle)

        def end() -> None:
            count_tokens(handle)
            site.end(handle, None)

        async def send_and_end(message: _Scope) -> None:
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                end()  # background tasks are no part of the request

        try:
            await self.app(scope, receive, send_and_end)
        finally:
            end()  # a server outlives a request's error, so that is no failure of its run
            self._time_marks_when_quiet()

    def _time_marks_when_quiet(self) -> None:
        """Ask the GPU for the last request's times, as a next one would. Until then nothing after it is settled."""
        if self._when_quiet:
            self._when_quiet.cancel()
        if background.has_loop() and (current := session.existing()):
            self._when_quiet = asyncio.get_running_loop().call_later(QUIET_S, current.time_marks)

    def _site(self, scope: _Scope) -> TrackedFunction | None:
        key = scope["method"], scope.get("root_path", ""), scope["path"]
        if key not in self._site_by_request:
            if len(self._site_by_request) >= MAX_REMEMBERED:
                self._site_by_request.clear()
            try:
                self._site_by_request[key] = self._find_site(scope)
            except Exception as error:
                warn_and_continue(error, "finding a request's route")
                return None
        return self._site_by_request[key]

    def _find_site(self, scope: _Scope) -> TrackedFunction | None:
        route = self._routes.find(scope)
        if route is None or any(_bare(alias) in self._excluded for alias in route.aliases):
            return None
        if route.task not in self._sites:
            self._sites[route.task] = TrackedFunction(route.task, self._options, None)
        return self._sites[route.task]


def _check_exclude(exclude: object) -> set[str]:
    given = exclude.split(",") if isinstance(exclude, str) else exclude or ()
    routes: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(route, str) for route in routes):
        raise TypeError(f'exclude={exclude!r} is not valid. Give routes as text, such as ["/health", "/metrics"].')
    return {_bare(route) for route in routes if route.strip()}


def _bare(route: str) -> str:
    """Take off the spaces and slashes at a route's ends, which people write or leave out as they please."""
    return route.strip(" /")
