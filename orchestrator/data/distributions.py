"""Tells for `shardwise init` whether a column of whole numbers holds amounts or ids, by their distribution."""

import numpy as np

#: With no more distinct values than this, a column's distribution says too little.
FEW_VALUES = 16
#: A value's click rate is compared with its neighbour's only if both have at least this many rows.
_ROWS_FOR_A_RATE = 20
_LEAST_PAIRS = 8


def look_like_amounts(numbers: np.ndarray, clicks: np.ndarray) -> bool:
    """Tells whether the numbers are amounts. `clicks` has the label of each, as 0 or 1.

    Neighbouring amounts are about equally common and have similar click rates, and large amounts are rare.
    """
    values, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if len(values) <= FEW_VALUES or not _is_smooth(numbers, values, counts):
        return False
    return not _numbered_by_popularity(numbers, values) and not _rates_jump(counts, np.bincount(places, clicks))


def _is_smooth(numbers: np.ndarray, values: np.ndarray, counts: np.ndarray) -> bool:
    """Tells whether the frequency of a value changes gradually from one value to the next."""
    if 2 * len(values) > len(numbers):
        # Too few values repeat to compare their counts, so look for a long upper tail instead.
        median = np.median(numbers)
        return bool(values[-1] - median > 4 * (median - max(values[0], 0)) and median > values[0])
    # The autocorrelation of the log counts, at a lag of one value, must be over 0.6.
    heights = np.log(counts) - np.log(counts).mean()
    return bool(heights[1:] @ heights[:-1] > 0.6 * (heights @ heights))


def _numbered_by_popularity(numbers: np.ndarray, values: np.ndarray) -> bool:
    """Tells whether the numbers are ids that were assigned in order of popularity.

    Large ids of that kind are rare, as large amounts are. But they stop abruptly at the number of items, whereas
    amounts have a tail that fades out.
    """
    if not 0 <= values[0] <= 2:
        return False
    rows_by_tenth, edges = np.histogram(numbers, 10)
    values_in_last_tenth = np.count_nonzero(values >= edges[-2])
    ends_abruptly = rows_by_tenth[-1] >= 15 and values_in_last_tenth >= 3 and 5 * rows_by_tenth[-1] > rows_by_tenth[5]
    return bool(rows_by_tenth.argmax() == 0 and ends_abruptly)


def _rates_jump(counts: np.ndarray, clicks: np.ndarray) -> bool:
    """Tells whether the click rates of neighbouring values differ by more than chance explains."""
    frequent = np.flatnonzero(counts >= _ROWS_FOR_A_RATE)
    pairs = len(frequent) // 2
    rate = clicks.sum() / counts.sum()
    if pairs < _LEAST_PAIRS or rate in (0, 1):
        return False
    lower = frequent[0 : 2 * pairs : 2]
    upper = frequent[1 : 2 * pairs : 2]
    differences = clicks[lower] / counts[lower] - clicks[upper] / counts[upper]
    variances = rate * (1 - rate) * (1 / counts[lower] + 1 / counts[upper])
    # By chance alone each term has mean 1 and variance 2. The cap keeps one special value, such as 0, from deciding.
    terms = np.minimum(differences**2 / variances, 9)
    return bool(terms.mean() > 1.5 + 3 * np.sqrt(2 / pairs))
