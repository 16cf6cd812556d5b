"""Read the file of a user's own model. Its text is sent to the workers, and stored in run folders and exports."""

from pathlib import Path

from orchestrator.errors import UserError
from orchestrator.job.load import read_text
from orchestrator.job.schema import Job


def model_source(job: Job) -> str | None:
    """The text of the model's file. It is None for a built-in model, and for one from an installed package."""
    file = job.model.use.rpartition(":")[0]
    try:
        return read_text(Path(file)) if file.endswith(".py") else None
    except UserError as error:
        raise UserError(f"model.use: {error}") from None
