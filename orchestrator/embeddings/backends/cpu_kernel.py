"""The sparse optimizer step on CPU: merge a table's duplicate ids, then update each row that was looked up.

The optimizers' formulas are in `planner.rules`. The helpers take a row as the raw address of `size` bytes of float32,
whose padding is zero. `w` is the address of a row's weights, `g` that of its gradient, `m` and `v` those of its first
and second optimizer state, and `s` holds the optimizer's settings. `_step_rows` has a branch for each optimizer.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numpy import float32, uint64

from orchestrator import simd
from orchestrator.embeddings.backends.cpu_rows import (
    TREE_DEPTH,
    blend,
    prefetch_row,
    round_to_half,
    row_function,
    scale,
    sum_in_tree_order,
    sum_of_squares,
)
from orchestrator.simd import keep_alive, load1, load4, sqrt, store
from planner.rules import RULES

RULE_CODES = {name: code for code, name in enumerate(RULES)}
_SGD, _ADAGRAD, _ROWWISE, _ADAM, _PARTIAL_ADAM, _LAMB, _PARTIAL_LAMB, _LARS, _COUNTED = (
    RULE_CODES[name] for name in RULES if name != "none"
)
#: The rules whose first and whose second state has one value for each row.
_FIRST_IS_PER_ROW = tuple(code for name, code in RULE_CODES.items() if "momentum1" in RULES[name].per_row)
_SECOND_IS_PER_ROW = tuple(code for name, code in RULE_CODES.items() if "momentum2" in RULES[name].per_row)
DECAY_CODES = {None: 0, "l2": 1, "decoupled": 2, "adagradw": 3}
_L2, _DECOUPLED, _ADAGRADW = 1, 2, 3
#: How many rows ahead the kernel prefetches.
_AHEAD = 24


class ShardAddresses(NamedTuple):
    """Describes one shard to the kernel. Each part is the address of its first row, or 0 if the optimizer lacks it."""

    rule: int = 0
    decay: int = 0
    dim: int = 0
    padded_dim: int = 0
    half: int = 0
    first_row: int = 0
    first_column: int = 0
    #: If the rows are out of order, as in a `RowCache`, the address of one 16-byte record for each of them. A record
    #: starts with the row's number within the shard, as an int32. This is 0 if the rows are in order.
    slot_records: int = 0
    #: Seeds the stochastic rounding.
    key: int = 0
    weight: int = 0
    momentum1: int = 0
    momentum2: int = 0
    prev_iter: int = 0
    row_counter: int = 0


class Settings(NamedTuple):
    """The optimizer's settings for one step. A value of zero turns a setting off."""

    step: float = 0.0
    lr: float = 0.0
    eps: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    momentum: float = 0.0
    eta: float = 0.0
    weight_decay: float = 0.0
    max_norm: float = 0.0
    halflife: float = 0.0
    adjustment_iter: float = 0.0
    counter_sgd: float = 0.0
    adjustment_ub: float = 0.0
    tail_id_threshold: float = 0.0
    cowclip: float = 0.0
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0


@row_function
def _adagrad(w: int, g: int, m: int, size: int, keep: float, s: Settings) -> None:
    for at in range(0, size, 16):
        squares = load4(m + at) + load4(g + at) * load4(g + at)
        store(m + at, squares)
        store(w + at, load4(w + at) * keep - load4(g + at) * s.lr / (sqrt(squares) + s.eps))


@row_function
def _rowwise_rate(g: int, m: int, size: int, dim: int, s: Settings) -> float32:
    squares = load1(m) + sum_of_squares(g, size) / float32(dim)
    store(m, squares)
    return float32(s.lr) / (np.sqrt(squares) + float32(s.eps))


