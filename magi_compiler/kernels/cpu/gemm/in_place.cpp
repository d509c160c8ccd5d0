// out = activation(x @ weight^T + bias) * gate + residual, for one or several weights that are read where they lie.
//
// A library packs a weight before it multiplies, and so must copy all of it at each call or keep a copy. These kernels
// pack only what is about to be multiplied, into a thread's cache. With few rows they pack no weight at all.
#include "../common/module.h"
#include "live_rows.h"

namespace {

template <typename T> constexpr Gemm float_gemm() {
  using Arithmetic = ArithmeticFor<T>;
  using Reader = ReaderFor<T>;
  constexpr int64_t DOT_ROWS = 2 * LANES * 7 / 8;  // more rows nearly fill two vectors, and the tiles are then faster
  Gemm gemm{&FORMAT<Reader>, &FORMAT<Reader>, finish<T>, &TILES<Arithmetic>, true, DOT_ROWS};
  if constexpr (Reader::IS_VERBATIM && LANES > QUAD) {
    gemm.dots = &DOTS<Arithmetic, Reader, LANES, WHOLE_ROWS>, gemm.quads = &DOTS<Arithmetic, Reader, QUAD>;
  } else {
    gemm.dots = &DOTS<Arithmetic, Reader, LANES>;
  }
  gemm.by_terms = add_lines<Arithmetic, T>;
  return gemm;
}

template <typename T> constexpr Gemm GEMM = float_gemm<T>();

// One row gains by pairs of bfloat16 even with no instruction for them: a mask and a shift beat two widenings.
using PairReader = Verbatim<uint16_t>;
constexpr Gemm ROW_OF_PAIRS{&FORMAT<PairReader>, &FORMAT<PairReader>, finish<BFloat16>, nullptr, false, 1,
                            &DOTS<Pairs, PairReader, LANES, 1>};

template <typename T> int linear(const Call* call) {
  Problem p;
  if (!read_problem(*call, *(const Parameters*)call->parameters, sizeof(typename T::Element), p)) return DECLINED;
  if constexpr (std::is_same_v<T, BFloat16> && !HAS_PAIRS) {
    if (p.x.rows == 1 && p.x.has_dense_rows() && p.dense_weights() == p.count) return multiply(p, ROW_OF_PAIRS);
  }
  return p.x.rows ? multiply(p, GEMM<T>) : DONE;
}

// The first parameter is the position of the operand that flags the dead rows, and the others are those of `linear`.
template <typename T> int masked_linear(const Call* call) {
  Problem p;
  if (!read_problem(*call, *(const Parameters*)(call->parameters + 1), sizeof(typename T::Element), p)) return DECLINED;
  return p.x.rows ? multiply_live_rows(p, GEMM<T>, call->operands[call->parameters[0]]) : DONE;
}

// One product for each expert, on its own range of rows. Rows that are left over at the end become zero.
template <typename T> int grouped_linear(const Call* call) {
  using Element = typename T::Element;
  const Operand* const given = call->operands;
  const Operand &x = given[0], &weights = given[1], &ends = given[2], &out = given[3];
  const auto from = [](const Operand& each, int64_t index) { return (Element*)each.data + index * each.strides[0]; };
  if (ends.sizes[0] != weights.sizes[0]) return DECLINED;
  int64_t start = 0;
  for (int64_t expert = 0; expert < weights.sizes[0]; expert++) {
    const int64_t end = ((const int32_t*)ends.data)[expert * ends.strides[0]];
    if (end < start || end > x.sizes[0]) return DECLINED;
    const int64_t x_sizes[] = {end - start, x.sizes[1]}, out_sizes[] = {end - start, out.sizes[1]};
    const Operand parts[] = {{from(x, start), 2, x_sizes, x.strides},
                             {from(weights, expert), 2, weights.sizes + 1, weights.strides + 1},
                             {},
                             {from(out, start), 2, out_sizes, out.strides}};
    Call part = *call;
    part.operands = parts;
    if (const int status = linear<T>(&part); status != DONE) return status;
    start = end;
  }
  memset(from(out, start), 0, (x.sizes[0] - start) * out.sizes[1] * sizeof(Element));
  return DONE;
}

}  // namespace

MAGI_MODULE({"float32", linear<Float32>}, {"bfloat16", linear<BFloat16>}, {"masked float32", masked_linear<Float32>},
            {"masked bfloat16", masked_linear<BFloat16>}, {"grouped float32", grouped_linear<Float32>},
            {"grouped bfloat16", grouped_linear<BFloat16>})
