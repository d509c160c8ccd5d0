"""The backward of attention with a boolean mask, in two launches that need no atomics.

`by_queries` gives the gradient of q, and `by_keys` those of k and v, summed over the heads that share them. Both
compute the weights again from the logsumexp. They skip the tiles that the mask hides, and the blocks of queries whose
gradient is all zeros, as that of padding is. Where there is a NaN or a huge number they skip nothing, since in ATen it
would spread through a weight of zero.

The mask comes packed by `attention.pack_mask`. Strides are as in that file, and the logsumexp is contiguous.
"""

import triton
import triton.language as tl

from magi_compiler.kernels.cuda.jit.attention import INF, LOG2_E, ROW_HEADER, SCANS, is_odd, load_heads, padded


@triton.jit
def _load_tokens(head, stride, start, count, TOKENS: tl.constexpr, WIDTH: tl.constexpr):
    tokens = tl.arange(0, TOKENS)
    return load_heads(head + start * stride + tokens * stride, tokens < count - start, WIDTH)


@triton.jit
def _store_tokens(gradient, batch, head, heads, start, count, values, WIDTH: tl.constexpr):
    """Store some tokens of a head, in a dense tensor whose tokens come before its heads."""
    tokens, columns = (start + tl.arange(0, values.shape[0]))[:, None], padded(WIDTH)
    places = ((batch * count + tokens) * heads + head) * WIDTH + columns
    tl.store(gradient + places, values, (tokens < count) & (columns < WIDTH))


