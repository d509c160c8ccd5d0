// The driver of products of few rows with weights whose rows are dense. The weights are not packed.
//
// Each thread lays x out for itself, as dot_kernels.h describes, and divides its part of a weight into streams.
#pragma once
#include "by_columns.h"
#include "dot_kernels.h"
#include "packing.h"

namespace {

constexpr int64_t LEAD_BYTES = 2560;  // how far ahead each stream is prefetched
// The same for one vector of x. With AVX2, memory is then read a sixth faster if the hardware's prefetcher is ahead.
constexpr int64_t NEAR_LEAD_BYTES = LANES == 8 ? 256 : LEAD_BYTES;
constexpr int64_t MOST_STEPS = 512;   // that are summed in registers
// Of weights and of sums in a task. The memory is idle for about half a microsecond between two tasks.
constexpr int64_t DOT_TASK_BYTES = 1 << 20, DOT_SUM_BYTES = 128 << 10;

// The columns that the first stream has in a part, whose units are one column of each stream. Those of each further
// stream are `part.run.size()` later.
INLINE Range first_columns(const ColumnPart& part) {
  const int64_t skipped = part.run.begin * (STREAMS - 1);
  return {skipped + part.units.begin, skipped + part.units.end};
}

inline Streams streams_of(const ColumnPart& part) {
  const Matrix& weight = part.product.weight;
  const int64_t bytes = weight.row_bytes(), left = part.run.end - part.units.begin;
  return {weight.at(first_columns(part).begin, 0), left * bytes, STREAMS, part.run.size() * bytes};
}

// One thread's memory and work.
class DotWorker {
 public:
  DotWorker(const Problem& p, const Dots& dots, Epilogue epilogue, const ColumnTasks& tasks, Carver& carver)
      : p(p), dots(dots), epilogue(epilogue), tasks(tasks) {
    rows_in_vector = LANES / dots.span, vectors = divide_up(p.x.rows, rows_in_vector);
    pitch = divide_up(p.x.words(), LANES) * rows_in_vector | 1;
    x = carver.take<Vector>(vectors * pitch), sums = carver.take<Vector>(tasks.most_units * vectors * STREAMS);
    totals = carver.take<Vector>(vectors * rows_in_vector * tasks.most_units / LANES);
  }

  NOT_INLINE void run(int64_t task, int64_t previous) const {
    bool is_prepared = previous >= 0;
    tasks.for_parts(task, [&](const ColumnPart& part) {
      if (task != previous + 1 || part.units.begin == part.run.begin) start_streams(streams_of(part));
      if (!std::exchange(is_prepared, true)) prepare();
      multiply(part);
    });
  }

 private:
  const Problem& p;
  const Dots& dots;
  const Epilogue epilogue;
  const ColumnTasks& tasks;
  int64_t rows_in_vector, vectors, pitch;  // of x
  Vector *x, *sums, *totals;

  // Fetches the start of each stream, which the microkernels' own prefetches skip.
  INLINE void start_streams(Streams streams) {
    for (int64_t at = 0; at < smaller(LEAD_BYTES, streams.bytes); at += 64) {
      for (int s = 0; s < STREAMS; s++) __builtin_prefetch(streams.first + s * streams.apart + at);
    }
  }

  void prepare() const {
    constexpr int64_t ROWS = LANES / QUAD, STAGED_WORDS = STAGED_VECTORS * LANES;
    const int64_t words = p.x.words();
    if (rows_in_vector == 1) return p.x.format->by_rows(p.x, {{0, p.x.rows}, {0, words}}, x, pitch);
    for (int64_t row = 0; row < p.x.rows; row += ROWS) {
      Vector* to = x + row / ROWS * pitch;
      for (int64_t word = 0; word < words; word += STAGED_WORDS) {
        const Block block{{row, smaller(row + ROWS, p.x.rows)}, {word, smaller(word + STAGED_WORDS, words)}};
        Vector staged[ROWS][STAGED_VECTORS];
        p.x.format->by_rows(p.x, block, staged[0], STAGED_VECTORS);
        for (int64_t v = 0; v * LANES < block.words.size(); v++, to += ROWS) {
          Vector square[ROWS];
          UNROLLED for (int r = 0; r < ROWS; r++) square[r] = staged[smaller(r, block.rows.size() - 1)][v];
          transpose_blocks(square);
          UNROLLED for (int r = 0; r < ROWS; r++) to[r] = square[r];
        }
      }
    }
  }

