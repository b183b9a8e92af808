"""Apps for `uvicorn --factory`."""

import asyncio
import json
import os
import time

from energy_tracking import current_call
from energy_tracking.asgi import EnergyMiddleware

urlpatterns = []  # Django's


def work(ms: int):
    time.sleep(ms / 1000)
    current_call().samples = 5
    return {"worker": os.getpid()}


def mounted():
    from fastapi import FastAPI

    app, inner = FastAPI(), FastAPI()
    inner.get("/work/{ms}")(work)
    inner.add_middleware(EnergyMiddleware)
    app.mount("/v1", inner)
    return app


def scraped():
    import prometheus_client
    from fastapi import FastAPI, Response

    from energy_tracking.prometheus import EnergyCollector

    def metrics():
        # On a connection that stayed open, every scrape would reach the same worker.
        headers = {"Connection": "close", "Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return Response(prometheus_client.generate_latest(), headers=headers)

    prometheus_client.REGISTRY.register(EnergyCollector())
    app = FastAPI()
    app.get("/work/{ms}")(work)
    app.get("/metrics")(metrics)
    return EnergyMiddleware(app, exclude="/metrics", trackers=[])


def django():
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.http import StreamingHttpResponse
    from django.urls import path

    def view(request, ms):
        async def reply():
            yield " "
            await asyncio.sleep(ms / 1000)
            yield json.dumps({"ms": ms})

        current_call().samples = 5
        return StreamingHttpResponse(reply())

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"])
    urlpatterns.append(path("v1/work/<int:ms>", view))
    return EnergyMiddleware(get_asgi_application())
