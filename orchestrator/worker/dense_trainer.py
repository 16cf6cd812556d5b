"""The dense model and its optimizer, of which every worker keeps an equal copy."""

from collections import defaultdict
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn

from orchestrator.embeddings.features import to_device
from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.models.products import speed_up
from orchestrator.step_monitor import StepMonitor
from orchestrator.tasks.ranking import RankingTask

#: The dense optimizers, by their names in `job/optimizers.py`.
_OPTIMIZERS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


def wait_for_device(device: torch.device, monitor: StepMonitor) -> None:
    """Call this before reading from a GPU. Its collectives only queue, so this is where it waits for its peers."""
    if device.type == "cuda":
        monitor.wait_for("peers")
        torch.cuda.current_stream().synchronize()
        monitor.wait_for("compute")


class StepOutcome:
    """The two numbers that all workers agree on in a step. A GPU may still be working them out."""

    def __init__(self, step: int, halt_and_loss: Tensor) -> None:
        self.step = step
        self._halt_and_loss = halt_and_loss.to("cpu", non_blocking=True, copy=True)
        self._copied = torch.cuda.current_stream().record_event() if halt_and_loss.is_cuda else None

    def read(self) -> tuple[float, bool]:
        """Returns the global batch's mean loss, and whether any worker was asked to halt."""
        if self._copied:
            self._copied.synchronize()
        halt, loss = self._halt_and_loss.tolist()
        return loss, halt > 0


class DenseTrainer:
    """This does the job of DistributedDataParallel, for models whose parameters may go unused on any worker or step."""

    def __init__(self, job: Job, model: nn.Module, device: torch.device) -> None:
        self.task = RankingTask(job, model).to(device)
        self.device = device
        speed_up(model)
        self._settings = job.optimizer.dense
        self._parameters = {name: one for name, one in self.task.named_parameters() if one.requires_grad}
        parameters = list(self._parameters.values())
        fused = self._settings.type.startswith("adam") or None
        self._optimizer = _OPTIMIZERS[self._settings.type]([{"params": parameters}], self._settings.lr, fused=fused)
        # One all-reduce carries the gradients and then the flags: which parameters have one, the halt, and the loss.
        sizes = [parameter.numel() for parameter in parameters]
        self._buffer = torch.zeros(sum(sizes) + len(sizes) + 2, device=device)
        *gradients, self._flags = self._buffer.split([*sizes, len(sizes) + 2])
        self._gradients = [flat.view(one.shape) for flat, one in zip(gradients, parameters, strict=True)]
        self._used_here: list[bool] = []

    def start_all_reduce(self, loss: Tensor, halt: bool) -> Any:
        """Begin to sum the gradients over the workers. Returns a handle with a `wait` method."""
        self._used_here = [parameter.grad is not None for parameter in self._parameters.values()]
        for parameter, gradient in zip(self._parameters.values(), self._gradients, strict=True):
            if parameter.grad is None:
                gradient.zero_()
            else:
                gradient.copy_(parameter.grad.to_dense())
            parameter.grad = None
        self._flags.copy_(to_device(np.array([*self._used_here, halt, 0], np.float32), self.device))
        self._flags[-1] = loss.detach()
        return dist.all_reduce(self._buffer, async_op=True)

    def step(self, steps_done: int, monitor: StepMonitor) -> StepOutcome:
        """Apply the summed gradients. Only a parameter that this worker did not use makes it wait for a GPU."""
        used_anywhere = self._used_here
        if not all(used_anywhere):
            wait_for_device(self.device, monitor)
            used_anywhere = self._flags[:-2].tolist()
        for parameter, gradient, used in zip(self._parameters.values(), self._gradients, used_anywhere, strict=True):
            parameter.grad = gradient.to(parameter.dtype) if used else None
        self._optimizer.param_groups[0]["lr"] = self._settings.lr_at(steps_done)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return StepOutcome(steps_done + 1, self._flags[-2:])

    def is_finite(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self._parameters.values())

    def copy_state(self) -> dict[str, Tensor]:
        """The weights and the optimizer's state in host memory, under the names that a checkpoint gives them."""
        tensors = self.task.state_dict()
        for name, value in tensors.items():
            if not isinstance(value, Tensor):
                raise UserError(f"The model's state {name} cannot be saved. Keep only tensors in its state_dict.")
        for name, parameter in self._parameters.items():
            state = self._optimizer.state.get(parameter, {})
            tensors |= {f"optimizer.{name}.{key}": value for key, value in state.items() if value is not None}
        return {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}

    def load_file(self, file: bytes) -> None:
        self.load(safetensors.torch.load(file))

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Load what `copy_state` returned."""
        self.task.zero_grad()  # a step that was aborted may have left gradients
        weights: dict[str, Tensor] = {}
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        numbers = {name: number for number, name in enumerate(self._parameters)}
        try:
            for key, tensor in tensors.items():
                if key.startswith("optimizer."):
                    name, _, entry = key.removeprefix("optimizer.").rpartition(".")
                    state[numbers[name]][entry] = tensor
                else:
                    weights[key] = tensor
            self.task.load_state_dict(weights)
        except (KeyError, RuntimeError) as error:
            raise UserError(f"The model's code no longer suits its checkpoint. Put it back.\n{error}") from None
        # The settings stay the job's, so that a new learning rate takes effect.
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": dict(state)})
