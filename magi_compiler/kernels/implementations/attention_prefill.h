// Attention for many rows, with an online softmax: each block of keys updates a running maximum, sum and result.
// A task takes several tiles of one key head through all the blocks, so that they share each block's copy.
#pragma once
#include "attention_tiles.h"

namespace {

// A tile on its way through the keys. `result` and `sums` are relative to e^maxima.
struct RunningTile {
  alignas(64) float maxima[TILE], sums[TILE];
  float *queries, *result;  // the queries are already scaled
  Tile tile;
};

// The three parts of the work on a block are separate functions, so that each has all the registers.
template <int VECTORS>
NOT_INLINE void score(const KeyBlock& block, int64_t count, int64_t first_biased, const float* queries, int64_t width,
                      float* scores, float* maxima) {
  const int64_t pitch = block.key_pitch;
  for (int64_t key = 0; key < count; key += STEP, scores += STEP * TILE) {
    Vector sums[STEP][VECTORS] = {};
    multiply(sums, block.keys + key * pitch, pitch, 1, queries, TILE, width);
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

template <int VECTORS>
NOT_INLINE void add_values(const KeyBlock& block, int64_t count, const float* weights, const float* fading,
                           int64_t width, float* result) {
  for (int64_t column = 0; column < width; column += STEP, result += STEP * TILE) {
    Vector sums[STEP][VECTORS] = {};
    multiply(sums, block.values + column, 1, block.value_pitch, weights, TILE, count);
    UNROLLED for (int i = 0; i < VECTORS; i++) {
      const Vector kept = vector_at(fading + i * LANES);
      UNROLLED for (int line = 0; line < STEP; line++) {
        float* at = result + line * TILE + i * LANES;
        store(at, vector_at(at) * kept + sums[line][i]);
      }
    }
  }
}

// One task's memory and work.
class PrefillTask {
 public:
  Reader reader;

  PrefillTask(const Attention& attention, int64_t most_tiles, Arena& arena)
      : attention(attention),
        key_width(padded(attention.k.width())),
        value_width(padded(attention.v.width())),
        block(attention, arena),
        scores(arena.take((BLOCK + LANES) * TILE)),
        staging(arena.take(TILE * larger(BLOCK, larger(key_width, value_width)))),
        matrices(arena.take(most_tiles * (key_width + value_width) * TILE)),
        tiles(arena.take<RunningTile>(most_tiles)) {}

  NOT_INLINE void run(int64_t key_head, int64_t first_tile, int64_t count, const Array& out) {
    for (int64_t at = 0; at < count; at++) begin(tiles[at], key_head, first_tile + at, at);
    // The last task of a head reads every key, since even one that is hidden from all rows may give ATen a NaN.
    const Tile& last = tiles[count - 1].tile;
    const bool stops_early = attention.is_causal && first_tile + count < Tile::count_in(attention);
    const int64_t end = stops_early ? smaller(attention.keys, last.rows[last.count - 1].token + 1) : attention.keys;
    for (int64_t first = 0; first < end; first += BLOCK) {
      block.move_to(reader, attention, key_head, first);
      for (int64_t at = 0; at < count; at++) advance(tiles[at]);
    }
    for (int64_t at = 0; at < count; at++) finish(tiles[at], out);
  }

 private:
  const Attention& attention;
  const int64_t key_width, value_width;
  KeyBlock block;
  float *scores, *staging, *matrices;
  RunningTile* tiles;

  void begin(RunningTile& running, int64_t key_head, int64_t index, int64_t slot) {
    running.tile.place(attention, key_head, index);
    running.queries = matrices + slot * (key_width + value_width) * TILE;
    running.result = running.queries + key_width * TILE;
    running.tile.read_lines(reader, attention.q, 0, attention.q.width(), attention.scale, staging, running.queries);
    memset(running.result, 0, value_width * TILE * sizeof(float));
    for (int64_t at = 0; at < TILE; at += LANES) {
      store(running.maxima + at, splat(LOWEST));  // finite, or a row that sees no key would get infinity - infinity
      store(running.sums + at, Vector{});
    }
  }

  void advance(RunningTile& running) {
    const Sight sight = sight_of(attention, running.tile, block);
    if (!sight.end) return;
    const int64_t vectors = running.tile.vectors;
    const int64_t first_biased = write_biases(attention, running.tile, block, sight, staging, scores);
    float fading[TILE];
    memcpy(fading, running.maxima, sizeof fading);
    (vectors == 3 ? score<3> : vectors == 2 ? score<2> : score<1>)(
        block, sight.end, first_biased, running.queries, attention.k.width(), scores, running.maxima);
    for (int64_t at = 0; at < running.tile.count; at += LANES) {
      const Vector maxima = vector_at(running.maxima + at), kept = decayed(vector_at(fading + at) - maxima);
      store(fading + at, kept);
      store(running.sums + at, vector_at(running.sums + at) * kept + weigh(scores + at, sight.end, maxima));
    }
    (vectors == 3 ? add_values<3> : vectors == 2 ? add_values<2> : add_values<1>)(
        block, sight.end, scores, fading, attention.v.width(), running.result);
  }

  // A row that sees no key has a sum of 0, and its result is 0.
  void finish(RunningTile& running, const Array& out) {
    float factors[TILE];
    for (int64_t at = 0; at < running.tile.count; at += LANES) {
      const Vector sums = vector_at(running.sums + at);
      reader.magnitudes.note(sums);
      store(factors + at, sums == 0 ? sums : 1 / sums);
    }
    running.tile.write_lines(out, running.result, factors, staging);
  }
};

// Into how many tasks the tiles of each key head go. Fewer copy the keys less often, and more keep all threads busy.
inline int64_t tasks_for_each_head(const Attention& attention, int64_t threads) {
  constexpr int64_t CACHED_BYTES = 256 << 10, FEWEST_TILES = 6, TASKS_FOR_EACH_THREAD = 8;
  const int64_t tiles = Tile::count_in(attention), heads = attention.key_heads();
  const int64_t tile_bytes = (attention.k.width() + attention.v.width()) * TILE * sizeof(float);
  const int64_t to_fit = divide_up(tiles, larger(CACHED_BYTES / tile_bytes, FEWEST_TILES));
  if (threads == 1) return to_fit;
  const int64_t to_balance = smaller(divide_up(TASKS_FOR_EACH_THREAD * threads, heads), tiles / FEWEST_TILES);
  const int64_t to_occupy = heads % threads ? smaller(divide_up(2 * threads, heads), tiles) : 1;
  return larger(to_fit, larger(to_balance, to_occupy));
}

inline int prefill(const Attention& attention, const Array& out, int threads) {
  const int64_t tiles = Tile::count_in(attention), shares = tasks_for_each_head(attention, threads);
  const int64_t most_tiles = divide_up(tiles, shares);
  Arena measured;
  PrefillTask(attention, most_tiles, measured);
  const uintptr_t memory = reinterpret_cast<uintptr_t>(scratch(threads * measured.next));
  if (!memory) return NO_MEMORY;
  int status = DONE;
  in_parallel(threads, attention.key_heads() * shares, [&](int64_t number, int thread) {
    Arena arena = {memory + thread * measured.next};
    PrefillTask task(attention, most_tiles, arena);
    const int64_t share = shares - 1 - number % shares;  // under a causal mask the last rows take longest
    const int64_t first = share * tiles / shares;
    task.run(number / shares, first, (share + 1) * tiles / shares - first, out);
    if (!task.reader.magnitudes.are_ordinary()) __atomic_store_n(&status, DECLINED, __ATOMIC_RELAXED);
  });
  return status;
}

}  // namespace
