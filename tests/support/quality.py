"""The data sets on which `init` and then `train` are compared with logistic regression."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

import shardwise
from orchestrator import demo
from orchestrator.cli.drafting import draft
from orchestrator.job.data import Text
from tests.support.runs import Case


@dataclass(frozen=True)
class DataSet:
    """A data set without a test file is scored on the last tenth of its rows, which `init` holds out."""

    train: Path
    label: str
    test: Path | None = None


def public_data_sets(public_data: Path, scratch: Path) -> dict[str, DataSet]:
    # The labels of Adult's test file end in a full stop, and those of its training file do not.
    adult_test = scratch / "adult.test"
    adult_test.write_text((public_data / "adult/adult.test").read_text().replace("50K.", "50K"))
    return {
        "Criteo": DataSet(public_data / "criteo/criteo_40k.parquet", "label"),
        "MovieTweetings": DataSet(public_data / "movietweetings/likes.parquet", "label"),
        "Adult": DataSet(public_data / "adult/adult.train", "c15", adult_test),
    }


def demo_data_set(scratch: Path) -> DataSet:
    """Write the demo's made-up clicks, which depend mostly on an interaction of the user and the category."""
    pq.write_table(demo.clicks(), scratch / "demo.parquet")
    return DataSet(scratch / "demo.parquet", "clicked")


def drafted_case(folder: Path, data: DataSet) -> Case:
    case = Case(folder)
    job_text, _ = draft(str(data.train), case.file, {"name": data.label}, Text())
    case.file.write_text(job_text)
    return case


def auc_after_training(case: Case, data: DataSet, **settings: object) -> float:
    """Train on one worker, and return the AUC of the last checkpoint."""
    result = case.train(1, **settings)
    if data.test:
        result = shardwise.evaluate(case.run_dir, data.test)
    return result["auc"]
