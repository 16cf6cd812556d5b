"""A group of real worker processes without Ray. Forked from one that has torch loaded, they start in a blink."""

import multiprocessing
import multiprocessing.connection
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.driver.messages import Died
from orchestrator.store import FolderStore, read_optional
from orchestrator.tasks import here
from orchestrator.worker.station import Station

#: `make test-gpu` sets it. CUDA does not survive a fork, so those workers start from nothing.
DEVICE = os.environ.get("SHARDWISE_TEST_DEVICE", "cpu")
CONTEXT = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


class FolderBoard:
    def __init__(self, folder):
        self.store = FolderStore(Path(folder).resolve())

    def post(self, key, value):
        self.store.put(key.replace("//", "/~"), [value], durable=False)

    def read(self, prefix):
        keys = [key for key in self.store.list(prefix) if not key.endswith(".partial")]
        return {key.replace("/~", "//"): read_optional(self.store, key) for key in keys}


def _serve(pipe, worker, work, board, environment):
    os.environ.update(environment)
    station, sending = Station(worker, work, board, DEVICE, f"node-{worker}", "127.0.0.1"), threading.Lock()

    def answer(method, arguments):
        reply = getattr(station, method)(*arguments)
        with sending:
            pipe.send(reply)

    def die_on_error(future):
        if future.exception():
            os._exit(1)

    threads = {"call": ThreadPoolExecutor(1), "ping": ThreadPoolExecutor(1)}
    with suppress(EOFError, OSError):
        while True:
            method, arguments = pipe.recv()
            threads[method].submit(answer, method, arguments).add_done_callback(die_on_error)
    os._exit(0)


class ForkedGroup:
    worker_needs = "1 CPU"

    def __init__(self, folder, gpus):
        self.board, self.workers, self.gpus = FolderBoard(folder), {}, dict.fromkeys(gpus)
        self.environment = {}

    share_out = staticmethod(here)

    def brief(self, work):
        self.work = work

    def now(self):
        return time.monotonic()

    def hire(self, worker):
        ours, theirs = CONTEXT.Pipe()
        if (gpu := next((gpu for gpu, user in self.gpus.items() if user not in self.workers), None)) is not None:
            self.gpus[gpu], self.environment["CUDA_VISIBLE_DEVICES"] = worker, gpu  # as Ray does
        process = CONTEXT.Process(
            target=_serve, args=(theirs, worker, self.work, self.board, self.environment), daemon=True
        )
        process.start()
        theirs.close()
        self.workers[worker] = process, ours

    def dismiss(self, worker):
        process, pipe = self.workers.pop(worker)
        process.kill()
        pipe.close()

    def call(self, worker, call, method, arguments):
        with suppress(OSError):
            self.workers[worker][1].send(("call", (call, method, arguments)))

    def ping(self, worker, orders):
        with suppress(OSError):
            self.workers[worker][1].send(("ping", (orders,)))

    def receive(self, timeout_s):
        senders = {pipe: worker for worker, (_, pipe) in self.workers.items()}
        messages = []
        for pipe in multiprocessing.connection.wait(senders, timeout_s):
            try:
                messages.append(pipe.recv())
            except (EOFError, OSError):
                messages.append(Died(senders[pipe], "died"))
        return messages

    def set_gauges(self, run, values):
        pass

    def capacity(self):
        return len(self.workers)

    def leaving_nodes(self):
        return set()

    def forget(self, generation):
        pass


def _gpus():
    import torch

    numbers = map(str, range(torch.cuda.device_count()))
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(numbers)).split(",")[: torch.cuda.device_count()]


@contextmanager
def forked_group(job):
    gpus = _gpus() if DEVICE == "cuda" else []
    if DEVICE == "cuda" and len(gpus) < job.workers.max:
        import pytest

        (pytest.skip if gpus else pytest.fail)(f"it needs {job.workers.max} GPUs, and this machine has {len(gpus)}")
    folder = tempfile.mkdtemp()
    group = ForkedGroup(folder, gpus)
    try:
        yield group
    finally:
        for worker in list(group.workers):
            group.dismiss(worker)
        shutil.rmtree(folder, ignore_errors=True)
