"""A user's model for tests: smooth, so that rounding does not grow, and able to act out a script of faults."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
from torch import nn

from orchestrator.checkpoint.manifest import saved_steps
from orchestrator.control.holder import read_control
from tests.support import storage


class Smooth(nn.Module):
    """`rare` is used only by samples whose first dense value is large, and `never` by none."""

    def __init__(self, dense_features, embedding_dims, tasks, sequences, dropout=0.0):
        super().__init__()
        self.hidden = nn.Linear(
            dense_features + sum(dim * sequences.get(c, 1) for c, dim in embedding_dims.items()), 16
        )
        self.out, self.rare, self.never = nn.Linear(16, tasks), nn.Linear(16, tasks), nn.Linear(2, 2)
        self.dropout = nn.Dropout(dropout)

    def forward(self, dense, embeddings, lengths):
        assert len(dense) > 0, "padding reached the model"
        features = torch.cat([dense, *(embedding.flatten(1) for embedding in embeddings.values())], dim=1)
        hidden = self.dropout(torch.tanh(self.hidden(features) + 0.1 * lengths["history"][:, None]))
        logits = self.out(hidden)
        if (unusual := dense[:, :1] > 1.2).any():
            logits = logits + unusual * self.rare(hidden)
        return logits.squeeze(1)


class OwnParts(Smooth):
    """With a small sparse embedding and a loss of its own."""

    def __init__(self, dense_features, embedding_dims, tasks, sequences):
        super().__init__(dense_features, embedding_dims, tasks, sequences)
        self.bias = nn.Embedding(9, 1, sparse=True)

    def forward(self, dense, embeddings, lengths):
        return super().forward(dense, embeddings, lengths) + self.bias(lengths["tags"]).squeeze(1)

    def sample_loss(self, logits, labels):
        return (logits.sigmoid() - labels).square()


class Normalized(Smooth):
    """With batch norm, with and without running statistics."""

    def __init__(self, dense_features, embedding_dims, tasks, sequences):
        super().__init__(dense_features, embedding_dims, tasks, sequences)
        self.hidden = nn.Sequential(self.hidden, nn.BatchNorm1d(16), nn.BatchNorm1d(16, track_running_stats=False))


class Rough(Smooth):
    """With batch norm, ReLU and dropout, under which any difference in rounding soon grows."""

    def __init__(self, dense_features, embedding_dims, tasks, sequences):
        super().__init__(dense_features, embedding_dims, tasks, sequences)
        _roughen(self)


def _roughen(model):
    model.hidden = nn.Sequential(model.hidden, nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 16))


class Counting(Smooth):
    """Its output depends on a buffer that each call changes, also in an evaluation."""

    def __init__(self, dense_features, embedding_dims, tasks, sequences):
        super().__init__(dense_features, embedding_dims, tasks, sequences)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, dense, embeddings, lengths):
        self.calls += 1
        return super().forward(dense, embeddings, lengths) + 0.001 * self.calls


class InBatch(Smooth):
    """Its loss compares each sample with the others."""

    def sample_loss(self, logits, labels):
        return -labels * logits.log_softmax(0)


class Jagged(Smooth):
    """It asks for jagged sequences and pads them itself, so it computes what `Smooth` does."""

    def __init__(self, dense_features, embedding_dims, tasks, sequences):
        super().__init__(dense_features, embedding_dims, tasks, sequences)
        self.sequences = sequences

    def forward(self, dense, embeddings, lengths, offsets):
        for name, length in self.sequences.items():
            bags = embeddings[name].tensor_split(offsets[name][1:-1].tolist())
            embeddings[name] = torch.stack([nn.functional.pad(bag, (0, 0, 0, length - len(bag))) for bag in bags])
        return super().forward(dense, embeddings, lengths)


class Transformer(nn.Module):
    """Two layers of attention over a sequence, whose cost is far above that of its parameters."""

    def __init__(self, dense_features, embedding_dims, branches=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(embedding_dims["history"], 2, 64, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.branches = branches

    def forward(self, dense, embeddings):
        encoded = self.encoder(embeddings["history"])
        assert not self.branches or encoded.isfinite().all()
        return encoded.mean(dim=(1, 2))


class Scripted(Smooth):
    """Reads `script.json` in `folder`: cues with `in` (a worker's method), `step`, `do`, and perhaps `rank`.

    Each cue fires once, and leaves a file `fired-N` to prove it. With `watch`, every training sample's
    last dense value is logged with its step.
    """

    def __init__(self, dense_features, embedding_dims, folder, tasks, sequences, watch=False, rough=False):
        super().__init__(dense_features, embedding_dims, tasks=tasks, sequences=sequences)
        if rough:
            _roughen(self)
        self.folder, self.watch = Path(folder), watch
        self.register_state_dict_pre_hook(lambda *_: self.act())
        self.register_load_state_dict_pre_hook(lambda *_: self.act())
        self.cues = json.loads((self.folder / "script.json").read_text())

    def forward(self, dense, embeddings, lengths):
        self.act()
        if self.watch and _context()[0] == "train":
            assignment, step = _context()[1]._loop.assignment, _context()[1]._state.step
            with open(self.folder / "seen.jsonl", "a") as log:
                log.write(json.dumps([assignment.generation, step, dense[:, -1].tolist()]) + "\n")
        return super().forward(dense, embeddings, lengths)

    def act(self):
        method, worker, rank, step = _context()
        for number, cue in enumerate(self.cues):
            if (cue.get("in", "train"), cue["step"], cue.get("rank", 0)) == (method, step, rank):
                # Saves are in the background, and the tests want to know which one a fault goes back to.
                if (
                    method == "train"
                    and (every := worker._context.job.checkpoint.every_steps)
                    and not cue.get("at_once")
                ):
                    _hold(worker, lambda: max(saved_steps(worker._store), default=0) >= step // every * every)
                try:
                    with open(self.folder / f"fired-{number}", "x") as proof:
                        proof.write(str(os.getpid()))
                except FileExistsError:
                    continue
                _do(worker, self.folder, *cue["do"].split())


def _context():
    """The call that the worker is in, found on the stack: a real model has no way to know, and no need."""
    frame = sys._getframe()
    while frame and not (frame.f_code.co_qualname.startswith("Worker.") and frame.f_code.co_name[0] != "_"):
        frame = frame.f_back
    if frame is None:
        return None, None, None, None
    found = frame.f_locals
    worker, plan = found["self"], found.get("plan")
    if frame.f_code.co_name == "roll_back":
        return "roll_back", worker, 0, found["step"]
    if plan:
        return "reshard", worker, plan.workers.index(plan.worker), plan.step
    return (
        frame.f_code.co_name,
        worker,
        (found.get("assignment") or worker._loop.assignment).rank,
        found["step"] if frame.f_code.co_name == "restore" else worker._state.step,
    )


def _hold(worker, until):
    while not until():
        worker._status.enter("compute")
        time.sleep(0.01)


def _do(worker, folder, action, amount=None):
    from orchestrator.control import commands

    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "kill-after":  # another cue has fired
        _hold(worker, (folder / f"fired-{amount}").exists)
        _do(worker, folder, "kill")
    elif action == "kill-node":
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif action == "deadlock":
        time.sleep(10_000)
    elif action == "compute":
        end = time.monotonic() + float(amount)
        while time.monotonic() < end:
            torch.ones(300, 300) @ torch.ones(300, 300)
    elif action == "outlast":  # a peer's failure, and only then go on with the step
        while not worker._status.aborted:
            time.sleep(0.01)
    elif action == "unwind":  # slowly after a peer's failure, as a GPU does that has many rows to copy
        _do(worker, folder, "outlast")
        for _ in range(int(amount) * 10):
            worker._status.enter_cleanup("storage")
            time.sleep(0.1)
    elif action == "raise":
        raise ZeroDivisionError("a bug in the model")
    elif action == "device-fault":
        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
    elif action == "nccl-fault":
        raise torch.distributed.DistBackendError("NCCL error: unhandled system error")
    elif action == "device-assert":
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")
    elif action == "out-of-memory":
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    elif action == "starve":  # of address space, and then wait as for a thread that could not start
        resource.setrlimit(resource.RLIMIT_AS, (2**28, 2**28))
        time.sleep(10_000)
    elif action == "warn":
        warnings.warn("a word from the model", stacklevel=1)
    elif action == "delete-cache":
        for file in filter(Path.is_file, (folder / "run" / "cache").rglob("*")):
            os.truncate(file, 0)  # as on a network file system, where an open file does not outlive its name
        shutil.rmtree(folder / "run" / "cache")
    elif action == "lag":  # as on a GPU
        worker._loop._lag = 1
    elif action == "print":
        print("hello from the model")
    elif action == "await":  # until the test creates this file
        _hold(worker, (folder / amount).exists)
    elif action == "record" or action.endswith(("-writes", "-reads")):
        storage.act(action, folder, amount)
    elif action == "drain":
        import ray

        context = ray.get_runtime_context()
        command = [Path(sys.executable).with_name("ray"), "drain-node", "--address", context.gcs_address]
        command += ["--node-id", context.get_node_id(), "--reason", "DRAIN_NODE_REASON_PREEMPTION"]
        subprocess.run([*command, "--reason-message", "test", "--deadline-remaining-seconds", "600"], check=True)
    elif action == "resize":
        lease = commands.request_resize(worker._store, int(amount)).number
        _hold(worker, lambda: _status_of(worker, lease).get("target") == int(amount))
        _do(worker, folder, "reach", amount)
    elif action == "stop":
        lease = commands.request_stop(worker._store).number
        # A halt is no proof that the driver has read the request: it also halts when a dead worker's replacement is
        # ready. It reads requests before each write of its status, so the second write from now is proof.
        for _ in range(2):
            _await_next_status(worker, lease)
        _do(worker, folder, "hold")
    elif action == "reach":  # this many workers at the next step, as when a replacement is on its way
        if worker._loop.assignment.plan.workers != int(amount):
            _do(worker, folder, "hold")
    else:
        # Rank 0 is told of a halt. Waiting for it pins the driver's next action to this very step. Any halt ends the
        # wait, so after a failure a script uses `reach` before it asks for more workers.
        assert action == "hold"
        _hold(worker, lambda: worker._status.halt_requested)


def _status_of(worker, lease):
    return read_control(worker._store, lease, "status") or {}


def _await_next_status(worker, lease):
    before = _status_of(worker, lease)
    _hold(worker, lambda: _status_of(worker, lease) != before)


class Contrastive(Smooth):
    """Its loss and its metrics use all that a microbatch has."""

    def __init__(self, dense_features, embedding_dims, tasks, sequences, form="each"):
        super().__init__(dense_features, embedding_dims, tasks, sequences)
        self.form = form

    def forward(self, dense, embeddings, lengths):
        return {"logits": super().forward(dense, embeddings, lengths), "query": embeddings["user"][:, :5]}

    def batch_loss(self, outputs, batch):
        scores = outputs["query"] @ batch.embeddings["item"].T
        is_same_item = batch.ids["item"][:, None] == batch.ids["item"]
        contrast = scores.logsumexp(1) - (scores * is_same_item).sum(1) / is_same_item.sum(1)
        losses = (outputs["logits"] - batch.labels[:, 0]).square() + contrast * batch.lengths["history"]
        return {"each": losses, "mean": losses.mean(), "wrong": scores}[self.form]

    def batch_metrics(self, outputs, batch):
        is_click = batch.labels[:, 0] == 1
        squares = (outputs["logits"].sigmoid() - batch.labels[:, 0]).square()
        return {"brier": squares, "recall": outputs["logits"][is_click] > 0.4, "never": squares[:0]}