@triton.jit
def _zeros(TOKENS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.zeros((TOKENS, padded(WIDTH).shape[1]), tl.float32)


@triton.jit
def _bias(bits, start, offsets, keys, false_bias, KEYS: tl.constexpr):
    """What the mask adds to a tile's scores. `bits` points into each query's row, and `offsets` count from `start`."""
    words = tl.zeros((bits + offsets).shape, tl.int32)
    for first in tl.static_range(0, KEYS, 32):
        word = tl.load(bits + (start + first) // 32, start + first < keys, 0)
        words = tl.where(offsets // 32 == first // 32, word, words)
    return tl.where(words & (1 << offsets % 32) != 0, 0.0, tl.where(offsets < keys - start, false_bias, -INF))


@triton.jit
def by_queries(
    q, k, v, out, gradient, logsumexp, packed, are_odd, means, ranges, of_q, batches, heads, queries, keys, scale,
    q_batch, q_head, q_token, k_batch, k_head, k_token, v_batch, v_head, v_token, out_batch, out_head, out_token,
    gradient_batch, gradient_head, gradient_token, packed_batch, packed_head, packed_token,
    FALSE_BIAS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A block takes `ROWS` queries of one head. The last queries go first, as they see the most keys.

    For `by_keys`, it writes each query's weighted mean of its weights' gradients, and the block's own two ranges of
    keys, which mean what those in a packed row's header do.
    """
    blocks, pair = tl.cdiv(queries, ROWS), (tl.program_id(0) % (batches * heads)).to(tl.int64)
    batch, head, block = pair // heads, pair % heads, blocks - 1 - tl.program_id(0) // (batches * heads)
    first, rows = block * ROWS, tl.minimum(block * ROWS + tl.arange(0, ROWS), queries - 1)
    is_row = first + tl.arange(0, ROWS) < queries
    q = _load_tokens(q + batch * q_batch + head * q_head, q_token, first, queries, ROWS, WIDTH)
    out = _load_tokens(out + batch * out_batch + head * out_head, out_token, first, queries, ROWS, V_WIDTH)
    gradient += batch * gradient_batch + head * gradient_head
    gradient = _load_tokens(gradient, gradient_token, first, queries, ROWS, V_WIDTH)
    shift = tl.load(logsumexp + pair * queries + rows) * LOG2_E
    mean = tl.sum(gradient.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(means + pair * queries + rows, mean, is_row)

    headers = packed + batch * packed_batch + head * packed_head + rows * packed_token
    size = tl.sum(tl.abs(gradient.to(tl.float32)))
    is_whole = tl.max(tl.load(are_odd + pair // GROUP * SCANS + tl.arange(0, SCANS))) + tl.max(is_odd(q)) + is_odd(size)
    seen_start = tl.where(is_whole > 0, 0, tl.min(tl.load(headers)) // STEP * STEP)
    seen_end = tl.where(is_whole > 0, keys, tl.where(size == 0, 0, tl.max(tl.load(headers + 1))))
    whole_start, whole_end = tl.max(tl.load(headers + 2)), tl.min(tl.load(headers + 3))
    ranges += (pair * blocks + block) * ROW_HEADER
    tl.store(ranges, seen_start)
    tl.store(ranges + 1, seen_end)
    tl.store(ranges + 2, whole_start)
    tl.store(ranges + 3, whole_end)

    k, v = k + batch * k_batch + head // GROUP * k_head, v + batch * v_batch + head // GROUP * v_head
    total = _zeros(ROWS, WIDTH)
    for start in range(seen_start, seen_end, STEP):
        key = _load_tokens(k, k_token, start, keys, STEP, WIDTH)
        scores = tl.dot(q, tl.trans(key))
        of_weights = tl.dot(gradient, tl.trans(_load_tokens(v, v_token, start, keys, STEP, V_WIDTH)))
        if (start < whole_start) | (start + STEP > whole_end):
            bits = headers[:, None] + ROW_HEADER
            scores += _bias(bits, start, tl.arange(0, STEP)[None, :], keys, FALSE_BIAS / scale, STEP)
        of_scores = tl.exp2(scores * (scale * LOG2_E) - shift[:, None]) * (of_weights - mean[:, None])
        total = tl.dot(of_scores.to(key.dtype), key, total)
    _store_tokens(of_q, batch, head, heads, first, queries, total * scale, WIDTH)


@triton.jit
def _queries_that_see(ranges, blocks, first, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Two ranges of a group's queries: none outside the first needs these keys, and all in the second see them."""
    seen_start, seen_end, whole_start, whole_end = blocks, 0, blocks, blocks
    for done in range(0, blocks, 128):
        block = done + tl.arange(0, 128)
        is_seen, is_whole = block < 0, block < blocks
        for head in range(GROUP):
            own = ranges + (head * blocks + tl.minimum(block, blocks - 1)) * ROW_HEADER
            is_seen |= (block < blocks) & (tl.load(own) < first + ROWS) & (first < tl.load(own + 1))
            is_whole &= (tl.load(own + 2) <= first) & (first + ROWS <= tl.load(own + 3))
        seen_start = tl.minimum(seen_start, tl.min(tl.where(is_seen, block, blocks)))
        seen_end = tl.maximum(seen_end, tl.max(tl.where(is_seen, block + 1, 0)))
        whole_start = tl.minimum(whole_start, tl.min(tl.where(is_whole, block, blocks)))
        whole_end = tl.minimum(whole_end, tl.min(tl.where(is_whole | (block < whole_start), blocks, block)))
    return seen_start * ROWS, seen_end * ROWS, whole_start * ROWS, whole_end * ROWS


@triton.jit
def by_keys(
    q, k, v, gradient, logsumexp, packed, means, ranges, of_k, of_v, batches, heads, queries, keys, scale,
    q_batch, q_head, q_token, k_batch, k_head, k_token, v_batch, v_head, v_token,
    gradient_batch, gradient_head, gradient_token, packed_batch, packed_head, packed_token,
    FALSE_BIAS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A block takes `ROWS` keys of one of k's `heads`. Its tiles are transposed, with a column for each query."""
    blocks, pair = tl.cdiv(queries, ROWS), (tl.program_id(0) % (batches * heads)).to(tl.int64)
    batch, head, first = pair // heads, pair % heads, tl.program_id(0) // (batches * heads) * ROWS
    k = _load_tokens(k + batch * k_batch + head * k_head, k_token, first, keys, ROWS, WIDTH)
    v = _load_tokens(v + batch * v_batch + head * v_head, v_token, first, keys, ROWS, V_WIDTH)
    ranges += pair * GROUP * blocks * ROW_HEADER
    seen_start, seen_end, whole_start, whole_end = _queries_that_see(ranges, blocks, first, GROUP, ROWS)

    q += batch * q_batch + head * GROUP * q_head
    gradient += batch * gradient_batch + head * GROUP * gradient_head
    packed += batch * packed_batch + head * GROUP * packed_head + ROW_HEADER
    logsumexp, means = logsumexp + pair * GROUP * queries, means + pair * GROUP * queries
    k_total, v_total = _zeros(ROWS, WIDTH), _zeros(ROWS, V_WIDTH)
    for step in range(tl.cdiv(tl.minimum(seen_end, queries) - seen_start, STEP) * GROUP):
        start, member = seen_start + step // GROUP * STEP, step % GROUP
        rows = start + tl.arange(0, STEP)
        query = _load_tokens(q + member * q_head, q_token, start, queries, STEP, WIDTH)
        of_out = _load_tokens(gradient + member * gradient_head, gradient_token, start, queries, STEP, V_WIDTH)
        shift = tl.load(logsumexp + member * queries + rows, rows < queries, 0.0) * LOG2_E
        mean = tl.load(means + member * queries + rows, rows < queries, 0.0)
        scores = tl.dot(k, tl.trans(query))
        if (start < whole_start) | (start + STEP > whole_end):
            within = tl.minimum(tl.arange(0, STEP), queries - 1 - start) * packed_token.to(tl.int32)
            bits = packed + member * packed_head + start * packed_token + within[None, :]
            scores += _bias(bits, first, tl.arange(0, ROWS)[:, None], keys, FALSE_BIAS / scale, ROWS)
        weights = tl.exp2(scores * (scale * LOG2_E) - shift[None, :])
        v_total = tl.dot(weights.to(of_out.dtype), of_out, v_total)
        of_scores = weights * (tl.dot(v, tl.trans(of_out)) - mean[None, :])
        k_total = tl.dot(of_scores.to(query.dtype), query, k_total)
    _store_tokens(of_k, batch, head, heads, first, keys, k_total * scale, WIDTH)
    _store_tokens(of_v, batch, head, heads, first, keys, v_total, V_WIDTH)
