"""`shardwise calibrate`: time made-up jobs on one and two workers, and fit the planner's rates to them."""

import time
import uuid
import warnings
from dataclasses import replace
from typing import Any

from orchestrator.cluster.connection import connected
from orchestrator.embeddings.builds import check_builds
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.job.schema import Workers
from planner.fitting import fit
from planner.hardware import Hardware, Rates
from planner.profiles import CPU, GPUS, USABLE_GPU_SHARE, gpu_named

#: For the probes on one worker and on two. A slow machine runs fewer of them, but never under `_LEAST_PROBES`.
_BUDGETS_S, _LEAST_PROBES = (15.0, 17.0), 10
_ANSWER_WITHIN_S = 120


class _Remote:
    def start(self, rendezvous: Any, device: str, threads: int) -> None:
        warnings.simplefilter("ignore")
        check_builds(device)
        import ray

        from orchestrator.sizing.probes import Prober

        self._prober = Prober(rendezvous, device, ray.util.get_node_ip_address(), threads)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._prober, method)(*arguments)


def calibrate(address: str | None, cpus: int) -> Hardware:
    with connected(address, Workers(min=1, max=2, cpus=cpus)) as environment:
        import ray

        try:
            return _measure(cpus, private=bool(environment))
        except ray.exceptions.GetTimeoutError:
            raise ShardwiseError(f"A worker gave no answer in {_ANSWER_WITHIN_S} s. Is the cluster busy?") from None
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise cause if isinstance(cause, ShardwiseError) else ShardwiseError(f"A worker failed: {error}") from None


def _measure(cpus: int, private: bool) -> Hardware:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from orchestrator.cluster.actors import choose_device
    from orchestrator.cluster.ray_private import RayRendezvousStore
    from orchestrator.host import host_cores

    device, rendezvous = choose_device("auto"), RayRendezvousStore(uuid.uuid4().hex)
    resource, each = ("GPU", 1) if device == "cuda" else ("CPU", cpus)
    room = {n["NodeID"]: int(n["Resources"].get(resource, 0) // each) for n in ray.nodes() if n["Alive"]}
    nodes = sorted((node for node in room if room[node]), key=lambda node: -room[node])
    if not nodes:
        raise UserError(f"No node of the cluster has {each} {resource} for a worker. Start one, and try again.")
    # Two workers on the roomiest node, and one on another, as far as the cluster has them.
    homes = [nodes[0]] * min(room[nodes[0]], 2) + nodes[1:2]
    actor = ray.remote(num_cpus=cpus, num_gpus=int(device == "cuda"))(_Remote)
    workers = [
        actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(home, False)).remote() for home in homes
    ]
    ray.get([worker.start.remote(rendezvous, device, cpus) for worker in workers], timeout=_ANSWER_WITHIN_S)

    def on(some: list[Any], method: str, *arguments: Any) -> Any:
        return ray.get([worker.call.remote(method, *arguments) for worker in some], timeout=_ANSWER_WITHIN_S)[0]

    def join(some: list[Any], generation: int) -> None:
        joins = [worker.call.remote("join", generation, rank, len(some)) for rank, worker in enumerate(some)]
        ray.get(joins, timeout=_ANSWER_WITHIN_S)

    observations = []
    for size, budget_s in enumerate(_BUDGETS_S[: len(workers)], 1):
        join(workers[:size], size)
        deadline, count = time.monotonic() + budget_s, 0
        while count < _LEAST_PROBES or time.monotonic() < deadline:
            observations.append(on(workers[:size], "probe", 1000 * size + count))
            count += 1
    rates, gpu = fit(observations), on(workers[:1], "gpu")

    assumed = (CPU if gpu is None else gpu_named(gpu[0]) or GPUS["a10g"]).rates
    node_link = (rates.node_collective_s, rates.node_byte_s) if workers[1:] else _links(assumed)[0]
    network_link, note = _links(assumed)[1], "; the network between nodes is assumed"
    if nodes[1:]:
        join([workers[0], workers[-1]], 3)
        network_link, note = on([workers[0], workers[-1]], "link"), ""
    rendezvous.wipe("")
    return Hardware(
        name=gpu[0] if gpu else "cpu",
        source=f"measured by `shardwise calibrate` on {time.strftime('%Y-%m-%d')}, with {cpus} CPU a worker"
        + (note if workers[1:] else "; all links are assumed"),
        # The fitted link holds the workers' own cost of a collective, which no network can undercut.
        rates=replace(
            rates,
            node_collective_s=node_link[0],
            node_byte_s=node_link[1],
            network_collective_s=max(node_link[0], network_link[0]),
            network_byte_s=max(node_link[1], network_link[1]),
        ),
        device=device,
        memory_bytes=int(USABLE_GPU_SHARE * gpu[1]) if gpu else None,
        workers_per_node=max(1, host_cores() // cpus) if private and not gpu else room[nodes[0]],
    )


def _links(rates: Rates) -> tuple[tuple[float, float], tuple[float, float]]:
    return (rates.node_collective_s, rates.node_byte_s), (rates.network_collective_s, rates.network_byte_s)
