// The direct algorithm: a matrix product of the pixels' windows and the filters, on the GEMM core's microkernel.
//
// A thread packs a block of panels, small enough to stay in L2, and takes ranges of pixels past it.
#pragma once
#include "convolution_epilogue.h"
#include "convolution_filters.h"
#include "convolution_windows.h"

namespace {

constexpr int64_t PANEL_BYTES = (LANES == 16 ? 384 : 192) << 10;  // in a block
constexpr int64_t PART = 256;                                     // the most words that are summed in one go
constexpr int64_t TILES_PER_PACK = 32;   // with fewer for a thread, packing would take a large share of its time
constexpr int64_t TASKS_PER_THREAD = 8;  // so that a thread that falls behind does not hold up the others

// Divides the panels into blocks, and the tiles of pixels into ranges. A task is one of each.
struct Division {
  int64_t panels, tiles, blocks, ranges;

  Division(const Convolution& p, int64_t panels, int64_t panels_in_block)
      : panels(panels), tiles(divide_up(p.pixels, MR)), blocks(divide_up(panels, panels_in_block)) {
    if (tiles < TILES_PER_PACK * p.threads) blocks = smaller(panels, round_up(blocks, p.threads));
    ranges = p.threads == 1 ? 1 : smaller(divide_up(TASKS_PER_THREAD * p.threads, blocks), divide_up(tiles, 8));
  }

  int64_t tasks() const { return blocks * ranges; }
  int64_t most_panels() const { return divide_up(panels, blocks); }
  Range panels_of(int64_t task) const { return share(panels, blocks, task / ranges); }
  Range tiles_of(int64_t task) const { return share(tiles, ranges, task % ranges); }
  bool share_panels(int64_t task, int64_t other) const { return other >= 0 && task / ranges == other / ranges; }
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
    if (previous < 0) windows.prepare();
    for (int64_t i = 0; !division.share_panels(task, previous) && i < block.size(); i++) pack(block.begin + i, i);
    const Range filters{panels[0].filters.begin, panels[block.size() - 1].filters.end};
    const int64_t steps = block.size() * plan.runs.count * divide_up(plan.run_words, PREFETCH_WORDS);
    if (!division.share_panels(task + 1, task)) expect_filters(filters, tiles.size() * steps);
    windows.move_to(tiles.begin * MR);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
      const Range pixels{tile * MR, smaller((tile + 1) * MR, p.pixels)};
      const Range next{pixels.end, smaller(pixels.end + MR, tiles.end * MR)};
      windows.find_tile(pixels.size());
      ahead.start(RESULTS, lines_of(p, OUT, next, filters), steps);
      ahead.start(INPUTS, windows.next_inputs(), steps);
      if (p.has(RESIDUAL)) ahead.start(RESIDUALS, lines_of(p, RESIDUAL, next, filters), steps);
      for (int64_t i = 0; i < block.size(); i++) {
        const Panel& panel = panels[i];
        Vector sums[MR][NR_VECTORS];
        multiply(panel, words_of(i), sums[0]);
        // A weight that is not finite spoils every sum of its filter, so only a task's first tile looks for one.
        const bool is_in_doubt = tile == tiles.begin && !are_finite(sums[0], panel.vectors);
        if (is_in_doubt && !are_finite(words_of(i), plan.words * panel.vectors, plan.has_pairs)) return false;
        finish_tile(p, sums[0], NR_VECTORS, pixels.begin, pixels.size(), panel.filters, panel.affines);
      }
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

  // Prefetches the start of the block that follows these filters, as much of it as L2 has room for.
  void expect_filters(Range filters, int64_t steps) {
    const int64_t size = p.element_bytes(), stride = p.operands[WEIGHT].strides[0], bytes = p.taps * p.channels * size;
    const int64_t count = smaller(smaller(filters.size(), p.filters - filters.end), PANEL_BYTES / bytes);
    ahead.start(FILTERS, {p.at(WEIGHT, filters.end * stride), count, bytes, stride * size}, steps);
  }

  void multiply(const Panel& panel, const Vector* words, Vector* sums) {
    const int64_t length = plan.run_words, runs = plan.runs.count, together = length < PART ? PART / length : 1;
    const TileKernel kernel = plan.kernels.kernels[panel.vectors - 1];
    for (int64_t run = 0; run < runs; run += together) {
      for (int64_t start = 0; start < length; start += PART) {
        const int64_t count = smaller(together, runs - run), depth = smaller(PART, length - start);
        const Vector* part = words + (run * length + start) * panel.vectors;
        const bool is_first = run == 0 && start == 0;
        kernel({windows.sets + run, count, panel.start + start, depth, part, sums, NR_VECTORS, is_first}, ahead);
      }
    }
  }
};

int convolve_directly(const Convolution& p) {
  const DirectPlan plan(p);
  return run_plan<DirectWorker>(p, plan, plan.division.tasks());
}

}  // namespace
