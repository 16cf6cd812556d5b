"""Ray actors that time steps and links, for `shardwise calibrate` and `shardwise check`."""

import itertools
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from orchestrator.embeddings.builds import check_builds
from orchestrator.errors import ShardwiseError

_ANSWER_WITHIN_S = 120


class Link(NamedTuple):
    """The time of one collective between two sides, and of each byte that one side sends."""

    collective_s: float
    byte_s: float


class _ProberActor:
    """A Ray actor around a `Prober`. It imports that only on the worker, so that the caller need not import torch."""

    def start(self, rendezvous: Any, device: str, threads: int) -> None:
        warnings.simplefilter("ignore")
        check_builds(device)
        import ray

        from orchestrator.sizing.probes import Prober

        node = ray.get_runtime_context().get_node_id()
        self._prober = Prober(rendezvous, device, node, ray.util.get_node_ip_address(), threads)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._prober, method)(*arguments)


def worker_capacity(device: str, cpus: int) -> dict[str, int]:
    """The number of workers that each node has room for, from the largest node to the smallest."""
    import ray

    resource, amount = ("GPU", 1) if device == "cuda" else ("CPU", cpus)
    room = {node["NodeID"]: int(node["Resources"].get(resource, 0) // amount) for node in ray.nodes() if node["Alive"]}
    return dict(sorted(room.items(), key=lambda entry: -entry[1]))


class ProberPool:
    """Its workers are numbered in the order of the nodes that they were asked for on."""

    def __init__(self, nodes: Sequence[str], device: str, cpus: int) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from orchestrator.cluster.ray_private import RayRendezvousStore

        self._rendezvous = RayRendezvousStore(uuid.uuid4().hex)
        self._generations = itertools.count()
        actor = ray.remote(num_cpus=cpus, num_gpus=int(device == "cuda"))(_ProberActor)
        self._workers = [
            actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote() for node in nodes
        ]
        self._started = [worker.start.remote(self._rendezvous, device, cpus) for worker in self._workers]

    def join(self, group: Sequence[int]) -> None:
        """Have some workers form a process group."""
        generation = next(self._generations)
        self._wait(self._started)
        self._wait([self._workers[one].call.remote("join", generation, at, len(group)) for at, one in enumerate(group)])

    def call(self, group: Sequence[int], method: str, *arguments: Any) -> Any:
        """Call a method of `Prober` on every worker of the group, and return the first worker's result."""
        return self._wait([self._workers[one].call.remote(method, *arguments) for one in group])[0]

    def link(self, group: Sequence[int]) -> Link:
        """Measure the link between the first half of the group and the second."""
        self.join(group)
        return Link(*self.call(group, "link"))

    def close(self) -> None:
        import ray

        for worker in self._workers:
            ray.kill(worker)
        self._rendezvous.wipe("")

    @staticmethod
    def _wait(results: list[Any]) -> list[Any]:
        import ray

        with explained_ray_errors():
            return ray.get(results, timeout=_ANSWER_WITHIN_S)


@contextmanager
def explained_ray_errors() -> Iterator[None]:
    import ray

    from orchestrator.cluster.tasks import missing_install_error

    try:
        yield
    except ray.exceptions.GetTimeoutError:
        raise ShardwiseError(f"A worker gave no answer in {_ANSWER_WITHIN_S} s. Is the cluster busy?") from None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, ShardwiseError):
            raise cause from None
        raise missing_install_error(error) or ShardwiseError(f"A worker failed: {cause or error}") from None
