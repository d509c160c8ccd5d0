// Attention for a few rows, whose time goes into reading the keys and values. Each is read once for all the rows of its
// head, where it lies if it can be. A task is one span of a head's keys, and the spans are merged at the end.
#pragma once
#include "attention_operands.h"

namespace {

constexpr int64_t SPAN = 256;
constexpr int64_t FEW_ROWS = LANES * 3 / 4;  // with more, a tile's lanes are full enough to do better

// What one row has from one span. Its padded result follows it in memory. That and `sum` are relative to e^maximum.
struct alignas(64) Partial {
  float maximum, sum;

  float* result() { return reinterpret_cast<float*>(this + 1); }
};

// The partials of all tasks, by task and then by row.
struct Partials {
  uintptr_t memory;
  int64_t rows, bytes_each;

  Partial& of(int64_t task, int64_t row) const {
    return *reinterpret_cast<Partial*>(memory + (task * rows + row) * bytes_each);
  }
};

// One task's memory and work.
class DecodeTask {
 public:
  DecodeTask(const Attention& attention, Arena& arena)
      : attention(attention),
        key_width(padded(attention.k.width())),
        value_width(padded(attention.v.width())),
        queries(arena.take(attention.rows * key_width)),
        scores(arena.take(attention.rows * SPAN)),
        staging(arena.take(larger(SPAN, LANES * larger(key_width, value_width)))) {}

  NOT_INLINE void run(int64_t key_head, int64_t first, const Partials& partials, int64_t task) const {
    const int64_t count = smaller(SPAN, attention.keys - first);
    Row rows[FEW_ROWS];
    const char* starts[FEW_ROWS];
    attention.list_rows(key_head, 0, attention.rows, rows);
    for (int64_t row = 0; row < attention.rows; row++) starts[row] = attention.q.at(rows[row]);
    Reader().read_rows(attention.q, starts, attention.rows, attention.q.width(), queries, key_width);

    const char *keys = attention.k.at_key(key_head, first), *values = attention.v.at_key(key_head, first);
    for (int64_t key = 0; key < count; key += LANES) score(lines_of(attention.k, keys, key, count), key);
    for (int64_t row = 0; row < attention.rows; row++)
      weigh(rows[row], first, count, scores + row * SPAN, partials.of(task, row));
    for (int64_t key = 0; key < count; key += LANES) {
      const Lines lines = lines_of(attention.v, values, key, count);
      for (int64_t row = 0; row < attention.rows; row++)
        add_values(lines, scores + row * SPAN + key, partials.of(task, row).result());
    }
  }

 private:
  const Attention& attention;
  const int64_t key_width, value_width;
  float *queries, *scores, *staging;

  // LANES keys or values as float32, each a whole number of vectors.
  struct Lines {
    const float* data;
    int64_t pitch;
  };

  Lines lines_of(const Array& array, const char* span, int64_t key, int64_t count) const {
    const char* from = span + key * array.strides[2];
    const int64_t lines = smaller(LANES, count - key), pitch = padded(array.width());
    if (array.type == FLOAT32 && array.has_dense_rows && pitch == array.width() && lines == LANES)
      return {reinterpret_cast<const float*>(from), array.strides[2] / int64_t(sizeof(float))};
    Reader().read_keys(array, from, lines, LANES, staging, pitch);
    return {staging, pitch};
  }

  void score(Lines keys, int64_t key) const {
    for (int64_t row = 0; row < attention.rows; row++) {
      Vector sums[LANES] = {};
      for (int64_t column = 0; column < key_width; column += LANES) {
        const Vector query = vector_at(queries + row * key_width + column);
        UNROLLED for (int i = 0; i < LANES; i++) sums[i] += query * vector_at(keys.data + i * keys.pitch + column);
      }
      transpose(sums);
      UNROLLED for (int i = 2; i < LANES; i++) sums[i % 2] += sums[i];
      store(scores + row * SPAN + key, sums[0] + sums[1]);
    }
  }

