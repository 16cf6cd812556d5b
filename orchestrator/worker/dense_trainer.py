"""The dense model and its optimizer, of which every worker keeps an equal copy."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from orchestrator.embeddings.features import to_device
from orchestrator.errors import UserError
from orchestrator.job.optimizers import DenseOptimizer
from orchestrator.job.schema import Job
from orchestrator.models.build import model_code
from orchestrator.models.products import speed_up
from orchestrator.step_monitor import StepMonitor
from orchestrator.tasks.build import build_task
from orchestrator.worker import optimizer_state
from orchestrator.worker.all_reduce import new_all_reduce
from orchestrator.worker.buffers import BufferMerger
from orchestrator.worker.device import wait_for_device
from orchestrator.worker.optimizer_factory import build_optimizer
from orchestrator.worker.parameter_groups import freeze, own_names
from planner.microbatches import BatchSplit

#: A checkpoint names a parameter's optimizer state by this, the parameter's name, a dot and the state's own name.
OPTIMIZER_PREFIX = "optimizer."


def _take_gradient(parameter: Tensor) -> Tensor:
    """Remove a parameter's gradient, and return it as a flat tensor of float32."""
    gradient = parameter.grad
    parameter.grad = None
    if gradient is None:
        return parameter.new_zeros(parameter.numel(), dtype=torch.float32)
    return gradient.to_dense().float().reshape(-1)


class DenseTrainer:
    """This does the job of DistributedDataParallel, for models whose parameters may go unused on any worker or step."""

    def __init__(self, job: Job, model: nn.Module, device: torch.device) -> None:
        self.task = build_task(job, model).to(device)
        self.device = device
        speed_up(model)
        self._settings = job.optimizer.dense
        self._own_names = own_names(job, self.task)
        freeze(self._settings, self._own_names)
        self._parameters = {name: one for name, one in self.task.named_parameters() if one.requires_grad}
        parameters = list(self._parameters.values())
        self._optimizer = build_optimizer(self._settings, self._own_names, device)
        self._learning_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._buffers = BufferMerger(model) if job.train.microbatches else None
        # One flat tensor carries the gradients, the buffers' changes, which parameters have a gradient, halt and loss.
        buffers_size = self._buffers.size if self._buffers else 0
        self._sizes = [*(one.numel() for one in parameters), buffers_size, len(parameters) + 2]

    def begin_step(self, split: BatchSplit, group: Any) -> None:
        self._all_reduce = new_all_reduce(split, sum(self._sizes), self.device, group)
        self._used_here = np.zeros(len(self._parameters), bool)
        if self._buffers:
            self._buffers.begin_step()

    def add_microbatch(self, part: int, sizes: np.ndarray, loss: Tensor | None, halt: bool) -> None:
        """Take the gradients that a microbatch has left on the model. `sizes` has the samples of all microbatches.

        `loss` is None for one without samples. If any says to `halt`, all workers do so after this step.
        """
        used = [parameter.grad is not None for parameter in self._parameters.values()]
        self._used_here |= np.array(used, bool)
        gradients = [_take_gradient(parameter) for parameter in self._parameters.values()]
        buffer_changes = torch.zeros(self._buffers.size if self._buffers else 0, device=self.device)
        if self._buffers and loss is not None:
            # Batch norm leaves its statistics alone for a single sample.
            self._buffers.take_changes(buffer_changes, int((sizes > 0).sum()), int((sizes[part + 1 :] > 1).sum()))
        flags = to_device(np.array([*used, halt, 0], np.float32), self.device)
        if loss is not None:
            flags[-1] = loss.detach()
        self._all_reduce.add(part, [*gradients, buffer_changes, flags])

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """With microbatches, what the model changes inside is undone. An evaluation would leave the workers unequal."""
        if self._buffers:
            self._buffers.begin_step()
        yield
        if self._buffers:
            self._buffers.discard_changes()

    def start_all_reduce(self) -> Callable[[], Tensor]:
        """Begin to sum over all microbatches of all workers. The function that this returns waits for the sum."""
        return self._all_reduce.start()

    def step(self, total: Tensor, steps_done: int, monitor: StepMonitor) -> Tensor:
        """Apply the summed gradients. Returns the sums of the halt flags and of the losses.

        Only a parameter that this worker did not use makes it wait for a GPU.
        """
        *gradients, buffer_changes, flags = self._split(total)
        count = len(self._parameters)
        used_anywhere = self._used_here.tolist()
        if not all(used_anywhere):
            wait_for_device(self.device, monitor)
            used_anywhere = flags[:count].tolist()
        for parameter, gradient, used in zip(self._parameters.values(), gradients, used_anywhere, strict=True):
            parameter.grad = gradient.view(parameter.shape).to(parameter.dtype) if used else None
        if self._settings.max_grad_norm and any(used_anywhere):
            nn.utils.clip_grad_norm_(self._parameters.values(), self._settings.max_grad_norm)
        factor = self._settings.schedule.factor(steps_done) if self._settings.schedule else 1.0
        for group, learning_rate in zip(self._optimizer.param_groups, self._learning_rates, strict=True):
            group["lr"] = learning_rate * factor
        with nullcontext() if self._settings.rule else model_code():  # the user's own optimizer is the user's code
            self._optimizer.step()
        self._optimizer.zero_grad()
        if self._buffers:
            self._buffers.apply(buffer_changes)
        return flags[count : count + 2]

    def _split(self, flat: Tensor) -> tuple[Tensor, ...]:
        """Each parameter's gradient, the buffers' changes, and the flags with any padding."""
        return flat.split([*self._sizes[:-1], len(flat) - sum(self._sizes[:-1])])

    def parameters_with_state_as_in(self, other: DenseOptimizer) -> set[str]:
        """The names of the trained parameters for which other settings of this optimizer keep the same entries."""

        def optional_state(settings: DenseOptimizer, parameter: Tensor) -> dict[str, Any]:
            return settings.optional_state(settings.overrides_of(self._own_names[parameter]))

        trained = self._parameters.items()
        return {name for name, one in trained if optional_state(other, one) == optional_state(self._settings, one)}

    def is_finite(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self._parameters.values())

    def copy_state(self) -> dict[str, Tensor]:
        """The weights and the optimizer's state in host memory, under the names that a checkpoint gives them."""
        tensors = self.task.state_dict()
        for name, value in tensors.items():
            if not isinstance(value, Tensor):
                raise UserError(f"The model's state {name} cannot be saved. Keep only tensors in its state_dict.")
        for name, parameter in self._parameters.items():
            state = optimizer_state.stored_entries(self._optimizer.state.get(parameter, {}))
            tensors |= {f"{OPTIMIZER_PREFIX}{name}.{key}": value for key, value in state.items()}
        return {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}

    def load_file(self, file: bytes) -> None:
        self.load(safetensors.torch.load(file))

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Load what `copy_state` returned."""
        self.task.zero_grad()  # a step that was aborted may have left gradients
        weights: dict[str, Tensor] = {}
        state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        try:
            for key, tensor in tensors.items():
                if key.startswith(OPTIMIZER_PREFIX):
                    name, _, entry = key.removeprefix(OPTIMIZER_PREFIX).rpartition(".")
                    state[self._parameters[name]][entry] = tensor
                else:
                    weights[key] = tensor
            self.task.load_state_dict(weights)
        except (KeyError, RuntimeError) as error:
            raise UserError(f"The model's code no longer suits its checkpoint. Put it back.\n{error}") from None
        optimizer_state.restore(self._optimizer, state)
