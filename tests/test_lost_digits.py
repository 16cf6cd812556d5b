"""The warning about ids that have lost digits reaches the user."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwise
from tests.support.runs import clicks

WARNING = "column user: its ids are stored as float32"


def test_training_and_scoring_warn(case, capsys):
    data = clicks(100).set_column(3, "user", pa.array(np.arange(100, dtype=np.float32) + 2**25))
    pq.write_table(data, case.folder / "clicks.parquet")
    for steps in (1, 2):  # the second run reads the cache
        case.train(1, train__max_steps=steps)
        assert case.said.count(WARNING) == 1

    shardwise.export(case.run_dir, case.folder / "model")
    capsys.readouterr()
    shardwise.predict(case.folder / "model", case.folder / "clicks.parquet", case.folder / "scores.parquet")
    assert WARNING in capsys.readouterr().err
    with pytest.warns(UserWarning, match=WARNING):
        shardwise.load(case.folder / "model").predict(data)
