// The direct algorithm: a matrix product of the pixels' windows and the filters, with no copy of the windows.
//
// A task packs a group of panels, small enough to stay in the second-level cache, and takes a range of pixels past it.
// A window is read as runs of neighbouring elements of x, through a table of pointers.
#pragma once
#include "convolution_problem.h"

namespace {

constexpr int64_t GROUP_BYTES = 192 << 10;
constexpr int64_t PART = 256;            // the most products that are summed in one go
constexpr int64_t STEPS_AHEAD = 16;  // how early a packed panel is fetched into the first-level cache
constexpr int64_t TILES_PER_PACK = 32;   // with fewer in a task, packing would take a large share of it
constexpr int64_t TASKS_PER_THREAD = 4;  // so that a thread that falls behind does not hold up the others

struct DirectPlan {
  int64_t run_taps, run_length, runs;  // a run is one tap, or a whole line of taps where their pixels touch
  int64_t runs_in_part, tiles, groups, ranges;
  bool is_matrix;  // whether the windows are simply the rows of x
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
  bool is_matrix = p.taps == 1 && !p.is_bfloat16 && is_contiguous(p.operands[X]);
  for (const Dim& dim : p.dims) is_matrix &= dim.stride == 1 && dim.padding == 0;
  const int64_t run_length = run_taps * p.channels;
  return {run_taps, run_length, p.taps / run_taps, larger(1, PART / run_length), tiles, groups, ranges, is_matrix};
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
      UNROLLED for (int line = 0; line < 2 * int(sizeof(Step)); line += 64) {
        __builtin_prefetch((const char*)(steps + STEPS_AHEAD) + line);
      }
      add_step(sums, inputs, i, steps[0]);
      add_step(sums, inputs, i + 1, steps[1]);
    }
  } while (++run < runs + count);
  lookahead.at = ahead;
  keep_part(sums, is_first, tile);
}

NOT_INLINE bool are_finite(const Step* steps, int64_t count) {
  Vector zeros{};
  for (int64_t i = 0; i < count * VECTORS; i++) zeros += steps[i / VECTORS].vectors[i % VECTORS] * 0;
  return sum_of_lanes(zeros) == 0;
}

struct DirectWorker {
  const Problem& p;
  const DirectPlan& plan;
  const int64_t steps, room;  // in a packed panel, and for the copy of a run
  Step* packed;
  Affine* affines;
  Run* runs;
  int64_t* offsets;  // of each run from the start of its window
  float *zeros, *copies;
  int64_t image = 0, place[DIMS] = {};  // of the next pixel
  int64_t lookahead_bytes = 0;

  DirectWorker(const Problem& p, const DirectPlan& plan, Carver& carver)
      : p(p), plan(plan), steps(p.taps * p.channels), room(plan.run_length + LANES) {
    const int64_t panels = divide_up(p.panels, plan.groups);
    packed = carver.take<Step>(panels * steps), affines = carver.take<Affine>(panels);
    runs = carver.take<Run>(plan.runs), offsets = carver.take<int64_t>(plan.runs);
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
    for (int64_t run = 0; run < plan.runs; run++) offsets[run] = offset_of(run * plan.run_taps);
    const int64_t tile_bytes = p.at(X, ROWS * p.dims[2].stride * p.dims[2].x_stride) - p.at(X, 0);
    lookahead_bytes = smaller(64, divide_up(2 * tile_bytes, panels.size() * steps));
    image = tiles.begin * ROWS;
    for (int d = DIMS - 1; d >= 0; d--) place[d] = image % p.dims[d].out, image /= p.dims[d].out;
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
      if (!run_tile(tile * ROWS, panels, tile == tiles.begin)) return DECLINED;
    }
    return DONE;
  }

  int64_t offset_of(int64_t tap) const {
    int64_t offset = 0;
    for (int d = DIMS - 1; d >= 0; tap /= p.dims[d--].taps) {
      offset += tap % p.dims[d].taps * p.dims[d].dilation * p.dims[d].x_stride;
    }
    return offset;
  }

  // Returns false for a weight that is not finite. Times the zeros of the padding it gives NaN, where eager may leave
  // the padding out. Such a weight spoils every sum of its filter, so only a task's first tile looks for one.
  bool run_tile(int64_t first, Range panels, bool checks_weights) {
    const int count = smaller(ROWS, p.pixels - first);
    int64_t pixels[ROWS];
    UNROLLED for (int row = 0; row < ROWS; row++) pixels[row] = first + row;
    Lookahead lookahead{p.at(X, plan.is_matrix ? find_rows(first) : find_windows(count)), lookahead_bytes};
    for (int64_t i = 0; i < panels.size(); i++) {
      Tile tile;
      prefetch_results(p, first + ROWS, ROWS, panels.begin + i);
      multiply(packed + i * steps, tile, lookahead);
      if (checks_weights && !are_finite(tile.rows, 1) && !are_finite(packed + i * steps, steps)) return false;
      finish(p, tile.rows, pixels, count, panels.begin + i, affines[i]);
    }
    return true;
  }

  void multiply(const Step* panel, Tile& tile, Lookahead& lookahead) const {
    const int64_t length = plan.run_length;
    for (int64_t run = 0; run < plan.runs; run += plan.runs_in_part) {
      for (int64_t start = 0; start < length; start += PART) {
        multiply_runs(runs + run, smaller(plan.runs_in_part, plan.runs - run), start, smaller(PART, length - start),
                      panel + run * length + start, run + start == 0, tile, lookahead);
      }
    }
  }

  // This and `find_windows` fill in a tile's runs, and return where the next tile begins to read new elements of x.
  int64_t find_rows(int64_t first) {
    const float* x = (const float*)p.operands[X].data;
    UNROLLED for (int row = 0; row < ROWS; row++) runs->rows[row] = x + smaller(first + row, p.pixels - 1) * p.channels;
    return (first + ROWS) * p.channels;
  }

  NOT_INLINE int64_t find_windows(int count) {
    ROLLED for (int row = 0; row < ROWS; row++) {
      if (row < count) find_window(row), advance();
      else for (int64_t run = 0; run < plan.runs; run++) runs[run].rows[row] = zeros;
    }
    return first_input() + offsets[plan.runs - 1] + plan.run_length - p.channels;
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

  int64_t first_input() const {
    int64_t index = image * p.operands[X].strides[0];
    UNROLLED for (int d = 0; d < DIMS; d++) index += position(d, 0) * p.dims[d].x_stride;
    return index;
  }

  void find_window(int row) {
    bool is_inside = !p.is_bfloat16;
    UNROLLED for (int d = 0; d < DIMS; d++) {
      is_inside &= position(d, 0) >= 0 && position(d, p.dims[d].taps - 1) < p.dims[d].size;
    }
    if (!is_inside) return find_runs(row);
    const float* first = (const float*)p.operands[X].data + first_input();
    for (int64_t run = 0; run < plan.runs; run++) runs[run].rows[row] = first + offsets[run];
  }

  // For a window that reaches into the padding, or whose elements must be converted.
  NOT_INLINE void find_runs(int row) {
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
