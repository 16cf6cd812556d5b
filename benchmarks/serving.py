"""How quick `predict` and the server are, how fresh a server's answers stay, and how large an update is. 9 minutes."""

import http.client
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq
from safetensors.numpy import load_file

import shardwise
from benchmarks.harness import publish, quietly, table
from examples import score_onnx
from orchestrator.control import commands
from tests.support.nodes import free_port, pids_of
from tests.support.runs import ROOT, SHARDWISE, Case, wait_until

CALLS = 2000
CLIENTS, LOAD_S = 16, 300
EMPTY_APP = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.post("/predict")
async def predict(request: fastapi.Request):
    await request.body()
    return {}
@app.get("/health")
async def health():
    return {}
uvicorn.run(app, port=int(sys.argv[-1]), log_level="warning", access_log=False)
"""


def criteo_case(folder: Path, data: Path) -> tuple[Case, list[dict[str, Any]]]:
    case = Case(folder)
    case.file.write_text((ROOT / "jobs" / "criteo.yaml").read_text().replace("data/criteo.parquet", str(data)))
    return case, pq.read_table(data).drop_columns("label")[-1000:].to_pylist()


def times_ms(call: Callable[[int], object]) -> tuple[str, str]:
    """The median and the 99th percentile."""
    found = []
    for number in range(CALLS + 100):
        began_at = time.perf_counter()
        call(number % 900)
        found.append(1e3 * (time.perf_counter() - began_at))
    median, slow = np.percentile(found[100:], [50, 99])
    return f"{median:.2f} ms", f"{slow:.2f} ms"


def poster(port: int) -> Callable[[bytes], tuple[int, bytes]]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)

    def post(body: bytes) -> tuple[int, bytes]:
        connection.request("POST", "/predict", body)
        response = connection.getresponse()
        return response.status, response.read()

    return post


@contextmanager
def server(command: list[Any], cores: set[int] | None = None) -> Iterator[tuple[int, psutil.Process]]:
    def is_up() -> bool:
        return any(one.status == "LISTEN" for one in process.net_connections())

    port = free_port()
    pin = None if cores is None else lambda: os.sched_setaffinity(0, cores)
    with psutil.Popen([*command, "--port", str(port)], preexec_fn=pin) as process:
        try:
            wait_until(is_up)
            yield port, process
        finally:
            process.terminate()


def latency(folder: Path, data: Path) -> None:
    case, rows = criteo_case(folder, data)
    quietly(case, 2)
    shardwise.export(case.run_dir, folder / "model")
    shardwise.export(case.run_dir, folder / "onnx", format="onnx")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    model, graph = shardwise.load(folder / "model"), score_onnx.Model(folder / "onnx")
    found = []
    for count in (1, 100):
        found.append(("`Model.predict`", count, *times_ms(lambda at: model.predict(rows[at : at + count]))))  # noqa: B023
        found.append(("`examples/score_onnx.py`", count, *times_ms(lambda at: graph.run(rows[at : at + count]))))  # noqa: B023
    for name, command in (
        ("`shardwise serve`", [*SHARDWISE, "serve", folder / "model"]),
        ("an empty FastAPI route", [sys.executable, "-c", EMPTY_APP]),
    ):
        with server(command, {max(cores)}) as (port, _):
            post = poster(port)
            for count in (1, 100):
                bodies = [json.dumps({"rows": rows[at : at + count]}).encode() for at in range(900)]
                assert post(bodies[0])[0] == 200
                found.append((name, count, *times_ms(lambda at: post(bodies[at]))))  # noqa: B023
    os.sched_setaffinity(0, cores)
    publish(
        "The time of a prediction",
        "serving",
        f"The model of `jobs/criteo.yaml` on one core, from raw rows as a list of dicts, over {CALLS:,} calls with "
        "different rows. A server's client runs on the other core, and sends one request at a time.",
        table(["", "Rows", "Median", "99th percentile"], sorted(found, key=lambda row: row[1])),
    )


def freshness(folder: Path, data: Path) -> None:
    case, rows = criteo_case(folder, data)
    settings = ["train.epochs=100000", "checkpoint.every_s=3", "optimizer.dense.lr=0.0001"]
    command = case.command("1:2", *(part for one in settings for part in ("--set", one)))
    #: When each answer came, and its step or its failure.
    answers: list[tuple[float, int]] = []
    failures: list[object] = []
    stop = threading.Event()

    def ask(port: int, number: int) -> None:
        post, body = poster(port), json.dumps({"rows": rows[10 * number : 10 * number + 10]}).encode()
        while not stop.is_set():
            status, content = post(body)
            if status == 200:
                answers.append((time.time(), json.loads(content)["step"]))
            else:
                failures.append(content)

    faults = [
        lambda: commands.request_resize(case.store, 1),
        lambda: commands.request_resize(case.store, 2),
        lambda: os.kill(pids_of(case.store)[-1], signal.SIGKILL),
        lambda: None,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as training:
        wait_until(lambda: len(pids_of(case.store)) == 2)
        with server([*SHARDWISE, "serve", case.run_dir]) as (port, process), ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(ask, port, number) for number in range(CLIENTS)]
            began_at, memory = time.time(), []
            for second in range(1, LOAD_S + 1):
                time.sleep(max(began_at + second - time.time(), 0))
                memory.append(process.memory_info().rss)
                if second % 60 == 0 and faults:
                    faults.pop(0)()
            stop.set()
            for client in clients:
                client.result()
        commands.request_stop(case.store)
    assert training.returncode == 0 and len(case.events("failure")) == 1 and len(case.events("resized")) >= 2

    times, steps = np.array(sorted(answers)).T
    saves = [event for event in case.events("checkpoint") if began_at < event["time"] < times[-1]]
    behind_s = [max(times[steps < event["step"]].max(initial=0) - event["time"], 0) for event in saves]
    minutes = ", ".join(f"{max(memory[start : start + 60]) / 1e6:.0f}" for start in range(0, LOAD_S, 60))
    publish(
        "A server that follows a run",
        "serving",
        f"For {LOAD_S // 60} minutes, {CLIENTS} clients each send one request of 10 rows after another. Meanwhile "
        "`jobs/criteo.yaml` trains on Ray and saves every 3 s. It shrinks to one worker, grows to two, and has one "
        "killed. All of this shares the same cores. The delay is the time from a checkpoint's event to the last answer "
        "of an earlier step.",
        table(
            ["", "Result"],
            [
                ("Answers", f"{len(answers):,}"),
                ("Errors", len(failures)),
                ("Checkpoints", len(saves)),
                ("Delay, median and longest", f"{np.median(behind_s):.2f} s, {max(behind_s):.2f} s"),
                ("The server's peak memory in each minute", f"{minutes} MB"),
            ],
        ),
    )


def update_size(folder: Path, data: Path) -> None:
    case, _ = criteo_case(folder, data)
    precisions = None, "int8", "int4"
    quietly(case, 2, train__max_steps=70)
    for precision in precisions:
        shardwise.export(case.run_dir, folder / f"old-{precision}", quantize=precision)
    quietly(case, 2)
    found = []
    for precision in precisions:
        old, new = folder / f"old-{precision}", folder / f"new-{precision}"
        full = shardwise.export(case.run_dir, new, quantize=precision)
        update = shardwise.export(case.run_dir, folder / "update", since=old)
        changed_bytes = 0
        for file in new.glob("*.safetensors"):
            before = load_file(old / file.name)
            for name, values in load_file(file).items():
                values = values.reshape(len(values), -1)
                changed_bytes += values[(values != before[name].reshape(values.shape)).any(axis=1)].nbytes
        sizes = (f"{size / 1e6:.2f} MB" for size in (full["bytes"], changed_bytes, update["bytes"]))
        found.append(
            (precision or "float32", f"{update['changed_rows']:,}", *sizes, f"{update['bytes'] / changed_bytes:.2f}")
        )
    publish(
        "The size of an update",
        "serving",
        "From step 70 of `jobs/criteo.yaml` to its end, at step 141. The changed bytes are those of the rows that "
        "differ between the two full exports, in the tables and in the dense weights.",
        table(["Tables", "Changed rows", "Full export", "Changed", "Update", "Update over changed"], found),
    )


def main() -> None:
    parts = {"latency": latency, "freshness": freshness, "update": update_size}
    for name in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), Path(sys.argv[1]).absolute())


if __name__ == "__main__":
    main()
