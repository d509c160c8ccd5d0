// Attention for many rows, with an online softmax: each block of keys updates a running maximum, sum and result.
// A task takes several tiles of one key head through all the blocks, so that they share each block's copy.
#pragma once
#include "attention_steps.h"

namespace {

struct Outputs {
  Array result, logsumexp;  // only training asks for the second
};

// A tile on its way through the keys. `result` and `sums` are relative to e^maxima.
struct RunningTile {
  alignas(64) float maxima[TILE], sums[TILE];
  float *queries, *result;  // the queries are already scaled
  Tile tile;
};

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

  NOT_INLINE void run(int64_t key_head, int64_t first_tile, int64_t count, const Outputs& outputs) {
    for (int64_t at = 0; at < count; at++) begin(tiles[at], key_head, first_tile + at, at);
    // The last task of a head reads every key, since even one that is hidden from all rows may give ATen a NaN.
    const Row& last = tiles[count - 1].tile.rows[tiles[count - 1].tile.count - 1];
    const bool stops_early = attention.is_causal && first_tile + count < Tile::count_in(attention);
    const int64_t end = stops_early ? smaller(attention.keys, last.token + 1) : attention.keys;
    for (int64_t first = 0; first < end; first += BLOCK) {
      block.move_to(reader, attention, key_head, first);
      lookahead.clear();
      if (first + BLOCK < end) expect_keys(key_head, first + BLOCK);
      else expect_next_task(key_head, first_tile == 0, tiles[0].tile.rows[0], last, outputs.result);
      for (int64_t at = 0; at < count; at++) advance(tiles[at]);
    }
    for (int64_t at = 0; at < count; at++) finish(tiles[at], outputs);
  }

 private:
  const Attention& attention;
  const int64_t key_width, value_width;
  KeyBlock block;
  Lookahead lookahead;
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

  void expect_keys(int64_t key_head, int64_t first) {
    const int64_t count = smaller(BLOCK, attention.keys - first);
    for (const Array* each : {&attention.k, &attention.v})
      lookahead.add(each->at_key(key_head, first), each->strides[2], count, each->row_bytes());
  }

  // Of the heads in a group, only those that lie side by side are asked for.
  void expect_rows(const Array& array, const Row& first, int64_t tokens) {
    const int64_t heads = array.strides[1] == array.row_bytes() ? attention.group : 1;
    lookahead.add(array.at(first), array.strides[2], tokens, heads * array.row_bytes());
  }

  // A thread mostly takes tasks in order, which is through the heads, and backwards through each one's rows.
  void expect_next_task(int64_t key_head, bool is_heads_last, const Row& first, const Row& last, const Array& result) {
    const int64_t tokens = last.token + 1 - first.token, next_head = key_head + is_heads_last;
    expect_rows(result, first, tokens);
    if (next_head == attention.key_heads()) return;
    Row next;
    attention.list_rows(next_head, 0, 1, &next);
    next.token = larger(0, (is_heads_last ? attention.q.sizes[2] : first.token) - tokens);
    expect_rows(attention.q, next, tokens);
    expect_keys(next_head, 0);
  }

  void advance(RunningTile& running) {
    const Sight sight = sight_of(attention, running.tile, block);
    if (!sight.end) return;
    const int64_t first_biased = write_biases(attention, running.tile, block, sight, staging, scores);
    float fading[TILE];
    memcpy(fading, running.maxima, sizeof fading);
    score_for(running.tile)(block.keys, block.key_pitch, sight.end, first_biased, running.queries,
                            attention.k.width(), scores, running.maxima, lookahead);
    for (int64_t at = 0; at < running.tile.count; at += LANES) {
      const Vector maxima = vector_at(running.maxima + at), kept = decayed(vector_at(fading + at) - maxima);
      store(fading + at, kept);
      store(running.sums + at, vector_at(running.sums + at) * kept + weigh(scores + at, sight.end, maxima));
    }
    add_values_for(running.tile)(block.values, block.value_pitch, sight.end, scores, fading, attention.v.width(),
                                 running.result);
  }

  // A row that sees no key has a sum of 0, and its result is 0.
  void finish(RunningTile& running, const Outputs& outputs) {
    float factors[TILE];
    for (int64_t at = 0; at < running.tile.count; at += LANES) {
      const Vector sums = vector_at(running.sums + at);
      reader.magnitudes.note(sums);
      store(factors + at, sums == 0 ? sums : 1 / sums);
    }
    running.tile.write_lines(outputs.result, running.result, factors, staging);
    for (int64_t at = 0; outputs.logsumexp.data && at < running.tile.count; at++) {
      const float sum = running.sums[at];
      *logsumexp_of(outputs.logsumexp, running.tile.rows[at]) = sum ? running.maxima[at] + __builtin_logf(sum) : 0;
    }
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

inline int prefill(const Attention& attention, const Outputs& outputs, int threads) {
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
    task.run(number / shares, first, (share + 1) * tiles / shares - first, outputs);
    if (!task.reader.magnitudes.are_ordinary()) __atomic_store_n(&status, DECLINED, __ATOMIC_RELAXED);
  });
  return status;
}

}  // namespace
