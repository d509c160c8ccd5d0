// Attention for a few rows, whose time goes into reading the keys and values. Each is read once for all the rows of its
// head, where it lies if it can be. A task is one span of a head's keys, and whoever ends a head's last merges them.
//
// A task goes through its span block by block with an online softmax, and prefetches the next block as it computes.
#pragma once
#include "attention_operands.h"

namespace {
namespace decoding {

constexpr int64_t BLOCK = 32, LONGEST_SPAN = 1024;     // in keys
constexpr int64_t FEW_ROWS = LANES * 3 / 4;            // with more, a tile's lanes are full enough to do better
constexpr int ROWS_AT_ONCE = REGISTERS == 32 ? 4 : 3;  // each has four sums in registers

// What one row has from one span. Its padded result follows it in memory. That and `sums` are relative to e^maximum.
struct alignas(64) Partial {
  Vector sums;
  float maximum;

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

// Some keys or values, each a whole number of vectors.
struct Lines {
  const char* data;
  int64_t pitch, width;
};

template <typename Type> INLINE Vector read_column(const char* line, int64_t column) {
  return Type::read(reinterpret_cast<const typename Type::Element*>(line) + column);
}

// Where a block's keys and values start. The inner loops prefetch both of the next block, in order, while they read
// either of this one.
struct Block {
  const char *keys, *values;

  template <int BYTES> inline __attribute__((always_inline)) void prefetch() {
    UNROLLED for (int at = 0; at < BYTES; at += 64) __builtin_prefetch(keys + at);
    UNROLLED for (int at = 0; at < BYTES; at += 64) __builtin_prefetch(values + at);
    keys += BYTES, values += BYTES;
  }
};

template <typename Low, typename High> INLINE Vector folded(Vector a, Vector b) {
  return shuffled<Low>(a, b) + shuffled<High>(a, b);
}

// Each group of four lanes of the result has, for each of the four vectors, the sum of that group.
INLINE Vector sums_in_fours(const Vector (&x)[4]) {
  const auto fold = folded<Interleaved<0>, Interleaved<1>>;
  return fold(fold(x[0], x[2]), fold(x[1], x[3]));
}

// Group I of four lanes of the result is the sum of all the groups of vector I.
template <int COUNT> INLINE Vector sums_of_fours(const Vector* x) {
  if constexpr (COUNT == 1) return x[0];
  else {
    const Vector first = sums_of_fours<COUNT / 2>(x), second = sums_of_fours<COUNT / 2>(x + COUNT / 2);
    return folded<Exchanged<2 * COUNT, 0>, Exchanged<2 * COUNT, 1>>(first, second);
  }
}

// Store the dot products of ROWS queries with LANES keys.
template <typename Type, int ROWS>
NOT_INLINE void score(const Lines& keys, const float* queries, float* scores, Block ahead) {
  const int64_t pitch = keys.pitch, width = keys.width;
  Vector fours[ROWS][LANES / 4];
  for (int four = 0; four < LANES / 4; four++) {
    const char* first = keys.data + 4 * four * pitch;
    Vector sums[ROWS][4] = {};
    int64_t column = 0;
    do {
      ahead.prefetch<2 * LANES * sizeof(typename Type::Element)>();
      Vector query[ROWS];
      UNROLLED for (int row = 0; row < ROWS; row++) query[row] = vector_at(queries + column * FEW_ROWS + row * LANES);
      UNROLLED for (int i = 0; i < 4; i++) {
        const Vector key = read_column<Type>(first + i * pitch, column);
        UNROLLED for (int row = 0; row < ROWS; row++) multiply_add(sums[row][i], query[row], key);
      }
    } while ((column += LANES) < width);
    UNROLLED for (int row = 0; row < ROWS; row++) fours[row][four] = sums_in_fours(sums[row]);
  }
  UNROLLED for (int row = 0; row < ROWS; row++) store(scores + row * BLOCK, sums_of_fours<LANES / 4>(fours[row]));
}

// Add `count` weighted values to results that are `pitch` floats apart, from `column` on and VECTORS vectors at a time.
template <typename Type, int ROWS, int VECTORS = 4>
NOT_INLINE void add_values(const Lines& values, int64_t count, int64_t column, const float* weights, float* results,
                           int64_t pitch, Block ahead) {
  for (; column + VECTORS * LANES <= values.width; column += VECTORS * LANES) {
    Vector sums[ROWS][VECTORS];
    UNROLLED for (int row = 0; row < ROWS; row++) {
      UNROLLED for (int i = 0; i < VECTORS; i++) sums[row][i] = vector_at(results + row * pitch + column + i * LANES);
    }
    const char* line = values.data;
    for (int64_t key = 0, step = values.pitch; key < count; key++, line += step) {
      ahead.prefetch<VECTORS * LANES / 2 * sizeof(typename Type::Element)>();
      Vector weight[ROWS];
      UNROLLED for (int row = 0; row < ROWS; row++) weight[row] = splat(weights[row * BLOCK + key]);
      UNROLLED for (int i = 0; i < VECTORS; i++) {
        const Vector value = read_column<Type>(line, column + i * LANES);
        UNROLLED for (int row = 0; row < ROWS; row++) multiply_add(sums[row][i], weight[row], value);
      }
    }
    UNROLLED for (int row = 0; row < ROWS; row++) {
      UNROLLED for (int i = 0; i < VECTORS; i++) store(results + row * pitch + column + i * LANES, sums[row][i]);
    }
  }
  if constexpr (VECTORS > 1) {
    if (column < values.width) add_values<Type, ROWS, 1>(values, count, column, weights, results, pitch, ahead);
  }
}

// The two inner loops, for one element type and number of rows.
struct RowLoops {
  decltype(&decoding::score<Float32, 1>) score;
  decltype(&decoding::add_values<Float32, 1>) add_values;
};

template <typename Type, int ROWS = ROWS_AT_ONCE> INLINE RowLoops loops_for(int64_t rows) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return loops_for<Type, ROWS - 1>(rows);
  }
  return {score<Type, ROWS>, add_values<Type, ROWS>};
}

template <int SIZE = LANES / 2> INLINE float largest_lane(Vector x) {
  if constexpr (SIZE == 0) return x[0];
  else return largest_lane<SIZE / 2>(maximum(x, shuffled<Swapped<SIZE>>(x, x)));
}

// One task's memory and work.
class DecodeTask {
 public:
  DecodeTask(const Attention& attention, Carver& carver)
      : attention(attention),
        key_width(padded(attention.k.width())),
        value_width(padded(attention.v.width())),
        queries(carver.take(FEW_ROWS * key_width)),
        scores(carver.take(attention.rows * BLOCK)),
        biases(carver.take(attention.rows * LONGEST_SPAN)),
        staging(carver.take(BLOCK * larger(key_width, value_width))) {}

