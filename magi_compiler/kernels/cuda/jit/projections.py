"""`operations.Projections` in one launch. A program computes a block of columns of one result, over all of k.

Sums are in float32, and each step of the epilogue is rounded as in eager. An RMS norm's factor for a row is applied to
the sums, so that the weights can be read before it is known.
"""

import triton
import triton.language as tl

from magi_compiler.kernels.cuda.jit.activations import activate


@triton.jit
def _load_terms(starts, ks, K: tl.constexpr, BLOCK_K: tl.constexpr):
    if K % BLOCK_K == 0:
        return tl.load(starts + ks[None, :])
    else:
        return tl.load(starts + ks[None, :], ks[None, :] < K, 0.0)


@triton.jit
def _add_products(sums, weights, x):
    """A single row keeps a sum for each term, to be reduced once at the end. More rows use the tensor cores."""
    if x.shape[0] == 1:
        return sums + weights.to(tl.float32) * x.to(tl.float32)
    else:
        return tl.dot(weights, x.T, sums)  # the weights go on the left, where the tensor cores' tile is widest


@triton.jit
def _finish(sums, factors, bias, columns, EPILOGUE: tl.constexpr, DTYPE: tl.constexpr, BLOCK_M: tl.constexpr):
    if BLOCK_M == 1:
        y = tl.sum(sums, 1)[None, :] * factors
    else:
        y = sums.T * factors
    if bias is not None:
        y += tl.load(bias + columns).to(tl.float32)[None, :]
    return activate(y.to(DTYPE).to(tl.float32), EPILOGUE).to(DTYPE).to(tl.float32)


@triton.jit
def project(
    m,
    x,
    norm,
    weight0,
    weight1,
    weight2,
    bias0,
    bias1,
    bias2,
    gate,
    residual,
    out0,
    out1,
    out2,
    K: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    EPILOGUE0: tl.constexpr,
    EPILOGUE1: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Absent tensors are None. With `weight1` but no `out1`, the results of the two weights are multiplied."""
    IS_PRODUCT: tl.constexpr = weight1 is not None and out1 is None
    DTYPE: tl.constexpr = x.dtype.element_ty
    BLOCKS0: tl.constexpr = (N0 + BLOCK_N - 1) // BLOCK_N
    BLOCKS1: tl.constexpr = (N1 + BLOCK_N - 1) // BLOCK_N
    block, n, weight, out = tl.program_id(0), tl.full((), N0, tl.int32), weight0, out0
    if out1 is not None:
        is_later = block >= BLOCKS0
        block, n = tl.where(is_later, block - BLOCKS0, block), tl.where(is_later, N1, n)
        weight, out = tl.where(is_later, weight1, weight), tl.where(is_later, out1, out)
        if bias0 is not None:
            bias0 = tl.where(is_later, bias1, bias0)
        if out2 is not None:
            is_later &= block >= BLOCKS1
            block, n = tl.where(is_later, block - BLOCKS1, block), tl.where(is_later, N2, n)
            weight, out = tl.where(is_later, weight2, weight), tl.where(is_later, out2, out)
            if bias0 is not None:
                bias0 = tl.where(is_later, bias2, bias0)

    # Beyond an edge, the last row or column is read again, and its results are not stored.
    first_row, rows = tl.program_id(1).to(tl.int64) * BLOCK_M, tl.arange(0, BLOCK_M)
    m -= tl.program_id(1) * BLOCK_M
    columns = block * BLOCK_N + tl.arange(0, BLOCK_N)
    columns_read = tl.minimum(columns, n - 1)
    x_starts = x + first_row * K + tl.minimum(rows, m - 1)[:, None] * K
    weight_starts = columns_read.to(tl.int64)[:, None] * K
    places, is_inside = rows[:, None] * n + columns[None, :], (rows < m)[:, None] & (columns < n)[None, :]
    if residual is not None:  # read first, so that the wait overlaps that for the weights
        addends = tl.load(residual + first_row * n + places, is_inside)

    sums = tl.zeros((BLOCK_N, BLOCK_K if BLOCK_M == 1 else BLOCK_M), tl.float32)
    other_sums, squares = sums, tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in tl.range(0, K, BLOCK_K, loop_unroll_factor=4 if BLOCK_M == 1 else 1):
        ks = start + tl.arange(0, BLOCK_K)
        weights = _load_terms(weight + weight_starts, ks, K, BLOCK_K)
        if IS_PRODUCT:
            other_weights = _load_terms(weight1 + weight_starts, ks, K, BLOCK_K)
        terms = _load_terms(x_starts, ks, K, BLOCK_K)
        if norm is not None:
            wide = terms.to(tl.float32)
            squares += wide * wide
            terms = (wide if BLOCK_M == 1 else terms) * _load_terms(norm, ks, K, BLOCK_K)
        sums = _add_products(sums, weights, terms)
        if IS_PRODUCT:
            other_sums = _add_products(other_sums, other_weights, terms)

    factors = 1.0
    if norm is not None:
        factors = tl.rsqrt(tl.sum(squares, 1) / K + EPSILON)[:, None]
    y = _finish(sums, factors, bias0, columns_read, EPILOGUE0, DTYPE, BLOCK_M)
    if IS_PRODUCT:
        y *= _finish(other_sums, factors, bias1, columns_read, EPILOGUE1, DTYPE, BLOCK_M)
    if gate is not None:
        y *= tl.load(gate + first_row * n + places, is_inside).to(tl.float32)
    if residual is not None:
        y = y.to(DTYPE).to(tl.float32) + addends.to(tl.float32)
    tl.store(out + first_row * n + places, y.to(DTYPE), is_inside)
