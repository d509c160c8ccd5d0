// The direct algorithm: a matrix product of the pixels' windows and the filters, with no copy of the windows.
//
// A task packs a group of panels, small enough to stay in the second-level cache, and takes a range of pixels past it.
// A window is read as runs of neighbouring elements of x, through a table of pointers.
#pragma once
#include "convolution_problem.h"

namespace {

constexpr int64_t GROUP_BYTES = 192 << 10;
constexpr int64_t PART = 256;            // the most products that are summed in one go
constexpr int64_t TILES_PER_PACK = 32;   // with fewer in a task, packing would take a large share of it
constexpr int64_t TASKS_PER_THREAD = 4;  // so that a thread that falls behind does not hold up the others

struct DirectPlan {
  int64_t run_taps, run_length, runs;  // a run is one tap, or a whole line of taps where their pixels touch
  int64_t tiles, groups, ranges;
};

DirectPlan plan_direct(const Problem& p) {
  const Dim& width = p.dims[2];
  const int64_t run_taps = width.dilation * width.x_stride == p.channels ? width.taps : 1;
  const int64_t tiles = divide_up(p.pixels, ROWS), wanted = p.threads == 1 ? 1 : TASKS_PER_THREAD * p.threads;
  int64_t groups = divide_up(p.panels, larger(1, GROUP_BYTES / (p.taps * p.channels * sizeof(Step))));
  int64_t ranges = smaller(divide_up(wanted, groups), larger(1, tiles / TILES_PER_PACK));
  groups = smaller(p.panels, larger(groups, divide_up(wanted, ranges)));
  while (groups * ranges % p.threads && groups < p.panels && ranges == 1) groups++;
  while (groups * ranges % p.threads && ranges < tiles) ranges++;
  return {run_taps, run_taps * p.channels, p.taps / run_taps, tiles, groups, ranges};
}

struct Run {  // where one run of each pixel of a tile is
  const float* rows[ROWS];
};

// Walks through the pixels that the next tile will add to this one's, so that the caches have them by then.
struct Lookahead {
  const char* at;
  int64_t bytes;  // for each two steps
};

// Adds up the elements from `start` to `start + length` of `count` runs, times the steps that follow `steps`.
NOT_INLINE void multiply_runs(const Run* runs, int64_t count, int64_t start, int64_t length, const Step* steps,
                              bool is_first, Tile& tile, Lookahead& lookahead) {
  Vector sums[ROWS][VECTORS];
  UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = Vector{};
  auto [ahead, bytes] = lookahead;
  const Run* run = runs;
  do {
    const float* inputs[ROWS];
    UNROLLED for (int row = 0; row < ROWS; row++) inputs[row] = run->rows[row] + start + length;
    int64_t i = -length;
    if (length % 2) add_step(sums, inputs, i++, *steps++);
    ROLLED for (; i < 0; i += 2, steps += 2, ahead += bytes) {
      __builtin_prefetch(ahead, 0, 2);
      add_step(sums, inputs, i, steps[0]);
      add_step(sums, inputs, i + 1, steps[1]);
    }
  } while (++run < runs + count);
  lookahead.at = ahead;
  keep_part(sums, is_first, tile);
}

struct DirectWorker {
  const Problem& p;
  const DirectPlan& plan;
  const int64_t steps, room;  // in a packed panel, and for the copy of a run
  Step* packed;
  Affine* affines;
  Run* runs;
  float *zeros, *copies;
  int64_t image = 0, place[DIMS] = {};  // of the next pixel
  int64_t lookahead_bytes = 0;

  DirectWorker(const Problem& p, const DirectPlan& plan, Carver& carver)
      : p(p), plan(plan), steps(p.taps * p.channels), room(plan.run_length + LANES) {
    const int64_t panels = divide_up(p.panels, plan.groups);
    packed = carver.take<Step>(panels * steps), affines = carver.take<Affine>(panels);
    runs = carver.take<Run>(plan.runs);
    zeros = carver.take<float>(room), copies = carver.take<float>(plan.runs * ROWS * room);
  }

  int run(int64_t task) {
    const Range panels = share(p.panels, plan.groups, task / plan.ranges);
    const Range tiles = share(plan.tiles, plan.ranges, task % plan.ranges);
    for (int64_t i = 0; i < panels.size(); i++) {
      pack_filters(p, panels.begin + i, 0, p.channels, packed + i * steps);
      find_affine(p, panels.begin + i, affines[i]);
    }
    memset(zeros, 0, room * sizeof(float));
    const int64_t tile_bytes = p.at(X, ROWS * p.dims[2].stride * p.dims[2].x_stride) - p.at(X, 0);
    lookahead_bytes = smaller(64, divide_up(2 * tile_bytes, panels.size() * steps));
    image = tiles.begin * ROWS;
    for (int d = DIMS - 1; d >= 0; d--) place[d] = image % p.dims[d].out, image /= p.dims[d].out;
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++) run_tile(tile * ROWS, panels);
    return DONE;
  }

