"""Run the planner for the workers that are really there."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from orchestrator.job.hardware import hardware_of
from orchestrator.job.schema import Job
from orchestrator.models.catalog import built_in_size
from orchestrator.worker.protocol import WorkerInfo
from planner import search
from planner.advice import explain_no_fit
from planner.cost import Estimate
from planner.profiles import CPU, GPUS, USABLE_GPU_SHARE, USABLE_HOST_SHARE, gpu_named
from planner.specs import Cluster, Workload


class Planning:
    def __init__(self, job: Job, workload: Workload) -> None:
        self.workload = workload
        self._job = job
        self._hardware = hardware_of(job)
        self._dense_is_known = built_in_size(job) is not None
        self._fits: dict[Cluster, bool] = {}
        self._free_disk_bytes: dict[str, int] = {}

    def fits(self, workers: Sequence[WorkerInfo]) -> bool:
        cluster = self._cluster_of(workers)
        if cluster not in self._fits:
            self._fits[cluster] = search.fits(self.workload, cluster)
        return self._fits[cluster]

    def plan(self, workers: Sequence[WorkerInfo], current: search.CurrentPlan | None) -> Estimate:
        cluster = self._cluster_of(workers)
        estimate = search.find_plan(self.workload, cluster, current)
        assert estimate is not None, "only workers that fit are chosen"
        return estimate

    def why_no_fit(self, workers: Sequence[WorkerInfo]) -> str:
        cluster = self._cluster_of(workers)
        return explain_no_fit(self.workload, cluster)

    def _cluster_of(self, workers: Sequence[WorkerInfo]) -> Cluster:
        if not self._dense_is_known:  # only a worker can build a user's own model
            self.workload = replace(self.workload, dense=workers[0].dense)
            self._dense_is_known = True
        workers_on = Counter(worker.host for worker in workers)
        node_numbers = {host: number for number, host in enumerate(workers_on)}
        gpu = workers[0].gpu
        threads = self._job.workers.threads
        return Cluster(
            hardware=self._hardware or (CPU if gpu is None else gpu_named(gpu) or GPUS["a10g"]),
            memory_bytes=tuple(self._memory_bytes(worker, workers_on[worker.host]) for worker in workers),
            nodes=tuple(node_numbers[worker.host] for worker in workers),
            oversubscription=max(1.0, *(workers_on[worker.host] * threads / worker.cores for worker in workers)),
            disk_bytes=self._disk_bytes(workers, workers_on),
        )

    def _memory_bytes(self, worker: WorkerInfo, workers_on_host: int) -> int:
        share = USABLE_GPU_SHARE if worker.gpu else USABLE_HOST_SHARE / workers_on_host
        found_bytes = int(worker.memory_bytes * share)
        stated_bytes = self._job.workers.memory or found_bytes
        return min(stated_bytes, found_bytes) if worker.gpu else stated_bytes

    def _disk_bytes(self, workers: Sequence[WorkerInfo], workers_on: Mapping[str, int]) -> int | None:
        """The most that any worker found free on a machine counts: a later one finds less, by this run's own rows."""
        for worker in workers:
            if worker.disk_bytes is not None:
                self._free_disk_bytes[worker.host] = max(worker.disk_bytes, self._free_disk_bytes.get(worker.host, 0))
        limits = [free // workers_on[host] for host, free in self._free_disk_bytes.items() if host in workers_on]
        if self._job.workers.disk:
            limits.append(self._job.workers.disk)
        return min(limits, default=None)
