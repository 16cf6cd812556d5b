"""Checks for `shardwise init` whether the last tenth of the rows is a fair test of a model trained on the others.

A drafted job holds out that tenth for evaluation, which misleads if the rows are sorted or grouped by some column.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data import arrays, cells, ids
from orchestrator.data.arrays import BadValueError
from orchestrator.data.draft_sample import SampledColumn
from orchestrator.data.guess import A_TIME, Guess

_LEAST_ROWS = 50
_OWN_FILE = "or replace data.eval_fraction by data.eval and a file of its own"


def holdout_warnings(
    columns: Mapping[str, SampledColumn], guesses: Mapping[str, Guess], label: str, clicks: np.ndarray
) -> list[str]:
    """Returns a sentence or two for each way in which the order of the rows spoils the evaluation."""
    if len(clicks) < _LEAST_ROWS:
        return []
    cut = len(clicks) - round(len(clicks) / 10)
    time_columns = [name for name in columns if guesses[name].why == A_TIME]
    time_directions = {name: _direction(_times_as_numbers(columns[name])) for name in time_columns}
    in_time_order = 1 in time_directions.values()
    if time_columns and not in_time_order:
        way_out = f"Sort the rows by {time_columns[0]}, oldest first, {_OWN_FILE}"
    else:
        way_out = f"Shuffle the rows, {_OWN_FILE}"

    if problem := _label_problem(clicks, cut):
        return [f"the rows seem to be sorted by the label {label}: {problem}. {way_out}"]
    found = []
    for name, guess in guesses.items():
        if guess.by_row is None:
            continue
        if guess.role == "id" and _last_ids_are_new(guess.by_row, cut):
            problem = f"the last tenth of the rows, which is held out, has next to no {name} that training sees"
            if in_time_order:
                found.append(f"{problem}. Its table will not help on later data either; consider removing it")
            else:
                found.append(f"the rows are grouped by {name}, so {problem}. {way_out}")
        elif guess.role == "dense" and not in_time_order and _direction(guess.by_row):
            found.append(f"the rows are sorted by {name}, so the held-out last tenth has only its extremes. {way_out}")
    newest_first = [name for name, direction in time_directions.items() if direction == -1]
    if newest_first and not in_time_order:
        found.append(f"the rows are sorted by {newest_first[0]}, newest first, so the oldest are held out. {way_out}")
    return found


def _label_problem(clicks: np.ndarray, cut: int) -> str | None:
    """Describes how the labels after row `cut` differ from those before it, if they do by more than chance."""
    rate = clicks.mean()
    training = clicks[:cut]
    held_out = clicks[cut:]
    for part, subject in ((held_out, "the last tenth, which is held out,"), (training, "the part to train on")):
        if part.min() != part.max():
            continue
        # A rare label may be absent by chance, so at least five rows with it must have been expected.
        absent_label_rate = 1 - rate if part[0] else rate
        if len(part) * absent_label_rate >= 5:
            return f"{subject} has {'only' if part[0] else 'no'} clicks"
    standard_error = np.sqrt(rate * (1 - rate) / len(held_out))
    if abs(held_out.mean() - training.mean()) > max(0.3, 6 * standard_error):
        return f"the held-out last tenth has {held_out.mean():.0%} clicks, and the rest {training.mean():.0%}"
    return None


def _last_ids_are_new(by_row: np.ndarray, cut: int) -> bool:
    """Tells whether each id's rows lie together, so that those after the cut are unknown before it."""
    before = by_row[:cut][~np.isnan(by_row[:cut])]
    after = by_row[cut:][~np.isnan(by_row[cut:])]
    if not len(before):
        return False
    both = np.concatenate([before, after])
    repeats = len(both) - len(np.unique(both))
    adjacent_repeats = np.count_nonzero(np.diff(both) == 0)
    after = after[after != before[-1]]  # one id may lie on both sides
    if not len(after) or adjacent_repeats < max(20, 0.9 * repeats):
        return False
    return bool(np.isin(after, before).mean() < 0.1)


def _times_as_numbers(column: SampledColumn) -> np.ndarray:
    """Returns numbers that sort as a column's times do, or an empty array if their order cannot be told."""
    try:
        return arrays.numbers(cells.as_numbers(column.values, column.rules), "a number is needed")
    except BadValueError:
        pass
    try:
        text = ids.as_words(column.values, column.rules).drop_null()
    except (BadValueError, pa.ArrowException):
        return np.empty(0)
    if not arrays.matches(text, r"^\d{4}[-/.]\d\d[-/.]\d\d").all():
        return np.empty(0)
    return pc.rank(text, tiebreaker="dense").to_numpy().astype(float)


def _direction(numbers: np.ndarray) -> int:
    """Returns 1 if the numbers ascend, -1 if they descend, and otherwise 0."""
    numbers = numbers[np.isfinite(numbers)]
    if len(numbers) < _LEAST_ROWS or numbers.min() == numbers.max():
        return 0
    # Logs are seldom in perfect order, so this compares whole tenths of the rows.
    tenths = np.array([np.quantile(tenth, [0.05, 0.95]) for tenth in np.array_split(numbers, 10)])
    lows, highs = tenths.T
    if highs[0] < lows[-1] and (highs[:-1] <= lows[1:]).all():
        return 1
    if lows[0] > highs[-1] and (lows[:-1] >= highs[1:]).all():
        return -1
    return 0
