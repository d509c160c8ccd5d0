// Products of a few rows with quantised weights. Memory sets their speed, so each weight is read once where it lies,
// and is converted in registers. The sums of a block go to a matrix of MAX_BLOCK columns.
#pragma once
#include "quantised.h"

namespace {

constexpr int COLUMNS = 4;                // that are read side by side; more of them slow the memory down
constexpr int64_t PREFETCH_BYTES = 1024;  // how much further ahead than the next weights to be multiplied

// In a row of floats that these kernels get, the sum of each group follows the row's last vector.
INLINE int64_t group_sums_at(const Problem& p) { return round_up(p.k, LANES); }

// The scales and zero points of a block's columns as floats, each with its groups side by side.
struct GroupTables {
  const float *scales, *zeros;  // `zeros` is null if they are all 0
};

INLINE GroupTables group_tables(const Problem& p, int64_t column, int64_t columns, float* memory) {
  const int64_t first = column * p.scale_stride, count = p.scale_stride ? columns * p.groups : 1;
  GroupTables tables{(const float*)p.scales.address(first), nullptr};
  if (p.scales.is_bfloat16) {
    for (int64_t i = 0; i < count; i += LANES) store(memory + i, p.scales.read(first + i, count - i));
    tables.scales = memory;
  }
  const int8_t* zeros = p.zeros ? p.zeros + first : nullptr;
  if (zeros && (zeros[0] || memcmp(zeros, zeros + 1, count - 1))) {
    float* converted = memory + MAX_BLOCK * p.groups;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store(converted + i, FloatArithmetic::weights(zeros + i));
    for (; i < count; i++) converted[i] = zeros[i];
    tables.zeros = converted;
  }
  return tables;
}

// Dot products of ROWS rows of x with COLUMNS rows of bytes. Their lanes are left for the caller to add up.
template <typename Arithmetic, int ROWS>
NOT_INLINE void dot_products(const Problem& p, const float* x, int64_t x_stride, const int8_t* data, int64_t columns,
                             GroupTables tables, Vector (*totals)[MAX_BLOCK]) {
  constexpr int STEP = LANES * Arithmetic::PER_WORD;
  constexpr bool IS_FLOAT = Arithmetic::PER_WORD == 1;
  const int8_t *rows[COLUMNS], *ahead = data + COLUMNS * p.k + PREFETCH_BYTES;
  const float* group_sums = x + group_sums_at(p);
  int64_t entries[COLUMNS];
  UNROLLED for (int c = 0; c < COLUMNS; c++) {
    rows[c] = data + smaller(c, columns - 1) * p.k;
    entries[c] = smaller(c, columns - 1) * p.scale_stride;
    UNROLLED for (int r = 0; r < ROWS; r++) totals[r][c] = Vector{};
  }
  for (int64_t group = 0, at = 0; group < p.groups; group++) {
    Vector sums[ROWS][COLUMNS] = {};
    const auto step = [&](auto weights_at) __attribute__((always_inline)) {
      Vector values[ROWS];
      UNROLLED for (int r = 0; r < ROWS; r++) values[r] = load<Vector>(x + r * x_stride);
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        const Vector weights = weights_at(rows[c] + at);
        UNROLLED for (int r = 0; r < ROWS; r++) sums[r][c] = Arithmetic::multiply_add(sums[r][c], weights, values[r]);
      }
    };
    const int64_t end = at + p.group;
    _Pragma("GCC unroll 2") for (; at + STEP <= end; at += STEP, x += LANES, ahead += COLUMNS * STEP) {
      UNROLLED for (int line = 0; line < COLUMNS * STEP; line += 64) __builtin_prefetch(ahead + line);
      step([](const int8_t* from) __attribute__((always_inline)) { return Arithmetic::weights(from); });
    }
    if (__builtin_expect(at < end, 0)) {  // only if a row is one group
      int8_t padded[STEP] = {};
      step([&](const int8_t* from) __attribute__((always_inline)) {
        for (int64_t i = 0; i < end - at; i++) padded[i] = from[i];
        return Arithmetic::weights(padded);
      });
    }
    if (IS_FLOAT && tables.zeros) {
      UNROLLED for (int r = 0; r < ROWS; r++) {
        const Vector share = splat(group_sums[r * x_stride + group] / LANES);
        UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] -= share * tables.zeros[entries[c] + group];
      }
    }
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      UNROLLED for (int r = 0; r < ROWS; r++) {
        totals[r][c] = IS_FLOAT ? totals[r][c] + sums[r][c] * tables.scales[entries[c] + group] : sums[r][c];
      }
    }
  }
}

// Lane I of the result is the sum of the lanes of vector I.
template <typename Arithmetic> INLINE Vector sums_of_lanes(const Vector* vectors) {
  Vector square[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) square[i] = vectors[i];
  transpose(square);
  UNROLLED for (int half = LANES / 2; half; half /= 2) {
    UNROLLED for (int i = 0; i < half; i++) square[i] = added<Arithmetic>(square[i], square[i + half]);
  }
  return square[0];
}

