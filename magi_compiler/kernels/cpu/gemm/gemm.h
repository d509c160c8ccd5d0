// The GEMM core. A `Gemm` is the record of the routines for one arithmetic and one type of weight, and `multiply` picks
// a driver by the shape of the problem:
//
//   blocked.h    many rows, with the packers of packing.h and the microkernel of tile.h
//   dots.h       few rows, and weights whose rows are dense
//   by_terms.h   few rows, and weights that are stored term by term
//
// live_rows.h leaves some rows out, around any of them.
// Each driver ends in the epilogue of epilogue.h. problem.h and matrix.h have the operands, and arithmetic.h the
// instructions. Convolutions and attention have drivers of their own around the same packers and microkernel.
#pragma once
#include "blocked.h"
#include "by_terms.h"
#include "dots.h"

namespace {

constexpr int64_t TERM_ROWS = 32;              // up to which by_terms.h beats the tiles
constexpr int64_t FEW_ROWS_BYTES = 512 << 10;  // of x as words, which must stay in L2
constexpr int64_t WHOLE_ROWS = 2;              // up to which quads would leave lanes empty, or gain nothing

struct Gemm {
  const Format *x, *weight;
  Epilogue epilogue;
  const Tiles* tiles;
  bool may_swap;             // whether the arithmetic treats its two factors alike
  int64_t dot_rows;          // up to which dot products beat the tiles
  const Dots *dots, *quads;  // by their span. Each may be null, as may `by_terms`
  TermKernel by_terms;

  bool has_few_rows(const Problem& p) const {
    const int64_t bytes = p.x.rows * p.x.terms / x->terms_in_word * sizeof(Word);
    const int64_t most = by_terms && p.dense_weights() == 0 ? TERM_ROWS : dot_rows;
    return p.x.has_dense_rows() && p.x.rows <= most && (bytes <= FEW_ROWS_BYTES || p.x.rows <= QUAD);
  }
};

inline int multiply(Problem& p, const Gemm& gemm) {
  p.x.format = gemm.x;
  for (int64_t i = 0; i < p.count; i++) p.products[i].weight.format = gemm.weight;
  if (gemm.has_few_rows(p)) {
    const Dots* dots = gemm.quads && p.x.rows > WHOLE_ROWS ? gemm.quads : gemm.dots;
    if (dots && p.dense_weights() == p.count) return multiply_by_dots(p, *dots, gemm.epilogue);
    if (gemm.by_terms && p.dense_weights() == 0) return multiply_by_terms(p, gemm.by_terms, gemm.epilogue);
  }
  return multiply_blocked(p, *gemm.tiles, gemm.epilogue, gemm.may_swap);
}

}  // namespace
