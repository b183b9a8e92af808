"""A text generator that shows Prometheus its joules per request and per token.

Run: pip install ".[transformers]" fastapi uvicorn && uvicorn --app-dir examples serve:app
Try: curl "localhost:8000/generate?prompt=Energy+is"; curl localhost:8000/energy; curl localhost:8000/metrics
"""

import os

import prometheus_client
import torch
from fastapi import FastAPI, Query, Response
from transformers import AutoModelForCausalLM, AutoTokenizer

from energy_tracking import current_call, snapshot
from energy_tracking.asgi import EnergyMiddleware
from energy_tracking.prometheus import EnergyCollector

name, device = os.environ.get("MODEL", "distilbert/distilgpt2"), "cuda" if torch.cuda.is_available() else "cpu"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).to(device)

app = FastAPI()
app.add_middleware(EnergyMiddleware, exclude=["/health", "/energy", "/metrics"], unit="token")
prometheus_client.REGISTRY.register(EnergyCollector())


@app.get("/generate")
def generate(prompt: str = Query(min_length=1, max_length=500), tokens: int = Query(20, ge=1, le=200)):
    inputs = tokenizer(prompt, return_tensors="pt").to(device)
    reply = model.generate(**inputs, max_new_tokens=tokens)[0, inputs.input_ids.shape[1] :]
    current_call().samples = len(reply)
    return {"text": tokenizer.decode(reply), "tokens": len(reply)}


@app.get("/energy")
def energy():
    return Response(f"{snapshot(last_s=60)}\n", media_type="text/plain")


@app.get("/metrics")
def metrics():
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


@app.get("/health")
async def health():
    return "ok"