template <typename Arithmetic>
void few_rows_by_bytes(const Problem& p, const Rows& x, int64_t column, int64_t columns, float* sums, float* memory) {
  const GroupTables tables = Arithmetic::PER_WORD == 1 ? group_tables(p, column, columns, memory) : GroupTables{};
  Vector totals[2][MAX_BLOCK];
  for (int64_t row = 0; row < x.count; row += 2) {
    const int64_t rows = smaller(2, x.count - row);
    const auto multiply = rows == 1 ? dot_products<Arithmetic, 1> : dot_products<Arithmetic, 2>;
    for (int64_t c = 0; c < columns; c += COLUMNS) {
      const auto from = [&](const float* table) { return table ? table + c * p.scale_stride : nullptr; };
      multiply(p, x.words + row * x.stride, x.stride, p.data + (column + c) * p.k, columns - c,
               {from(tables.scales), from(tables.zeros)}, (Vector(*)[MAX_BLOCK])&totals[0][c]);
    }
    for (int64_t r = 0; r < rows; r++) {
      for (int64_t c = columns; c % LANES; c++) totals[r][c] = Vector{};
      for (int64_t c = 0; c < columns; c += LANES) {
        store(sums + (row + r) * MAX_BLOCK + c, sums_of_lanes<Arithmetic>(&totals[r][c]));
      }
    }
  }
}

// The columns in two vectors of bytes of a packed block. A byte is `16 * high + low`, so the products with whole bytes
// and with their low halves give those with the high halves, at no cost for each weight.
template <int ROWS>
NOT_INLINE void packed_strips(const Problem& p, const float* x, int64_t x_stride, int64_t column, int64_t offset,
                              float* sums) {
  constexpr int CHAINS = 2 / ROWS;  // of additions that do not wait for each other
  const int64_t half = p.packed_block / 2, gap = half > LANES ? LANES : 0;  // a narrow block has one strip, twice
  const uint8_t* bytes = packed_block_at(p, column) + offset;
  const float* group_sums = x + group_sums_at(p);
  Vector totals[ROWS][2][2] = {};
  for (int64_t group = 0; group < p.groups; group++) {
    const char* next_scales = p.scales.address(2 * (group * p.n + column + p.packed_block));
    for (int line = 0; line <= 8 * p.packed_block; line += 64) __builtin_prefetch(next_scales + line);
    // Of the 8 that comes off each weight, 4 comes off first, which keeps the sums and their rounding errors small.
    Vector wholes[ROWS][2][CHAINS], lows[ROWS][2][CHAINS];
    UNROLLED for (int i = 0; i < ROWS * 2 * CHAINS; i++) {
      const int r = i / (2 * CHAINS), strip = i / CHAINS % 2, chain = i % CHAINS;
      lows[r][strip][chain] = splat(group_sums[r * x_stride + group]) * (-4.f / CHAINS);
      wholes[r][strip][chain] = 17 * lows[r][strip][chain];
    }
    for (const float* end = x + p.group; x < end; x += 4) {
      UNROLLED for (int line = 0; line < 8 * LANES; line += 64) __builtin_prefetch(bytes + 2 * PREFETCH_BYTES + line);
      UNROLLED for (int i = 0; i < 4; i++, bytes += half) {
        UNROLLED for (int strip = 0; strip < 2; strip++) {
          const Ints both = widened(bytes + strip * gap);
          const Vector whole = to_floats(both), low = to_floats(both & 15);
          UNROLLED for (int r = 0; r < ROWS; r++) {
            wholes[r][strip][i % CHAINS] += whole * x[r * x_stride + i];
            lows[r][strip][i % CHAINS] += low * x[r * x_stride + i];
          }
        }
      }
    }
    UNROLLED for (int part = 0; part < 4; part++) {
      const int strip = part / 2, side = part % 2;
      const auto [scales, offsets] = ScalesAndOffsets::read(p, group, column + offset + strip * gap + side * half);
      UNROLLED for (int r = 0; r < ROWS; r++) {
        const auto sum = [](const Vector* chains) { return CHAINS == 1 ? chains[0] : chains[0] + chains[CHAINS - 1]; };
        const Vector low = sum(lows[r][strip]), products = side ? (sum(wholes[r][strip]) - low) * 0.0625f : low;
        const Vector x_sum = splat(group_sums[r * x_stride + group]);
        totals[r][strip][side] = totals[r][strip][side] + (products - 4 * x_sum) * scales + x_sum * offsets;
      }
    }
  }
  UNROLLED for (int part = 0; part < 4 * ROWS; part++) {
    const int r = part / 4, strip = part / 2 % 2, side = part % 2;
    store(sums + r * MAX_BLOCK + offset + strip * gap + side * half, totals[r][strip][side]);
  }
}

// The block is a whole one.
void few_rows_by_packed(const Problem& p, const Rows& x, int64_t column, float* sums) {
  for (int64_t row = 0; row < x.count; row += 2) {
    const auto multiply = x.count - row == 1 ? packed_strips<1> : packed_strips<2>;
    for (int64_t offset = 0; offset < p.packed_block / 2; offset += 2 * LANES) {
      multiply(p, x.words + row * x.stride, x.stride, column, offset, sums + row * MAX_BLOCK);
    }
  }
}

}  // namespace
