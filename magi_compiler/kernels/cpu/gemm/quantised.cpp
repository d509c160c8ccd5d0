// Linear layers on quantised weights, which are read where they lie. kernels/quantised.py defines each scheme.
//
// The rows of x are taken in batches. A batch is prepared once, and then threads take blocks of the result's columns.
#include "../common/module.h"
#include "quantised_few_rows.h"
#include "quantised_panels.h"

namespace {

enum Operands { X, DATA, SCALES, ZEROS, BIAS, OUT };
enum Parameters { IS_BFLOAT16, HAS_BFLOAT16_SCALES, PACKED_BLOCK, LARGEST };

constexpr int64_t FEW_ROWS = 8;               // up to which unpacking into panels does not pay
constexpr int64_t BATCH_ROWS = 384;           // a multiple of TILE_ROWS
constexpr int64_t THREAD_SHARE = 1 << 14;     // multiplications
constexpr int32_t INFINITE = 0x7f800000;      // the bits of a float
constexpr int32_t SAFE_TO_SUM = 0x70000000;   // 2^97: products with bytes do not overflow before they are scaled
constexpr float LEAST_STEP = 1.1920929e-07f;  // the epsilon of float32

// The bits of the largest magnitude in a row of x. Those of NaN are the largest of all.
NOT_INLINE int32_t largest_magnitude(const Problem& p, int64_t row) {
  Ints most = {};
  for (int64_t at = 0; at < p.k; at += LANES) {
    const Ints magnitudes = (Ints)p.x.read(row * p.x_stride + at, p.k - at) & 0x7fffffff;
    most = magnitudes > most ? magnitudes : most;
  }
  int32_t found = 0;
  for (int lane = 0; lane < LANES; lane++) found = larger(found, most[lane]);
  return found;
}

INLINE Vector rounded_to_bfloat16(Vector value) {
  const Bits bits = (Bits)value;
  return value == value ? (Vector)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : value;
}

// Rounds a row to integers, with each of torchao's own roundings. A row that is not finite gives NaN throughout.
void round_row(const Problem& p, const Rows& x, int64_t row) {
  typedef IntegerArithmetic::Element Elements __attribute__((vector_size(4 * LANES / IntegerArithmetic::PER_WORD)));
  const int32_t magnitude = largest_magnitude(p, x.first + row);
  const Vector exact = (Vector)(Ints{} + magnitude) / (p.largest + 0.5f);
  const float step = __builtin_fmaxf(p.x.is_bfloat16 ? rounded_to_bfloat16(exact)[0] : exact[0], LEAST_STEP);
  const Vector inverse = splat(1 / step), high = splat(p.largest), low = -high - 1;
  auto* to = (IntegerArithmetic::Element*)(x.words + row * x.stride);
  memset(x.words + row * x.stride + x.stride - 2 * LANES, 0, 2 * sizeof(Vector));
  Bits sums = {};
  for (int64_t at = 0; at < p.k; at += LANES) {
    Vector value = p.x.read((x.first + row) * p.x_stride + at, p.k - at) * inverse;
    value = value < high ? value : high;  // before the rounding, whose addition must not fuse with the product
    value = value > low ? value : low;
    const Bits whole = (Bits)(value + ROUNDER) - (Bits)splat(ROUNDER);
    store(to + at, __builtin_convertvector(__builtin_convertvector(whole, Halves), Elements));
    sums += whole;
  }
  x.steps[row] = magnitude < INFINITE ? step : __builtin_nanf("");
  x.excesses[row] = 0;
  for (int lane = 0; lane < LANES; lane++) x.excesses[row] += sums[lane] * IntegerArithmetic::WEIGHT_OFFSET;
}

void copy_row(const Problem& p, const Rows& x, int64_t row) {
  float* to = x.words + row * x.stride;
  for (int64_t at = 0; at < p.k; at += LANES) store(to + at, p.x.read((x.first + row) * p.x_stride + at, p.k - at));
  for (int64_t group = 0; (p.packed_block || p.zeros) && p.m <= FEW_ROWS && group < p.groups; group++) {
    Vector sums = {};
    for (int64_t at = 0; at < p.group; at += LANES) sums += load<Vector>(to + group * p.group + at, p.group - at);
    to[group_sums_at(p) + group] = sum_of_lanes(sums);
  }
}

// Scales the sums of integers, adds the bias, and writes a block of the result.
NOT_INLINE void finish(const Problem& p, const Rows& x, int64_t column, int64_t columns, const float* sums) {
  Vector biases[MAX_BLOCK / LANES], scales[MAX_BLOCK / LANES];
  for (int64_t c = 0; c < columns; c += LANES) {
    biases[c / LANES] = p.bias.data ? p.bias.read(column + c, columns - c) : Vector{};
    if (p.largest) scales[c / LANES] = p.scale_stride ? p.scales.read(column + c, columns - c) : splat(p.scales[0]);
  }
  for (int64_t row = 0; row < x.count; row++) {
    for (int64_t c = 0; c < columns; c += LANES) {
      Vector value = load<Vector>(sums + row * MAX_BLOCK + c);
      if (p.largest) {
        value = to_floats((Ints)((Bits)value - x.excesses[row])) * x.steps[row];
        value = (p.out.is_bfloat16 ? rounded_to_bfloat16(value) : value) * scales[c / LANES];
      }
      value += biases[c / LANES];
      const int64_t at = (x.first + row) * p.n + column + c;
      if (p.out.is_bfloat16) BFloat16::write((uint16_t*)p.out.data + at, value, columns - c);
      else Float32::write((float*)p.out.data + at, value, columns - c);
    }
  }
}

// The kernels for few rows scale their sums last, so they need numbers that are finite and far from overflowing.
bool has_few_rows(const Problem& p) {
  if (p.m > FEW_ROWS || (p.groups > 1 && p.group % LANES)) return false;
  for (int64_t row = 0; row < p.m && !p.largest; row++) {
    if (largest_magnitude(p, row) > SAFE_TO_SUM) return false;
  }
  return true;
}

void multiply_block(const Problem& p, const Rows& x, bool is_few, int64_t column, int64_t columns, float* memory) {
  float *sums = memory, *rest = memory + round_up(x.count, TILE_ROWS) * MAX_BLOCK;
  if (p.largest) {
    (is_few ? few_rows_by_bytes<IntegerArithmetic> : many_rows<IntegerArithmetic>)(p, x, column, columns, sums, rest);
  } else if (is_few && !p.packed_block) {
    few_rows_by_bytes<FloatArithmetic>(p, x, column, columns, sums, rest);
  } else if (is_few && is_whole_block(p, column)) {
    few_rows_by_packed(p, x, column, sums);
  } else {
    many_rows<FloatArithmetic>(p, x, column, columns, sums, rest);
  }
  finish(p, x, column, columns, sums);
}

// With few rows, each thread reads one unbroken part of the weight. Otherwise, threads take blocks as they come free.
void multiply(const Problem& p, const Rows& x, bool is_few, int threads, float* memory, int64_t per_thread) {
  const int64_t block = p.packed_block ? p.packed_block : is_few ? 32 : larger(32, PANEL);
  const int64_t blocks = divide_up(p.n, block);
  const auto run = [&](const Rows& rows, int64_t index, int thread) {
    multiply_block(p, rows, is_few, index * block, smaller(block, p.n - index * block), memory + thread * per_thread);
  };
  const int64_t height = round_up(larger(48, divide_up(x.count, divide_up(3 * threads, blocks))), TILE_ROWS);
  const int64_t tasks = is_few ? smaller(threads, blocks) : blocks * divide_up(x.count, height);
  in_parallel(threads, tasks, [&](int64_t task, int thread) {
    if (is_few) {
      for (int64_t index = task * blocks / tasks; index < (task + 1) * blocks / tasks; index++) run(x, index, thread);
      return;
    }
    const int64_t row = task / blocks * height, count = smaller(height, x.count - row);
    const Rows some{x.first + row, count, x.words + row * x.stride, x.stride, x.steps + row, x.excesses + row};
    run(some, task % blocks, thread);
  });
}

int run(const Problem& p, int64_t most_threads) {
  const bool is_few = has_few_rows(p), is_read_in_place = !is_few && !p.largest && !p.x.is_bfloat16;
  const int threads = threads_for(p.m * p.n * p.k, THREAD_SHARE, most_threads);
  const int64_t batch = round_up(divide_up(p.m, divide_up(p.m, BATCH_ROWS)), TILE_ROWS);
  // The spare vector keeps rows from falling into the same sets of the cache.
  const int64_t words = p.largest ? divide_up(p.k, IntegerArithmetic::PER_WORD) : group_sums_at(p) + p.groups;
  const int64_t stride = round_up(words, LANES) + LANES;
  const int64_t shared = round_up(batch * (2 + (is_read_in_place ? 0 : stride)), 16);
  const int64_t per_thread = MAX_BLOCK * (batch + larger(MAX_DEPTH, is_few ? 2 * p.groups : 0));
  float* memory = (float*)scratch(sizeof(float) * (shared + threads * per_thread));
  if (!memory) return NO_MEMORY;
  for (int64_t first = 0; first < p.m; first += batch) {
    float* steps = memory + shared - 2 * batch;
    Rows x{first, smaller(batch, p.m - first), memory, stride, steps, (uint32_t*)steps + batch};
    if (is_read_in_place) {
      x.words = (float*)p.x.data + first * p.x_stride, x.stride = p.x_stride;
    } else {
      const auto prepare = p.largest ? round_row : copy_row;
      in_parallel(threads_for(x.count * p.k, THREAD_SHARE, threads) > 1 ? threads : 1, x.count,
                  [&](int64_t row, int) { prepare(p, x, row); });
    }
    multiply(p, x, is_few, threads, memory + shared, per_thread);
  }
  return DONE;
}

bool is_dense(const Operand& operand) {
  for (int64_t dim = operand.rank - 1, expected = 1; dim >= 0; expected *= operand.sizes[dim--]) {
    if (operand.sizes[dim] > 1 && operand.strides[dim] != expected) return false;
  }
  return true;
}

int linear(const Call* call) {
  const Operand* operands = call->operands;
  const Operand &x = operands[X], &scales = operands[SCALES];
  const int64_t *parameters = call->parameters, packed_block = parameters[PACKED_BLOCK];
  const bool is_bfloat16 = parameters[IS_BFLOAT16];
  if (x.sizes[0] == 0) return DONE;
  if ((x.sizes[1] > 1 && x.strides[1] != 1) || packed_block % (2 * LANES)) return DECLINED;
  for (int index = DATA; index <= OUT; index++) {
    if (operands[index].data && !is_dense(operands[index])) return DECLINED;
  }
  Problem p;
  p.m = x.sizes[0], p.n = operands[DATA].sizes[0], p.k = x.sizes[1];
  p.x = {x.data, is_bfloat16}, p.x_stride = x.strides[0];
  p.bias = {operands[BIAS].data, is_bfloat16}, p.out = {operands[OUT].data, is_bfloat16};
  p.data = (const int8_t*)operands[DATA].data, p.zeros = (const int8_t*)operands[ZEROS].data;
  p.scales = {scales.data, parameters[HAS_BFLOAT16_SCALES] != 0};
  p.groups = scales.sizes[packed_block ? 0 : 1], p.group = p.k / p.groups;
  p.scale_stride = scales.sizes[0] == p.n ? p.groups : 0;
  p.packed_block = packed_block, p.largest = parameters[LARGEST];
  return run(p, call->threads);
}

}  // namespace

MAGI_MODULE({"linear", linear})