@row_function
def _adam(w: int, g: int, row: int, size: int, table: ShardAddresses, s: Settings, bias1: float, bias2: float) -> None:
    """Apply Adam or LAMB, or their partial row-wise forms. This overwrites the gradient with the update's direction."""
    m = table.momentum1 + row * size
    blend(m, s.beta1, g, 1 - s.beta1, size)
    if table.rule in _SECOND_IS_PER_ROW:
        v = table.momentum2 + row * 4
        store(v, s.beta2 * load1(v) + (1 - s.beta2) * sum_of_squares(g, size) / table.dim)
        scale(g, m, 1 / bias1 / (math.sqrt(load1(v) / bias2) + s.eps), size)
    else:
        v = table.momentum2 + row * size
        for at in range(0, size, 16):
            second = load4(v + at) * s.beta2 + load4(g + at) * load4(g + at) * (1 - s.beta2)
            store(v + at, second)
            store(g + at, load4(m + at) / bias1 / (sqrt(second / bias2) + s.eps))
    blend(g, 1.0, w, s.weight_decay, size)
    trust = 1.0
    if table.rule in (_LAMB, _PARTIAL_LAMB):
        direction = sum_of_squares(g, size)
        trust = math.sqrt(sum_of_squares(w, size) / direction) if direction else 0.0
    blend(w, 1.0, g, -s.lr * trust, size)


@row_function
def _lars(w: int, g: int, m: int, size: int, s: Settings) -> None:
    weight_norm = math.sqrt(sum_of_squares(w, size))
    divisor = math.sqrt(sum_of_squares(g, size)) + s.weight_decay * weight_norm
    blend(g, 1.0, w, s.weight_decay, size)
    blend(m, s.momentum, g, s.lr * s.eta * weight_norm / divisor if divisor else 0.0, size)
    blend(w, 1.0, m, -1.0, size)


@row_function
def _counted(w: int, g: int, spare: int, row: int, size: int, table: ShardAddresses, s: Settings) -> None:
    """Apply row-wise Adagrad with fbgemm's counter-based regularization or CowClip. `spare` is a scratch row."""
    last = table.prev_iter + row * 4
    counter = table.row_counter + row * 4
    gap = s.step - load1(last) if load1(last) else 1.0
    count = 1 + load1(counter) * (2 ** (-gap / s.halflife) if s.halflife else 1.0)
    store(counter, count)
    store(last, s.step)
    scale(spare, g, 1.0, size)
    blend(spare, 1.0, w, s.weight_decay if table.decay == _L2 else 0.0, size)
    rate = plain_rate = float(_rowwise_rate(spare, table.momentum1 + row * 4, size, table.dim, s))
    keep = 1.0
    if s.cowclip:
        limit = count * max(s.weight_norm_coefficient * math.sqrt(sum_of_squares(w, size)), s.lower_bound)
        norm = math.sqrt(sum_of_squares(spare, size))
        rate *= limit / norm if norm > limit else 1.0
        keep -= s.weight_decay * (rate if table.decay == _L2 else s.lr)
    elif s.step > s.adjustment_iter:
        if s.counter_sgd and count > s.tail_id_threshold:
            rate = s.lr / (math.sqrt(s.adjustment_ub * count) + s.eps)
        if table.decay == _ADAGRADW:
            keep -= s.weight_decay * s.lr
            missed = keep ** (min(gap, s.step - (s.adjustment_iter or -1.0)) - 1)
            keep = keep * missed
            rate = missed * (rate if s.halflife else plain_rate * math.sqrt(count))
        else:
            keep -= s.halflife / count * s.weight_decay * (plain_rate if table.decay == _L2 else s.lr)
    blend(w, keep, g, -rate, size)


@numba.njit
def _merge(ids: np.ndarray, share: int, shares: int) -> tuple[np.ndarray, np.ndarray]:
    """Link the occurrences of each distinct id that belongs to part `share` of the `shares` parts of the work.

    Returns each distinct id's last position in `ids`, and for each position the same id's previous one, or -1.
    """
    bits = 2
    while 1 << bits < 2 * len(ids):
        bits += 1
    numbers = np.full(1 << bits, -1, np.int32)
    last = np.empty(len(ids), np.int32)
    before = np.empty(len(ids), np.int32)
    mask = uint64((1 << bits) - 1)
    count = 0
    for place in range(len(ids)):
        row = ids[place]
        if shares > 1 and (row >> 4) % shares != share:  # 16 neighbours share a cache line of per-row state
            continue
        slot = (uint64(row) * uint64(0x9E3779B97F4A7C15)) >> uint64(64 - bits)
        while numbers[slot] >= 0 and ids[uint64(last[uint64(numbers[slot])])] != row:
            slot = (slot + uint64(1)) & mask
        if numbers[slot] < 0:
            numbers[slot] = count
            before[place] = -1
            last[uint64(count)] = place
            count += 1
        else:
            before[place] = last[uint64(numbers[slot])]
            last[uint64(numbers[slot])] = place
    return last[:count], before


