"""`shardwise calibrate`: time synthetic jobs on one and on two workers, and fit the planner's rates to the times."""

import time
import uuid
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.cluster.connection import connected
from orchestrator.embeddings.builds import check_builds
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.job.schema import Workers
from planner.fitting import fit
from planner.hardware import Hardware, Rates
from planner.profiles import CPU, GPUS, USABLE_GPU_SHARE, gpu_named

#: The time for probes on one worker, and on two. A slow machine runs fewer probes, but never fewer than the least.
_BUDGETS_S = (15.0, 17.0)
_LEAST_PROBES = 10
_ANSWER_WITHIN_S = 120


class _Link(NamedTuple):
    """The time of one collective between two workers, and of each byte sent."""

    collective_s: float
    byte_s: float


class _ProberActor:
    """A Ray actor around a `Prober`. It imports that only on the worker, so that the caller need not import torch."""

    def start(self, rendezvous: Any, device: str, threads: int) -> None:
        warnings.simplefilter("ignore")
        check_builds(device)
        import ray

        from orchestrator.sizing.probes import Prober

        self._prober = Prober(rendezvous, device, ray.util.get_node_ip_address(), threads)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._prober, method)(*arguments)


def calibrate(address: str | None, cpus: int) -> Hardware:
    """Measure a hardware profile for workers with `cpus` CPUs each, on the cluster at `address` or on this machine."""
    with connected(address, Workers(min=1, max=2, cpus=cpus)) as environment:
        import ray

        try:
            return _measure(cpus, private_cluster=bool(environment))
        except ray.exceptions.GetTimeoutError:
            raise ShardwiseError(f"A worker gave no answer in {_ANSWER_WITHIN_S} s. Is the cluster busy?") from None
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, ShardwiseError):
                raise cause from None
            raise ShardwiseError(f"A worker failed: {error}") from None


def _measure(cpus: int, private_cluster: bool) -> Hardware:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from orchestrator.cluster.actors import choose_device
    from orchestrator.cluster.ray_private import RayRendezvousStore
    from orchestrator.host import host_cores

    device = choose_device("auto")
    rendezvous = RayRendezvousStore(uuid.uuid4().hex)
    resource = "GPU" if device == "cuda" else "CPU"
    per_worker = 1 if device == "cuda" else cpus
    capacity = {
        node["NodeID"]: int(node["Resources"].get(resource, 0) // per_worker) for node in ray.nodes() if node["Alive"]
    }
    nodes = sorted((node for node in capacity if capacity[node]), key=lambda node: -capacity[node])
    if not nodes:
        raise UserError(f"No node of the cluster has {per_worker} {resource} for a worker. Start one, and try again.")
    # Two workers go on the largest node and one on another node, as far as the cluster has room for them.
    worker_nodes = [nodes[0]] * min(capacity[nodes[0]], 2) + nodes[1:2]
    actor = ray.remote(num_cpus=cpus, num_gpus=int(device == "cuda"))(_ProberActor)
    workers = [
        actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote() for node in worker_nodes
    ]
    ray.get([worker.start.remote(rendezvous, device, cpus) for worker in workers], timeout=_ANSWER_WITHIN_S)

    def call(group: list[Any], method: str, *arguments: Any) -> Any:
        """Call a method of `Prober` on every worker of the group, and return the first worker's result."""
        return ray.get([worker.call.remote(method, *arguments) for worker in group], timeout=_ANSWER_WITHIN_S)[0]

    def join(group: list[Any], generation: int) -> None:
        joins = [worker.call.remote("join", generation, rank, len(group)) for rank, worker in enumerate(group)]
        ray.get(joins, timeout=_ANSWER_WITHIN_S)

    observations = []
    for size, budget_s in enumerate(_BUDGETS_S[: len(workers)], 1):
        join(workers[:size], generation=size)
        deadline = time.monotonic() + budget_s
        count = 0
        while count < _LEAST_PROBES or time.monotonic() < deadline:
            observations.append(call(workers[:size], "probe", 1000 * size + count))
            count += 1
    rates = fit(observations)
    gpu_name, gpu_bytes = call(workers[:1], "gpu") or ("", 0)

    # A link that this cluster gives no way to measure is taken from a built-in profile.
    built_in = (gpu_named(gpu_name) or GPUS["a10g"]) if device == "cuda" else CPU
    node_link = _node_link(rates if len(workers) > 1 else built_in.rates)
    network_link = _Link(built_in.rates.network_collective_s, built_in.rates.network_byte_s)
    source = f"measured by `shardwise calibrate` on {time.strftime('%Y-%m-%d')}, with {cpus} CPU for each worker"
    if len(nodes) > 1:
        on_two_nodes = [workers[0], workers[-1]]
        join(on_two_nodes, generation=3)
        network_link = _Link(*call(on_two_nodes, "link"))
    elif len(workers) > 1:
        source += "; the speed of the network between nodes is assumed"
    else:
        source += "; the speed of all links between workers is assumed"
    rendezvous.wipe("")
    return Hardware(
        name=gpu_name if device == "cuda" else "cpu",
        source=source,
        # The fitted link includes the workers' own work for a collective, so the network cannot be faster than that.
        rates=replace(
            rates,
            node_collective_s=node_link.collective_s,
            node_byte_s=node_link.byte_s,
            network_collective_s=max(node_link.collective_s, network_link.collective_s),
            network_byte_s=max(node_link.byte_s, network_link.byte_s),
        ),
        device=device,
        memory_bytes=int(USABLE_GPU_SHARE * gpu_bytes) if device == "cuda" else None,
        workers_per_node=max(1, host_cores() // cpus) if private_cluster and device != "cuda" else capacity[nodes[0]],
    )


def _node_link(rates: Rates) -> _Link:
    return _Link(rates.node_collective_s, rates.node_byte_s)
