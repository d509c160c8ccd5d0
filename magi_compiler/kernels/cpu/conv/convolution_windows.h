// Finding the windows of a tile's pixels, as runs of neighbouring elements of x. Most are not copied.
#pragma once
#include "convolution_problem.h"

namespace {

struct Runs {
  int64_t taps;           // in a run: one, or a whole line of the window
  int64_t length, count;  // its elements, and the runs in a window
  bool is_widened;        // whether bfloat16 must be converted to float32

  Runs(const Convolution& p, bool may_join_taps, bool is_widened) : is_widened(is_widened) {
    const Dim& width = p.dims[2];
    const int64_t channels = p.groups * p.channels;
    taps = may_join_taps && width.dilation * width.x_stride == channels ? width.taps : 1;
    length = taps * channels, count = p.taps / taps;
  }
};

// Walks through the pixels of the output, a tile at a time.
class Windows {
 public:
  RowSet* sets;  // for each run, where it is for each pixel of the tile

  Windows(const Convolution& p, const Runs& runs, Carver& carver)
      : p(p), runs(runs), size(p.element_bytes()), room(runs.length + LANES) {
    sets = carver.take<RowSet>(runs.count), offsets = carver.take<int64_t>(runs.count);
    zeros = carver.take(room), copies = carver.take(runs.is_widened || runs.taps > 1 ? runs.count * MR * room : 0);
  }

  // Prepares the memory, which is needed once for each thread.
  NOT_INLINE void prepare() const {
    memset(zeros, 0, room * sizeof(float));
    for (int64_t run = 0; run < runs.count; run++) {
      offsets[run] = 0;
      for (int64_t d = DIMS - 1, tap = run * runs.taps; d >= 0; tap /= p.dims[d--].taps) {
        offsets[run] += tap % p.dims[d].taps * p.dims[d].dilation * p.dims[d].x_stride * size;
      }
    }
  }

  void move_to(int64_t pixel) {
    image = pixel, like_tiles = 0;
    for (int d = DIMS - 1; d >= 0; d--) place[d] = image % p.dims[d].out, image /= p.dims[d].out;
  }

  // Fills in `sets` for the next `count` pixels. The rows that are left get zeros.
  ALWAYS_INLINE void find_tile(int64_t count) {
    if (like_tiles == 0 || count < MR) return find_new_tile(count);
    const int64_t step = MR * pixel_step();
    for (RowSet *set = sets, *end = sets + runs.count; set < end; set++) {
      UNROLLED for (const Word*& row : set->rows) row = (const Word*)((const char*)row + step);
    }
    like_tiles--, place[2] += MR - 1;
    advance();
  }

  // The pixels of x that the next tile is the first to read, unless it starts a line.
  ALWAYS_INLINE Lines next_inputs() const {
    const Dim& width = p.dims[2];
    const int64_t step = width.x_stride * size, bytes = p.groups * p.channels * size;
    const char* first = first_input() + offsets[runs.count - 1] + (runs.taps - 1) * width.dilation * step;
    if (width.taps < width.stride) return {first, MR, bytes, step * width.stride};
    return {first, MR * width.stride, bytes, step};
  }

  // Where to fetch from, so that x is fetched in the order of its memory as the tiles go by. Windows that move down by
  // several lines meet all of those at once, so then it is in those that the next line of windows adds.
  ALWAYS_INLINE const char* next_in_order() const {
    const auto& [depth, height, width] = p.dims;
    const int64_t line = position(1, height.taps - 1) + (height.stride > 1);
    const int64_t first = image * p.operands[X].strides[0] + position(0, depth.taps - 1) * depth.x_stride;
    return p.at(X, first + line * height.x_stride + place[2] * height.stride * width.stride * width.x_stride);
  }

 private:
  const Convolution& p;
  const Runs& runs;
  const int64_t size, room;  // of an element of x, and in floats for the copy of a run
  int64_t* offsets;          // in bytes, of each run from the start of its window
  float *zeros, *copies;
  int64_t image = 0, place[DIMS] = {};  // of the next pixel
  int64_t like_tiles = 0;               // that follow in this line, and whose windows are the last one's moved along

  int64_t pixel_step() const { return p.dims[2].stride * p.dims[2].x_stride * size; }

