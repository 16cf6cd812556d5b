"""Loaded once by the process that test workers are forked from."""

import gc
import warnings

with warnings.catch_warnings(action="ignore"):
    import torch

    import orchestrator.worker.worker  # noqa: F401

torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))]).step()  # its first use imports for a second
gc.freeze()
