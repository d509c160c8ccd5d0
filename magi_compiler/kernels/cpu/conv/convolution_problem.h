// The operands and the geometry of one convolution, and the steps that both of its algorithms take: packing filters,
// multiplying a tile, and the epilogue.
//
// Every convolution is taken as one in three dims, with a size of 1 in those that it lacks. Arithmetic is in float32.
#pragma once
#include "../common/abi.h"
#include "../common/simd.h"

namespace {

// A tile is ROWS pixels by one panel of WIDTH output channels, and its sums fill the registers.
#ifdef __aarch64__
constexpr int VECTORS = 4;
#else
constexpr int VECTORS = 2;
#endif
constexpr int ROWS = 6, WIDTH = VECTORS * LANES;
constexpr int DIMS = 3;
constexpr int64_t NOWHERE = -1;  // in place of the number of a pixel that lies outside the output

// In the order of the op's arguments, and of the parameters that convolution.py binds.
enum { X, WEIGHT, BIAS, MEAN, VARIANCE, SCALE, SHIFT, RESIDUAL, OUT };
enum { IS_BFLOAT16, ACTIVATION, EPSILON, STRIDE, PADDING = STRIDE + DIMS, DILATION = PADDING + DIMS };

struct Dim {
  int64_t size = 1, out = 1, taps = 1, stride = 1, padding = 0, dilation = 1;
  int64_t x_stride = 0, weight_stride = 0;
};

struct Problem {
  const Operand* operands;
  bool is_bfloat16;
  int activation;
  double epsilon;
  int64_t images, channels, filters, taps, pixels, panels, threads;
  Dim dims[DIMS];  // depth, height and width

  char* at(int operand, int64_t index) const { return (char*)operands[operand].data + index * (is_bfloat16 ? 2 : 4); }
  bool has(int operand) const { return operands[operand].data != nullptr; }

  Vector read(int operand, int64_t index, int64_t lanes) const {
    if (is_bfloat16) return BFloat16::read((const BFloat16::Element*)at(operand, index), lanes);
    return Float32::read((const float*)at(operand, index), lanes);
  }

  float number(int operand, int64_t index) const {
    return is_bfloat16 ? BFloat16::widen(*(const uint16_t*)at(operand, index)) : *(const float*)at(operand, index);
  }
};

Problem problem_of(const Call& call) {
  const Operand &x = call.operands[X], &weight = call.operands[WEIGHT], &out = call.operands[OUT];
  const int64_t* given = call.parameters;
  Problem p{call.operands, given[IS_BFLOAT16] != 0, int(given[ACTIVATION]), as_double(given[EPSILON])};
  p.images = p.pixels = x.sizes[0], p.filters = weight.sizes[0], p.channels = weight.sizes[1], p.taps = 1;
  p.panels = divide_up(p.filters, WIDTH), p.threads = call.threads;
  for (int64_t i = 0, rank = x.rank - 2; i < rank; i++) {
    const int64_t d = DIMS - rank + i;
    p.dims[d] = {x.sizes[1 + i],     out.sizes[1 + i],    weight.sizes[2 + i], given[STRIDE + d],
                 given[PADDING + d], given[DILATION + d], x.strides[1 + i],    weight.strides[2 + i]};
    p.taps *= p.dims[d].taps, p.pixels *= p.dims[d].out;
  }
  return p;
}

// Copy `count` elements of x as float32. It writes whole vectors, so `to` needs room for one more.
NOT_INLINE void copy_inputs(const Problem& p, int64_t from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += LANES) store(to + i, p.read(X, from + i, count - i), LANES);
}

// Packing

struct Step {  // one row of a packed panel: a weight for each of its output channels
  Vector vectors[VECTORS];
};

