"""Find out from a sample whether the last tenth of the rows is a fair test of a model that has learned the others."""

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
    times = {name: _direction(_moments(columns[name])) for name in columns if guesses[name].why == A_TIME}
    in_time_order = 1 in times.values()
    if times and not in_time_order:
        way_out = f"Sort the rows by {next(iter(times))}, oldest first, {_OWN_FILE}"
    else:
        way_out = f"Shuffle the rows, {_OWN_FILE}"

    if problem := _label_problem(clicks, cut):
        return [f"the rows seem to be sorted by the label {label}: {problem}. {way_out}"]
    found = []
    for name, one in guesses.items():
        if one.by_row is None:
            continue
        if one.role == "id" and _last_ids_are_new(one.by_row, cut):
            problem = f"the last tenth of the rows, which is held out, has next to no {name} that training sees"
            if in_time_order:
                found.append(f"{problem}. Its table will not help on later data either; consider removing it")
            else:
                found.append(f"the rows are grouped by {name}, so {problem}. {way_out}")
        elif one.role == "dense" and not in_time_order and _direction(one.by_row):
            found.append(f"the rows are sorted by {name}, so the held-out last tenth has only its extremes. {way_out}")
    newest_first = [name for name, direction in times.items() if direction == -1]
    if newest_first and not in_time_order:
        found.append(f"the rows are sorted by {newest_first[0]}, newest first, so the oldest are held out. {way_out}")
    return found


def _label_problem(clicks: np.ndarray, cut: int) -> str | None:
    rate = clicks.mean()
    for part, rows in ((clicks[cut:], "the last tenth, which is held out,"), (clicks[:cut], "the part to train on")):
        # A rare label may be absent by chance.
        if part.min() == part.max() and len(part) * (1 - rate if part[0] else rate) >= 5:
            return f"{rows} has {'only' if part[0] else 'no'} clicks"
    error = np.sqrt(rate * (1 - rate) / (len(clicks) - cut))
    if abs(clicks[cut:].mean() - clicks[:cut].mean()) > max(0.3, 6 * error):
        return f"the held-out last tenth has {clicks[cut:].mean():.0%} clicks, and the rest {clicks[:cut].mean():.0%}"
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


def _moments(column: SampledColumn) -> np.ndarray:
    """Returns numbers that are in the order of a column's times, or none if that order cannot be told."""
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
