"""Runs the app of `shardwise serve` with several replicas under Ray Serve. Each replica follows the run by itself.

pip install "ray[serve]"
RAY_ADDRESS=HOST:PORT python serve_with_ray.py RUN --replicas 2
"""

import argparse
import os
import signal

import ray
from fastapi import FastAPI
from ray import serve

import shardwise

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a run folder or an export, at a path that all nodes see")
parser.add_argument("--replicas", type=int, default=2)
parser.add_argument("--port", type=int, default=8000)
options = parser.parse_args()
token = os.environ.get("SHARDWISE_TOKEN")


def build_app() -> FastAPI:
    """Each replica calls this when it starts."""
    return shardwise.serving_app(options.run, token=token)


@serve.deployment(num_replicas=options.replicas, max_ongoing_requests=8, max_queued_requests=128)
@serve.ingress(build_app)
class Shardwise:
    pass


ray.init(address="auto")
serve.start(http_options={"host": "127.0.0.1", "port": options.port})
serve.run(Shardwise.bind())
print(f"Serving with {options.replicas} replicas on port {options.port}.", flush=True)
try:
    signal.pause()
finally:
    serve.shutdown()