// Transposes `count` neighbouring weights of each filter of the panel. The one at `i` goes to the step
// `i % period * jump + i / period`. Filters beyond the last one repeat it.
NOT_INLINE void transpose_filters(const Problem& p, int64_t panel, int64_t start, int64_t count, int64_t period,
                                  int64_t jump, Step* to) {
  const int64_t stride = p.operands[WEIGHT].strides[0];
  for (int v = 0; v < VECTORS; v++) {
    int64_t firsts[LANES], phase = 0, step = 0;
    for (int i = 0; i < LANES; i++) firsts[i] = smaller(panel * WIDTH + v * LANES + i, p.filters - 1) * stride + start;
    for (int64_t done = 0; done < count; done += LANES) {
      const int64_t lanes = smaller(LANES, count - done);
      Vector square[LANES];
      if (lanes == LANES && !p.is_bfloat16) {
        const float* from = (const float*)p.at(WEIGHT, done);
        UNROLLED for (int i = 0; i < LANES; i++) {
          square[i] = load<Vector>(from + firsts[i]);
          __builtin_prefetch(from + firsts[i] + LANES * stride, 0, 2);
        }
      } else {
        ROLLED for (int i = 0; i < LANES; i++) square[i] = p.read(WEIGHT, firsts[i] + done, lanes);
      }
      transpose(square);
      for (int i = 0; i < lanes; i++) {
        to[step].vectors[v] = square[i];
        step += jump;
        if (++phase == period) phase = 0, step += 1 - period * jump;
      }
    }
  }
}

// Whether the taps of one filter and channel follow each other in memory, `unit` elements apart.
bool has_taps_in_order(const Problem& p, int64_t unit) {
  for (int d = DIMS - 1; d >= 0; unit *= p.dims[d--].taps) {
    if (p.dims[d].taps > 1 && p.dims[d].weight_stride != unit) return false;
  }
  return true;
}

// Packs `count` input channels of the panel's filters as [tap][channel], from a weight in any layout.
NOT_INLINE void pack_filters(const Problem& p, int64_t panel, int64_t channel, int64_t count, Step* to) {
  const int64_t stride = p.operands[WEIGHT].strides[1];
  if (stride == p.taps && has_taps_in_order(p, 1)) {
    return transpose_filters(p, panel, channel * stride, count * p.taps, p.taps, count, to);
  }
  const auto& [depth, height, width] = p.dims;
  const int64_t together = stride == 1 ? count : 1;
  for (int64_t tap = 0; tap < p.taps; tap++) {
    const int64_t line = tap / width.taps;
    const int64_t first = line / height.taps * depth.weight_stride + line % height.taps * height.weight_stride +
                          tap % width.taps * width.weight_stride + channel * stride;
    for (int64_t i = 0; i < count; i += together) {
      transpose_filters(p, panel, first + i * stride, together, 1, 0, to + tap * count + i);
    }
  }
}

// Multiplying

struct Tile {
  Step rows[ROWS];
};

INLINE void add_step(Vector (&sums)[ROWS][VECTORS], const float* const (&inputs)[ROWS], int64_t i, const Step& step) {
  Vector weights[VECTORS];
  UNROLLED for (int v = 0; v < VECTORS; v++) weights[v] = step.vectors[v];
  UNROLLED for (int row = 0; row < ROWS; row++) {
    const Vector input = splat(inputs[row][i]);
    UNROLLED for (int v = 0; v < VECTORS; v++) multiply_add(sums[row][v], weights[v], input);
  }
}

// A long sum is taken in parts, each from zero, because that rounds less.
INLINE void keep_part(const Vector (&sums)[ROWS][VECTORS], bool is_first, Tile& tile) {
  if (is_first) {
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) {
      tile.rows[i / VECTORS].vectors[i % VECTORS] = sums[i / VECTORS][i % VECTORS];
    }
  } else {
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) {
      tile.rows[i / VECTORS].vectors[i % VECTORS] += sums[i / VECTORS][i % VECTORS];
    }
  }
}

// The epilogue

struct Affine {  // a panel's sums become (sum + bias) * scale + shift
  Step bias, scale, shift;
};

NOT_INLINE void find_affine(const Problem& p, int64_t panel, Affine& affine) {
  ROLLED for (int i = 0; i < WIDTH; i++) {
    const int64_t filter = smaller(panel * WIDTH + i, p.filters - 1);
    auto given = [&](int operand, float otherwise) {
      return p.has(operand) ? p.number(operand, filter * p.operands[operand].strides[0]) : otherwise;
    };
    float scale = 1, shift = 0;
    if (p.has(MEAN)) {
      scale = 1 / __builtin_sqrtf(given(VARIANCE, 1) + float(p.epsilon)) * given(SCALE, 1);
      shift = given(SHIFT, 0) - given(MEAN, 0) * scale;
    }
    affine.bias.vectors[i / LANES][i % LANES] = given(BIAS, 0);
    affine.scale.vectors[i / LANES][i % LANES] = scale;
    affine.shift.vectors[i / LANES][i % LANES] = shift;
  }
}

