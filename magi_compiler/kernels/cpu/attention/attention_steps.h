// The steps of the work that a tile does on a block of keys. Each is a function of its own, to have all the registers.
#pragma once
#include "attention_tiles.h"

namespace {

// Rows that will soon be needed. They may lie pages apart, where the CPU does not foresee them, and asking for all at
// once would stall as long as reading them. So each step of a product asks for a few rows of one stream.
// The GEMM core's `Prefetcher` takes too long for steps as short as these.
class Lookahead {
 public:
  void clear() { count = 0; }

  // These rows come before those that it has.
  void add(const Lines& rows, bool is_written) { streams[count++] = {rows, is_written}; }

  ALWAYS_INLINE void step() {
    if (count == 0) return;
    auto& [rows, is_written] = streams[count - 1];
    const char* first = rows.first;
    for (int64_t at = 0; at < rows.bytes; at += 64) {
      if (is_written) UNROLLED for (int i = 0; i < STEP; i++) prefetch_to_write(first + i * rows.step + at);
      else UNROLLED for (int i = 0; i < STEP; i++) __builtin_prefetch(first + i * rows.step + at, 0, 2);
    }
    rows.first += STEP * rows.step, rows.count -= STEP;
    count -= rows.count <= 0;
  }

 private:
  struct Stream {
    Lines rows;
    bool is_written;
  } streams[5];
  int count = 0;
};

// The scores of `count` keys, which also raise the maxima. From `first_biased` on, `scores` holds biases to add.
template <typename Arithmetic, int VECTORS>
NOT_INLINE void score(const float* keys, int64_t pitch, int64_t count, int64_t first_biased, const float* queries,
                      int64_t words, float scale, float* scores, float* maxima, Lookahead& lookahead) {
  for (int64_t key = 0; key < count; key += STEP, scores += STEP * TILE) {
    lookahead.step();
    Vector sums[STEP][VECTORS];
    clear(sums);
    multiply<Arithmetic>(sums, keys + key * pitch, pitch, 1, queries, TILE, words);
    const bool is_biased = key >= first_biased;
    UNROLLED for (int i = 0; i < VECTORS; i++) {
      Vector largest = vector_at(maxima + i * LANES);
      UNROLLED for (int line = 0; line < STEP; line++) {
        float* at = scores + line * TILE + i * LANES;
        const Vector value = is_biased ? sums[line][i] * scale + vector_at(at) : sums[line][i] * scale;
        store(at, value);
        largest = maximum(value, largest);
      }
      store(maxima + i * LANES, largest);
    }
  }
}

// Turn one vector's scores into weights, and return their sum. Pairs of weights take the first half of the lines. Eager
// rounds them to bfloat16 too, and also after it has summed them.
template <typename Arithmetic> NOT_INLINE Vector weigh(float* scores, int64_t count, Vector maxima) {
  constexpr int LINES = 4;
  Vector sum = {};
  float* to = scores;
  for (const float* end = scores + whole_steps(count) * TILE; scores < end; scores += LINES * TILE) {
    Vector weights[LINES];
    UNROLLED for (int line = 0; line < LINES; line++) weights[line] = vector_at(scores + line * TILE) - maxima;
    decay(weights);
    sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    UNROLLED for (int line = 0; line < LINES; line += Arithmetic::TERMS, to += TILE) {
      if constexpr (Arithmetic::TERMS == 1) store(to, weights[line]);
      else store(to, ((Bits)weights[line] + 0x8000) >> 16 | (((Bits)weights[line + 1] + 0x8000) & 0xffff0000));
    }
  }
  return sum;
}

// result = result * fading + the weighted sum of `count` values
template <typename Arithmetic, int VECTORS>
NOT_INLINE void add_values(const float* values, int64_t pitch, int64_t count, const float* weights,
                           const float* fading, int64_t width, float* result, Lookahead& lookahead) {
  for (int64_t column = 0; column < width; column += STEP, result += STEP * TILE) {
    lookahead.step();
    Vector sums[STEP][VECTORS];
    clear(sums);
    multiply<Arithmetic>(sums, values + column, 1, pitch, weights, TILE, divide_up(count, Arithmetic::TERMS));
    UNROLLED for (int i = 0; i < VECTORS; i++) {
      const Vector kept = vector_at(fading + i * LANES);
      UNROLLED for (int line = 0; line < STEP; line++) {
        float* at = result + line * TILE + i * LANES;
        store(at, vector_at(at) * kept + sums[line][i]);
      }
    }
  }
}

struct Steps {  // for one arithmetic and one number of vectors
  decltype(&::score<Singles, 1>) score;
  decltype(&::weigh<Singles>) weigh;
  decltype(&::add_values<Singles, 1>) add_values;
};

template <typename Arithmetic> const Steps& steps_for(const Tile& tile) {
  static constexpr Steps all[] = {{score<Arithmetic, 1>, weigh<Arithmetic>, add_values<Arithmetic, 1>},
                                  {score<Arithmetic, 2>, weigh<Arithmetic>, add_values<Arithmetic, 2>},
                                  {score<Arithmetic, 3>, weigh<Arithmetic>, add_values<Arithmetic, 3>}};
  return all[tile.vectors - 1];
}

}  // namespace
