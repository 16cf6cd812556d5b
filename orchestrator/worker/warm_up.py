"""What a new worker does on its own, while the others train."""

import os
import socket

import numpy as np
import torch

from orchestrator.embeddings.collection import ShardedTables
from orchestrator.embeddings.features import IdBatch
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.host import host_cores, host_memory_bytes, local_disk
from orchestrator.job.schema import Job
from orchestrator.job.workload import table_specs
from orchestrator.models.build import size_of, warnings_about
from orchestrator.step_monitor import StepMonitor
from orchestrator.store.scratch import scratch_folder
from orchestrator.worker.process_groups import ProcessGroups
from orchestrator.worker.protocol import WorkerInfo
from planner.plan import Placement, Plan


def use_deterministic_gpu_kernels() -> None:
    """Call this before the first use of the GPU, which is when cuBLAS reads its setting."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=True)


def run_tiny_step(job: Job, groups: ProcessGroups, device: torch.device) -> None:
    """Look up and update a tiny table, so that TorchRec's lazy imports do not lengthen a resize's pause."""
    tables = {"pooled": {"rows": 1}, "rows": {"rows": 1}}
    tiny = Job.model_validate({"tables": tables, "optimizer": job.optimizer, "precision": job.precision})
    plan = Plan(1, {"pooled": Placement(1, 0), "rows": Placement(1, 0, exchange="rows")})
    groups.join(None, 0, 1)
    sharded = ShardedTables(tiny, plan, Arena(table_specs(tiny)), device)
    ids = IdBatch(np.ones((2, 1), np.int32), np.zeros(2, np.int64), np.empty(0, np.float32), global_samples=1)
    monitor = StepMonitor()
    sharded.update(sharded.look_up(sharded.start_input_dist(ids), 0, monitor), monitor)
    groups.leave()


def describe_worker(job: Job, model: torch.nn.Module, device: torch.device) -> WorkerInfo:
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    warnings = warnings_about(job, model, gpu is not None)
    disk_bytes = None
    if not gpu and any(table.storage != "memory" for table in job.tables.values()):
        folder = scratch_folder(job.workers.disk_dir)
        disk_bytes, is_memory = local_disk(folder)
        if is_memory:
            warnings.append(f"{folder} is memory, so tables there save none. Set workers.disk_dir to a disk.")
    return WorkerInfo(
        host=socket.gethostname(),
        cores=host_cores(),
        memory_bytes=gpu.total_memory if gpu else host_memory_bytes(),
        gpu=gpu.name if gpu else None,
        dense=size_of(model),
        warnings=tuple(warnings),
        disk_bytes=disk_bytes,
    )
