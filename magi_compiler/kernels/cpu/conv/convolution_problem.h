// The operands and the geometry of one convolution.
//
// Every convolution is taken as one in three dims, with a size of 1 in those that it lacks. Sums are in float32.
#pragma once
#include "../common/workers.h"
#include "../gemm/tile.h"

namespace {

constexpr int DIMS = 3;
constexpr int64_t NOWHERE = -1;  // in place of the number of a pixel that lies outside the output

// In the order of the op's arguments, and of the parameters that convolution.py binds.
enum { X, WEIGHT, BIAS, MEAN, VARIANCE, SCALE, SHIFT, RESIDUAL, OUT };
enum { IS_BFLOAT16, WIDE_STATISTICS, ACTIVATION, EPSILON, IS_TRANSPOSED, STRIDE };
enum { PADDING = STRIDE + DIMS, DILATION = PADDING + DIMS };

struct Dim {
  int64_t size = 1, out = 1, taps = 1, stride = 1, padding = 0, dilation = 1;
  int64_t x_stride = 0, weight_stride = 0;
  int64_t phases = 1, phase = 0, whole_out = 1;  // in a phase, result i goes to i * phases + phase, of whole_out
};

struct Convolution {
  const Operand* operands;
  bool is_bfloat16, has_wide_statistics;  // the second: the batch norm's vectors are float32 all the same
  int activation;
  double epsilon;
  int64_t images, groups, filters, taps, pixels, threads;
  int64_t channels;  // of x, in each group
  Dim dims[DIMS];    // depth, height and width
  bool is_phase;     // of a transposed convolution, so that its results lie among those of the other phases

  int64_t element_bytes() const { return is_bfloat16 ? 2 : 4; }
  char* at(int operand, int64_t index) const { return (char*)operands[operand].data + index * element_bytes(); }
  bool has(int operand) const { return operands[operand].data != nullptr; }
  Floats floats(int operand) const {
    return {operands[operand].data, is_bfloat16 && !(has_wide_statistics && MEAN <= operand && operand <= SHIFT)};
  }

  // A pixel's number in the output and the residual, and the index of its first result there.
  ALWAYS_INLINE int64_t place_of(int64_t pixel) const { return is_phase ? among_all_phases(pixel) : pixel; }
  ALWAYS_INLINE int64_t index_of(int64_t pixel) const { return place_of(pixel) * filters; }
  int64_t result_step() const { return dims[2].phases * filters; }  // to the next pixel in a line

  // Whether these are MR pixels whose results are `result_step` apart.
  bool is_whole_tile(Range tile) const {
    return tile.size() == MR && (!is_phase || tile.begin % dims[2].out + MR <= dims[2].out);
  }

  NOT_INLINE int64_t among_all_phases(int64_t pixel) const {
    int64_t found = 0, unit = 1;
    for (int d = DIMS - 1; d >= 0; pixel /= dims[d].out, unit *= dims[d--].whole_out) {
      found += (pixel % dims[d].out * dims[d].phases + dims[d].phase) * unit;
    }
    return found + pixel * unit;
  }
};

Convolution convolution_of(const Call& call) {
  const Operand &x = call.operands[X], &weight = call.operands[WEIGHT], &out = call.operands[OUT];
  const int64_t* given = call.parameters;
  Convolution p{call.operands, given[IS_BFLOAT16] != 0, given[WIDE_STATISTICS] != 0, int(given[ACTIVATION]),
                as_double(given[EPSILON])};
  p.images = p.pixels = x.sizes[0], p.filters = weight.sizes[0], p.channels = weight.sizes[1], p.taps = 1;
  p.groups = x.sizes[x.rank - 1] / p.channels, p.threads = call.threads;
  for (int64_t i = 0, rank = x.rank - 2; i < rank; i++) {
    const int64_t d = DIMS - rank + i;
    p.dims[d] = {x.sizes[1 + i],     out.sizes[1 + i],    weight.sizes[2 + i], given[STRIDE + d],
                 given[PADDING + d], given[DILATION + d], x.strides[1 + i],    weight.strides[2 + i]};
    p.taps *= p.dims[d].taps, p.pixels *= p.dims[d].out;
  }
  return p;
}

// If each result reads just the pixel of x in its own place, makes them all one line, whose tiles meet no border.
inline void join_lines(Convolution& p) {
  for (const Dim& dim : p.dims) {
    if (dim.taps != 1 || dim.stride != 1 || dim.padding != 0 || dim.out != dim.size) return;
  }
  if (p.is_phase || !is_contiguous(p.operands[X])) return;
  p.images = 1, p.dims[0] = p.dims[1] = p.dims[2] = Dim{};
  p.dims[2].size = p.dims[2].out = p.pixels, p.dims[2].x_stride = p.groups * p.channels;
}

// Copy `count` elements of x as float32. It writes whole vectors, so `to` needs room for one more.
NOT_INLINE void copy_inputs(const Convolution& p, int64_t from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += LANES) store(to + i, p.floats(X).read(from + i, count - i), LANES);
}

template <typename Worker, typename Plan> int run_plan(const Convolution& p, const Plan& plan, int64_t tasks) {
  return run_workers(p.threads, tasks, [&](Carver& carver) { return Worker(p, plan, carver); });
}

}  // namespace
