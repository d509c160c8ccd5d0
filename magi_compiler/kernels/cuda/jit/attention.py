"""Attention by blocks of rows and tiles of keys, with a running softmax.

A row is one query of one head. A block has the rows of heads that share their keys and values, so it reads those once
for all of them. `few_queries` may split the keys among several blocks, since few rows would leave the GPU idle.
`many_queries` skips the tiles that a mask hides, and applies no mask in those that it shows whole. It learns which
those are from `pack_mask`.

`FALSE_BIAS` is what a False in a boolean mask adds to a score. In an additive mask, a bias up to it counts as -inf.
Strides are in elements, and each tensor's last is 1. The others of q, k, v and the result are multiples of 8.
"""

import triton
import triton.language as tl

from magi_compiler.kernels.cuda import attention as layout

INF, LOG2_E = tl.constexpr(float("inf")), tl.constexpr(1.4426950408889634)
MOST_SPLITS, SPLIT_HEADER = tl.constexpr(layout.MOST_SPLITS), tl.constexpr(layout.SPLIT_HEADER)
ROW_HEADER, SCANS = tl.constexpr(layout.ROW_HEADER), tl.constexpr(layout.SCANS)
ORDINARY = tl.constexpr(2.0**48)  # a score of numbers below this cannot overflow
COUNTER_TAG = tl.constexpr(0x3A5C96E1D2B487)  # 56 arbitrary bits
# The kinds of a tile's mask: none, as all its keys exist and are shown; the last key that each row sees; or the address
# of each row's booleans, biases or bits.
WHOLE, LAST_KEYS, BOOLEAN, ADDITIVE, PACKED = map(tl.constexpr, range(5))


@triton.jit
def padded(WIDTH: tl.constexpr):
    """The columns of a head, up to a power of two that `tl.dot` takes."""
    return tl.arange(0, max(16, triton.next_power_of_2(WIDTH)))[None, :]


