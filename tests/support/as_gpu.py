"""Have a CPU worker hold, track and read its rows as a GPU worker does, and run one step ahead of its outcomes."""

from unittest import mock

from orchestrator.embeddings import collection, gather
from orchestrator.embeddings.backends import ordered_sum
from orchestrator.embeddings.backends.cuda import CudaBackend
from orchestrator.embeddings.exchanges import rows
from orchestrator.embeddings.tracking import dirty_bits, undo_log
from orchestrator.worker import step, train_loop


def gpu_patches():
    return [
        mock.patch.object(collection, "backend_for", CudaBackend),
        mock.patch.object(dirty_bits, "sweep", dirty_bits.sweep_on_device),
        mock.patch.object(undo_log, "gather_each", gather.gather_each_on_device),
        mock.patch.object(rows, "sum_in_order", ordered_sum.sum_in_order_on_device),
        mock.patch.object(step, "steps_ahead", lambda _: 1),
        mock.patch.object(train_loop, "steps_ahead", lambda _: 1),
    ]


def imitate_gpu():
    """The change lasts for the rest of the process."""
    for patch in gpu_patches():
        patch.start()
