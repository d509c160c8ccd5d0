// The gradients of attention. The weights are computed again, tile by tile, from the logsumexp that forward kept.
//
// The operands are q, k, v, the mask or None, the gradient of the result, the result and the logsumexp, and then the
// gradients of q, k and v, whose rows are dense. A task is one key head, so no two threads add to the same gradient.
#include "../common/module.h"

#include "attention_steps.h"

namespace {

constexpr int64_t THREAD_SHARE = 100'000;      // of forward's multiply-adds, which repay one more thread
constexpr int64_t MOST_TASK_BYTES = 16 << 20;  // a head with more keys than fit in this is left to ATen

struct Gradients {
  Array of_result, result, logsumexp, of_q, of_k, of_v;
};

// totals[key] += the sum over a tile's rows of weights[key][row] * rows[row], for VECTORS vectors of columns.
template <int VECTORS>
NOT_INLINE void add_columns(const float* weights, int64_t keys, const float* rows, int64_t row_pitch, int64_t count,
                            float* totals, int64_t pitch) {
  for (int64_t key = 0; key < keys; key += STEP, totals += STEP * pitch) {
    Vector sums[STEP][VECTORS];
    UNROLLED for (int line = 0; line < STEP; line++) {
      UNROLLED for (int i = 0; i < VECTORS; i++) sums[line][i] = vector_at(totals + line * pitch + i * LANES);
    }
    multiply<Singles>(sums, weights + key * TILE, TILE, 1, rows, row_pitch, count);
    UNROLLED for (int line = 0; line < STEP; line++) {
      UNROLLED for (int i = 0; i < VECTORS; i++) store(totals + line * pitch + i * LANES, sums[line][i]);
    }
  }
}

// Likewise for all the columns of rows that are `width` apart.
void add_rows(const float* weights, int64_t keys, const float* rows, int64_t width, int64_t count, float* totals,
              int64_t pitch) {
  for (int64_t at = 0, vectors; at < width; at += vectors * LANES) {
    const int64_t left = (width - at) / LANES;
    vectors = left == 4 ? 2 : smaller(left, 3);
    const auto add = vectors == 3 ? add_columns<3> : vectors == 2 ? add_columns<2> : add_columns<1>;
    add(weights, keys, rows + at, width, count, totals + at, pitch);
  }
}

// One task's memory and work. In a name, `d_` stands for "the gradient of".
class BackwardTask {
 public:
  BackwardTask(const Attention& attention, const Gradients& gradients, Carver& carver)
      : attention(attention), gradients(gradients), width(padded(attention.k.width())), pitch(pitch_for(width)) {
    for (float** each : {&keys, &values, &d_keys, &d_values}) *each = carver.take(whole_steps(attention.keys) * pitch);
    for (float** each : {&queries, &query_rows, &d_results, &d_result_rows, &d_queries})
      *each = carver.take(width * TILE);
    for (float** each : {&weights, &d_scores}) *each = carver.take((BLOCK + LANES) * TILE);
    staging = carver.take(TILE * larger(BLOCK, width));
  }

  // Returns whether all the numbers were ordinary.
  NOT_INLINE bool run(int64_t key_head, int64_t) {
    const int64_t count = attention.keys, filled = whole_steps(count), type = attention.q.type;
    reader.read_keys(attention.k, attention.k.at_key(key_head, 0), count, filled, keys, pitch);
    reader.read_keys(attention.v, attention.v.at_key(key_head, 0), count, filled, values, pitch);
    for (float* each : {d_keys, d_values}) memset(each, 0, filled * pitch * sizeof(float));
    for (int64_t index = 0; index < Tile::count_in(attention); index++) {
      tile.place(attention, key_head, index);
      begin();
      for (int64_t first = 0; first < count; first += BLOCK) advance({first, smaller(BLOCK, count - first)});
      float scales[TILE];
      for (float& each : scales) each = attention.scale;
      tile.write_lines(gradients.of_q, d_queries, scales);
    }
    char *of_k = gradients.of_k.at_key(key_head, 0), *of_v = gradients.of_v.at_key(key_head, 0);
    for (int64_t key = 0; key < count; key++, of_k += gradients.of_k.strides[2], of_v += gradients.of_v.strides[2]) {
      write_row(type, attention.k.width(), d_keys + key * pitch, attention.scale, of_k);
      write_row(type, attention.k.width(), d_values + key * pitch, 1, of_v);
    }
    return reader.magnitudes.are_ordinary();
  }

