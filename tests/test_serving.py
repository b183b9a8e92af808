"""A real FastAPI app, and the example under uvicorn with a real Prometheus."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from fastapi import APIRouter, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from prometheus_client import CollectorRegistry
from pytest import approx
from starlette.background import BackgroundTask

import rig
from energy_tracking import current_call, flush, track_energy
from energy_tracking.asgi import EnergyMiddleware
from energy_tracking.prometheus import EnergyCollector
from jobs.servers import free_port
from support import ROOT, UNADJUSTED


@pytest.fixture
def app(board):
    app, router, inner = FastAPI(), APIRouter(prefix="/v1"), FastAPI()
    app.add_middleware(EnergyMiddleware, exclude=["/health"], unit="token", trackers=[])

    @router.get("/items/{number}")
    async def item(number: int):
        return number

    @app.get("/stream")
    async def stream(fail: bool = False):
        async def tokens():
            for _ in range(4):
                yield str(board.run(200, 0.5))
            if fail:
                raise ZeroDivisionError
            current_call().samples = 4

        return StreamingResponse(tokens(), background=BackgroundTask(rig.sleep, 0 if fail else 0.1))

    for each, path in ((app, "/health"), (inner, "/users/{name}")):
        each.get(path)(lambda: "ok")
    app.include_router(router, prefix="/api")
    app.mount("/admin", inner)
    return app


def get(app, *paths):
    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
            return [(await client.get(path)).status_code for path in paths]

    return asyncio.run(ask())


def test_each_route_is_one_task_however_many_paths_it_has(app):
    paths = [f"{stem}/{number}" for stem in ("/api/v1/items", "/nowhere", "/admin/users") for number in range(50)]
    assert set(get(app, "/health", *paths)) == {200, 404}
    calls = {task: figures["invocations"] for task, figures in flush()["tasks"].items()}
    assert calls == {"/api/v1/items/{number}": 50, "/admin/users/{name}": 50}


def test_a_stream_is_tracked_to_its_end_and_one_that_fails_keeps_its_energy_and_its_error(app):
    get(app, "/stream")
    with pytest.raises(ZeroDivisionError):
        get(app, "/stream?fail=1")
    figures = flush()["tasks"]["/stream"]
    assert (figures["invocations"], figures["samples"], figures["unit"]) == (2, 4, "token")
    assert figures[UNADJUSTED] == approx(2 * 268_600, rel=0.02)


def test_the_run_is_logged_when_the_server_shuts_down(board, store):
    (app := FastAPI()).add_middleware(EnergyMiddleware)
    app.get("/work")(lambda: board.run(200, 1))
    with TestClient(app) as client:
        client.get("/work")
    assert (store.only_run().info.status, store.record()["total_j"]) == ("FINISHED", approx(268, rel=0.02))


def test_the_counters_follow_the_finished_calls_and_outlast_a_flush(app, board):
    (registry := CollectorRegistry()).register(EnergyCollector())
    for requests in (1, 2):
        get(app, "/stream"), rig.sleep(0.5)
        joules = registry.get_sample_value("energy_task_joules_total", {"task": "/stream", "source": "counter"})
        assert joules == approx(requests * 537, rel=0.02)
        assert (
            registry.get_sample_value("energy_task_samples_total", {"task": "/stream", "unit": "token"}) == 4 * requests
        )
        flush()
    labels = {"uuid": board.uuid, "name": board.name, "source": "counter"}
    assert registry.get_sample_value("energy_board_joules_total", labels) == approx(joules + 80, rel=0.03)


@pytest.mark.real_time
def test_the_event_loop_runs_on_during_the_first_idle_and_a_cancelled_call_keeps_its_energy(board):
    async def request(seconds):
        async with track_energy(name="request", settle_s=0, idle_s=0.6, trackers=[]) as call:
            calls.append(call)
            board.launch(200, 0.5)
            await asyncio.sleep(seconds)

    async def main():
        task, turns = asyncio.create_task(request(60)), 0
        while not calls:
            turns += 1
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.5)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return turns, await calls[0].result_async()

    calls = []
    turns, result = asyncio.run(main())
    assert (turns > 10, result["idle_adjusted_j"]) == (True, approx(100, rel=0.2))


def small_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "energy": 1, "is": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    size = {"vocab_size": 3, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": None}
    GPT2LMHeadModel(GPT2Config(**size)).save_pretrained(folder)
    return folder


@contextlib.contextmanager
def running(*command, **environment):
    with subprocess.Popen(command, env=os.environ | environment) as process:
        try:
            yield
        finally:
            process.kill()


def answer(url, **params):
    """The first that is there."""
    with httpx.Client(timeout=90, trust_env=False) as client:  # each new one would load the certificates again
        for _ in range(900):
            with contextlib.suppress(httpx.TransportError, json.JSONDecodeError):
                found = client.get(url, params=params).json()
                if found := found["data"]["result"] if "data" in found else found:
                    return found
            time.sleep(0.1)
    raise TimeoutError(url)


@pytest.mark.real_time
def test_prometheus_scrapes_the_example(store):
    if not shutil.which("prometheus"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no prometheus: run .ci/install-prometheus")
    port, scraper = free_port(), f"127.0.0.1:{free_port()}"
    job = {"job_name": "serve", "scrape_interval": "1s", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    Path("prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    server = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples", "--port", str(port), "serve:app"]
    with (
        running(*server, MODEL=small_model("model"), HF_HUB_OFFLINE="1", ENERGY_TRACKING_DEVICES="simulated"),
        running(
            "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={scraper}"
        ),
    ):
        assert answer(f"http://127.0.0.1:{port}/generate", prompt="energy is", tokens=30)["tokens"] == 30
        query = 'energy_task_joules_total{source="simulated"} > 0 and on (task) energy_task_samples_total == 30'
        (series,) = answer(f"http://{scraper}/api/v1/query", query=query)
    assert series["metric"]["task"] == "/generate"
