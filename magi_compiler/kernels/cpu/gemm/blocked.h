// The driver of products with many rows.
//
// One factor is packed into panels, and the other is broadcast from where it lies. A task is some broadcast rows
// against a group of panels, which is small enough to stay in L2. Each thread packs the groups that it works on, so
// there is no barrier, and consecutive tasks share a group. What is read next is prefetched while tiles are multiplied.
//
// Usually the weight is packed, and a tile's vectors lie along the rows of the result. With few enough rows of x, that
// packing would cost more than transposing the sums does, and the two factors are swapped.
#pragma once
#include <numeric>

#include "../common/workers.h"
#include "epilogue.h"
#include "packing.h"

namespace {

constexpr int64_t KC = 768;  // the most words that are summed in registers
constexpr int64_t GROUP_BYTES = (LANES == 16 ? 384 : 288) << 10;  // of panels, for one chunk of words
constexpr int64_t SOLE_GROUP_BYTES = GROUP_BYTES * 3 / 2, GROUP_COLUMNS = 256;
constexpr int64_t ROWS_PER_PACK = 512;  // for which a thread may as well pack a whole factor
constexpr int64_t KEPT_BYTES = 4 << 20;  // a group that is larger for all its chunks is packed again by each task
constexpr int64_t SWAPPED_ROWS = 256;
constexpr int64_t PACKED_TERMS = 8;  // lines that are read side by side, of a factor that is stored term by term
// Whether L2 has room for two chunks of a group. If not, fetching the next one would evict the one in use.
constexpr bool HAS_LARGE_L2 = LANES == 16;

struct Blocking {
  bool is_swapped, keeps_group;
  int64_t words, depth;  // in all, and in a chunk
  int64_t height, width;  // the most rows and vectors in a task
  int64_t band;           // rows at whose multiples a task ends, so that the threads get equal shares
  int64_t ends[MAX_SIBLINGS], tasks;

  Blocking(const Problem& p, bool may_swap) : words(p.x.words()) {
    const bool are_dense = p.dense_weights() == p.count;
    const bool is_short = p.x.rows <= SWAPPED_ROWS && p.x.rows < p.columns();
    is_swapped = may_swap && are_dense && (is_short || !p.x.has_dense_rows());
    // Broadcast rows that must be transposed first are worth the widest group.
    const int64_t deepest = is_swapped || p.x.has_dense_rows() ? KC : GROUP_BYTES / (GROUP_COLUMNS * sizeof(Word));
    depth = round_up(divide_up(words, divide_up(words, deepest)), LANES);
    const int64_t fitting = smaller(GROUP_BYTES / (depth * sizeof(Vector)), GROUP_COLUMNS / LANES);
    width = larger(1, fitting / NR_VECTORS) * NR_VECTORS;
    // With one group the threads divide the rows, and so each finds its own in its cache, as the last kernel left them.
    const int64_t all = round_up(packed(p, 0).rows, NR_VECTORS * LANES) / LANES;
    const bool fits = all * words * sizeof(Vector) <= SOLE_GROUP_BYTES && all * LANES <= 2 * GROUP_COLUMNS;
    if (fits && p.count == 1 && broadcast(p, 0).rows >= ROWS_PER_PACK * p.threads) width = all;
    // Few rows do not repay two threads for packing the same group of several chunks.
    if (has_chunks() && !is_swapped && p.count == 1 && p.threads > 1 && p.x.rows < ROWS_PER_PACK) {
      width = round_up(divide_up(all, round_up(divide_up(all, width), 2)), NR_VECTORS);
    }
    keeps_group = width * words * int64_t(sizeof(Vector)) <= KEPT_BYTES;
    height = STRIP * (keeps_group ? 2 : 8);
    const int64_t tasks_in_thread = has_chunks() ? 4 : 16;  // each task brings every chunk back into L2
    while (count_tasks(p) < tasks_in_thread * p.threads && p.threads > 1 && height > STRIP) height /= 2;
    while (count_tasks(p) < 2 * p.threads && p.threads > 1 && width > NR_VECTORS) width -= NR_VECTORS;
  }

