"""Find the distinct ids of a batch, so that an id that recurs is asked for only once."""

import numba
import numpy as np
from numpy import uint64


@numba.njit("Tuple((i8[::1], i4[::1], i8[::1]))(i8[::1], i8[::1], i8)", cache=True, nogil=True)
def distinct_by_group(
    ids: np.ndarray, groups: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each group's distinct ids, group after group; how many each group has; and each id's place among them."""
    bits = 2
    while 1 << bits < 2 * len(ids):
        bits += 1
    mask = uint64((1 << bits) - 1)
    hash_table = np.full(1 << bits, -1, np.int32)
    keys = np.empty(len(ids), np.int64)
    places = np.empty(len(ids), np.int64)
    counts = np.zeros(group_count, np.int32)
    found = 0
    for entry in range(len(ids)):
        key = groups[entry] << 31 | ids[entry]
        slot = (uint64(key) * uint64(0x9E3779B97F4A7C15)) >> uint64(64 - bits)
        while hash_table[slot] >= 0 and keys[uint64(hash_table[slot])] != key:
            slot = (slot + uint64(1)) & mask
        if hash_table[slot] < 0:
            hash_table[slot] = found
            keys[found] = key
            counts[groups[entry]] += 1
            found += 1
        places[entry] = hash_table[slot]

    # So far the distinct ids are in the order in which they were found. A counting sort orders them by group.
    cursors = np.cumsum(counts) - counts
    distinct = np.empty(found, np.int64)
    moved_to = np.empty(found, np.int64)
    for number in range(found):
        group = keys[number] >> 31
        moved_to[number] = cursors[group]
        distinct[cursors[group]] = keys[number] & (2**31 - 1)
        cursors[group] += 1
    return distinct, counts, moved_to[places]
