"""The driver's decisions about peer memory: who keeps whose replica, and what can be recovered from replicas."""

from collections import Counter
from collections.abc import Mapping, Sequence

from orchestrator.driver.policy import WorkerIds
from orchestrator.worker.protocol import RecoverableSteps


def replica_ranks(nodes: Sequence[str]) -> tuple[int, ...]:
    """For each rank, the rank that keeps its replica. That is on another node, unless one node has most workers."""
    ring = sorted(range(len(nodes)), key=nodes.__getitem__)
    distance = min(max(Counter(nodes).values()), len(nodes) // 2)
    places = {rank: place for place, rank in enumerate(ring)}
    return tuple(ring[(places[rank] + distance) % len(ring)] for rank in range(len(ring)))


def newest_step_in_memory(
    workers: WorkerIds, replica_of: Sequence[int], survivors: Mapping[int, RecoverableSteps], least_step: float
) -> tuple[int, WorkerIds] | None:
    """The newest step of which some survivor has every old rank's rows, and which survivor that is for each rank."""
    steps = {step for has in survivors.values() for step in has.replica_steps if step >= least_step}
    for step in sorted(steps, reverse=True):
        with_own_rows = {w for w, has in survivors.items() if step in has.own_steps and has.replica_steps}
        with_replica = {w for w, has in survivors.items() if step in has.replica_steps}
        holders = []
        for worker, replica_rank in zip(workers, replica_of, strict=True):
            if worker in with_own_rows:
                holders.append(worker)
            elif workers[replica_rank] in with_replica:
                holders.append(workers[replica_rank])
        if len(holders) == len(workers):
            return step, tuple(holders)
    return None
