"""Names a web request's task for the route that takes it, in Starlette, FastAPI or Django."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

ANY_ROUTE = "request"  # for an app that shows no routes
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS")
OTHER_METHOD = "OTHER"  # a client can make up any number of methods, and each would be a task


class Route(NamedTuple):
    """A request's task, and all that a user may call it by."""

    task: str
    aliases: tuple[str, ...]


class Routes:
    """The routes of the ASGI app that a middleware wraps."""

    def __init__(self, app: Any) -> None:
        while not hasattr(app, "routes") and hasattr(app, "app"):  # other middleware lies between
            app = app.app
        self._app = app
        self._has_other_methods: dict[tuple[str, str], bool] = {}  # by method and template

    def find(self, scope: Mapping[str, Any]) -> Route | None:
        """Find the route that will take a request, or return None if the app will turn it away."""
        # FastAPI puts its own `root_path` into the scope only after a middleware around it has run.
        root_path = getattr(self._app, "root_path", "") or scope.get("root_path", "")
        scope = {**scope, "root_path": root_path}
        path = _without_root(scope["path"], root_path)
        method = scope["method"] if scope["method"] in METHODS else OTHER_METHOD

        if (routes := getattr(self._app, "routes", None)) is None:
            routes = getattr(scope.get("app"), "routes", None)
        if routes is None:
            template = own_template = _django_template(path) or ANY_ROUTE
            names_method = method != "GET"
        elif found := _starlette_template(routes, scope):
            template, own_template = _template_with_mounts(scope) or found, found
            names_method = method != "GET" and self._takes_other_methods(routes, scope, method, own_template)
        else:
            return None
        task = f"{method} {template}" if names_method else template
        return Route(task, (task, template, own_template, path, scope["path"]))

    def _takes_other_methods(self, routes: Iterable[Any], scope: Mapping[str, Any], method: str, template: str) -> bool:
        if (key := (method, template)) not in self._has_other_methods:
            others = ({**scope, "method": other} for other in METHODS if other != method)
            self._has_other_methods[key] = any(_starlette_template(routes, other) == template for other in others)
        return self._has_other_methods[key]


def _without_root(path: str, root_path: str) -> str:
    """Take the root off a path. Some servers and proxies have done so already."""
    root_path = root_path.rstrip("/")
    return path.removeprefix(root_path) if f"{path}/".startswith(f"{root_path}/") else path


def _template_with_mounts(scope: Mapping[str, Any]) -> str | None:
    """Give a mounted app's template as the outermost app sees it, so that `/v1/work` and `/v2/work` stay apart."""
    if "router" not in scope or "app_root_path" not in scope:
        return None
    return _starlette_template(scope["router"].routes, {**scope, "root_path": scope["app_root_path"]})


def _starlette_template(routes: Iterable[Any], scope: Mapping[str, Any]) -> str | None:
    """Match a request as Starlette's router will. Return None if no route takes it."""
    flattened = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)  # for included routers
    for route in flattened(routes):
        match, found = route.matches(scope)
        if match.name == "FULL":
            path, inner = getattr(route, "path", None) or "", getattr(route, "routes", None)
            if not inner:
                return path or "/"
            rest = _starlette_template(inner, {**scope, **found})
            return path + rest if rest else None
    return None


def _django_template(path: str) -> str | None:
    """Match a path in Django's root URLconf. One that is not there may yet be served, as by a site's own URLconf."""
    if "django.core.handlers.asgi" not in sys.modules:
        return None
    urls = sys.modules["django.urls"]
    try:
        return "/" + str(urls.resolve(path or "/").route).removeprefix("^").removesuffix("$")
    except urls.Resolver404:
        return None
