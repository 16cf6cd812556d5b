"""The AUC of `init` and then `train`, untouched, beside logistic regression's. About 5 minutes."""

import contextlib
import io
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import publish, table
from orchestrator.job.schema import Job
from tests.support.quality import DataSet, auc_after_training, demo_data_set, drafted_case, public_data_sets

SEEDS = (0, 1, 2)
MODELS = ("deepfm", "dlrm", "dcn_v2")
#: Logistic regression gets the best of these values of scikit-learn's C, judged on the scored rows themselves.
INVERSE_PENALTIES = (0.03, 0.1, 0.3, 1, 3, 10)


def read_samples(file: Path) -> list[dict]:
    """Read a Parquet file, or a CSV file without a header, whose columns are c1, c2 and so on."""
    if file.suffix == ".parquet":
        return pq.read_table(file).to_pylist()
    rows = pyarrow.csv.read_csv(file, pyarrow.csv.ReadOptions(autogenerate_column_names=True))
    return rows.rename_columns([f"c{number + 1}" for number in range(rows.num_columns)]).to_pylist()


def one_hot(sample: dict, job: Job) -> dict[str, float]:
    """Give each id a feature, and a missing id too. The ids of a list share a weight of 1."""
    features: dict[str, float] = {}
    for column in job.columns:
        ids = sample[column] if isinstance(sample[column], list) else [sample[column]]
        for one in ids:
            name = f"{column}={one}"
            features[name] = features.get(name, 0) + 1 / len(ids)
    return features


def logistic_regression_auc(data: DataSet, job: Job) -> float:
    """Fit scikit-learn's logistic regression to the job's columns and training rows, and return its best AUC."""
    samples = read_samples(data.train)
    train_rows = len(samples) - round(len(samples) * job.data.eval_fraction)
    if data.test:
        samples = samples[:train_rows] + read_samples(data.test)

    label = job.data.label[0]
    positive = label.positive or ("1",)
    labels = [str(sample[label.name]).strip() in positive for sample in samples]
    numbers = np.array([[float(sample[column] or 0) for column in job.data.dense] for sample in samples])
    logarithms = np.sign(numbers) * np.log1p(np.abs(numbers))
    dense = StandardScaler().fit(logarithms[:train_rows]).transform(logarithms)
    ids = DictVectorizer().fit_transform(one_hot(sample, job) for sample in samples)
    features = sparse.hstack([ids, dense], format="csr")

    aucs = []
    for inverse_penalty in INVERSE_PENALTIES:
        model = LogisticRegression(C=inverse_penalty, max_iter=2000)
        model.fit(features[:train_rows], labels[:train_rows])
        aucs.append(roc_auc_score(labels[train_rows:], model.decision_function(features[train_rows:])))
    return max(aucs)


def shardwise_auc(data: DataSet, model: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return auc_after_training(drafted_case(Path(folder), data), data, model__use=model, train__seed=seed)


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        data_sets = public_data_sets(Path(sys.argv[1]).absolute(), scratch)
        data_sets["The demo's (made up)"] = demo_data_set(scratch)
        for name, data in data_sets.items():
            job = drafted_case(scratch / "draft", data).job()
            row = [name, f"{logistic_regression_auc(data, job):.4f}"]
            for model in MODELS:
                aucs = [shardwise_auc(data, model, seed) for seed in SEEDS]
                row.append(f"{statistics.median(aucs):.4f} ({min(aucs):.4f} to {max(aucs):.4f})")
            print(*row, sep=" | ", flush=True)
            rows.append(row)
    publish(
        "Quality of init's settings",
        "quality DATA",
        f"The table shows the AUC of the last checkpoint after `init` and `train`, over {len(SEEDS)} seeds. `init` "
        "writes `deepfm`, and for the other models only `model.use` is changed. Adult is scored on its test file, "
        "and the others on the last tenth of their rows.",
        table(["Data", "Logistic regression", *(f"`{model}`" for model in MODELS)], rows),
        "The logistic regression is scikit-learn's, on the same rows and columns, with one-hot ids and standardized "
        f"logarithms of the dense values. It has the best of {len(INVERSE_PENALTIES)} penalties for each data set. "
        "`init` has one rule for all four, which was also chosen on the scored rows. So both sides "
        "are slightly optimistic.",
    )


if __name__ == "__main__":
    main()
