// Products of many rows with quantised weights. A block of the weight is unpacked into panels in scratch memory, which
// stay in the cache while all the rows pass by. The sums of a block go to a matrix of MAX_BLOCK columns.
#pragma once
#include "quantised.h"

namespace {

constexpr int TILE_ROWS = 6, TILE_VECTORS = REGISTERS == 32 ? 4 : 2;  // the sums that are kept in registers
constexpr int PANEL = TILE_VECTORS * LANES;                           // a panel is this many columns, word by word
constexpr int64_t MAX_DEPTH = 768;                                    // of a panel, in words

// A stretch along k of some columns, which are unpacked together.
struct Stretch {
  int64_t column, columns, start, depth;  // the last two are in words
  float* panels;

  float* at(int64_t c) const { return panels + c / PANEL * PANEL * round_up(depth, LANES) + c % PANEL; }
};

// The scales and zero points of LANES rows of the weight, in the group that has been reached.
struct Group {
  Vector scales, zeros;
  int64_t end = 0;

  // Returns where the group that holds element `at` ends.
  int64_t move_to(const Problem& p, const int64_t* rows, int64_t at) { return at < end ? end : read(p, rows, at); }

  NOT_INLINE int64_t read(const Problem& p, const int64_t* rows, int64_t at) {
    const int64_t index = at / p.group;
    for (int lane = 0; lane < LANES; lane++) {
      scales[lane] = p.scales[rows[lane] * p.scale_stride + index];
      zeros[lane] = p.zeros ? p.zeros[rows[lane] * p.scale_stride + index] : 0;
    }
    return end = (index + 1) * p.group;
  }

  Vector scaled(Vector weights) const { return (weights - zeros) * scales; }
};

template <typename Arithmetic> NOT_INLINE void unpack_bytes(const Problem& p, const Stretch& s) {
  constexpr int STEP = LANES * Arithmetic::PER_WORD;
  const int64_t k = p.k, first = s.start * Arithmetic::PER_WORD;
  const int64_t end = smaller(k, first + s.depth * Arithmetic::PER_WORD);
  for (int64_t c = 0; c < round_up(s.columns, PANEL); c += LANES) {
    int64_t rows[LANES];
    for (int i = 0; i < LANES; i++) rows[i] = smaller(s.column + c + i, p.n - 1);
    Group group;
    float* to = s.at(c);
    for (int64_t at = first; at < end; at += STEP, to += LANES * PANEL) {
      const bool is_scaled_whole = Arithmetic::PER_WORD == 1 && smaller(k, at + LANES) <= group.move_to(p, rows, at);
      Vector square[LANES], ragged[LANES];
      if (__builtin_expect(at + STEP <= k, 1)) {
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = Arithmetic::weights(p.data + rows[i] * k + at);
      } else {
        for (int i = 0; i < LANES; i++) ragged[i] = last_weights<Arithmetic>(p.data + rows[i] * k + at, k - at);
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = ragged[i];
      }
      if (at % 64 == 0) {
        for (int i = 0; i < LANES; i++) __builtin_prefetch(p.data + (rows[i] + LANES) * k + at);
      }
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) {
        store(to + i * PANEL, is_scaled_whole ? group.scaled(square[i]) : square[i]);
      }
      for (int64_t i = 0; Arithmetic::PER_WORD == 1 && !is_scaled_whole && i < smaller(LANES, k - at); i++) {
        group.move_to(p, rows, at + i);
        store(to + i * PANEL, group.scaled(load<Vector>(to + i * PANEL)));
      }
    }
  }
}

NOT_INLINE void unpack_whole_block(const Problem& p, const Stretch& s) {
  const int64_t half = p.packed_block / 2;
  for (int64_t offset = 0; offset < half; offset += LANES) {
    const uint8_t* bytes = packed_block_at(p, s.column) + s.start * half + offset;
    float *lows = s.at(offset), *highs = s.at(offset + half);
    for (int64_t at = s.start, end = s.start + s.depth; at < end;) {
      const int64_t group = at / p.group;
      const auto low = ScalesAndOffsets::read(p, group, s.column + offset);
      const auto high = ScalesAndOffsets::read(p, group, s.column + offset + half);
      for (const int64_t stop = smaller(end, (group + 1) * p.group); at < stop; at++) {
        const Ints both = widened(bytes);
        store(lows, to_floats((both & 15) - 8) * low.scales + low.offsets);
        store(highs, to_floats((both >> 4) - 8) * high.scales + high.offsets);
        bytes += half, lows += PANEL, highs += PANEL;
      }
    }
  }
}

