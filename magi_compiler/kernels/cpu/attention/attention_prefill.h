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
  float *queries, *result;
  Tile tile;
};

// One task's memory and work.
class PrefillTask {
 public:
  PrefillTask(const Attention& attention, const Outputs& outputs, int64_t shares, Carver& carver)
      : attention(attention),
        outputs(outputs),
        shares(shares),
        most_tiles(divide_up(Tile::count_in(attention), shares)),
        key_width(padded(attention.k.width())),
        value_width(padded(attention.v.width())),
        block(attention, HAS_PAIRS && attention.q.has_pairs() && attention.k.has_pairs(), carver),
        scores(carver.take((BLOCK + LANES) * TILE)),
        staging(carver.take(TILE * larger(BLOCK, larger(key_width, value_width)))),
        matrices(carver.take(most_tiles * (key_width + value_width) * TILE)),
        tiles(carver.take<RunningTile>(most_tiles)) {}

  // Each key head is `shares` tasks. Returns whether all the numbers were ordinary.
  NOT_INLINE bool run(int64_t number, int64_t) {
    // Under a causal mask the last rows take longest, so they come first.
    const Range own = share(Tile::count_in(attention), shares, shares - 1 - number % shares);
    const int64_t key_head = number / shares, first_tile = own.begin, count = own.size();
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
    for (int64_t at = 0; at < count; at++) finish(tiles[at]);
    return reader.magnitudes.are_ordinary();
  }

 private:
  const Attention& attention;
  const Outputs& outputs;
  const int64_t shares, most_tiles, key_width, value_width;
  Reader reader;
  KeyBlock block;
  Lookahead lookahead;
  float *scores, *staging, *matrices;
  RunningTile* tiles;

  void begin(RunningTile& running, int64_t key_head, int64_t index, int64_t slot) {
    running.tile.place(attention, key_head, index);
    running.queries = matrices + slot * (key_width + value_width) * TILE;
    running.result = running.queries + key_width * TILE;
    const Array q = block.has_pairs ? attention.q.as_pairs() : attention.q;
    running.tile.read_only_lines(reader, q, 0, q.width(), staging, running.queries);
    memset(running.result, 0, value_width * TILE * sizeof(float));
    for (int64_t at = 0; at < TILE; at += LANES) {
      store(running.maxima + at, splat(LOWEST));  // finite, or a row that sees no key would get infinity - infinity
      store(running.sums + at, Vector{});
    }
  }

  void expect_keys(int64_t key_head, int64_t first) {
    const int64_t count = smaller(BLOCK, attention.keys - first);
    for (const Array* each : {&attention.k, &attention.v})
      lookahead.add({each->at_key(key_head, first), count, each->row_bytes(), each->strides[2]}, false);
  }

  // Of the heads in a group, only those that lie side by side are asked for.
  void expect_rows(const Array& array, const Row& first, int64_t tokens, bool is_written = false) {
    const int64_t heads = array.strides[1] == array.row_bytes() ? attention.group : 1;
    lookahead.add({array.at(first), tokens, heads * array.row_bytes(), array.strides[2]}, is_written);
  }

  // A thread mostly takes tasks in order, which is through the heads, and backwards through each one's rows.
  void expect_next_task(int64_t key_head, bool is_heads_last, const Row& first, const Row& last, const Array& result) {
    const int64_t tokens = last.token + 1 - first.token, next_head = key_head + is_heads_last;
    if (next_head < attention.key_heads()) {
      Row next;
      attention.list_rows(next_head, 0, 1, &next);
      next.token = larger(0, (is_heads_last ? attention.q.sizes[2] : first.token) - tokens);
      const bool has_own_biases = attention.mask.strides[0] && attention.mask.strides[2];  // shared ones are cached
      if (has_own_biases && attention.keys <= BLOCK) expect_rows(attention.mask, next, tokens);
      expect_keys(next_head, 0);
      expect_rows(attention.q, next, tokens);
    }
    expect_rows(result, first, tokens, true);
  }

  void advance(RunningTile& running) {
    const Sight sight = sight_of(attention, running.tile, block);
    if (!sight.end) return;
    const int64_t first_biased = write_biases(attention, running.tile, block, sight, staging, scores);
    float fading[TILE];
    memcpy(fading, running.maxima, sizeof fading);
    const Steps& steps = (block.has_pairs ? steps_for<ArithmeticFor<BFloat16>> : steps_for<Singles>)(running.tile);
    const int64_t words = attention.k.width() / (1 + block.has_pairs);
    steps.score(block.keys, block.key_pitch, sight.end, first_biased, running.queries, words, attention.scale, scores,
                running.maxima, lookahead);
    for (int64_t at = 0; at < running.tile.count; at += LANES) {
      const Vector maxima = vector_at(running.maxima + at), kept = decayed(vector_at(fading + at) - maxima);
      store(fading + at, kept);
      store(running.sums + at, vector_at(running.sums + at) * kept + steps.weigh(scores + at, sight.end, maxima));
    }
    steps.add_values(block.values, block.value_pitch, sight.end, scores, fading, attention.v.width(), running.result,
                     lookahead);
  }

  // A row that sees no key has a sum of 0, and its result is 0.
  void finish(RunningTile& running) {
    float factors[TILE];
    for (int64_t at = 0; at < running.tile.count; at += LANES) {
      const Vector sums = vector_at(running.sums + at);
      reader.magnitudes.note(sums);
      store(factors + at, sums == 0 ? sums : 1 / sums);
    }
    running.tile.write_lines(outputs.result, running.result, factors);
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
  const int64_t shares = tasks_for_each_head(attention, threads);
  const auto make = [&](Carver& carver) { return PrefillTask(attention, outputs, shares, carver); };
  return run_workers(threads, attention.key_heads() * shares, make);
}

}  // namespace