  void run_tile(int64_t first, Range panels) {
    const int count = smaller(ROWS, p.pixels - first);
    int64_t pixels[ROWS];
    ROLLED for (int row = 0; row < ROWS; row++) {
      pixels[row] = first + row;
      if (row < count) find_runs(row), advance();
      else for (int64_t run = 0; run < plan.runs; run++) runs[run].rows[row] = zeros;
    }
    Lookahead lookahead{p.at(X, next_inputs()), lookahead_bytes};
    for (int64_t i = 0; i < panels.size(); i++) {
      Tile tile;
      ROLLED for (int row = 0; row < count; row++) prefetch_results(p, first + row, panels.begin + i);
      multiply(packed + i * steps, tile, lookahead);
      finish(p, tile.rows, pixels, count, panels.begin + i, affines[i]);
    }
  }

  void multiply(const Step* panel, Tile& tile, Lookahead& lookahead) const {
    const int64_t length = plan.run_length, together = length < PART ? uint32_t(PART) / uint32_t(length) : 1;
    for (int64_t run = 0; run < plan.runs; run += together) {
      for (int64_t start = 0; start < length; start += PART) {
        multiply_runs(runs + run, smaller(together, plan.runs - run), start, smaller(PART, length - start),
                      panel + run * length + start, run + start == 0, tile, lookahead);
      }
    }
  }

  void advance() {
    for (int d = DIMS - 1; d >= 0; place[d--] = 0) {
      if (++place[d] < p.dims[d].out) return;
    }
    image++;
  }

  // Where a tap of the next pixel's window lies in one dim of x.
  int64_t position(int d, int64_t tap) const {
    return place[d] * p.dims[d].stride - p.dims[d].padding + tap * p.dims[d].dilation;
  }

  // The last tap of the next pixel's window, which is the first that no earlier window has touched.
  int64_t next_inputs() const {
    int64_t index = image * p.operands[X].strides[0];
    for (int d = 0; d < DIMS; d++) index += position(d, p.dims[d].taps - 1) * p.dims[d].x_stride;
    return index;
  }

  void find_runs(int row) {
    const auto& [depth, height, width] = p.dims;
    int64_t run = 0;
    for (int64_t i = 0; i < depth.taps; i++) {
      for (int64_t j = 0; j < height.taps; j++) {
        const int64_t z = position(0, i), y = position(1, j);
        const int64_t line = image * p.operands[X].strides[0] + z * depth.x_stride + y * height.x_stride;
        const bool is_inside = 0 <= z && z < depth.size && 0 <= y && y < height.size;
        for (int64_t k = 0; k < width.taps; k += plan.run_taps, run++) {
          runs[run].rows[row] = is_inside ? run_at(line, position(2, k), copies + (run * ROWS + row) * room) : zeros;
        }
      }
    }
  }

  // A run is read where it lies, unless it reaches into the padding or must be converted.
  const float* run_at(int64_t line, int64_t column, float* copy) const {
    const Dim& width = p.dims[2];
    if (!p.is_bfloat16 && column >= 0 && column + (plan.run_taps - 1) * width.dilation < width.size) {
      return (const float*)p.at(X, line + column * width.x_stride);
    }
    return copy_run(line, column, copy);
  }

  NOT_INLINE const float* copy_run(int64_t line, int64_t column, float* copy) const {
    const Dim& width = p.dims[2];
    int64_t begin = 0, end = plan.run_taps;
    while (begin < end && column + begin * width.dilation < 0) begin++;
    while (begin < end && column + (end - 1) * width.dilation >= width.size) end--;
    if (begin == end) return zeros;
    if (end - begin < plan.run_taps) memset(copy, 0, plan.run_length * sizeof(float));
    const int64_t from = line + (column + begin * width.dilation) * width.x_stride;
    copy_inputs(p, from, (end - begin) * p.channels, copy + begin * p.channels);
    return copy;
  }
};

int convolve_directly(const Problem& p) {
  const DirectPlan plan = plan_direct(p);
  return run_tasks<DirectWorker>(p, plan, plan.groups * plan.ranges);
}

}  // namespace