  NOT_INLINE void find_new_tile(int64_t count) {
    const Dim& width = p.dims[2];
    const int64_t fitting = is_inside() ? (width.size - 1 - position(2, width.taps - 1)) / width.stride + 1 : 0;
    const int64_t tiles = count == MR ? smaller(fitting, width.out - place[2]) / MR : 0;
    like_tiles = larger(0, tiles - 1);
    if (tiles > 0) {
      const char* const first = first_input();
      const int64_t step = pixel_step();
      for (int64_t run = 0; run < runs.count; run++) {
        const char* from = first + offsets[run];
        UNROLLED for (int row = 0; row < MR; row++) sets[run].rows[row] = (const Word*)(from + row * step);
      }
      place[2] += MR - 1;
      return advance();
    }
    ROLLED for (int row = 0; row < MR; row++) {
      if (row < count) find_window(row), advance();
      else for (int64_t run = 0; run < runs.count; run++) sets[run].rows[row] = zeros;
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

  const char* first_input() const {
    int64_t index = image * p.operands[X].strides[0];
    UNROLLED for (int d = 0; d < DIMS; d++) index += position(d, 0) * p.dims[d].x_stride;
    return p.at(X, index);
  }

  // Whether the next pixel's whole window can be read where it lies.
  bool is_inside() const {
    bool found = !runs.is_widened;
    UNROLLED for (int d = 0; d < DIMS; d++) {
      found &= position(d, 0) >= 0 && position(d, p.dims[d].taps - 1) < p.dims[d].size;
    }
    return found;
  }

  void find_window(int row) {
    if (!is_inside()) return runs.taps == 1 && !runs.is_widened ? find_taps(row) : find_runs(row);
    const char* first = first_input();
    for (int64_t run = 0; run < runs.count; run++) sets[run].rows[row] = (const Word*)(first + offsets[run]);
  }

  // For a window that reaches into the padding, where each run is wholly inside x or outside it.
  void find_taps(int row) const {
    const Dim depth = p.dims[0], height = p.dims[1], width = p.dims[2];
    const int64_t front = position(0, 0), top = position(1, 0), left = position(2, 0);
    const char* const first = first_input();
    const auto has = [](const Dim& dim, int64_t at) { return uint64_t(at) < uint64_t(dim.size); };
    for (int64_t i = 0, run = 0; i < depth.taps; i++) {
      for (int64_t j = 0; j < height.taps; j++) {
        const bool has_line = has(depth, front + i * depth.dilation) && has(height, top + j * height.dilation);
        for (int64_t k = 0; k < width.taps; k++, run++) {
          const bool is_inside = has_line && has(width, left + k * width.dilation);
          sets[run].rows[row] = is_inside ? (const Word*)(first + offsets[run]) : zeros;
        }
      }
    }
  }

  // For a window that reaches into the padding, or whose elements must be converted.
  NOT_INLINE void find_runs(int row) {
    const auto& [depth, height, width] = p.dims;
    int64_t run = 0;
    for (int64_t i = 0; i < depth.taps; i++) {
      for (int64_t j = 0; j < height.taps; j++) {
        const int64_t z = position(0, i), y = position(1, j);
        const int64_t line = image * p.operands[X].strides[0] + z * depth.x_stride + y * height.x_stride;
        const bool has_line = 0 <= z && z < depth.size && 0 <= y && y < height.size;
        for (int64_t k = 0; k < width.taps; k += runs.taps, run++) {
          sets[run].rows[row] = has_line ? run_at(line, position(2, k), (run * MR + row) * room) : zeros;
        }
      }
    }
  }

  // A run is read where it lies, unless it reaches into the padding or must be converted.
  const Word* run_at(int64_t line, int64_t column, int64_t slot) const {
    const Dim& width = p.dims[2];
    int64_t begin = 0, end = runs.taps;
    while (begin < end && column + begin * width.dilation < 0) begin++;
    while (begin < end && column + (end - 1) * width.dilation >= width.size) end--;
    if (begin == end) return zeros;
    const int64_t from = line + (column + begin * width.dilation) * width.x_stride, channels = p.groups * p.channels;
    if (end - begin == runs.taps && !runs.is_widened) return (const Word*)p.at(X, from);
    float* copy = copies + slot;
    if (end - begin < runs.taps) memset(copy, 0, runs.length * (runs.is_widened ? sizeof(float) : size));
    if (runs.is_widened) copy_inputs(p, from, (end - begin) * channels, copy + begin * channels);
    else memcpy((char*)copy + begin * channels * size, p.at(X, from), (end - begin) * channels * size);
    return copy;
  }
};

}  // namespace