 private:
  const Attention& attention;
  const Gradients& gradients;
  const int64_t width, pitch;
  float *keys, *values, *d_keys, *d_values;  // of the whole head, `pitch` apart
  float *queries, *d_results, *d_queries;    // of the tile, as lines
  float *query_rows, *d_result_rows;         // likewise, as rows
  float *weights, *d_scores, *staging;
  Reader reader;
  Tile tile;
  float logsumexps[TILE];
  float means[TILE];  // of the gradients of a row's weights, under those weights

  void begin() {
    const int64_t columns = attention.k.width();
    float* results = d_queries;  // which is not needed yet
    tile.read_lines(reader, attention.q, 0, columns, query_rows, queries);
    tile.read_lines(reader, gradients.of_result, 0, columns, d_result_rows, d_results);
    tile.read_lines(reader, gradients.result, 0, columns, staging, results);
    for (int64_t first = 0; first < tile.count; first += LANES) {
      Vector sums[2] = {};
      for (int64_t at = first; at < width * TILE; at += 2 * TILE) {
        UNROLLED for (int i = 0; i < 2; i++)
          sums[i] += vector_at(results + at + i * TILE) * vector_at(d_results + at + i * TILE);
      }
      store(means + first, sums[0] + sums[1]);
    }
    for (int64_t at = 0; at < tile.vectors * LANES; at++)
      logsumexps[at] = *logsumexp_of(gradients.logsumexp, tile.rows[at]);
    memset(d_queries, 0, width * TILE * sizeof(float));
  }

  void advance(KeyRange range) {
    const Sight sight = sight_of(attention, tile, range);
    if (!sight.end) return;
    const int64_t count = sight.end, columns = attention.k.width(), offset = range.first * pitch;
    const int64_t first_biased = write_biases(attention, tile, range, sight, staging, weights);
    float unused_maxima[TILE] = {}, ones[TILE];
    Lookahead nothing;
    for (float& each : ones) each = 1;
    const Steps& steps = steps_for<Singles>(tile);
    const float scale = attention.scale;
    steps.score(keys + offset, pitch, count, first_biased, queries, columns, scale, weights, unused_maxima, nothing);
    steps.score(values + offset, pitch, count, count, d_results, columns, 1, d_scores, unused_maxima, nothing);
    for (int64_t first = 0; first < tile.count; first += LANES) {
      reader.magnitudes.note(steps.weigh(weights + first, count, vector_at(logsumexps + first)));
      const Vector mean = vector_at(means + first);
      for (int64_t at = first; at < whole_steps(count) * TILE; at += TILE)
        store(d_scores + at, (vector_at(d_scores + at) - mean) * vector_at(weights + at));
    }
    steps.add_values(keys + offset, pitch, count, d_scores, ones, columns, d_queries, nothing);
    add_rows(weights, count, d_result_rows, width, tile.count, d_values + offset, pitch);
    add_rows(d_scores, count, query_rows, width, tile.count, d_keys + offset, pitch);
  }
};

bool is_like(const Array& array, const Array& other) { return !memcmp(array.sizes, other.sizes, sizeof array.sizes); }

int differentiate(const Call* call) {
  const Attention attention(*call);
  const auto array = [&](int at) { return Array(call->operands[at], attention.q.type); };
  const Gradients gradients = {array(4), array(5), Array(call->operands[6], FLOAT32), array(7), array(8), array(9)};
  const bool agree = is_like(attention.k, attention.v) && is_like(attention.q, gradients.of_result) &&
                     is_like(attention.q, gradients.result);
  if (!attention.is_regular() || !agree) return DECLINED;
  const auto make = [&](Carver& carver) { return BackwardTask(attention, gradients, carver); };
  Carver measured;
  make(measured);
  if (measured.bytes > MOST_TASK_BYTES) return DECLINED;
  return run_workers(threads_for(attention.multiply_adds(), THREAD_SHARE, call->threads), attention.key_heads(), make);
}

}  // namespace

MAGI_MODULE({"differentiate", differentiate})