@triton.jit
def load_heads(starts, is_wanted, WIDTH: tl.constexpr):
    """A head from each of these addresses, padded with zeros."""
    columns = padded(WIDTH)
    return tl.load(starts[:, None] + columns, is_wanted[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def _store(starts, is_wanted, total, weight, WIDTH: tl.constexpr):
    """Store the weighted means. A row whose scores are all -inf gives zeros, as it does in ATen."""
    columns = padded(WIDTH)
    mean = total * (1 / tl.where(weight == 0, 1.0, weight))[:, None]
    tl.store(starts[:, None] + columns, mean, is_wanted[:, None] & (columns < WIDTH))


@triton.jit
def _place(heads, group, queries, ROWS: tl.constexpr):
    """This block's batch, its head of k and v, and its first row. The last rows go first, as they see the most keys."""
    blocks = tl.cdiv(queries * group, ROWS)
    pair = tl.program_id(0) // blocks
    return pair // heads, pair % heads, (blocks - 1 - tl.program_id(0) % blocks) * ROWS


@triton.jit
def _no_keys_yet(ROWS: tl.constexpr, V_WIDTH: tl.constexpr):
    """The running softmax of each row: its weighted sum of values, its highest score, and its sum of weights."""
    total = tl.zeros((ROWS, padded(V_WIDTH).shape[1]), tl.float32)
    return total, tl.full((ROWS,), -INF, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def _add_tile(
    running, q, sources, mask, start, scale, factor,
    MASK: tl.constexpr, FALSE_BIAS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Add the keys from `start` on to the running softmax. Scores are kept in units of `factor` powers of two."""
    total, top, weight = running
    k, k_token, v, v_token, keys = sources
    columns, every = tl.arange(0, KEYS), tl.full((KEYS,), True, tl.int1)
    at = start + columns
    is_key = every if MASK == WHOLE else at < keys
    if MASK == BOOLEAN or MASK == ADDITIVE:
        given = tl.load(mask[:, None] + at[None, :], is_key[None, :], 0 if MASK == BOOLEAN else -INF)
    if MASK == PACKED:
        words = tl.zeros((q.shape[0], KEYS), tl.int32)
        for word in tl.static_range(KEYS // 32):
            words = tl.where(columns[None, :] // 32 == word, tl.load(mask + start // 32 + word)[:, None], words)
        given = words & (1 << columns[None, :] % 32)
    # Beyond the end, the last key is repeated with a bias of -inf. Zeros would make NaN of an infinite query.
    tile = load_heads(k + (at if MASK == WHOLE else tl.minimum(at, keys - 1)) * k_token, every, WIDTH)
    scores = tl.dot(q, tl.trans(tile), input_precision="tf32x3")
    if MASK == ADDITIVE:
        scores = scores * scale + tl.where(given.to(tl.float32) <= FALSE_BIAS, -INF, given.to(tl.float32))
    elif MASK == BOOLEAN or MASK == PACKED:  # a sum, so that a hidden NaN spreads as it does in ATen
        scores += tl.where(given != 0, 0.0, -INF if FALSE_BIAS == -INF else tl.where(is_key, FALSE_BIAS / scale, -INF))
    elif MASK != WHOLE:
        scores = tl.where(at[None, :] <= mask[:, None], scores, -INF)
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = tl.where(new_top == -INF, 0.0, new_top)
    weights, kept = tl.exp2((scores - base[:, None]) * factor), tl.exp2((top - base) * factor)
    values = load_heads(v + at * v_token, is_key, V_WIDTH)
    total = tl.dot(weights.to(values.dtype), values, total * kept[:, None], input_precision="tf32x3")
    return total, new_top, weight * kept + tl.sum(weights, 1)


@triton.jit
def few_queries(
    q, k, v, out, heads, group, queries, keys, scale,
    out_batch, out_head, out_token, q_batch, q_head, q_token, k_batch, k_head, k_token, v_batch, v_head, v_token,
    mask_batch, mask_head, mask_token, mask,
    IS_CAUSAL: tl.constexpr, FALSE_BIAS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The grid is (blocks, splits). With several splits, their scratch memory follows the dense result in `out`.

    That has a counter for each block, and then the running softmax of each row and split. The split that finishes last
    joins them. No state outlives a launch, so launches may overlap on several streams.
    """
    batch, kv_head, first = _place(heads, group, queries, ROWS)
    block, splits, count = tl.program_id(0), tl.num_programs(1), tl.minimum(queries * group - first, ROWS)
    pairs = tl.num_programs(0) // tl.cdiv(queries * group, ROWS)
    counters = (out + pairs.to(tl.int64) * group * queries * V_WIDTH).to(tl.pointer_type(tl.int64))
    if splits > 1:
        _start_counter(counters + block)

    is_row, row = tl.arange(0, ROWS) < count, first + tl.minimum(tl.arange(0, ROWS), count - 1)
    query, head = row // group, kv_head * group + row % group
    q = load_heads(q + batch * q_batch + head * q_head + query * q_token, is_row, WIDTH)
    sources = k + batch * k_batch + kv_head * k_head, k_token, v + batch * v_batch + kv_head * v_head, v_token, keys
    if mask is None:
        MASK: tl.constexpr = LAST_KEYS
        mask_rows = tl.minimum(query, keys - 1) if IS_CAUSAL else tl.zeros_like(query) + keys - 1
    else:
        MASK: tl.constexpr = ADDITIVE if mask.dtype.element_ty.is_floating() else BOOLEAN
        mask_rows = mask + batch * mask_batch + head * mask_head + query * mask_token
    factor = LOG2_E if MASK == ADDITIVE else LOG2_E * scale
    share = tl.cdiv(tl.cdiv(keys, splits), KEYS) * KEYS
    running = _no_keys_yet(ROWS, V_WIDTH)
    for start in range(tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, keys), KEYS):
        running = _add_tile(
            running, q, sources, mask_rows, start, scale, factor, MASK, FALSE_BIAS, WIDTH, V_WIDTH, KEYS
        )

    total, top, weight = running
    out += batch * out_batch
    if splits == 1:
        _store(out + head * out_head + query * out_token, is_row, total, weight, V_WIDTH)
    else:
        SIZE: tl.constexpr = SPLIT_HEADER + V_WIDTH
        parts = (counters + tl.cdiv(tl.num_programs(0), 2) * 2).to(tl.pointer_type(tl.float32))
        parts += ((batch * heads + kv_head) * group * queries + first) * splits * SIZE
        own, columns = parts + (tl.arange(0, ROWS) * splits + tl.program_id(1)) * SIZE, padded(V_WIDTH)
        tl.store(own, top, is_row)
        tl.store(own + 1, weight, is_row)
        tl.store(own[:, None] + SPLIT_HEADER + columns, total, is_row[:, None] & (columns < V_WIDTH))
        if _is_last(counters + block, splits):
            AT_ONCE: tl.constexpr = 256 // columns.shape[1]
            for done in range(0, count, AT_ONCE):
                some = done + tl.arange(0, AT_ONCE)
                sums, weights = _joined(parts + some * splits * SIZE, some < count, splits, factor, V_WIDTH)
                starts = (
                    out + (kv_head * group + (first + some) % group) * out_head + (first + some) // group * out_token
                )
                _store(starts, some < count, sums, weights, V_WIDTH)


@triton.jit
def _start_counter(counter):
    """Make uninitialised memory count from 0, unless another block has, which the tag in its upper bits shows."""
    found = tl.load(counter, volatile=True)
    # Threads may find different values, so they must not branch on it: an atomic may have a barrier.
    tl.atomic_cas(counter, found, tl.where(found >> 8 == COUNTER_TAG, found, COUNTER_TAG << 8), sem="relaxed")


@triton.jit
def _is_last(counter, splits):
    """Count this block as finished, and return whether all are. The last sees their stores, and wipes the tag."""
    tl.debug_barrier()  # one thread counts for all
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") & 255 == splits - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def _joined(parts, is_row, splits, factor, V_WIDTH: tl.constexpr):
    """Some rows' weighted sums of values and sums of weights, over all splits. The loads bypass the L1 cache."""
    split, columns = tl.arange(0, MOST_SPLITS)[None, :], padded(V_WIDTH)[None]
    parts, is_part = parts[:, None] + split * (SPLIT_HEADER + V_WIDTH), is_row[:, None] & (split < splits)
    tops, weights = (
        tl.load(parts, is_part, -INF, cache_modifier=".cg"),
        tl.load(parts + 1, is_part, 0.0, cache_modifier=".cg"),
    )
    is_value = is_part[:, :, None] & (columns < V_WIDTH)
    totals = tl.load(parts[:, :, None] + SPLIT_HEADER + columns, is_value, 0.0, cache_modifier=".cg")
    top = tl.max(tops, 1)
    kept = tl.exp2((tops - tl.where(top == -INF, 0.0, top)[:, None]) * factor)
    return tl.sum(totals * kept[:, :, None], 1), tl.sum(weights * kept, 1)


@triton.jit
def is_odd(tile):
    """1 for each NaN, infinity or huge number, and else 0."""
    return tl.where(tl.abs(tile.to(tl.float32)) < ORDINARY, 0, 1)


@triton.jit
def many_queries(
    q, k, v, out, heads, group, queries, keys, scale,
    out_batch, out_head, out_token, q_batch, q_head, q_token, k_batch, k_head, k_token, v_batch, v_head, v_token,
    packed, packed_batch, packed_head, packed_token, are_odd, logsumexp,
    FALSE_BIAS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The grid is the blocks. `packed` and `are_odd` are from `pack_mask`, or both None for causal attention.

    Training also gives `logsumexp`, which is contiguous. It gets 0 for a row whose scores are all -inf, as in ATen.
    """
    batch, kv_head, first = _place(heads, group, queries, ROWS)
    is_row = first + tl.arange(0, ROWS) < queries * group
    row = tl.minimum(first + tl.arange(0, ROWS), queries * group - 1)
    query, head = row // group, kv_head * group + row % group
    q = load_heads(q + batch * q_batch + head * q_head + query * q_token, is_row, WIDTH)
    sources = k + batch * k_batch + kv_head * k_head, k_token, v + batch * v_batch + kv_head * v_head, v_token, keys
    if packed is None:
        MASK: tl.constexpr = LAST_KEYS
        mask_rows = tl.minimum(query, keys - 1)
        seen_start, seen_end = 0, tl.max(mask_rows) + 1
        whole_start, whole_end = 0, tl.minimum(first // group + 1, keys)
    else:
        MASK: tl.constexpr = PACKED
        headers = packed + batch * packed_batch + head * packed_head + query * packed_token
        mask_rows = headers + ROW_HEADER
        # In ATen even a hidden NaN reaches the result, so nothing is skipped if there may be one.
        scans = are_odd + (batch * heads + kv_head) * SCANS + tl.arange(0, SCANS)
        has_odd = tl.max(tl.load(scans)) + tl.max(is_odd(q)) > 0
        seen_start = tl.where(has_odd, 0, tl.min(tl.load(headers)) // KEYS * KEYS)
        seen_end = tl.where(has_odd, keys, tl.max(tl.load(headers + 1)))
        whole_start, whole_end = tl.cdiv(tl.max(tl.load(headers + 2)), KEYS) * KEYS, tl.min(tl.load(headers + 3))
    whole, factor = tl.maximum(whole_end // KEYS * KEYS - whole_start, 0), LOG2_E * scale
    running = _no_keys_yet(ROWS, V_WIDTH)
    for start in range(whole_start, whole_start + whole, KEYS):
        running = _add_tile(running, q, sources, None, start, scale, factor, WHOLE, FALSE_BIAS, WIDTH, V_WIDTH, KEYS)
    for step in range(seen_start, seen_end - whole, KEYS):
        edge = step + tl.where(step < whole_start, 0, whole)
        running = _add_tile(running, q, sources, mask_rows, edge, scale, factor, MASK, FALSE_BIAS, WIDTH, V_WIDTH, KEYS)
    total, top, weight = running
    if logsumexp is not None:
        places = (batch.to(tl.int64) * heads * group + head) * queries + query
        tl.store(logsumexp + places, tl.where(weight == 0, 0.0, top * scale + tl.log(weight)), is_row)
    _store(out + batch * out_batch + head * out_head + query * out_token, is_row, total, weight, V_WIDTH)


@triton.jit
def pack_mask(
    k, v, are_odd, scans, heads, keys, k_batch, k_head, k_token, v_batch, v_head, v_token,
    mask_batch, mask_head, mask_token, mask, packed, mask_heads, queries, words,
    FALSE_BIAS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
):  # fmt: skip
    """Prepare for `many_queries`. The first `scans` blocks search k and v for odd numbers, and each other packs a row.

    A packed row has a bit for each key, after a header with two ranges of keys: outside the first, no key matters, and
    inside the second, all are shown.
    """
    block = tl.program_id(0)
    if block < scans:
        batch, head = block // SCANS // heads, block // SCANS % heads
        k, v = k + batch * k_batch + head * k_head, v + batch * v_batch + head * v_head
        has_odd = tl.maximum(_scan(k, k_token, keys, WIDTH), _scan(v, v_token, keys, V_WIDTH))
        tl.store(are_odd + block, has_odd)
    else:
        row = block - scans
        plane = row // queries
        mask += plane // mask_heads * mask_batch + plane % mask_heads * mask_head + row % queries * mask_token
        _pack_row(mask, keys, packed + row.to(tl.int64) * (ROW_HEADER + words), words, FALSE_BIAS)


@triton.jit
def _scan(x, x_token, keys, WIDTH: tl.constexpr):
    """1 if this block's share of a head's tokens has an odd number, and else 0."""
    TOKENS: tl.constexpr = 2048 // padded(WIDTH).shape[1]
    found = tl.zeros((TOKENS, padded(WIDTH).shape[1]), tl.int32)
    for start in range(tl.program_id(0) % SCANS * TOKENS, keys, SCANS * TOKENS):
        at = start + tl.arange(0, TOKENS)
        found |= is_odd(load_heads(x + at * x_token, at < keys, WIDTH))
    return tl.max(found)


@triton.jit
def _pack_row(mask, keys, packed, words, FALSE_BIAS: tl.constexpr):
    """Write one row's bits and header. The ranges are rounded to whole words."""
    seen_start, seen_end, whole_start, whole_end, whole_words = keys, 0, keys, 0, 0
    for first in range(0, words, 32):
        word = first + tl.arange(0, 32)
        at = word[:, None] * 32 + tl.arange(0, 32)[None, :]
        bits = tl.sum(tl.load(mask + at, at < keys, 0).to(tl.int32) << at % 32, 1)
        tl.store(packed + ROW_HEADER + word, bits, word < words)
        seen_start = tl.minimum(seen_start, tl.min(tl.where(bits != 0, word * 32, keys)))
        seen_end = tl.maximum(seen_end, tl.max(tl.where(bits != 0, word * 32 + 32, 0)))
        whole_start = tl.minimum(whole_start, tl.min(tl.where(bits == -1, word * 32, keys)))
        whole_end = tl.maximum(whole_end, tl.max(tl.where(bits == -1, word * 32 + 32, 0)))
        whole_words += tl.sum(tl.where(bits == -1, 1, 0))
    if FALSE_BIAS != -INF:  # a row that is all False then attends to every key
        seen_start, seen_end = tl.where(seen_end == 0, 0, seen_start), tl.where(seen_end == 0, keys, seen_end)
    tl.store(packed, seen_start)
    tl.store(packed + 1, tl.minimum(seen_end, keys))
    tl.store(packed + 2, whole_start)
    tl.store(packed + 3, tl.where(whole_end - whole_start == whole_words * 32, whole_end, 0))