  void multiply(const ColumnPart& part) const {
    const Matrix& weight = part.product.weight;
    const Range first = first_columns(part);
    const int64_t apart = part.run.size();
    const auto columns_of = [&](int s) {
      return Range{first.begin + s * apart, smaller(first.end + s * apart, weight.rows)};
    };
    ROLLED for (int s = 0; s < STREAMS; s++) prefetch_results(p, part.product, columns_of(s));
    add_rows(weight, first, apart);
    for (int s = 0; s < STREAMS && columns_of(s).size() > 0; s++) {
      const int64_t across = divide_up(columns_of(s).size(), LANES);
      for (int64_t i = 0; i < across; i++) {
        for (int64_t v = 0; v < vectors; v++) {
          const Vector* from = sums + (i * LANES * vectors + v) * STREAMS + s;
          dots.add_lanes(from, vectors * STREAMS, dots.span, totals + v * rows_in_vector * across + i, across);
        }
      }
      epilogue(p, part.product, {totals, across, {0, p.x.rows}, columns_of(s)});
    }
  }

  // Leaves in `sums` the products with these rows of the weight, and with those at multiples of `apart` from them.
  void add_rows(const Matrix& weight, Range rows, int64_t apart) const {
    const int64_t terms = LANES * weight.format->terms_in_word, size = weight.format->element_bytes;
    const int64_t length = weight.terms / terms, rest = weight.terms % terms * size;
    // Several passes over x take a chunk of a row while it is in L1, and share the prefetching of the next.
    const int64_t passes = divide_up(vectors, NR_VECTORS);
    const int64_t longest = passes > 1 ? LEAD_BYTES / (terms * size) : MOST_STEPS / rows_in_vector;
    const int64_t chunk = length <= longest ? length : divide_up(length, divide_up(length, longest));
    // One call may take several rows, as long as they are whole and every stream has them.
    const int64_t end = chunk == length && !rest ? smaller(rows.end, weight.rows - (STREAMS - 1) * apart) : 0;
    const int64_t most_rows = passes > 1 ? LEAD_BYTES / (weight.terms * size) : rows.size();
    DotWork work;
    work.weight = &weight, work.row_bytes = weight.row_bytes();
    work.x_pitch = pitch, work.pitch = vectors * STREAMS, work.pace = divide_up(64, passes);
    for (int64_t row = rows.begin; row < rows.end; row += work.count) {
      work.count = larger(1, smaller(end - row, most_rows));
      for (int64_t at = 0; at < length + (rest > 0); at += work.length) {
        work.term = at * terms, work.length = at < length ? smaller(chunk, length - at) : 1;
        Vector padded[STREAMS];
        ROLLED for (int s = 0; s < STREAMS; s++) {
          work.rows[s] = smaller(row + s * apart, weight.rows - 1);
          work.from[s] = weight.data + work.rows[s] * work.row_bytes + work.term * size;
          if (at == length) padded[s] = load_part<Vector>(work.from[s], rest), work.from[s] = (char*)&padded[s];
        }
        work.x = x + at * rows_in_vector, work.sums = sums + (row - rows.begin) * work.pitch;
        work.lead = vectors == 1 ? NEAR_LEAD_BYTES : LEAD_BYTES;
        for (int64_t left = vectors; left > 0; left -= NR_VECTORS) {
          dots.kernels[smaller(left, NR_VECTORS) - 1](work);
          work.x += NR_VECTORS * pitch, work.sums += NR_VECTORS * STREAMS;
          work.lead += work.count * work.length * terms * size * work.pace >> 6;
        }
      }
    }
  }
};

inline int multiply_by_dots(const Problem& p, const Dots& dots, Epilogue epilogue) {
  const int64_t weight_bytes = STREAMS * p.x.terms * p.products->weight.format->element_bytes;
  const int64_t sum_bytes = STREAMS * divide_up(p.x.rows * dots.span, LANES) * sizeof(Vector);
  const int64_t units = smaller(DOT_TASK_BYTES / weight_bytes, DOT_SUM_BYTES / sum_bytes);
  const ColumnTasks tasks(p, STREAMS, round_up(larger(units, 1), LANES), p.threads);
  const auto make = [&](Carver& carver) { return DotWorker(p, dots, epilogue, tasks, carver); };
  return run_workers(p.threads, tasks.count, make, [&](int64_t task) {
    Streams first{};
    tasks.for_parts(task, [&](const ColumnPart& part) { first = first.count ? first : streams_of(part); });
    return first;
  });
}

}  // namespace