NOT_INLINE void unpack_last_block(const Problem& p, const Stretch& s) {
  for (int64_t c = 0; c < s.columns; c++) {
    const uint8_t* bytes = packed_block_at(p, s.column) + c / 2;
    float* to = s.at(c);
    for (int64_t at = s.start, end = s.start + s.depth; at < end;) {
      const int64_t group = at / p.group, entry = 2 * (group * p.n + s.column + c);
      const float scale = p.scales[entry], offset = p.scales[entry + 1];
      for (const int64_t stop = smaller(end, (group + 1) * p.group); at < stop; at++, to += PANEL) {
        *to = ((bytes[at * s.columns / 2] >> c % 2 * 4 & 15) - 8) * scale + offset;
      }
    }
  }
}

void unpack_int4(const Problem& p, const Stretch& s) {
  if (s.columns % PANEL) memset(s.at(s.columns / PANEL * PANEL), 0, sizeof(float) * PANEL * s.depth);
  (is_whole_block(p, s.column) ? unpack_whole_block : unpack_last_block)(p, s);
}

// Adds the products of ROWS rows of x with a panel to their sums. If there are fewer rows, the last is repeated.
template <typename Arithmetic, int ROWS>
NOT_INLINE void multiply_tile(const float* x, int64_t stride, int64_t rows, const float* panel, int64_t depth,
                              float* sums, bool is_first) {
  const float* from[ROWS];
  Vector tile[ROWS][TILE_VECTORS] = {};
  UNROLLED for (int r = 0; r < ROWS; r++) from[r] = x + smaller(r, rows - 1) * stride;
  _Pragma("GCC unroll 2") for (int64_t at = 0; at < depth; at++, panel += PANEL) {
    Vector weights[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) weights[v] = load<Vector>(panel + v * LANES);
    UNROLLED for (int r = 0; r < ROWS; r++) {
      uint32_t word;
      memcpy(&word, from[r] + at, 4);
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        tile[r][v] = Arithmetic::multiply_add(tile[r][v], weights[v], (Vector)(Bits{} + word));
      }
    }
  }
  UNROLLED for (int r = 0; r < ROWS; r++) {
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
      float* to = sums + r * MAX_BLOCK + v * LANES;
      store(to, is_first ? tile[r][v] : added<Arithmetic>(tile[r][v], load<Vector>(to)));
    }
  }
}

// `sums` has room for whole tiles, and `panels` for MAX_BLOCK columns of the greatest depth.
template <typename Arithmetic>
void many_rows(const Problem& p, const Rows& x, int64_t column, int64_t columns, float* sums, float* panels) {
  const int64_t words = divide_up(p.k, Arithmetic::PER_WORD);
  const int64_t depth = round_up(divide_up(words, divide_up(words, MAX_DEPTH)), 64);
  for (int64_t start = 0; start < words; start += depth) {
    const Stretch s{column, columns, start, smaller(depth, words - start), panels};
    (p.packed_block ? unpack_int4 : unpack_bytes<Arithmetic>)(p, s);
    for (int64_t row = 0; row < x.count; row += TILE_ROWS) {
      const int64_t rows = x.count - row;
      const float* words_of_x = x.words + row * x.stride + start;
      const auto multiply = rows > 4 ? multiply_tile<Arithmetic, TILE_ROWS> : multiply_tile<Arithmetic, 4>;
      for (int64_t c = 0; c < columns; c += PANEL) {
        multiply(words_of_x, x.stride, rows, s.at(c), s.depth, sums + row * MAX_BLOCK + c, start == 0);
      }
    }
  }
}

}  // namespace
