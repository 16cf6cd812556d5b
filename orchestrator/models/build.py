"""Build the job's dense model, which is built in or the user's own. The job's seed decides its initial weights."""

import copy
import importlib
import inspect
import random
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from orchestrator.errors import ModelError, ShardwiseError, UserError, suggest
from orchestrator.job.model_code import ModelCode
from orchestrator.job.schema import Job
from orchestrator.job.sections import Model
from orchestrator.job.workload import table_specs
from orchestrator.models.catalog import built_in_arguments
from orchestrator.models.dcn_v2 import DcnV2
from orchestrator.models.deepfm import DeepFm
from orchestrator.models.din import Din
from orchestrator.models.dlrm import Dlrm
from orchestrator.models.faults import DeviceFaultError, is_device_fault, is_out_of_memory
from orchestrator.models.hstu import Hstu
from orchestrator.models.mmoe import Mmoe
from orchestrator.models.sasrec import SasRec
from orchestrator.models.source import module_of
from orchestrator.models.two_tower import TwoTower

#: A model's class, or a function that returns a model.
Factory = Callable[..., nn.Module]
_CLASSES: dict[str, Factory] = {"dlrm": Dlrm, "dcn_v2": DcnV2, "deepfm": DeepFm, "din": Din, "mmoe": Mmoe}
_CLASSES |= {"two_tower": TwoTower, "sasrec": SasRec, "hstu": Hstu}
#: A constructor gets each of these only if it has a parameter of that name.
_OFFERED: dict[str, Callable[[Job], Any]] = {
    "tasks": lambda job: job.data.outputs,
    "output_widths": lambda job: job.data.output_widths or (1,),
    "sequences": lambda job: {name: job.sequences[name] for name in job.query_columns if name in job.sequences},
    "behavior_version": lambda job: job.behavior_version,
}
#: It gets these only in a task that finds items.
_OFFERED_FOR_ITEMS: dict[str, Callable[[Job], Any]] = {
    "item_dense_features": lambda job: len(job.item_dense_places),
    "item_embedding_dims": lambda job: {name: job.embedding_dims[name] for name in job.item_columns},
}
_OUR_FOLDER = str(Path(__file__).parent.parent)


@contextmanager
def model_code() -> Iterator[None]:
    """Wrap a call into the model's code. An error in it becomes a ModelError, whose message is the traceback.

    A ModelError ends the run, because a retry would meet the same error. A device fault or a lack of memory does not
    become one: it is a problem of this machine, and another worker may succeed.
    """
    try:
        yield
    except ShardwiseError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        if is_device_fault(error):
            raise DeviceFaultError(f"{type(error).__name__}: {error}") from error
        # The traceback is shown from the first frame of the model's own code.
        trace = error.__traceback__
        while trace and trace.tb_next and _is_framework_file(trace.tb_frame.f_code.co_filename):
            trace = trace.tb_next
        text = "".join(traceback.format_exception(type(error), error, trace))
        raise ModelError(f"The model raised an error.\n{text.rstrip()}") from None


def _is_framework_file(file: str) -> bool:
    return file.startswith(_OUR_FOLDER) or file.endswith(("contextlib.py", "nn/modules/module.py"))


def model_class(job: Job, code: ModelCode | None) -> Factory:
    """The class or function that `model.use` names. `code` is the text of the user's model, if the job has one."""
    return _CLASSES.get(job.model.use) or users_factory(job.model.use, code)


def users_factory(use: str, code: ModelCode | None) -> Factory:
    place, _, name = use.rpartition(":")
    with model_code():
        module = _import(place) if code is None else module_of(code, place)
    found = getattr(module, name, None)
    if not (issubclass(found, nn.Module) if isinstance(found, type) else inspect.isfunction(found)):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        hint = suggest(name, classes, "classes there") if classes and found is None else ""
        raise UserError(f"model.use: {place} has no torch.nn.Module class named {name}, nor such a function. {hint}")
    return found  # type: ignore[return-value]


def accepts(factory: Factory, *arguments: Any, **keywords: Any) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(factory).bind(*arguments, **keywords))
    return False


def offered_arguments(factory: Factory) -> list[str]:
    """The names of a constructor's parameters whose values can come from the job."""
    return [name for name in inspect.signature(factory).parameters if name in _OFFERED | _OFFERED_FOR_ITEMS]


