// Tiles of queries and blocks of keys, which the kernels for many rows work on.
//
// A tile holds up to three vectors of rows, one row in each lane, so its matrices are transposed: the queries are
// (column, row) and the scores (key, row). A softmax then runs down the lanes with no shuffle, and keys and values
// are only ever broadcast.
#pragma once
#include "attention_operands.h"

namespace {

constexpr int64_t TILE = 3 * LANES;            // words in one line of a tile's matrix
constexpr int64_t STEP = LANES == 16 ? 8 : 4;  // lines that one product makes, whose sums fill the registers
constexpr int64_t BLOCK = 128;                 // keys that are copied, and stay in the cache, together

INLINE int64_t whole_steps(int64_t lines) { return (lines + STEP - 1) & -STEP; }

// sums[line] += scalars[line * across + i * along] * lines[i], for each i below `depth`, which must not be 0.
template <typename Arithmetic, int VECTORS>
INLINE void multiply(Vector (&sums)[STEP][VECTORS], const float* scalars, int64_t across, int64_t along,
                     const float* lines, int64_t pitch, int64_t depth) {
  const Word* rows[STEP];
  UNROLLED for (int line = 0; line < STEP; line++) rows[line] = scalars + line * across;
  const float* const end = lines + depth * pitch;
  int64_t word = 0;
  ROLLED do {
    add_word<Arithmetic>(sums, rows, word, (const Vector*)lines);
    lines += pitch, word += along;
  } while (lines != end);
}

struct Tile {
  int64_t count, vectors;  // of rows
  Row rows[TILE];          // the last is repeated to fill the lanes

  static int64_t count_in(const Attention& attention) { return divide_up(attention.rows, TILE); }

  // The rows of a key head are shared out evenly, so that no tile is left with a single vector.
  void place(const Attention& attention, int64_t key_head, int64_t index) {
    const int64_t all_vectors = divide_up(attention.rows, LANES), tiles = count_in(attention);
    const int64_t first = index * all_vectors / tiles;
    vectors = (index + 1) * all_vectors / tiles - first;
    count = smaller(vectors * LANES, attention.rows - first * LANES);
    attention.list_rows(key_head, first * LANES, count, rows);
    for (int64_t at = count; at < vectors * LANES; at++) rows[at] = rows[count - 1];
  }

  // Copy `width` columns of its rows into `lines`. `staging` has room for TILE padded rows.
  NOT_INLINE void read_lines(Reader& reader, const Array& array, int64_t column, int64_t width, float* staging,
                             float* lines) const {
    const int64_t pitch = padded(width);
    const char* starts[TILE];
    for (int64_t at = 0; at < vectors * LANES; at++) starts[at] = array.at(rows[at], column);
    reader.read_rows(array, starts, vectors * LANES, width, staging, pitch);
    for (int64_t first = 0; first < count; first += LANES) {
      const Lines some{(const char*)(staging + first * pitch), LANES, pitch * 4, pitch * 4};
      transpose_words(some, (Vector*)(lines + first), TILE / LANES);
    }
  }

  // The same, where `staging` and the lines beyond `width` are not read afterwards. Most rows then skip `staging`.
  void read_only_lines(Reader& reader, const Array& array, int64_t column, int64_t width, float* staging,
                       float* lines) const {
    if (!array.has_dense_rows || width < LANES) return read_lines(reader, array, column, width, staging, lines);
    for (int64_t first = 0; first < count; first += LANES) {
      const char* starts[LANES];
      for (int at = 0; at < LANES; at++) starts[at] = array.at(rows[first + at], column);
      reader.read_columns(array, starts, width, lines + first, TILE);
    }
  }

  // The way back, with a factor for each row.
  void write_lines(const Array& array, const float* lines, const float* factors) const {
    array.type == FLOAT32 ? write_as<Float32>(array, lines, factors) : write_as<BFloat16>(array, lines, factors);
  }

 private:
  // The lanes that repeat the last row hold its values too, and write them again.
  template <typename T> NOT_INLINE void write_as(const Array& array, const float* lines, const float* factors) const {
    const int64_t width = array.width();
    for (int64_t first = 0; first < count; first += LANES) {
      typename T::Element* starts[LANES];
      for (int i = 0; i < LANES; i++) starts[i] = reinterpret_cast<typename T::Element*>(array.at(rows[first + i]));
      const Vector factor = vector_at(factors + first);
      for (int64_t at = 0; at < width; at += LANES) {
        Vector square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = vector_at(lines + (at + i) * TILE + first) * factor;
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++) T::write(starts[i] + at, square[i], width - at);
      }
    }
  }
};

struct KeyRange {
  int64_t first = 0, count = 0;
};

// A block of keys and their values, followed by zeros to the end of a step. They are float32, or else pairs of
// bfloat16: a key's neighbouring columns, and a column of two neighbouring values.
struct KeyBlock : KeyRange {
  const bool has_pairs;
  const int64_t key_pitch, value_pitch;
  float *keys, *values;

  KeyBlock(const Attention& attention, bool has_pairs, Carver& carver)
      : has_pairs(has_pairs),
        key_pitch(pitch_for(attention.k.width() / (1 + has_pairs))),
        value_pitch(pitch_for(attention.v.width())),
        keys(carver.take(BLOCK * key_pitch)),
        values(carver.take(BLOCK * value_pitch)) {}

