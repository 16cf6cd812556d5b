"""The worker. Its public methods are the calls that the driver makes, one at a time."""

import gc
from contextlib import suppress

import numpy as np
import torch

from orchestrator.errors import DivergedError
from orchestrator.store import check_visible, open_store
from orchestrator.worker.holding import Holding
from orchestrator.worker.host import MemoryGauge, prepare_process
from orchestrator.worker.links import Links
from orchestrator.worker.protocol import (
    Assignment,
    Board,
    Handover,
    Profile,
    Remains,
    SaveOrder,
    Seat,
    Source,
    Stint,
)
from orchestrator.worker.saving import Saving
from orchestrator.worker.score import Deviation, Score
from orchestrator.worker.shift import Shift
from orchestrator.worker.vitals import Vitals
from orchestrator.worker.warm_up import profile_of, rehearse


class Worker:
    #: Exists only while the worker has a seat.
    _shift: Shift

    def __init__(self, work: Assignment, vitals: Vitals, board: Board, device: str, address: str) -> None:
        self._work, self._job, self._vitals = work, work.job, vitals
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        prepare_process()
        torch.set_num_threads(self._job.workers.threads)
        if device == "cuda":
            torch.cuda.set_device(self._device)
        self._store = open_store(work.run_dir)
        self._links = Links(board, vitals, self._device, address)
        self._holding = Holding(work, vitals, self._device)
        self._saving = Saving(self._store, vitals, work.chunk_bytes)
        self._gauge = MemoryGauge()

    def warm_up(self) -> Profile:
        check_visible(self._store, self._work.witness_key)
        for key, _ in self._work.train.dataset.segments:  # from object storage, to this machine
            self._vitals.enter("storage")
            with suppress(FileNotFoundError):  # the first read of it has it rebuilt
                self._store.local_path(key)
        rehearse(self._job, self._links, self._device)
        gc.collect()
        gc.freeze()  # makes the collection after each generation quick
        self._gauge.start()
        return profile_of(self._job, self._holding.dense.head, self._device)

    def restore(self, seat: Seat, source: Source | None, step: int, may_rewind: bool) -> None:
        """Take a seat with the state of a checkpoint, or with the initial state."""
        self.leave()
        self._saving.cancel_save()
        self._holding.load(seat, source, step, may_rewind)
        self._take(seat, step)

    def rewind(self, step: int, own: bool, ward: bool) -> None:
        self._holding.rewind(step, own, ward)

    def reshard(self, handover: Handover, seat: Seat | None) -> None:
        """Trade rows with the other old and new workers, then take the new seat, if there is one."""
        self.leave()
        rank = handover.workers.index(handover.worker)
        group = self._links.join_side_group("rows", handover.generation, rank, len(handover.workers))
        self._holding.trade(group, handover, seat)
        if seat:
            self._take(seat, handover.step)

    def train(self, until: int) -> Stint:
        """Train up to step `until`, or until the workers agree to halt."""
        self._links.side_groups.pop("rows", None)
        self._shift.train(until)
        on_gpu = self._device.type == "cuda"
        return self._shift.stint(torch.cuda.max_memory_reserved() if on_gpu else self._gauge.peak_bytes())

    def save(self, order: SaveOrder) -> None:
        """Set this step's state aside. A pulse says when it has been written. Rank 0 has the dense part."""
        seat, dense = self._shift.seat, self._holding.dense
        self._shift.watch.enter("checkpoint")
        if seat.rank == 0 and not dense.is_finite():
            raise DivergedError.at("The dense model's weights", self._vitals.step)
        state = dense.copy_state() if seat.rank == 0 else None
        self._saving.save(order, self._shift.tables, state, seat.rank, point=not seat.guardians)

    def evaluate(self) -> list[Score | Deviation]:
        assert self._work.eval is not None
        self._shift.watch.enter("other")
        return self._shift.evaluate(self._work.eval)

    def read_rows(self, table: str, index: np.ndarray) -> dict[str, np.ndarray]:
        """`index` lists ascending rows that this worker holds."""
        (tables := self._shift.tables).flush()
        return tables.copy(tables.held[table], index)

    def write_rows(self, table: str, index: np.ndarray, parts: dict[str, np.ndarray]) -> None:
        self._shift.tables.overwrite(table, index, parts)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """A collective: the whole model under an export's names, with the tables as DTensors."""
        return {**self._shift.tables.state_dict(), **self._holding.dense.head.state_dict()}

    def leave(self) -> Remains | None:
        """Give up the seat, and with it the group. Safe after any failure."""
        self._links.leave()
        self._saving.cancel_base()
        if hasattr(self, "_shift"):
            self._shift.end()
            del self._shift
        gc.collect()  # TorchRec's modules form cycles, which hold the old group's sockets and threads
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return self._holding.remains()

    def _take(self, seat: Seat, step: int) -> None:
        self._vitals.step = step
        self._shift = Shift(self._work, seat, self._holding, self._store, self._vitals)
        self._shift.begin(self._links)