  // Turn a row's scores into weights.
  void weigh(const Row& row, int64_t first, int64_t count, float* weights, Partial& partial) const {
    float* biases = staging;
    const char* mask = attention.mask.at(row, first);
    if (attention.mask.data) Reader().read_rows(attention.mask, &mask, 1, count, biases, 0);
    else memset(biases, 0, padded(count) * sizeof(float));
    const int32_t seen = attention.is_causal ? larger(0, smaller(count, row.token + 1 - first)) : count;

    Ints keys;
    UNROLLED for (int lane = 0; lane < LANES; lane++) keys[lane] = lane;
    Vector maxima = splat(LOWEST), sums = {};
    for (int64_t key = 0; key < count; key += LANES, keys += LANES) {
      const Vector bias = keys < seen ? vector_at(biases + key) : splat(HIDDEN);
      const Vector score = vector_at(weights + key) * attention.scale + bias;
      maxima = maximum(score, maxima);
      store(weights + key, score);
    }
    float largest = LOWEST;
    for (int lane = 0; lane < LANES; lane++) largest = maxima[lane] > largest ? maxima[lane] : largest;
    for (int64_t key = 0; key < count; key += LANES) {
      const Vector weight = decayed(vector_at(weights + key) - largest);
      sums += weight;
      store(weights + key, weight);
    }
    partial.maximum = largest, partial.sum = sum_of_lanes(sums);
    memset(partial.result(), 0, value_width * sizeof(float));
  }

  void add_values(Lines values, const float* weights, float* result) const {
    Vector factors[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) factors[i] = splat(weights[i]);
    for (int64_t column = 0, width = value_width; column < width; column += LANES) {
      Vector sums[2] = {};
      UNROLLED for (int i = 0; i < LANES; i++)
        sums[i % 2] += factors[i] * vector_at(values.data + i * values.pitch + column);
      store(result + column, vector_at(result + column) + (sums[0] + sums[1]));
    }
  }
};

// Merge one row's partials from `spans` tasks into that of the first.
inline Partial& merged(const Partials& partials, int64_t first, int64_t spans, int64_t row, int64_t width) {
  Partial& whole = partials.of(first, row);
  for (int64_t task = first + 1; task < first + spans; task++) {
    Partial& more = partials.of(task, row);
    const float largest = more.maximum > whole.maximum ? more.maximum : whole.maximum;
    const Vector factors = decayed(Vector{whole.maximum - largest, more.maximum - largest});
    float *into = whole.result(), *from = more.result();
    for (int64_t at = 0; at < width; at += LANES)
      store(into + at, vector_at(into + at) * factors[0] + vector_at(from + at) * factors[1]);
    whole.maximum = largest, whole.sum = whole.sum * factors[0] + more.sum * factors[1];
  }
  return whole;
}

// No key is skipped, so any NaN that ATen would give shows in the result.
inline int decode(const Attention& attention, const Array& out, int threads) {
  const int64_t spans = divide_up(attention.keys, SPAN), heads = attention.key_heads(), width = out.width();
  const int64_t bytes_each = sizeof(Partial) + round_up(width * sizeof(float), 64);
  Arena measured;
  DecodeTask(attention, measured);
  const int64_t tasks_bytes = threads * measured.next, partials_bytes = heads * spans * attention.rows * bytes_each;
  const uintptr_t memory = reinterpret_cast<uintptr_t>(scratch(tasks_bytes + partials_bytes));
  if (!memory) return NO_MEMORY;
  const Partials partials = {memory + tasks_bytes, attention.rows, bytes_each};
  in_parallel(threads, heads * spans, [&](int64_t number, int thread) {
    Arena arena = {memory + thread * measured.next};
    DecodeTask(attention, arena).run(number / spans, number % spans * SPAN, partials, number);
  });

  Magnitudes magnitudes;
  for (int64_t head = 0; head < heads; head++) {
    Row rows[FEW_ROWS];
    attention.list_rows(head, 0, attention.rows, rows);
    for (int64_t row = 0; row < attention.rows; row++) {
      Partial& whole = merged(partials, head * spans, spans, row, width);
      for (int64_t at = 0; at < width; at += LANES) magnitudes.note(vector_at(whole.result() + at));
      write_row(out.type, width, whole.result(), whole.sum == 0 ? 0 : 1 / whole.sum, out.at(rows[row]));
    }
  }
  return magnitudes.are_ordinary() ? DONE : DECLINED;
}

}  // namespace