@row_function
def _step_rows(
    table: ShardAddresses,
    s: Settings,
    rule: int,
    size: int,
    half: int,
    g: int,
    ids: np.ndarray,
    last: np.ndarray,
    before: np.ndarray,
    sources: np.ndarray,
    id_weights: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Sum the gradients of each distinct id and update its row.

    `last` and `before` come from `_merge`, and `sources` has the address of the gradient for each position in `ids`.
    `g` is the address of scratch space for three rows, with `TREE_DEPTH` more below it.
    """
    row_bytes = size >> half
    # The sum takes addresses, because handing an array to a function costs an atomic reference count.
    before_at = np.int64(before.ctypes.data)
    sources_at = np.int64(sources.ctypes.data)
    weights_at = np.int64(id_weights.ctypes.data) if len(id_weights) else 0
    parts_at = np.int64(parts.ctypes.data) if len(parts) else 0
    widened = g + size
    spare = g + 2 * size
    bias1, bias2 = 1 - s.beta1**s.step, 1 - s.beta2**s.step
    first_bytes = 4 if rule in _FIRST_IS_PER_ROW else size if table.momentum1 else 0
    second_bytes = 4 if rule in _SECOND_IS_PER_ROW else size if table.momentum2 else 0
    keep = 1 - s.lr * s.weight_decay if table.decay == _DECOUPLED else 1.0

    for number in range(len(last)):
        coming = ids[uint64(last[uint64(min(number + _AHEAD, len(last) - 1))])]
        prefetch_row(table.weight, coming, row_bytes)
        prefetch_row(table.momentum1, coming, first_bytes)
        prefetch_row(table.momentum2, coming, second_bytes)

        row = ids[uint64(last[number])]
        sum_in_tree_order(g, size, last[number], before_at, sources_at, weights_at, parts_at)

        w = stored = table.weight + row * row_bytes
        if half:
            w = widened
            for column in range(table.dim):
                store(w + 4 * column, simd.load_half(stored + 2 * column))
        m = table.momentum1 + row * first_bytes
        if s.weight_decay and table.decay == _L2 and rule != _COUNTED:
            blend(g, 1.0, w, s.weight_decay, size)

        if rule == _ROWWISE:
            blend(w, keep, g, -_rowwise_rate(g, m, size, table.dim, s), size)
        elif rule == _SGD:
            blend(w, keep, g, -s.lr, size)
        elif rule == _ADAGRAD:
            _adagrad(w, g, m, size, keep, s)
        elif rule == _LARS:
            _lars(w, g, m, size, s)
        elif rule == _COUNTED:
            _counted(w, g, spare, row, size, table, s)
        elif rule in (_ADAM, _PARTIAL_ADAM, _LAMB, _PARTIAL_LAMB):
            _adam(w, g, row, size, table, s, bias1, bias2)

        if s.max_norm:
            scale(w, w, min(s.max_norm / math.sqrt(sum_of_squares(w, size)), 1.0), size)
        if half:
            step_key = uint64(table.key) ^ (uint64(s.step) * uint64(0xD1B54A32D192ED03))
            number = table.first_row + (simd.load_int32(table.slot_records + 16 * row) if table.slot_records else row)
            row_key = step_key + uint64(number) * uint64(0xAEF17502108EF2D9)
            round_to_half(stored, w, table.first_column, table.dim, row_key)


_IDS, _WEIGHTS, _PARTS = types.int64[::1], types.float32[::1], types.int32[::1]
_ENTRIES = types.Tuple((_IDS, _IDS, _WEIGHTS, _PARTS))


@numba.njit(_ENTRIES(_IDS, _IDS, _WEIGHTS, _PARTS, types.int64, types.int64, types.int64), cache=True, nogil=True)
def _pooled_entries(
    ids: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    sample_parts: np.ndarray,
    samples: int,
    at: int,
    size: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each id: itself, the address of its bag's gradient, its weight and its microbatch. The bags lie from `at`.

    With microbatches the entries go sample by sample, so that those of one microbatch are neighbours.
    """
    first, count = offsets[0], offsets[-1] - offsets[0]
    features = (len(offsets) - 1) // samples
    sources = np.empty(count, np.int64)
    if not len(sample_parts):
        for bag in range(features * samples):
            for place in range(offsets[bag] - first, offsets[bag + 1] - first):
                sources[uint64(place)] = at + bag * size
        return ids[first : first + count], sources, weights[first : first + count], sample_parts
    ordered_ids, parts = np.empty(count, np.int64), np.empty(count, np.int32)
    ordered_weights = np.empty(count if len(weights) else 0, np.float32)
    entry = uint64(0)
    for sample in range(samples):
        for bag in range(sample, features * samples, samples):
            for place in range(offsets[bag], offsets[bag + 1]):
                ordered_ids[entry] = ids[uint64(place)]
                sources[entry] = at + bag * size
                parts[entry] = sample_parts[sample]
                if len(weights):
                    ordered_weights[entry] = weights[uint64(place)]
                entry += uint64(1)
    return ordered_ids, sources, ordered_weights, parts


_SHARD, _SETTINGS = numba.typeof(ShardAddresses()), numba.typeof(Settings())
_SHARES = types.int64, types.int64


@numba.njit(
    types.void(_SHARD, _SETTINGS, _IDS, _IDS, _WEIGHTS, _PARTS, *_SHARES), cache=True, nogil=True, error_model="numpy"
)
def update_rows(
    table: ShardAddresses,
    s: Settings,
    ids: np.ndarray,
    sources: np.ndarray,
    id_weights: np.ndarray,
    parts: np.ndarray,
    share: int,
    shares: int,
) -> None:
    """Step one table. `sources` has the address of each id's gradient, and `parts` its microbatch, ascending.

    `id_weights` and `parts` may be empty. Calls with the same `shares` touch different rows, and may run at once.
    """
    size = 4 * table.padded_dim
    last, before = _merge(ids, share, shares)
    scratch = np.zeros((TREE_DEPTH + 3, table.padded_dim), np.float32)
    g = np.int64(scratch.ctypes.data) + TREE_DEPTH * size
    usual = table.rule == _ROWWISE and not table.half
    # The same code each time: constants let the compiler drop its loops and branches for the usual cases.
    if usual and size == 64:
        _step_rows(table, s, _ROWWISE, 64, 0, g, ids, last, before, sources, id_weights, parts)
    elif usual and size == 128:
        _step_rows(table, s, _ROWWISE, 128, 0, g, ids, last, before, sources, id_weights, parts)
    elif usual and size == 256:
        _step_rows(table, s, _ROWWISE, 256, 0, g, ids, last, before, sources, id_weights, parts)
    elif usual and size == 512:
        _step_rows(table, s, _ROWWISE, 512, 0, g, ids, last, before, sources, id_weights, parts)
    else:
        _step_rows(table, s, table.rule, size, table.half, g, ids, last, before, sources, id_weights, parts)
    keep_alive(scratch, before)


@numba.njit(
    types.void(_SHARD, _SETTINGS, _IDS, _IDS, _WEIGHTS, _PARTS, types.float32[:, :], *_SHARES), cache=True, nogil=True
)
def update_bags(
    table: ShardAddresses,
    s: Settings,
    ids: np.ndarray,
    offsets: np.ndarray,
    id_weights: np.ndarray,
    sample_parts: np.ndarray,
    gradient: np.ndarray,
    share: int,
    shares: int,
) -> None:
    """Apply one step after a pooled lookup. `offsets` bound the table's bags in `ids`, feature after feature.

    `gradient` has a row for each sample, with the features side by side. `sample_parts` has each one's microbatch.
    """
    size = 4 * table.padded_dim
    samples = len(gradient)
    # Packed side by side, the bags' gradients stay in the cache while ids visit them in any order.
    packed = np.empty((len(offsets), table.padded_dim), np.float32)
    packed_at = np.int64(packed.ctypes.data)
    for feature in range((len(offsets) - 1) // samples):
        for sample in range(samples):
            source = np.int64(gradient.ctypes.data) + sample * gradient.strides[0] + feature * size
            prefetch_row(source + _AHEAD * gradient.strides[0], 0, size)
            scale(packed_at + (feature * samples + sample) * size, source, 1.0, size)
    entry_ids, sources, weights, parts = _pooled_entries(
        ids, offsets, id_weights, sample_parts, samples, packed_at, size
    )
    update_rows(table, s, entry_ids, sources, weights, parts, share, shares)
    keep_alive(packed, sources)
