"""The cluster backend on Ray, in which each worker is an actor.

A worker that the cluster has no room for stays a pending actor, which is how the autoscaler is asked for a node. The
actor starts the moment a node arrives, and Ray withdraws it when the driver ends, even by SIGKILL.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.metrics import Gauge

from orchestrator.cluster import ray_private
from orchestrator.cluster.backend import Message, WorkerDied
from orchestrator.cluster.reservation import Reservation, needs_of_worker, place_anywhere, shown, workers_in
from orchestrator.cluster.tasks import map_tasks, missing_install_error
from orchestrator.job.devices import check_device
from orchestrator.job.schema import Job
from orchestrator.worker.protocol import Interrupts, PingReply, RendezvousStore, TrainContext
from orchestrator.worker.server import WorkerServer

#: By default glibc has a heap for each thread, and each keeps the most memory that it has ever held. The threads that
#: stream take turns with large windows, so their memory would grow for a long time. glibc reads this at its start.
_ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}


@ray.remote(concurrency_groups={"pings": 1})
class WorkerActor(WorkerServer):
    """A WorkerServer as a Ray actor. Pings have their own thread, so they are answered during a call."""

    def __init__(
        self,
        worker: int,
        context: TrainContext,
        rendezvous: RendezvousStore,
        device: str,
        environment: Mapping[str, str],
    ) -> None:
        os.environ.update(environment)
        super().__init__(
            worker,
            context,
            rendezvous,
            device,
            ray.get_runtime_context().get_node_id(),
            ray.util.get_node_ip_address(),
        )

    @ray.method(concurrency_group="pings")
    def ping(self, interrupts: Interrupts) -> PingReply:
        return super().ping(interrupts)


def choose_device(wanted: str) -> str:
    """Resolve `auto` to `cuda` if the cluster has GPUs or can launch some, and to `cpu` otherwise.

    In a placement group, only the group's GPUs count.
    """
    if wanted != "auto":
        return wanted
    if reservation := Reservation.of_this_process():
        return "cuda" if reservation.total("GPU") else "cpu"
    return "cuda" if ray.cluster_resources().get("GPU") or ray_private.can_launch_gpus() else "cpu"


class RayBackend:
    """Implements `ClusterBackend`, which documents the methods."""

    def __init__(self, job: Job, environment: Mapping[str, str]) -> None:
        ray_private.mute_cluster_messages()
        limits = job.workers
        self._device = choose_device(limits.device)
        check_device(job, self._device)
        self._needs = needs_of_worker(limits, self._device)
        self.worker_needs = shown(self._needs)
        reservation = Reservation.of_this_process()
        self._reserved_places = reservation.places(self._needs) if reservation else []
        #: For each worker that has a reserved place, the number of that place.
        self._place_of: dict[int, int] = {}
        self._environment = environment
        self._runtime_env = {"env_vars": _ONE_HEAP} if job.data.is_streamed else None
        self._rendezvous = ray_private.RayRendezvousStore(uuid.uuid4().hex)
        self._actors: dict[int, Any] = {}
        self._gauges: dict[str, Gauge] = {}
        #: The object ref of each reply that is outstanding, with the worker that owes it.
        self._awaited: dict[Any, int] = {}

    def now(self) -> float:
        return time.monotonic()

    def map_tasks(
        self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], meanwhile: Callable[[], None]
    ) -> Iterator[Any]:
        return map_tasks(self._environment, function, tasks, meanwhile)

    def set_context(self, context: TrainContext) -> None:
        self._context = context

    def start_worker(self, worker: int) -> None:
        place = place_anywhere(self._needs)
        if free := set(range(len(self._reserved_places))) - set(self._place_of.values()):
            self._place_of[worker] = min(free)
            place = self._reserved_places[min(free)]
        actor = WorkerActor.options(**place.options, runtime_env=self._runtime_env)  # type: ignore[attr-defined]
        environment = {**self._environment, **place.environment}
        self._actors[worker] = actor.remote(worker, self._context, self._rendezvous, self._device, environment)

    def remove_worker(self, worker: int) -> None:
        ray.kill(self._actors.pop(worker))
        self._place_of.pop(worker, None)
        self._awaited = {reply: sender for reply, sender in self._awaited.items() if sender != worker}

    def call(self, worker: int, call: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._awaited[self._actors[worker].call.remote(call, method, arguments)] = worker

    def ping(self, worker: int, interrupts: Interrupts) -> None:
        self._awaited[self._actors[worker].ping.remote(interrupts)] = worker

    def receive(self, timeout_s: float) -> list[Message]:
        if not self._awaited:
            time.sleep(timeout_s)
            return []
        ray.wait(list(self._awaited), timeout=timeout_s)
        ready, _ = ray.wait(list(self._awaited), num_returns=len(self._awaited), timeout=0)
        return [self._message_from(reply, self._awaited.pop(reply)) for reply in ready]

    def set_gauges(self, run: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if name not in self._gauges:
                self._gauges[name] = Gauge(f"shardwise_{name}", name.replace("_", " "), ("run",))
            self._gauges[name].set(value, {"run": run})

    def capacity(self) -> int:
        if self._reserved_places:
            return len(self._reserved_places)
        draining = ray_private.draining_nodes()
        staying = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]
        return sum(workers_in(resources, self._needs) for resources in staying)

    def leaving_nodes(self) -> set[str]:
        return ray_private.draining_nodes() | {node["NodeID"] for node in ray.nodes() if not node["Alive"]}

    def clear_rendezvous(self, generation: int) -> None:
        self._rendezvous.wipe(f"{generation}/")

    def close(self) -> None:
        for worker in list(self._actors):
            self.remove_worker(worker)
        self._rendezvous.wipe("")

    @staticmethod
    def _message_from(reply: Any, worker: int) -> Message:
        try:
            return ray.get(reply)
        except RayError as error:
            text = str(error)
            if missing := missing_install_error(error):
                raise missing from None
            if "memory" in type(error).__name__.lower() or "running low on memory" in text:
                return WorkerDied(
                    worker,
                    f"was ended by Ray, since its node ran out of memory. Lower workers.memory.\n{text}",
                )
            return WorkerDied(worker, f"died\n{text}")
