// A product that leaves out the dead rows of x, such as those of padded tokens, and takes their sums as zero.
//
// The live rows make a smaller problem, whose epilogue puts each row back in its place. With many of them, the tiles
// read them where they lie. A few are copied together first, since the drivers for few rows need them evenly spaced.
#pragma once
#include "gemm.h"

namespace {

constexpr int64_t THREAD_BYTES = 64 << 10;  // of dead rows that are worth a thread

// Every activation leaves zero as it is, so only the gate and the residual remain. The gate counts if it is not finite.
inline void finish_dead_row(const Problem& p, Product product, Epilogue epilogue, int64_t row) {
  const int64_t columns = product.weight.rows, size = p.result_bytes;
  const auto start = [&](const Rows& rows) { return rows.data + row * rows.step * size; };
  if (product.gate.data) {
    Vector zeros[GROUP_COLUMNS / LANES] = {};
    product.bias = nullptr, product.activation = NONE;
    for (int64_t at = 0; at < columns; at += GROUP_COLUMNS) {
      epilogue(p, product, {zeros, 0, {row, row + 1}, {at, smaller(at + GROUP_COLUMNS, columns)}});
    }
  } else if (product.residual.data) {
    memcpy(start(product.out), start(product.residual), columns * size);
  } else {
    memset(start(product.out), 0, columns * size);
  }
}

inline int multiply_live_rows(Problem& p, const Gemm& gemm, const Operand& dead) {
  if (!p.x.has_dense_rows()) return DECLINED;
  const int64_t all = p.x.rows, row_bytes = p.x.terms * p.result_bytes;
  int64_t* const rows = (int64_t*)scratch<2>(all * sizeof(int64_t));  // the live ones, and from the end the dead ones
  if (!rows) return NO_MEMORY;
  int64_t live = 0;
  for (int64_t row = 0, end = all; row < all; row++) {
    rows[((const uint8_t*)dead.data)[row * dead.strides[0]] ? --end : live++] = row;
  }
  if (live == all) return multiply(p, gemm);
  const int threads = threads_for((all - live) * p.columns() * p.result_bytes, THREAD_BYTES, p.threads);
  in_parallel(threads, all - live, [&](int64_t task, int) {
    for (int64_t i = 0; i < p.count; i++) finish_dead_row(p, p.products[i], gemm.epilogue, rows[all - 1 - task]);
  });
  if (live == 0) return DONE;
  p.places = rows, p.x.rows = live, p.is_x_spread = live > SWAPPED_ROWS;
  if (!p.is_x_spread) {
    char* const copy = (char*)scratch<3>(live * row_bytes);
    if (!copy) return NO_MEMORY;
    for (int64_t at = 0; at < live; at++) {
      memcpy(copy + at * row_bytes, p.x.data + rows[at] * p.x.row_step * p.result_bytes, row_bytes);
    }
    p.x.data = copy, p.x.row_step = p.x.terms;
  }
  return multiply(p, gemm);
}

}  // namespace
