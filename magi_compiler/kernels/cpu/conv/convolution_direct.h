// The direct algorithm: a matrix product of the pixels' windows and the filters, on the GEMM core's microkernel.
//
// A thread packs a block of panels, small enough to stay in L2, and takes ranges of pixels past it.
#pragma once
#include "convolution_filters.h"
#include "convolution_tile.h"
#include "convolution_windows.h"

namespace {

constexpr int64_t PANEL_BYTES = (LANES == 16 ? 384 : 192) << 10;  // in a block
constexpr int64_t TILES_PER_PACK = 32;   // with fewer for a thread, packing would take a large share of its time
constexpr int64_t TILES_PER_BAND = 96;   // for which a thread may as well pack all the filters
constexpr int64_t TASKS_PER_THREAD = 8;  // so that a thread that falls behind does not hold up the others

// Divides the panels into blocks, and the tiles of pixels into ranges. A task is one of each.
//
// With enough pixels, each thread takes a band of them through all the blocks. It then finds its inputs in its own
// cache, as the last kernel left them.
struct Division {
  int64_t panels, tiles, blocks, bands, ranges;  // the last in each band

  Division(const Convolution& p, int64_t panels, int64_t panels_in_block)
      : panels(panels), tiles(divide_up(p.pixels, MR)), blocks(divide_up(panels, panels_in_block)) {
    bands = tiles < TILES_PER_BAND * p.threads ? 1 : p.threads;
    if (tiles < TILES_PER_PACK * p.threads) blocks = smaller(panels, round_up(blocks, p.threads));
    const int64_t wanted = p.threads == 1 ? 1 : divide_up(TASKS_PER_THREAD * p.threads, bands * blocks);
    ranges = smaller(wanted, divide_up(tiles, 8 * bands));
  }

  int64_t tasks() const { return bands * blocks * ranges; }
  int64_t most_panels() const { return divide_up(panels, blocks); }
  int64_t block_of(int64_t task) const { return task / ranges % blocks; }
  Range panels_of(int64_t task) const { return share(panels, blocks, block_of(task)); }
  Range tiles_of(int64_t task) const {
    return share(tiles, bands * ranges, task / (ranges * blocks) * ranges + task % ranges);
  }
  bool share_panels(int64_t task, int64_t other) const { return other >= 0 && block_of(task) == block_of(other); }
};

struct DirectPlan {
  const bool has_pairs;
  const Format& format;
  const Tiles& kernels;
  const Runs runs;
  const int64_t words, run_words;                 // of a filter, and of its part in a run
  const int64_t vectors, width, panels_in_group;  // the vectors of a group's filters, and the most in a panel
  const Division division;

  explicit DirectPlan(const Convolution& p)
      : has_pairs(HAS_PAIRS && p.is_bfloat16 && p.channels % 2 == 0),
        format(has_pairs ? FORMAT<Verbatim<uint16_t>> : singles_of(p)),
        kernels(has_pairs ? TILES<ArithmeticFor<BFloat16>> : TILES<Singles>),
        runs(p, p.groups == 1, p.is_bfloat16 && !has_pairs),
        words(p.taps * p.channels / format.terms_in_word),
        run_words(words / runs.count),
        vectors(divide_up(p.filters / p.groups, LANES)),
        width(smaller(NR_VECTORS, larger(2, PANEL_BYTES / (words * sizeof(Vector))))),
        panels_in_group(divide_up(vectors, width)),
        division(p, p.groups * panels_in_group, larger(1, PANEL_BYTES / (words * width * sizeof(Vector)))) {}
};

struct Panel {
  Range filters;
  int64_t vectors, start;  // `start` is the first word of its group in a run
  Affine affines[NR_VECTORS];
};

class DirectWorker {
 public:
  DirectWorker(const Convolution& p, const DirectPlan& plan, Carver& carver)
      : p(p), plan(plan), packer(p, plan.format, carver), windows(p, plan.runs, carver) {
    panels = carver.take<Panel>(plan.division.most_panels());
    packed = carver.take<Vector>(plan.division.most_panels() * plan.width * plan.words);
  }

  NOT_INLINE bool run(int64_t task, int64_t previous) {
    const Division& division = plan.division;
    const Range block = division.panels_of(task), tiles = division.tiles_of(task);
    const bool is_packed = division.share_panels(task, previous);
    if (previous < 0) windows.prepare();
    count = block.size();
    for (int64_t i = 0; !is_packed && i < count; i++) pack(block.begin + i, i);
    filters = {panels[0].filters.begin, panels[count - 1].filters.end};
    const Destination to(p);
    const bool is_simple = p.groups == 1 && filters.size() % LANES == 0 && (plan.words <= PART || plan.runs.count == 1);
    const bool is_finished_at_once = is_simple && to.is_usable;
    steps = count * plan.runs.count * divide_up(plan.run_words, PREFETCH_WORDS);
    if (!division.share_panels(task + 1, task)) expect_filters(tiles.size() * (is_finished_at_once ? count : steps));
    windows.move_to(tiles.begin * MR);
    const Lines inputs = windows.next_inputs();
    pace = smaller(64, divide_up(2 * inputs.count * inputs.step, count * plan.words));
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
      const Range pixels{tile * MR, smaller((tile + 1) * MR, p.pixels)};
      // A weight that is not finite spoils every sum of its filter, so only the first tile looks for one.
      const bool checks_weights = !is_packed && tile == tiles.begin;
      windows.find_tile(pixels.size());
      if (is_finished_at_once && !checks_weights && p.is_whole_tile(pixels)) convolve_at_once(pixels.begin, to);
      else if (!convolve_in_steps(pixels, tiles.end * MR, checks_weights)) return false;
    }
    return true;
  }

