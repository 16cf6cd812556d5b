"""A `DistributedModelParallel` loop with its batches in memory, in processes that run when they are told to."""

import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from orchestrator.data.order import SampleOrder
from orchestrator.job.schema import Job
from orchestrator.job.workload import table_specs
from planner.microbatches import BatchSplit


class _Rank:
    def __init__(self, rank: int, world: int) -> None:
        self._rank, self._world = rank, world

    def build(self, job: Job, samples: int, is_tuned: bool) -> int:
        """Start from Shardwise's first weights and batches."""
        import torch

        from benchmarks.peers.stock import Samples, Trainer
        from benchmarks.peers.tuned import TunedTrainer
        from orchestrator.checkpoint.initial_rows import initial_values

        self._trainer: Any = TunedTrainer(job) if is_tuned else Trainer(job, fill=False)
        state = self._trainer.model.state_dict()
        for table in table_specs(job):
            for shard in state[f"tables.embedding_bags.{table.name}.weight"].local_shards():
                shard.tensor.detach().copy_(torch.from_numpy(initial_values(table, np.arange(table.rows), 0)["weight"]))
        data = Samples(job)
        order = SampleOrder(range(samples), job.train.global_batch, job.train.seed)
        shares = (order.share(step, self._rank, BatchSplit(self._world)) for step in range(order.steps_per_epoch))
        batches = [data.of(order.rows_at(0, np.array(share))) for share in shares]
        self._losses = self._trainer.losses(itertools.cycle(batches))
        return len(batches)

    def run(self, steps: int) -> tuple[float, float]:
        """Returns the seconds that all the steps took, and the last one's loss."""
        began_at = time.perf_counter()
        *_, loss = itertools.islice(self._losses, steps)
        return time.perf_counter() - began_at, loss

    def set_compiled(self, is_compiled: bool) -> bool:
        self._trainer.set_compiled(is_compiled)
        return is_compiled


def _serve(pipe: Connection, rank: int, world: int, folder: str) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=world)
    worker = _Rank(rank, world)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(worker, method)(*arguments))


@contextmanager
def peer_ranks(world: int) -> Iterator[Any]:
    """Yields a function that calls a method on all ranks, and gives the mean of what they return."""
    folder = tempfile.TemporaryDirectory()
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(world)]
    ranks = [context.Process(target=_serve, args=(pipes[rank][1], rank, world, folder.name)) for rank in range(world)]

    def call(method: str, *arguments: Any) -> Any:
        for ours, _ in pipes:
            ours.send((method, arguments))
        return np.mean([ours.recv() for ours, _ in pipes], axis=0)

    for rank, (_, theirs) in zip(ranks, pipes, strict=True):
        rank.start()
        theirs.close()
    try:
        yield call
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
        folder.cleanup()