// Has the caches fetch what `finish` will touch for a panel and `count` pixels in a row.
INLINE void prefetch_results(const Problem& p, int64_t pixel, int count, int64_t panel) {
  const int64_t first = pixel * p.filters + panel * WIDTH, stride = p.at(OUT, p.filters) - p.at(OUT, 0);
  const char *out = p.at(OUT, first), *residual = p.has(RESIDUAL) ? p.at(RESIDUAL, first) : out;
  UNROLLED for (int i = 0; i < count; i++) {
    UNROLLED for (int line = 0; line < int(sizeof(Step)); line += 64) {
      __builtin_prefetch(out + i * stride + line, 1, 2);
      __builtin_prefetch(residual + i * stride + line, 0, 2);
    }
  }
}

NOT_INLINE void finish_any(const Problem& p, const Step* sums, const int64_t* pixels, int count, int64_t panel,
                           const Affine& affine) {
  for (int v = 0; v < VECTORS; v++) {
    const int64_t filter = panel * WIDTH + v * LANES, lanes = p.filters - filter;
    for (int i = 0; i < count && lanes > 0; i++) {
      if (pixels[i] == NOWHERE) continue;
      const int64_t index = pixels[i] * p.filters + filter;
      Vector value = (sums[i].vectors[v] + affine.bias.vectors[v]) * affine.scale.vectors[v] + affine.shift.vectors[v];
      if (p.has(RESIDUAL)) value += p.read(RESIDUAL, index, lanes);
      value = activate(value, p.activation);
      if (p.is_bfloat16) BFloat16::write((BFloat16::Element*)p.at(OUT, index), value, lanes);
      else Float32::write((float*)p.at(OUT, index), value, lanes);
    }
  }
}

// Applies the epilogue to a panel's sums for `count` pixels, and writes the results. The commonest case is done here.
INLINE void finish(const Problem& p, const Step* sums, const int64_t* pixels, int count, int64_t panel,
                   const Affine& affine) {
  if (p.is_bfloat16 || (panel + 1) * WIDTH > p.filters || (p.activation != NONE && p.activation != RELU)) {
    return finish_any(p, sums, pixels, count, panel, affine);
  }
  const auto [bias, scale, shift] = affine;
  const Vector floor = splat(p.activation == RELU ? 0 : -__builtin_inff());
  const float* residual = (const float*)p.operands[RESIDUAL].data;
  float* out = (float*)p.operands[OUT].data;
  const int64_t filters = p.filters;
  ROLLED for (int i = 0; i < count; i++) {
    if (pixels[i] == NOWHERE) continue;
    const int64_t index = pixels[i] * filters + panel * WIDTH;
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      Vector value = (sums[i].vectors[v] + bias.vectors[v]) * scale.vectors[v] + shift.vectors[v];
      if (residual) value += load<Vector>(residual + index + v * LANES, LANES);
      store(out + index + v * LANES, value < floor ? floor : value, LANES);  // NaN stays NaN
    }
  }
}

// Runs `Worker(p, plan, carver).run(task)` for each task, in its thread's slice of the scratch buffer. Returns the
// status of a task that was not done, if there is one.
template <typename Worker, typename Plan> int run_tasks(const Problem& p, const Plan& plan, int64_t tasks) {
  Carver sizes;
  Worker(p, plan, sizes);
  const int threads = smaller(p.threads, tasks);
  char* buffer = (char*)scratch(threads * sizes.bytes);
  int status = buffer ? DONE : NO_MEMORY;
  in_parallel(threads, tasks, [&](int64_t task, int thread) {
    if (__atomic_load_n(&status, __ATOMIC_RELAXED) != DONE) return;
    Carver carver{buffer + thread * sizes.bytes};
    const int found = Worker(p, plan, carver).run(task);
    if (found != DONE) __atomic_store_n(&status, found, __ATOMIC_RELAXED);
  });
  return status;
}

}  // namespace