def build_model(job: Job, factory: Factory) -> nn.Module:
    random.seed(job.train.seed)
    np.random.seed(job.train.seed % 2**32)
    torch.manual_seed(job.train.seed)
    if job.model.torchrec:
        from orchestrator.models.torchrec_collections import replace_tables

        model = build_torchrec_model(job.model, factory)
        with model_code():
            replace_tables(model, job)
    else:
        model = _build_with_sizes(job, factory)
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise UserError(f"{job.model.use} has lazy layers. Give them their sizes.")
    return model


def build_torchrec_model(settings: Model, factory: Factory) -> nn.Module:
    """Its collections' tables are on the meta device."""
    with model_code():
        from orchestrator.models.torchrec_collections import collections_on_meta

    with collections_on_meta():
        return _called(
            factory, settings.use, (), settings.args, "It does not take embedding_dims, so it gets only them"
        )


def _called(factory: Factory, use: str, inputs: tuple[Any, ...], arguments: dict[str, Any], how: str) -> nn.Module:
    try:
        inspect.signature(factory).bind(*inputs, **arguments)
    except TypeError as error:
        raise UserError(f"model.args do not suit {use}: {error}.\n  {how}.") from None
    with model_code():
        model = factory(*inputs, **copy.deepcopy(arguments))
    if not isinstance(model, nn.Module):
        raise UserError(f"model.use: {use} returned {type(model).__name__}. Return a torch.nn.Module.")
    return model


def _build_with_sizes(job: Job, factory: Factory) -> nn.Module:
    checked = built_in_arguments(job)
    arguments = job.model.args if checked is None else checked.model_dump()
    dims = job.embedding_dims
    inputs = len(job.query_dense_places), {name: dims[name] for name in job.query_columns}
    offers = _OFFERED | (_OFFERED_FOR_ITEMS if job.task.finds_items else {})
    arguments = {name: offers[name](job) for name in offered_arguments(factory) if name in offers} | arguments
    how = "Its constructor is called with dense_features, embedding_dims and then model.args"
    return _called(factory, job.model.use, inputs, arguments, how)


def warnings_about(job: Job, model: nn.Module, on_gpu: bool) -> list[str]:
    """Says what will make this job's result depend on the number of workers, beyond what the user expects."""
    if job.train.microbatches:
        return _warnings_with_microbatches(job, on_gpu)
    active = [layer for layer in model.modules() if not (isinstance(layer, nn.Dropout) and layer.p == 0)]
    kinds = {kind.__name__ for layer in active for kind in type(layer).__mro__}
    found = []
    if any("BatchNorm" in kind for kind in kinds):
        found.append(
            "The model uses batch norm, whose statistics come from each worker's own samples: what it learns "
            "will depend on the number of workers. Set train.microbatches to make it independent."
        )
    if any("Dropout" in kind for kind in kinds):
        found.append(
            "The model uses dropout, whose draws depend on the number of workers. "
            "Set train.microbatches to make them independent."
        )
    return found


def _warnings_with_microbatches(job: Job, on_gpu: bool) -> list[str]:
    found = []
    if job.precision.exchange != "fp32":
        found.append(
            f"precision.exchange: {job.precision.exchange} rounds what travels, and that depends on the plan. "
            "This run will not give the same bits on another number of workers."
        )
    for name, table in job.tables.items():
        is_weighted = any(job.columns[column].weights for column in job.columns_of(name))
        if table.exchange == "pooled" and (is_weighted or on_gpu or job.optimizer.kernel == "fbgemm"):
            found.append(
                f"tables.{name}.exchange: pooled leaves the order of this table's sums to fbgemm, so its bits may "
                "depend on the plan. Remove the key to rule that out."
            )
    if on_gpu and any(table.half for table in table_specs(job)):
        found.append("On GPUs, fbgemm rounds fp16 tables with its own random numbers. No two runs give the same bits.")
    if job.workers.threads > 1 and not on_gpu:
        found.append(
            "With train.microbatches the model runs on one thread, and more workers.cpus only speed up the tables' "
            "update. To use all cores, run more workers of 1 CPU each."
        )
    return found


def _import(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"model.use: {name} cannot be imported. Install it on every node, or give a ./file.py:Class."
        ) from None
