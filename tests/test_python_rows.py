"""The quick ways of `Model.predict`: columns that are decoded together, a shared context, and threads."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise
from orchestrator.data import python_rows
from orchestrator.data.layout import Layout
from orchestrator.errors import UserError
from orchestrator.job.load import load_job
from orchestrator.serving.weights import Weights
from tests.support.retrieval import RetrievalCase
from tests.support.serving import exported, varied_case, varied_clicks

ROWS = varied_clicks(30, seed=5).to_pylist()
WORDS = [
    "",
    " a ",
    "7",
    "7.0",
    "2.6e2",
    "NA",
    "-1",
    "true",
    "nan",
    "[1, 2]",
    "[x]",
    "é",
    "2026-01-01T00:00:00",
    "\ud800",
]
IDS = st.none() | st.integers(-2, 9) | st.sampled_from([*WORDS, 2**63, 2**70, float("nan"), 3.0, 0.5, True, [1, 2]])
NUMBERS = st.none() | st.integers(-2, 9) | st.floats() | st.just(2**53) | st.sampled_from([10**400, "3", "NA", True])
PLAIN_ROW = {
    "x": st.floats(-9, 9),
    "y": st.none(),
    "z": st.just(1),
    "a": st.just("u"),
    "b": st.just(3),
    "c": st.just(2),
}


def outcome(decode, rows, layout):
    try:
        with warnings.catch_warnings(action="ignore"):
            floats, bags, _ = decode(rows, layout)
    except UserError as error:
        return str(error)
    return np.nan_to_num(floats, nan=-7).tolist(), [(one.offsets.tolist(), one.rows.tolist()) for one in bags]


@pytest.mark.parametrize("version", [1, 2])
@settings(max_examples=150)
@given(data=st.data())
def test_columns_that_are_decoded_together_give_what_each_gives_alone(version, data):
    tables = {"a": {"rows": 97}, "b": {"rows": 2**31 - 1}, "c": {"rows": 8, "ids": "index"}}
    described = {"train": "unused", "label": "label", "dense": ["x", "y", "z"], "transforms": {"y": "standardize"}}
    described["text"] = {"missing": ["NA", "-1"]}
    layout = Layout.of(load_job({"data": described, "tables": tables, "behavior_version": version})).without_labels()
    varied = data.draw(st.sets(st.sampled_from(list(PLAIN_ROW)), min_size=1, max_size=2))
    row = st.fixed_dictionaries(PLAIN_ROW | {name: IDS if name in tables else NUMBERS for name in varied})
    rows = data.draw(st.lists(row, min_size=1, max_size=3))
    assert outcome(python_rows.decode_rows, rows, layout) == outcome(python_rows._one_by_one, rows, layout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    case = varied_case(tmp_path_factory.mktemp("din"), train={"max_steps": 3})
    case.train()
    return exported(case, "model")


@pytest.fixture
def looked_up(monkeypatch):
    """The number of ids in each lookup."""
    counts, rows = [], Weights.rows
    monkeypatch.setattr(Weights, "rows", lambda self, numbers: counts.append(len(numbers)) or rows(self, numbers))
    return counts


def test_a_context_counts_for_each_row_and_is_looked_up_once(folder, looked_up):
    model = shardwise.load(folder)
    context = {
        "user": "u7",
        "history": [3, 1, 4],
        "history_weights": [1, 0.5, 2],
        "tags": [5, 6],
        "pair": [4, 7],
        "x": 2,
    }
    rows = [{name: value for name, value in row.items() if name not in context} for row in ROWS]
    found = model.predict(rows, context)
    assert looked_up == [1, 30, 3, 2, 30]
    np.testing.assert_array_equal(found, model.predict([row | context for row in rows]))
    assert model.predict([], context).shape == (0,)
    for own_rows, own_context, message in (
        (ROWS, {"user": "u7"}, "Column user is both in the context and in the rows"),
        (rows, context | {"x": "many"}, "The context, column x: the value is 'many'"),
        (rows, {"history": [1]}, "Columns history, history_weights belong together"),
        (rows, ["u7"], "A context is a dict"),
        ([{}], ROWS[0], "The context has all of the model's columns"),
    ):
        with pytest.raises(UserError, match=message):
            model.predict(own_rows, own_context)


def test_a_query_in_the_context_is_looked_up_once(tmp_path, looked_up):
    case = RetrievalCase(tmp_path, "retrieval", train={"max_steps": 3})
    case.train()
    model = shardwise.load(exported(case, "model"))
    context = {"user": "u3", "history": [1, 2, 3], "x": 0.5}
    rows = [{"item": item, "genres": [], "price": 1} for item in range(20)]
    found = model.predict(rows, context)
    assert sum(looked_up) == 1 + 3 + 20
    np.testing.assert_allclose(found, model.predict([row | context for row in rows]), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("threads", "rows", "used"), [(None, 1, 1), (None, 1025, 3), (2, 1, 2), (1, 1025, 1)])
def test_a_call_uses_the_threads_that_it_should_and_leaves_torch_as_it_was(folder, threads, rows, used):
    model, seen, before = shardwise.load(folder, threads=threads), [], torch.get_num_threads()

    def note_threads(*_):
        with ThreadPoolExecutor() as new_thread:
            seen.extend([torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()])

    model.dense.register_forward_pre_hook(note_threads)
    torch.set_num_threads(3)
    try:
        model.predict(ROWS[:1] * rows)
        assert (seen, torch.get_num_threads()) == ([used, 3], 3)
    finally:
        torch.set_num_threads(before)


def test_a_model_can_be_pickled(folder):
    model = shardwise.load(folder)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(ROWS), model.predict(ROWS))
