// The steps of the work that a tile does on a block of keys. Each is a function of its own, to have all the registers.
#pragma once
#include "attention_tiles.h"

namespace {

// Rows that will soon be needed. They may lie pages apart, where the CPU does not foresee them, and asking for all at
// once would stall as long as reading them. So a product asks for one row of each stream between its steps.
class Lookahead {
 public:
  void clear() { count = 0; }

  void add(const char* first, int64_t stride, int64_t rows, int64_t bytes) {
    streams[count++] = {first, stride, rows, bytes};
  }

  void step() {
    for (Stream* each = streams; each < streams + count; each++) {
      if (each->rows-- <= 0) continue;
      for (int64_t at = 0; at < each->bytes; at += 64) __builtin_prefetch(each->next + at, 0, 2);
      each->next += each->stride;
    }
  }

 private:
  struct Stream {
    const char* next;
    int64_t stride, rows, bytes;
  } streams[4];
  int count = 0;
};

// The scores of `count` keys, which also raise the maxima. From `first_biased` on, `scores` holds biases to add.
template <int VECTORS>
NOT_INLINE void score(const float* keys, int64_t pitch, int64_t count, int64_t first_biased, const float* queries,
                      int64_t width, float* scores, float* maxima, Lookahead& lookahead) {
  for (int64_t key = 0; key < count; key += STEP, scores += STEP * TILE) {
    lookahead.step();
    Vector sums[STEP][VECTORS] = {};
    multiply(sums, keys + key * pitch, pitch, 1, queries, TILE, width);
    if (key >= first_biased) {
      UNROLLED for (int line = 0; line < STEP; line++) {
        UNROLLED for (int i = 0; i < VECTORS; i++) sums[line][i] += vector_at(scores + line * TILE + i * LANES);
      }
    }
    UNROLLED for (int i = 0; i < VECTORS; i++) {
      UNROLLED for (int line = 0; line < STEP; line++) store(scores + line * TILE + i * LANES, sums[line][i]);
      const Vector largest = maximum(maximum(sums[0][i], sums[1][i]), maximum(sums[2][i], sums[3][i]));
      store(maxima + i * LANES, maximum(largest, vector_at(maxima + i * LANES)));
    }
  }
}

// Turn one vector's scores into weights, and return their sum.
NOT_INLINE Vector weigh(float* scores, int64_t count, Vector maxima) {
  Vector sum = {};
  for (const float* end = scores + count * TILE; scores < end; scores += STEP * TILE) {
    Vector weights[STEP];
    UNROLLED for (int line = 0; line < STEP; line++) weights[line] = vector_at(scores + line * TILE) - maxima;
    decay(weights);
    UNROLLED for (int line = 0; line < STEP; line++) store(scores + line * TILE, weights[line]);
    sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
  }
  return sum;
}

// result = result * fading + the weighted sum of `count` values
template <int VECTORS>
NOT_INLINE void add_values(const float* values, int64_t pitch, int64_t count, const float* weights,
                           const float* fading, int64_t width, float* result) {
  for (int64_t column = 0; column < width; column += STEP, result += STEP * TILE) {
    Vector sums[STEP][VECTORS] = {};
    multiply(sums, values + column, 1, pitch, weights, TILE, count);
    UNROLLED for (int i = 0; i < VECTORS; i++) {
      const Vector kept = vector_at(fading + i * LANES);
      UNROLLED for (int line = 0; line < STEP; line++) {
        float* at = result + line * TILE + i * LANES;
        store(at, vector_at(at) * kept + sums[line][i]);
      }
    }
  }
}

inline auto score_for(const Tile& tile) {
  return tile.vectors == 3 ? score<3> : tile.vectors == 2 ? score<2> : score<1>;
}

inline auto add_values_for(const Tile& tile) {
  return tile.vectors == 3 ? add_values<3> : tile.vectors == 2 ? add_values<2> : add_values<1>;
}

}  // namespace
