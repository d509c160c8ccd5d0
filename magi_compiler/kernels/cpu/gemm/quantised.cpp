// The products of in_place.cpp on quantised weights, which are read where they lie. kernels/quantised.py defines each
// scheme.
#include <initializer_list>

#include "../common/module.h"
#include "gemm.h"
#include "int4.h"
#include "int8.h"

namespace {

constexpr int32_t SAFE_TO_SUM = 0x70000000;   // 2^97: products with bytes do not overflow before they are scaled
constexpr int64_t DOT_ROWS = larger(8, 3 * LANES / 2);
constexpr int64_t ROUNDED_BYTES = 4 << 20;    // of x that are rounded at a time
constexpr int64_t THREAD_ELEMENTS = 1 << 14;  // of x, whose rounding is worth a thread

struct QuantisedParameters {  // as quantised.py writes them
  int64_t is_bfloat16;
  int64_t packed_block;  // the columns in a block of ATen's int4 layout, or 0 if each weight has a byte
  int64_t largest;       // the largest integer to which x is rounded, or 0 if it stays as it is
  struct {
    int64_t scales, zeros, has_bfloat16_scales;  // the first two are positions among the operands
  } weights[MAX_SIBLINGS];
  Parameters products;
};

Floats row_of_x(const Problem& p, int64_t row) {
  return {(char*)p.x.data + row * p.x.row_step * p.result_bytes, p.result_bytes == 2};
}

// Rounds batches of rows of x, and multiplies them as integers.
int multiply_rounded(const Problem& whole, int64_t largest) {
  using Rounded = Integers::Rounded;
  static constexpr Format ROWS = {sizeof(Rounded), Integers::TERMS, true, decode<Verbatim<Rounded>>};
  static constexpr Format WEIGHTS = {1, Integers::TERMS, false, decode<Integers>};
  static constexpr Gemm gemm{&ROWS, &WEIGHTS, finish_integers, &TILES<Integers>, false, DOT_ROWS,
                             &DOTS<Integers, Integers, LANES>};
  const int64_t terms = whole.x.terms, row_bytes = (divide_up(terms * sizeof(Rounded), 64) | 1) * 64;
  const int64_t batch = divide_up(whole.x.rows, divide_up(whole.x.rows, larger(8 * STRIP, ROUNDED_BYTES / row_bytes)));
  char* memory = (char*)scratch<1>(batch * (row_bytes + sizeof(RoundedRow)));
  if (!memory) return NO_MEMORY;
  float* steps = (float*)(memory + batch * row_bytes);
  uint32_t* excesses = (uint32_t*)steps + batch;
  Problem p = whole;
  p.x = {memory, 0, terms, row_bytes / int64_t(sizeof(Rounded)), 1};
  p.x.quantisation.scales = {steps, false}, p.x.quantisation.excesses = excesses;
  for (int64_t first = 0; first < whole.x.rows; first += batch) {
    p.x.rows = smaller(batch, whole.x.rows - first);
    in_parallel(threads_for(p.x.rows * terms, THREAD_ELEMENTS, p.threads), p.x.rows, [&](int64_t row, int) {
      Rounded* to = (Rounded*)(memory + row * row_bytes);
      const RoundedRow found = round_row(row_of_x(whole, first + row), terms, largest, to);
      steps[row] = found.step, excesses[row] = found.excess;
    });
    if (const int status = multiply(p, gemm)) return status;
    for (Product* product = p.products; product < p.products + p.count; product++) {
      for (Rows* each : {&product->gate, &product->residual, &product->out}) {
        if (each->data) each->data += p.x.rows * each->step * p.result_bytes;
      }
    }
  }
  return DONE;
}

// The kernels for few rows scale their sums last, so they need numbers that are finite and far from overflowing.
bool may_scale_last(const Problem& p) {
  for (int64_t i = 0; i < p.count; i++) {
    const Quantisation& q = p.products[i].weight.quantisation;
    if (q.groups > 1 && q.group % LANES) return false;
    if (q.packed_block && q.groups != p.products->weight.quantisation.groups) return false;
  }
  for (int64_t row = 0; row < p.x.rows; row++) {
    if (largest_magnitude(row_of_x(p, row), p.x.terms) > SAFE_TO_SUM) return false;
  }
  return true;
}

// Multiplies x as floats by weights that are converted to floats.
int multiply_floats(Problem& p, bool is_int4) {
  const bool is_bfloat16 = p.result_bytes == 2;
  const Format* x = is_bfloat16 ? &FORMAT<WidenedBFloat16> : &FORMAT<Verbatim<float>>;
  const Epilogue epilogue = is_bfloat16 ? finish<BFloat16> : finish<Float32>;
  Gemm gemm{x, is_int4 ? &INT4 : &BYTES<Float32>, epilogue, &TILES<Singles>, true, DOT_ROWS};
  if (gemm.has_few_rows(p) && may_scale_last(p)) {
    p.x.format = x;
    if (is_int4) return multiply_few_rows_by_int4(p, epilogue);
    gemm.dots = &SCALED_DOTS;
  } else if (HAS_PAIRS && is_bfloat16 && !is_int4) {
    gemm.x = &FORMAT<Verbatim<uint16_t>>, gemm.weight = &BYTES<BFloat16>, gemm.tiles = &TILES<ArithmeticFor<BFloat16>>;
  }
  return multiply(p, gemm);
}

int linear(const Call* call) {
  const auto& given = *(const QuantisedParameters*)call->parameters;
  Problem p;
  if (!read_problem(*call, given.products, given.is_bfloat16 ? 2 : 4, p) || !p.x.has_dense_rows()) return DECLINED;
  if (given.packed_block % (2 * LANES)) return DECLINED;
  for (int64_t i = 0; i < p.count; i++) {
    const Operand &scales = call->operands[given.weights[i].scales], &zeros = call->operands[given.weights[i].zeros];
    const Operand& data = call->operands[given.products.products[i].weight];
    if (!is_contiguous(data) || !is_contiguous(scales) || !is_contiguous(zeros)) return DECLINED;
    Matrix& weight = p.products[i].weight;
    if (given.packed_block && weight.rows % LANES) return DECLINED;
    if (given.packed_block) weight.terms = p.x.terms, weight.row_step = 1, weight.term_step = 0;
    const int64_t groups = scales.sizes[given.packed_block ? 0 : 1], step = scales.sizes[0] == weight.rows ? groups : 0;
    const Floats table{scales.data, given.weights[i].has_bfloat16_scales != 0};
    weight.quantisation = {table, (const int8_t*)zeros.data, groups, p.x.terms / groups, step, given.packed_block};
  }
  if (p.x.rows == 0) return DONE;
  return given.largest ? multiply_rounded(p, given.largest) : multiply_floats(p, given.packed_block);
}

}  // namespace

MAGI_MODULE({"linear", linear})