 private:
  enum { RESULTS = Prefetcher::WRITTEN, INPUTS, FILTERS, RESIDUALS };  // the prefetcher's streams

  const Convolution& p;
  const DirectPlan& plan;
  const FilterPacker packer;
  Windows windows;
  Prefetcher ahead;
  Panel* panels;
  Vector* packed;
  Range filters;        // of the block
  int64_t count;        // its panels
  int64_t steps, pace;  // in which a tile prefetches: the prefetcher's steps, and the pace of a `WholeTile`

  Vector* words_of(int64_t slot) const { return packed + slot * plan.width * plan.words; }

  void pack(int64_t number, int64_t slot) const {
    const int64_t group = number / plan.panels_in_group, each = p.filters / p.groups;
    const Range vectors = share(plan.vectors, plan.panels_in_group, number % plan.panels_in_group);
    Panel& panel = panels[slot];
    panel.filters = {group * each + vectors.begin * LANES, group * each + smaller(each, vectors.end * LANES)};
    panel.vectors = vectors.size(), panel.start = group * plan.run_words;
    packer.pack(panel.filters, {0, p.channels}, words_of(slot), panel.vectors);
    find_affines(p, panel.filters, panel.affines);
  }

  // Prefetches the start of the block that follows this one, as much of it as L2 has room for.
  void expect_filters(int64_t in_steps) {
    const int64_t size = p.element_bytes(), stride = p.operands[WEIGHT].strides[0], bytes = p.taps * p.channels * size;
    const int64_t rows = smaller(smaller(filters.size(), p.filters - filters.end), PANEL_BYTES / bytes);
    ahead.start(FILTERS, {p.at(WEIGHT, filters.end * stride), rows, bytes, stride * size}, in_steps);
  }

  ALWAYS_INLINE void convolve_at_once(int64_t pixel, const Destination& destination) {
    const RowSet* const end = windows.sets + plan.runs.count;
    const char* const last_input = (const char*)(end[-1].rows[MR - 1] + plan.run_words);
    WholeTile tile{windows.sets, end, plan.run_words, last_input + LEAD, pace};
    const int64_t index = p.index_of(pixel), size = plan.width * plan.words;
    const bool has_other_blocks = plan.division.blocks > 1;
    const Vector* words = packed;
    for (const Panel *panel = panels, *last = panels + count; panel < last; panel++, words += size) {
      if (has_other_blocks) ahead.step();
      WHOLE_TILES.kernels[panel->vectors - 1](tile, words, destination, panel->affines, index + panel->filters.begin);
    }
  }

  // Returns false if it finds a weight that is not finite. `end` is the end of the task's pixels.
  NOT_INLINE bool convolve_in_steps(Range pixels, int64_t end, bool checks_weights) {
    const Range next{pixels.end, smaller(pixels.end + MR, end)};
    ahead.start(RESULTS, lines_of(p, OUT, next, filters), steps);
    ahead.start(INPUTS, windows.next_inputs(), steps);
    if (p.has(RESIDUAL)) ahead.start(RESIDUALS, lines_of(p, RESIDUAL, next, filters), steps);
    for (int64_t i = 0; i < count; i++) {
      const Panel& panel = panels[i];
      Vector sums[MR][NR_VECTORS];
      multiply(panel, words_of(i), sums[0]);
      const bool is_in_doubt = checks_weights && !are_finite(sums[0], panel.vectors);
      if (is_in_doubt && !are_finite(words_of(i), plan.words * panel.vectors, plan.has_pairs)) return false;
      finish_tile(p, sums[0], NR_VECTORS, pixels.begin, pixels.size(), panel.filters, panel.affines);
    }
    return true;
  }

  void multiply(const Panel& panel, const Vector* words, Vector* sums) {
    const int64_t length = plan.run_words, runs = plan.runs.count, together = length < PART ? PART / length : 1;
    const TileKernel kernel = plan.kernels.kernels[panel.vectors - 1];
    for (int64_t run = 0; run < runs; run += together) {
      for (int64_t start = 0; start < length; start += PART) {
        const int64_t sets = smaller(together, runs - run), depth = smaller(PART, length - start);
        const Vector* part = words + (run * length + start) * panel.vectors;
        const bool is_first = run == 0 && start == 0;
        kernel({windows.sets + run, sets, panel.start + start, depth, part, sums, NR_VECTORS, is_first}, ahead);
      }
    }
  }
};

int convolve_directly(const Convolution& p) {
  const DirectPlan plan(p);
  return run_plan<DirectWorker>(p, plan, plan.division.tasks());
}

}  // namespace