  bool has_chunks() const { return depth < words; }
  const Matrix& broadcast(const Problem& p, int64_t i) const { return is_swapped ? p.products[i].weight : p.x; }
  const Matrix& packed(const Problem& p, int64_t i) const { return is_swapped ? p.x : p.products[i].weight; }
  int64_t groups(const Matrix& m) const { return divide_up(m.rows, width * LANES); }

  int64_t blocks(const Matrix& m) const {
    return m.rows / band * divide_up(band, height) + divide_up(m.rows % band, height);
  }

  Range block(const Matrix& m, int64_t number) const {
    const int64_t in_band = divide_up(band, height), start = number / in_band * band;
    const int64_t first = start + number % in_band * height;
    return {first, smaller(first + height, smaller(start + band, m.rows))};
  }

  int64_t count_tasks(const Problem& p) {
    int64_t all_groups = 0;
    for (int64_t i = 0; i < p.count; i++) all_groups += groups(packed(p, i));
    const int64_t bands = p.threads / std::gcd<int64_t>(p.threads, all_groups);
    const int64_t even = round_up(divide_up(p.x.rows, bands), p.x.has_dense_rows() ? MR : LANES);
    band = is_swapped ? height : larger(even, STRIP);
    tasks = 0;
    for (int64_t i = 0; i < p.count; i++) ends[i] = tasks += groups(packed(p, i)) * blocks(broadcast(p, i));
    return tasks;
  }
};

struct BlockTask {
  const Product* product;
  const Matrix *broadcast, *packed;
  Range rows, group;  // the rows of each of those two

  BlockTask(const Problem& p, const Blocking& b, int64_t number) {
    int64_t i = 0;
    while (number >= b.ends[i]) i++;
    product = &p.products[i], broadcast = &b.broadcast(p, i), packed = &b.packed(p, i);
    const int64_t blocks = b.blocks(*broadcast), local = number - (i ? b.ends[i - 1] : 0);
    rows = b.block(*broadcast, local % blocks);
    // A tile of one vector has too few sums to hide their latency, so groups are made of pairs.
    const Range pairs = share(divide_up(packed->rows, 2 * LANES), b.groups(*packed), local / blocks);
    group = {pairs.begin * 2 * LANES, smaller(pairs.end * 2 * LANES, packed->rows)};
  }

  int64_t strip() const { return broadcast->has_dense_rows() ? MR : STRIP; }  // rows that are read together
  Range strip_at(int64_t row) const { return {row, smaller(row + strip(), rows.end)}; }
  bool has_group_of(const BlockTask& other) const { return packed == other.packed && group.begin == other.group.begin; }
};

// One thread's memory and work.
class BlockWorker {
 public:
  BlockWorker(const Problem& p, const Blocking& b, const Tiles& tiles, Epilogue epilogue, Carver& carver)
      : p(p), b(b), tiles(tiles), epilogue(epilogue), copy_pitch(b.depth / LANES | 1) {
    panels = carver.take<Vector>(b.width * (b.keeps_group ? b.words : b.depth));
    sums = carver.take<Vector>(b.height * b.width);
    copies = carver.take<Vector>(STRIP * copy_pitch);
    if (LANES < 16 && !b.is_swapped) ahead.period *= 4;  // there is little to fetch for each word
  }