  NOT_INLINE void run(int64_t key_head, int64_t first, int64_t end, const Partials& partials, int64_t task) const {
    const Array &k = attention.k, &v = attention.v;
    const int64_t count = attention.rows, pitch = partials.bytes_each / sizeof(float);
    const bool has_gaps = k.strides[2] != k.row_bytes() || v.strides[2] != v.row_bytes();
    prefetch(block_at(key_head, first), smaller(BLOCK, end - first));
    Row rows[FEW_ROWS];
    const float* biases_of[FEW_ROWS];
    attention.list_rows(key_head, 0, count, rows);
    for (int64_t row = 0; row < count; row++) {
      read_query(rows[row], queries + row * LANES);
      const bool is_same = row > 0 && has_same_biases(rows[row], rows[row - 1]);
      biases_of[row] = is_same ? biases_of[row - 1] : read_biases(rows[row], first, end, biases + row * LONGEST_SPAN);
      partials.of(task, row) = {Vector{}, LOWEST};
      memset(partials.of(task, row).result(), 0, value_width * sizeof(float));
    }

    for (int64_t at = 0; at < end - first; at += BLOCK) {
      const int64_t size = smaller(BLOCK, end - first - at);
      const int64_t after = first + at + size;
      const Block block = block_at(key_head, first + at);
      const Block next = after < attention.keys ? block_at(key_head, after) : block_at(key_head + 1, 0);
      if (has_gaps) prefetch(next, BLOCK);
      const auto ahead = [&](int64_t key) {
        if (has_gaps) return Block{(const char*)biases, (const char*)biases};  // which costs no traffic
        return Block{next.keys + key * k.strides[2], next.values + key * v.strides[2]};
      };
      for (int64_t key = 0; key < size; key += LANES) {
        const Lines lines = lines_of(k, block.keys + key * k.strides[2], smaller(LANES, size - key), LANES);
        for (int64_t row = 0; row < count; row += ROWS_AT_ONCE)
          loops_of(lines, count - row).score(lines, queries + row * LANES, scores + row * BLOCK + key, ahead(key / 2));
      }
      for (int64_t row = 0; row < count; row++)
        weigh(scores + row * BLOCK, biases_of[row] + at, size, partials.of(task, row));
      const Lines lines = lines_of(v, block.values, size, size);
      for (int64_t row = 0; row < count; row += ROWS_AT_ONCE) {
        float* results = partials.of(task, row).result();
        loops_of(lines, count - row).add_values(lines, size, 0, scores + row * BLOCK, results, pitch, ahead(size / 2));
      }
    }
  }

