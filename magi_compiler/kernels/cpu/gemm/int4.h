// Weights of four bits, in ATen's layout, with a scale and an offset for each group of a row.
//
// ATen packs them in blocks of columns, term by term. In a whole block, the low halves of the bytes are the first half
// of the columns. A last, narrower block has two neighbouring columns in each byte.
#pragma once
#include "by_columns.h"
#include "integers.h"

namespace {

constexpr int MAX_BLOCK = 64;        // columns
constexpr int64_t INT4_LEAD = 2048;  // bytes by which a block is prefetched
constexpr int64_t INT4_TASK_BYTES = 256 << 10;

INLINE const uint8_t* packed_block_at(const Matrix& m, int64_t column) {
  return (const uint8_t*)m.data + column * m.terms / 2;
}

template <int FIRST, int SIZE> struct Alternate {  // every other lane of both vectors, within each block of SIZE lanes
  static constexpr int lane(int i) { return i / SIZE * SIZE + 2 * i % SIZE + FIRST + (i % SIZE >= SIZE / 2) * LANES; }
};

// Those of one group of LANES columns of int4 weights.
struct ScalesAndOffsets {
  Vector scales, offsets;

  INLINE ScalesAndOffsets read(const Matrix& m, int64_t group, int64_t column) {
    const Floats& table = m.quantisation.scales;
    const int64_t at = 2 * (group * m.rows + column);
    if (table.is_bfloat16) {
      const Bits pairs = load<Bits>(table.address(at));
      return {(Vector)(pairs << 16), (Vector)(pairs & 0xffff0000)};
    }
    const Vector a = load<Vector>(table.address(at)), b = load<Vector>(table.address(at + LANES));
    if constexpr (LANES == 8) {  // AVX2 is slow to move single lanes between the halves of a vector
      const Vector first = shuffled<Exchanged<LANES / 2, 0>>(a, b), second = shuffled<Exchanged<LANES / 2, 1>>(a, b);
      return {shuffled<Alternate<0, 4>>(first, second), shuffled<Alternate<1, 4>>(first, second)};
    }
    return {shuffled<Alternate<0, LANES>>(a, b), shuffled<Alternate<1, LANES>>(a, b)};
  }
};

// Writes one vector of columns for each of these terms.
inline void decode_int4_vector(const Matrix& m, int64_t column, Range terms, Vector* to, int64_t pitch) {
  const Quantisation& q = m.quantisation;
  const int64_t offset = column % q.packed_block, half = smaller(q.packed_block, m.rows - column + offset) / 2;
  const uint8_t* bytes = packed_block_at(m, column - offset) + terms.begin * half;
  for (int64_t at = terms.begin; at < terms.end;) {
    const int64_t group = at / q.group;
    const auto [scales, offsets] = ScalesAndOffsets::read(m, group, column);
    for (const int64_t end = smaller(terms.end, (group + 1) * q.group); at < end; at++, bytes += half, to += pitch) {
      Ints values;
      if (2 * half == q.packed_block) {
        values = offset < half ? widened(bytes + offset) : widened(bytes + offset - half) >> 4;
      } else {
        ROLLED for (int lane = 0; lane < LANES; lane++) values[lane] = bytes[(offset + lane) / 2] >> lane % 2 * 4;
      }
      *to = to_floats((values & 15) - 8) * scales + offsets;
    }
  }
}

// The columns of a weight are a multiple of LANES.
NOT_INLINE void decode_int4(const Matrix& m, const Block& block, Vector* to, int64_t pitch) {
  for (int64_t row = block.rows.begin; row < block.rows.end; row += LANES) {
    decode_int4_vector(m, row, block.words, to++, pitch);
  }
}

constexpr Format INT4 = {0, 1, false, nullptr, decode_int4};

// In a row of floats that `packed_strips` gets, the sum of each group follows the row's last vector.
INLINE int64_t group_sums_at(const Matrix& m) { return round_up(m.terms, LANES); }

// The columns in two vectors of bytes of a packed block. A byte is `16 * high + low`, so the products with whole bytes
// and with their low halves give those with the high halves, at no cost for each weight.
template <int ROWS>
NOT_INLINE void packed_strips(const Matrix& m, const float* x, int64_t x_stride, int64_t column, int64_t offset,
                              float* sums) {
  const Quantisation& q = m.quantisation;
  constexpr int CHAINS = 2 / ROWS;  // of additions that do not wait for each other
  const int64_t half = q.packed_block / 2, gap = half > LANES ? LANES : 0;  // a narrow block has one strip, twice
  const uint8_t* bytes = packed_block_at(m, column) + offset;
  const float* group_sums = x + group_sums_at(m);
  Vector totals[ROWS][2][2] = {};
  for (int64_t group = 0; group < q.groups; group++) {
    const char* next_scales = q.scales.address(2 * (group * m.rows + column + q.packed_block));
    for (int line = 0; line <= 8 * q.packed_block; line += 64) __builtin_prefetch(next_scales + line);
    // Of the 8 that comes off each weight, 4 comes off first, which keeps the sums and their rounding errors small.
    Vector wholes[ROWS][2][CHAINS], lows[ROWS][2][CHAINS];
    UNROLLED for (int i = 0; i < ROWS * 2 * CHAINS; i++) {
      const int r = i / (2 * CHAINS), strip = i / CHAINS % 2, chain = i % CHAINS;
      lows[r][strip][chain] = splat(group_sums[r * x_stride + group]) * (-4.f / CHAINS);
      wholes[r][strip][chain] = 17 * lows[r][strip][chain];
    }
    for (const float* end = x + q.group; x < end; x += 4) {
      UNROLLED for (int line = 0; line < 8 * LANES; line += 64) __builtin_prefetch(bytes + INT4_LEAD + line);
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
      const auto [scales, offsets] = ScalesAndOffsets::read(m, group, column + offset + strip * gap + side * half);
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

// One thread's memory and work, for few rows. A unit of columns is a block. All the weights have the same groups.
class Int4Worker {
 public:
  Int4Worker(const Problem& p, Epilogue epilogue, const ColumnTasks& tasks, Carver& carver)
      : p(p), q(p.products->weight.quantisation), epilogue(epilogue), tasks(tasks) {
    pitch = divide_up(group_sums_at(p.x) + q.groups, LANES) | 1;
    x = carver.take<Vector>(p.x.rows * pitch), sums = carver.take<Vector>(p.x.rows * SUM_PITCH);
  }

  NOT_INLINE void run(int64_t task, int64_t previous) const {
    if (previous < 0) prepare();
    tasks.for_parts(task, [&](const ColumnPart& part) {
      const Matrix& weight = part.product.weight;
      for (int64_t unit = part.units.begin; unit < part.units.end; unit++) {
        const Range columns{unit * q.packed_block, smaller((unit + 1) * q.packed_block, weight.rows)};
        prefetch_results(p, part.product, columns);
        if (columns.size() == q.packed_block) multiply_whole(weight, columns.begin);
        else multiply_narrow(weight, columns);
        epilogue(p, part.product, {sums, SUM_PITCH, {0, p.x.rows}, columns});
      }
    });
  }

 private:
  static constexpr int64_t SUM_PITCH = MAX_BLOCK / LANES;

  const Problem& p;
  const Quantisation& q;
  const Epilogue epilogue;
  const ColumnTasks& tasks;
  int64_t pitch;
  Vector *x, *sums;

  float* row_of_x(int64_t row) const { return (float*)(x + row * pitch); }

  void prepare() const {
    p.x.format->by_rows(p.x, {{0, p.x.rows}, {0, p.x.terms}}, x, pitch);
    for (int64_t row = 0; row < p.x.rows; row++) {
      for (int64_t group = 0; group < q.groups; group++) {
        Vector sum = {};
        for (int64_t at = 0; at < q.group; at += LANES) sum += load<Vector>(row_of_x(row) + group * q.group + at);
        row_of_x(row)[group_sums_at(p.x) + group] = sum_of_lanes(sum);
      }
    }
  }

  void multiply_whole(const Matrix& weight, int64_t column) const {
    for (int64_t row = 0; row < p.x.rows; row += 2) {
      const auto kernel = p.x.rows - row == 1 ? packed_strips<1> : packed_strips<2>;
      for (int64_t offset = 0; offset < q.packed_block / 2; offset += 2 * LANES) {
        kernel(weight, row_of_x(row), pitch * LANES, column, offset, (float*)(sums + row * SUM_PITCH));
      }
    }
  }

  void multiply_narrow(const Matrix& weight, Range columns) const {
    constexpr int TERMS = 16;  // a group is a multiple of this
    memset(sums, 0, p.x.rows * SUM_PITCH * sizeof(Vector));
    for (int64_t term = 0; term < weight.terms; term += TERMS) {
      Vector panel[TERMS][SUM_PITCH];
      decode_int4(weight, {columns, {term, term + TERMS}}, panel[0], SUM_PITCH);
      for (int64_t row = 0; row < p.x.rows; row++) {
        for (int64_t v = 0; v < columns.size() / LANES; v++) {
          Vector sum = {};
          ROLLED for (int i = 0; i < TERMS; i++) sum += panel[i][v] * row_of_x(row)[term + i];
          sums[row * SUM_PITCH + v] += sum;
        }
      }
    }
  }
};

inline int multiply_few_rows_by_int4(const Problem& p, Epilogue epilogue) {
  const int64_t block = p.products->weight.quantisation.packed_block;
  const ColumnTasks tasks(p, block, divide_up(INT4_TASK_BYTES, block * p.x.terms / 2), p.threads);
  return run_workers(p.threads, tasks.count, [&](Carver& carver) { return Int4Worker(p, epilogue, tasks, carver); });
}

}  // namespace