  // `previous` is the task that this thread ran last, or -1.
  NOT_INLINE void run(int64_t number, int64_t previous) {
    const BlockTask task(p, b, number), next(p, b, smaller(number + 1, b.tasks - 1));
    const bool is_packed = b.keeps_group && previous >= 0 && task.has_group_of(BlockTask(p, b, previous));
    const int64_t vectors = divide_up(task.group.size(), LANES), count = divide_up(vectors, NR_VECTORS);
    panel_count = count;
    for (int64_t i = 0; i <= count; i++) starts[i] = vectors * i / count;
    for (int64_t word = 0; word < b.words; word += b.depth) {
      const Range words = chunk_at(word);
      const bool is_last = words.end == b.words;
      if (!is_packed) pack(task, words);
      tile_steps = count * divide_up(words.size(), ahead.period);
      const BlockTask& then = is_last ? next : task;
      const Range later = chunk_at(is_last ? 0 : words.end);
      const bool will_be_packed = is_last ? b.keeps_group && next.has_group_of(task) : is_packed;
      const Lines group = will_be_packed ? evicted_panels(later) : then.packed->lines_of({then.group, later});
      ahead.start(GROUP, group, divide_up(task.rows.size(), MR) * tile_steps);
      for (int64_t row = task.rows.begin; row < task.rows.end; row += task.strip()) {
        const Range strip = task.strip_at(row);
        const BlockTask& owner = strip.end < task.rows.end ? task : then;
        const Block following = strip.end < task.rows.end ? Block{task.strip_at(strip.end), words}
                                                          : Block{then.strip_at(then.rows.begin), later};
        const Lines rows = owner.broadcast->lines_of(placed(following));
        if (prefetches_rows()) ahead.start(ROWS, rows, task.strip() / MR * tile_steps);
        multiply_strip(task, {strip, words});
      }
    }
  }

 private:
  enum { OUT = Prefetcher::WRITTEN, GROUP, ROWS, EXTRAS };  // the prefetcher's streams

  const Problem& p;
  const Blocking& b;
  const Tiles& tiles;
  const Epilogue epilogue;
  const int64_t copy_pitch;  // an odd number spreads rows over the cache's sets
  Vector *panels, *sums, *copies;
  Prefetcher ahead;
  int64_t panel_count, starts[2 * GROUP_COLUMNS / LANES];  // the first vector of each panel of the group
  int64_t tile_steps;                                      // the prefetcher's, as MR rows meet the whole group

  Range chunk_at(int64_t word) const { return {word, smaller(word + b.depth, b.words)}; }

  // The hardware follows long rows of x by itself, and does so without crowding L2.
  bool prefetches_rows() const { return HAS_LARGE_L2 || b.is_swapped || !b.has_chunks() || !p.x.has_dense_rows(); }

  // Where a block of broadcast rows starts in memory. Spread rows mostly follow each other, which will do to prefetch.
  Block placed(const Block& block) const {
    const int64_t first = p.is_x_spread ? p.places[block.rows.begin] : block.rows.begin;
    return {{first, first + block.rows.size()}, block.words};
  }

  Vector* panel(Range words, int64_t i) const {
    return panels + (b.keeps_group ? words.begin * b.width : 0) + starts[i] * words.size();
  }

  // Only a group of several chunks can have left L2.
  Lines evicted_panels(Range words) const {
    if (!b.has_chunks() || !HAS_LARGE_L2) return {};
    return {(const char*)panel(words, 0), 1, starts[panel_count] * words.size() * int64_t(sizeof(Vector)), 0};
  }

  void pack(const BlockTask& task, Range words) const {
    const bool is_by_lines = !task.packed->has_dense_rows() && task.packed->format->is_verbatim;
    const int64_t together = is_by_lines ? PACKED_TERMS : words.size(), first = task.group.begin;
    for (int64_t word = words.begin; word < words.end; word += together) {
      for (int64_t i = 0; i < panel_count; i++) {
        const int64_t vectors = starts[i + 1] - starts[i];
        const Range rows{first + starts[i] * LANES, smaller(first + starts[i + 1] * LANES, task.group.end)};
        const Block part{rows, {word, smaller(word + together, words.end)}};
        pack_panel(*task.packed, part, panel(words, i) + (word - words.begin) * vectors, vectors);
      }
    }
  }