 private:
  const Attention& attention;
  const int64_t key_width, value_width;
  float *queries, *scores, *biases, *staging;  // the queries are interleaved: one vector of each row, then the next

  Block block_at(int64_t key_head, int64_t key) const {
    return {attention.k.at_key(key_head, key), attention.v.at_key(key_head, key)};
  }

  // Not a function of its own, because GCC drops the call of one that only prefetches.
  inline __attribute__((always_inline)) void prefetch(Block block, int64_t count) const {
    const Array &k = attention.k, &v = attention.v;
    for (int64_t key = 0; key < count; key++, block.keys += k.strides[2], block.values += v.strides[2]) {
      for (int64_t at = 0; at < k.row_bytes(); at += 64) __builtin_prefetch(block.keys + at);
      for (int64_t at = 0; at < v.row_bytes(); at += 64) __builtin_prefetch(block.values + at);
    }
  }

  void read_query(const Row& row, float* to) const {
    const char* start = attention.q.at(row);
    Reader().read_rows(attention.q, &start, 1, attention.q.width(), staging, 0);
    for (int64_t column = 0; column < key_width; column += LANES)
      store(to + column * FEW_ROWS, vector_at(staging + column));
  }

  bool has_same_biases(const Row& one, const Row& other) const {
    return attention.is_causal ? one.token == other.token : attention.mask.at(one) == attention.mask.at(other);
  }

  // A row's biases for these keys. They also hide what fills the last vector.
  float* read_biases(const Row& row, int64_t first, int64_t end, float* to) const {
    const char* mask = attention.mask.at(row, first);
    if (attention.mask.data) Reader().read_rows(attention.mask, &mask, 1, end - first, to, 0);
    else memset(to, 0, (end - first) * sizeof(float));
    const int64_t seen = attention.is_causal ? larger(first, smaller(end, row.token + 1)) : end;
    for (int64_t at = seen - first; at < padded(end - first); at++) to[at] = HIDDEN;
    return to;
  }

  // `count` keys or values, and then zeros up to `filled`. They are copied as float32 unless they can be read in place.
  Lines lines_of(const Array& array, const char* first, int64_t count, int64_t filled) const {
    const int64_t width = padded(array.width());
    if (array.has_dense_rows && width == array.width() && count == filled) return {first, array.strides[2], width};
    Reader().read_keys(array, first, count, filled, staging, width);
    return {reinterpret_cast<const char*>(staging), width * int64_t(sizeof(float)), width};
  }

  RowLoops loops_of(const Lines& lines, int64_t rows) const {
    const bool is_wide = attention.k.type == FLOAT32 || lines.data == reinterpret_cast<const char*>(staging);
    return is_wide ? loops_for<Float32>(rows) : loops_for<BFloat16>(rows);
  }

