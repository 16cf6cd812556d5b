"""The settings that `init` writes learn as much as logistic regression does, and interactions too."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shardwise
from orchestrator.cli.defaults import training_lines
from orchestrator.job import strict_yaml
from orchestrator.job.data import Buckets
from orchestrator.job.schema import Job
from tests.support.quality import DataSet, auc_after_training, demo_data_set, drafted_case, public_data_sets
from tests.support.runs import clicks, in_soak

#: The reference AUCs of a well-tuned logistic regression. `benchmarks/quality.py` measures one like it.
LOGISTIC_REGRESSION = {"Criteo": 0.745, "MovieTweetings": 0.770, "Adult": 0.920}


@pytest.mark.soak
@pytest.mark.parametrize("name", LOGISTIC_REGRESSION)
def test_init_then_train_reaches_logistic_regression(tmp_path, public_data, name):
    data = public_data_sets(public_data, tmp_path)[name]
    case = drafted_case(tmp_path, data)
    assert auc_after_training(case, data) >= LOGISTIC_REGRESSION[name] - 0.002


@pytest.mark.parametrize("model", ["deepfm", in_soak("dlrm")])
def test_init_then_train_learns_interactions(tmp_path, model):
    """Logistic regression reaches 0.67 on this data."""
    data = demo_data_set(tmp_path)
    assert auc_after_training(drafted_case(tmp_path, data), data, model__use=model) >= 0.8


def test_the_schedule_ends_with_the_run_and_the_best_checkpoint_is_kept(tmp_path):
    pq.write_table(clicks(1000).select(["label", "user", "x"]), tmp_path / "small.parquet")
    case = drafted_case(tmp_path, DataSet(tmp_path / "small.parquet", "label"))
    result = case.train(1)
    optimizer = case.job().optimizer
    assert optimizer.sparse.schedule.decay_steps == optimizer.dense.schedule.decay_steps == result["steps"]
    assert shardwise.export(case.run_dir, tmp_path / "best", best=True)["step"] == result["best"]["step"]
    assert shardwise.export(case.run_dir, tmp_path / "last")["step"] == result["steps"]


@pytest.mark.parametrize("id_columns", [1, 26, 1000])
@pytest.mark.parametrize(("rows", "batch"), [(2, 32), (10, 32), (100_000, 256), (10**10, 8192)])
def test_the_settings_are_valid_for_data_of_any_size(rows, batch, id_columns):
    eval_fraction = 0.1 if rows >= 10 else 0
    sections, _ = strict_yaml.parse("\n".join(training_lines(rows, id_columns, eval_fraction)), "the draft")
    data = {"train": "clicks.csv", "label": "clicked", "eval_fraction": eval_fraction}
    job = Job(data=data, tables={"user": {"rows": 9}}, **sections)
    sparse = job.sparse_of("user")
    assert job.train.global_batch == batch
    assert 0 < sparse.lr <= 0.2
    assert sparse.weight_decay > 0


@pytest.mark.parametrize("write", [pq.write_table, pyarrow.csv.write_csv])
def test_a_dense_column_gets_buckets_unless_they_would_hide_its_values(tmp_path, write):
    """Most values of `spend` and `cost` are zero, so all deciles are zero and every value would share a bucket."""
    random = np.random.default_rng(0)
    amounts = random.lognormal(size=1000).round(2)
    spend = np.where(np.arange(1000) % 20 == 0, amounts, 0)
    columns = {
        "label": random.integers(2, size=1000),
        "user_id": random.integers(50, size=1000),
        "price": amounts,
        "income": pa.array(amounts, mask=random.random(1000) < 0.9),
        "spend": spend,
        "cost": pa.array(spend, mask=random.random(1000) < 0.5),
    }
    file = tmp_path / ("shop.parquet" if write is pq.write_table else "shop.csv")
    write(pa.table(columns), file)
    data = drafted_case(tmp_path, DataSet(file, "label")).job().data
    assert data.dense == ("price", "income", "spend", "cost")
    assert [name for name in data.dense if isinstance(data.transform_of(name), Buckets)] == ["price", "income"]