  void multiply_strip(const BlockTask& task, const Block& block) {
    const Matrix& m = *task.broadcast;
    Lines lines{(const char*)copies, block.rows.size(), 0, copy_pitch * int64_t(sizeof(Vector))};
    const bool is_in_place = m.has_dense_rows() && m.is_words();
    if (is_in_place) lines = m.lines_of(block);
    else if (!p.is_x_spread) copy_rows(m, block, copies, copy_pitch);
    for (int64_t at = 0; p.is_x_spread && !is_in_place && at < lines.count; at++) {
      const int64_t row = block.rows.begin + at;
      copy_rows(m, placed({{row, row + 1}, block.words}), copies + at * copy_pitch, copy_pitch);
    }
    const bool is_first = block.words.begin == 0, is_last = block.words.end == b.words;
    const int64_t together = b.is_swapped ? STRIP : MR;  // rows that are finished together
    for (int64_t line = 0; line < lines.count; line += MR) {
      const int64_t row = block.rows.begin + line, first = row - (row - task.rows.begin) % together;
      const Range finished{first, smaller(first + together, task.rows.end)};
      if (is_last && row == first) expect_results(task, finished, together / MR * tile_steps);
      RowSet set;
      for (int r = 0; r < MR; r++) {
        const int64_t at = smaller(line + r, lines.count - 1), start = block.rows.begin;
        set.rows[r] = (const Word*)lines.at(p.is_x_spread && is_in_place ? p.places[start + at] - start : at);
      }
      Vector* kept = sums + (is_first && is_last ? 0 : first - task.rows.begin) * b.width;
      for (int64_t i = 0; i < panel_count; i++) {
        Vector* to = kept + (row - first) * b.width + starts[i];
        const TileWork work{&set, 1, 0, block.words.size(), panel(block.words, i), to, b.width, is_first};
        tiles.kernels[starts[i + 1] - starts[i] - 1](work, ahead);
      }
      if (!is_last || row + MR < finished.end) continue;
      if (b.is_swapped) finish_transposed(task, kept, finished);
      else epilogue(p, *task.product, {kept, b.width, finished, task.group});
    }
  }

  void expect_results(const BlockTask& task, Range finished, int64_t steps) {
    const Range rows = b.is_swapped ? task.group : finished, columns = b.is_swapped ? finished : task.group;
    const int64_t size = p.result_bytes;
    const auto expect = [&](int stream, const Rows& matrix) {
      const char* first = matrix.data + (p.place_of(rows.begin) * matrix.step + columns.begin) * size;
      ahead.start(stream, {first, rows.size(), columns.size() * size, matrix.step * size}, divide_up(steps, 2));
    };
    const Product& product = *task.product;
    expect(OUT, product.out);
    if (product.residual.data) expect(EXTRAS, product.residual);
    if (product.gate.data) expect(EXTRAS + (product.residual.data != nullptr), product.gate);
  }

  void finish_transposed(const BlockTask& task, const Vector* kept, Range columns) const {
    const int64_t step = b.width * sizeof(Vector);
    for (int64_t row = task.group.begin; row < task.group.end; row += LANES, kept++) {
      Vector turned[LANES][STRIP / LANES];
      for (int64_t at = 0; at < columns.size(); at += LANES) {
        const Lines lines{(const char*)(kept + at * b.width), columns.size() - at, sizeof(Vector), step};
        transpose_words(lines, &turned[0][at / LANES], STRIP / LANES);
      }
      epilogue(p, *task.product, {turned[0], STRIP / LANES, {row, smaller(row + LANES, task.group.end)}, columns});
    }
  }
};

// `may_swap` tells whether the arithmetic treats its two factors alike.
inline int multiply_blocked(const Problem& p, const Tiles& tiles, Epilogue epilogue, bool may_swap) {
  const Blocking blocking(p, may_swap);
  return run_workers(
      p.threads, blocking.tasks, [&](Carver& carver) { return BlockWorker(p, blocking, tiles, epilogue, carver); });
}

}  // namespace