  // Turn a row's scores into weights, and make what it has so far relative to the same maximum.
  void weigh(float* weights, const float* biases, int64_t count, Partial& partial) const {
    const Vector scale = splat(attention.scale);
    Vector maxima = splat(LOWEST);
    for (int64_t key = 0; key < count; key += LANES) {
      const Vector score = vector_at(weights + key) * scale + vector_at(biases + key);
      maxima = maximum(score, maxima);
      store(weights + key, score);
    }
    if (const float largest = largest_lane(maxima); largest > partial.maximum) {
      const Vector factor = decayed(splat(partial.maximum - largest));
      float* result = partial.result();
      for (int64_t at = 0; at < value_width; at += LANES) store(result + at, vector_at(result + at) * factor);
      partial.maximum = largest, partial.sums *= factor;
    }
    Vector sums = partial.sums;
    const Vector largest = splat(partial.maximum);
    for (int64_t key = 0; key < count; key += LANES) {
      const Vector weight = decayed(vector_at(weights + key) - largest);
      sums += weight;
      store(weights + key, weight);
    }
    partial.sums = sums;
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
    whole.maximum = largest, whole.sums = whole.sums * factors[0] + more.sums * factors[1];
  }
  return whole;
}

// Write the rows of one head of keys. Returns whether they are ordinary numbers.
inline bool write_head(const Attention& attention, const Partials& partials, int64_t head, int64_t spans,
                       const Array& out) {
  Magnitudes magnitudes;
  Row rows[FEW_ROWS];
  attention.list_rows(head, 0, attention.rows, rows);
  for (int64_t row = 0; row < attention.rows; row++) {
    Partial& whole = merged(partials, head * spans, spans, row, out.width());
    for (int64_t at = 0; at < out.width(); at += LANES) magnitudes.note(vector_at(whole.result() + at));
    const float sum = sum_of_lanes(whole.sums);
    write_row(out.type, out.width(), whole.result(), sum == 0 ? 0 : 1 / sum, out.at(rows[row]));
  }
  return magnitudes.are_ordinary();
}

// The keys in a task. It aims at two dozen tasks, or more if they would be long. The number of threads plays no part,
// so that it changes no bit of the result.
inline int64_t span_for(const Attention& attention) {
  const int64_t most = larger(48, smaller(LONGEST_SPAN, divide_up(attention.key_heads() * attention.keys, 24)));
  return padded(divide_up(attention.keys, divide_up(attention.keys, most)));
}

// No key is skipped, so any NaN that ATen would give shows in the result.
inline int attend(const Attention& attention, const Array& out, int threads) {
  const int64_t span = span_for(attention), spans = divide_up(attention.keys, span), heads = attention.key_heads();
  const int64_t bytes_each = sizeof(Partial) + round_up(out.width() * sizeof(float), 64);
  Carver measured;
  DecodeTask(attention, measured);
  const int64_t tasks_bytes = threads * measured.bytes, partials_bytes = heads * spans * attention.rows * bytes_each;
  const uintptr_t memory = reinterpret_cast<uintptr_t>(scratch(tasks_bytes + partials_bytes + heads * sizeof(int)));
  if (!memory) return NO_MEMORY;
  const Partials partials = {memory + tasks_bytes, attention.rows, bytes_each};
  int* finished = static_cast<int*>(memset((void*)(partials.memory + partials_bytes), 0, heads * sizeof(int)));
  int status = DONE;
  const auto work = [&](int64_t task, int thread) {
    Carver carver{(char*)memory + thread * measured.bytes};
    const int64_t head = task / spans, first = task % spans * span;
    DecodeTask(attention, carver).run(head, first, smaller(first + span, attention.keys), partials, task);
    const bool is_last = spans == 1 || __atomic_add_fetch(finished + head, 1, __ATOMIC_ACQ_REL) == spans;
    if (is_last && !write_head(attention, partials, head, spans, out))
      __atomic_store_n(&status, DECLINED, __ATOMIC_RELAXED);
  };
  in_parallel(threads, heads * spans, work, [&](int64_t task) {
    const char* keys = attention.k.at_key(task / spans, task % spans * span);
    const int64_t bytes = (attention.keys - task % spans * span) * attention.k.row_bytes();
    return Streams{keys, bytes, 2, attention.v.at_key(task / spans, task % spans * span) - keys};
  });
  return status;
}

}  // namespace decoding
}  // namespace
