"""`EnergyMiddleware`, for FastAPI, Starlette and other ASGI servers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from dataclasses import replace
from typing import Any, TypeAlias

from typing_extensions import Unpack

from energy_tracking.errors import warn_and_continue
from energy_tracking.integrations.decorator import flush
from energy_tracking.integrations.function import RAISED, TrackedFunction
from energy_tracking.options import Keywords, Options, check_switch, lists_options
from energy_tracking.runtime import background

__all__ = ["EnergyMiddleware"]

_Scope: TypeAlias = MutableMapping[str, Any]

ANY_ROUTE = "request"  # for an app that shows no routes
MAX_REMEMBERED = 4096  # paths


class EnergyMiddleware:
    """Tracks each HTTP request, to the end of its reply, as a call of a task that is named for its route's template.

    `exclude` lists the templates to leave out, such as "/health". A handler gives its count of tokens with
    `current_call().samples = n`. See docs/serving.md and docs/options.md.
    """

    @lists_options
    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        *,
        exclude: Iterable[str] = (),
        wait: bool = False,
        **options: Unpack[Keywords],
    ) -> None:
        checked = Options.checked(**options)
        idle = replace(checked.idle, waits=check_switch("wait", wait))
        # A request that gives no count, such as one that is refused, has made no tokens.
        self._options = replace(checked, idle=idle, samples=checked.samples or 0)
        self._excluded = {exclude} if isinstance(exclude, str) else set(exclude)
        self._sites: dict[str, TrackedFunction] = {}
        self._templates: dict[tuple[str, str], str | None] = {}
        self.app = app

    async def __call__(self, scope: _Scope, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, functools.partial(_flush_at_shutdown, send))
        if scope["type"] != "http" or (site := self._site(scope)) is None:
            return await self.app(scope, receive, send)
        await site.begin_async(handle := site.new((scope,)))

        async def send_and_end(message: _Scope) -> None:
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                site.end(handle, None)  # background tasks are no part of the request

        result = RAISED
        try:
            await self.app(scope, receive, send_and_end)
            result = None
        finally:
            site.end(handle, result)

    def _site(self, scope: _Scope) -> TrackedFunction | None:
        if (key := (scope["method"], scope["path"])) not in self._templates:
            if len(self._templates) >= MAX_REMEMBERED:
                self._templates.clear()
            try:
                routes = getattr(scope.get("app", self.app), "routes", None)
                self._templates[key] = ANY_ROUTE if routes is None else _template(routes, scope)
            except Exception as error:
                warn_and_continue(error, "finding a request's route")
                return None
        if (template := self._templates[key]) is None or not self._excluded.isdisjoint((template, scope["path"])):
            return None
        if template not in self._sites:
            self._sites[template] = TrackedFunction(template, self._options, None)
        return self._sites[template]


async def _flush_at_shutdown(send: Any, message: _Scope) -> None:
    """uvicorn ends by raising its signal again, so no exit hook runs."""
    if message["type"].startswith("lifespan.shutdown"):
        await background.run(flush)
    await send(message)


def _template(routes: Iterable[Any], scope: _Scope) -> str | None:
    """As Starlette's router will find it. None if no route takes the request."""
    flattened = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)  # for included routers
    for route in flattened(routes):
        match, found = route.matches(scope)
        if match.name == "FULL":
            path, inner = getattr(route, "path", None) or "", getattr(route, "routes", None)
            if not inner:
                return path or "/"
            return (rest := _template(inner, {**scope, **found})) and path + rest
    return None