  void move_to(Reader& reader, const Attention& attention, int64_t key_head, int64_t start) {
    first = start, count = smaller(BLOCK, attention.keys - start);
    const Array k = has_pairs ? attention.k.as_pairs() : attention.k, &v = attention.v;
    reader.read_keys(k, k.at_key(key_head, first), count, whole_steps(count), keys, key_pitch);
    reader.read_keys(v, v.at_key(key_head, first), count, whole_steps(count), values, value_pitch);
    for (int64_t key = 0; has_pairs && key < count; key += 2) {
      const float* from = values + key * value_pitch;
      for (int64_t at = 0; at < v.width(); at += LANES) {
        const Bits low = (Bits)vector_at(from + at) >> 16, high = (Bits)vector_at(from + value_pitch + at);
        store(values + key / 2 * value_pitch + at, low | high);
      }
    }
  }
};

// What a tile sees of a block of keys. Those before `clear` need no bias, and those from `end` on are hidden from it.
struct Sight {
  int64_t clear, end;
};

// `Word` is an integer as wide as the mask's elements, and `hidden` and `clear` are values of it.
template <typename Word>
NOT_INLINE Sight survey(const Array& mask, const Tile& tile, KeyRange block, Word hidden, Word clear) {
  constexpr int64_t AT_ONCE = larger(LANES, 16 / sizeof(Word));
  constexpr Word NO_SIGN = Word(-1) >> 1;  // a bias of -0 is none
  typedef Word Words __attribute__((vector_size(AT_ONCE * sizeof(Word))));
  const Word* top = reinterpret_cast<const Word*>(mask.at(tile.rows[0], block.first));
  const bool has_biases_at_both_ends = (top[0] & NO_SIGN) != clear && top[block.count - 1] != hidden;
  if (has_biases_at_both_ends || block.count < AT_ONCE) return {0, block.count};
  const Word* rows[TILE];
  int64_t distinct = 0;
  for (int64_t at = 0; at < tile.count; at++) {
    const Word* row = reinterpret_cast<const Word*>(mask.at(tile.rows[at], block.first));
    if (!distinct || row != rows[distinct - 1]) rows[distinct++] = row;
  }
  // Whether any row differs from `usual` in the given bits, at the AT_ONCE keys from `key` on.
  const auto differs = [&](int64_t key, Word bits, Word usual) {
    Words found = {}, none = {};
    for (int64_t at = 0; at < distinct; at++) found |= (load<Words>(rows[at] + key) & bits) ^ usual;
    return memcmp(&found, &none, sizeof found) != 0;
  };
  const int64_t last = block.count - AT_ONCE;
  int64_t end = block.count, first = 0;
  while (end > 0 && !differs(larger(0, end - AT_ONCE), Word(-1), hidden)) end = larger(0, end - AT_ONCE);
  while (first < end && !differs(smaller(first, last), NO_SIGN, clear)) first += AT_ONCE;
  return {smaller(first, end), end};
}

inline Sight sight_of(const Attention& attention, const Tile& tile, KeyRange block) {
  const Array& mask = attention.mask;
  if (attention.is_causal) {
    const int64_t end = larger(0, smaller(block.count, tile.rows[tile.count - 1].token + 1 - block.first));
    return {larger(0, smaller(end, tile.rows[0].token + 1 - block.first)), end};
  }
  if (!mask.data) return {block.count, block.count};
  if (!mask.has_dense_rows) return {0, block.count};
  if (mask.type == BOOL) return survey<uint8_t>(mask, tile, block, 0, 1);
  if (mask.type == BFLOAT16) return survey<uint16_t>(mask, tile, block, 0xff80, 0);
  return survey<uint32_t>(mask, tile, block, 0xff800000, 0);
}

// Put the biases of a block's keys into `scores`, from the first step that has any, which it returns. The keys that
// only fill the last step are hidden. `scores` has room for BLOCK + LANES lines.
NOT_INLINE int64_t write_biases(const Attention& attention, const Tile& tile, KeyRange block, Sight sight,
                                float* staging, float* scores) {
  const int64_t start = sight.clear & -STEP;
  if (attention.is_causal) {
    for (int64_t at = 0; at < tile.count; at += LANES) {
      Ints last_seen;
      for (int lane = 0; lane < LANES; lane++) last_seen[lane] = tile.rows[at + lane].token - block.first;
      for (int32_t key = start; key < sight.end; key++)
        store(scores + key * TILE + at, last_seen < key ? splat(HIDDEN) : Vector{});
    }
  } else if (sight.clear < sight.end) {
    Reader reader;
    float* lines = scores + start * TILE;
    tile.read_only_lines(reader, attention.mask, block.first + start, sight.end - start, staging, lines);
  } else if (start < sight.end) {
    memset(scores + start * TILE, 0, STEP * TILE * sizeof(float));
  }
  for (int64_t at = sight.end * TILE; at < whole_steps(sight.end) * TILE; at += LANES)
    store(scores + at, splat(HIDDEN));
  return start;
}

}  // namespace
