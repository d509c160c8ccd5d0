// What happens to the sums of a convolution: the bias, the batch norm, the residual and the activation.
#pragma once
#include "../common/activations.h"
#include "convolution_problem.h"

namespace {

struct Affine {  // the sums of one vector of filters become (sum + bias) * scale + shift
  Vector bias, scale, shift;
};

// Writes one for each vector of these filters.
NOT_INLINE void find_affines(const Convolution& p, Range filters, Affine* to) {
  for (int64_t first = filters.begin; first < filters.end; first += LANES, to++) {
    const int64_t count = smaller(LANES, filters.end - first);
    Vector given[RESIDUAL];
    ROLLED for (int operand = BIAS; operand < RESIDUAL; operand++) {
      Vector& values = given[operand] = splat(operand == VARIANCE || operand == SCALE);
      const int64_t stride = p.has(operand) ? p.operands[operand].strides[0] : 0;
      if (stride == 1) values = p.floats(operand).read(first, count);
      for (int i = 0; stride != 1 && p.has(operand) && i < count; i++) {
        values[i] = p.floats(operand)[(first + i) * stride];
      }
    }
    const Vector scale = p.has(MEAN) ? 1 / square_root(given[VARIANCE] + float(p.epsilon)) * given[SCALE] : splat(1);
    *to = {given[BIAS], scale, given[SHIFT] - given[MEAN] * scale};
  }
}

struct PixelSums {  // of some filters, at some pixels
  const Vector* data;
  int64_t pitch;
  const int64_t* pixels;
  int64_t count;
  Range filters;
  const Affine* affines;
};

template <typename T> NOT_INLINE void finish_as(const Convolution& p, const PixelSums& sums) {
  using Element = typename T::Element;
  const Element* const residual = (const Element*)p.operands[RESIDUAL].data;
  Element* const out = (Element*)p.operands[OUT].data;
  const int64_t filters = p.filters, count = sums.count, pitch = sums.pitch;
  const int64_t* const pixels = sums.pixels;
  const Activator activate(p.activation);
  for (int64_t v = 0, filter = sums.filters.begin; filter < sums.filters.end; v++, filter += LANES) {
    const auto [bias, scale, shift] = sums.affines[v];
    const int64_t lanes = sums.filters.end - filter;
    const Vector* sum = sums.data + v;
    ROLLED for (int64_t i = 0; i < count; i++, sum += pitch) {
      if (pixels[i] == NOWHERE) continue;
      const int64_t index = pixels[i] * filters + filter;
      Vector value = (*sum + bias) * scale + shift;
      if (residual) value += T::read(residual + index, lanes);
      T::write(out + index, activate.of(value), lanes);
    }
  }
}

// Applies the epilogue, and writes the results.
INLINE void finish(const Convolution& p, const PixelSums& sums) {
  p.is_bfloat16 ? finish_as<BFloat16>(p, sums) : finish_as<Float32>(p, sums);
}

// The same for MR pixels in a row, and whole vectors of filters, whose first result has this index.
template <typename T>
NOT_INLINE void finish_whole(const Convolution& p, const Vector* sums, int64_t pitch, int64_t index, int64_t vectors,
                             const Affine* affines) {
  using Element = typename T::Element;
  const Element* const residual = (const Element*)p.operands[RESIDUAL].data;
  Element* const out = (Element*)p.operands[OUT].data;
  const int64_t step = p.result_step();
  const Activator activate(p.activation);
  for (const Affine* each = affines; each < affines + vectors; each++, sums++, index += LANES) {
    Vector values[MR];
    const auto [bias, scale, shift] = *each;
    UNROLLED for (int row = 0; row < MR; row++) values[row] = (sums[row * pitch] + bias) * scale + shift;
    if (residual) UNROLLED for (int row = 0; row < MR; row++) values[row] += T::read(residual + index + row * step);
    activate(values);
    UNROLLED for (int row = 0; row < MR; row++) T::write(out + index + row * step, values[row]);
  }
}

// The same for `count` pixels in a row, which are at most MR.
INLINE void finish_tile(const Convolution& p, const Vector* sums, int64_t pitch, int64_t first, int64_t count,
                        const Range& filters, const Affine* affines) {
  const int64_t whole = p.is_whole_tile({first, first + count}) ? uint64_t(filters.size()) / LANES : 0;
  const int64_t rest = filters.begin + whole * LANES;
  const auto finish_vectors = p.is_bfloat16 ? finish_whole<BFloat16> : finish_whole<Float32>;
  finish_vectors(p, sums, pitch, p.index_of(first) + filters.begin, whole, affines);
  if (rest == filters.end) return;
  int64_t pixels[MR];
  UNROLLED for (int row = 0; row < MR; row++) pixels[row] = p.place_of(first + row);
  finish(p, {sums + whole, pitch, pixels, count, {rest, filters.end}, affines + whole});
}

// The part of the output or the residual that these pixels and filters have.
INLINE Lines lines_of(const Convolution& p, int operand, Range pixels, Range filters) {
  const int64_t size = p.element_bytes();
  const char* first = p.at(operand, p.index_of(pixels.begin) + filters.begin);
  return {first, pixels.size(), filters.size() * size, p.result_step() * size};
}

// Fetches at once what `finish` will touch for these pixels and filters.
INLINE void prefetch_results(const Convolution& p, Range pixels, Range filters) {
  const Lines out = lines_of(p, OUT, pixels, filters);
  const char* residual = p.has(RESIDUAL) ? lines_of(p, RESIDUAL, pixels, filters).first : nullptr;
  for (int64_t line = 0; line < out.count; line++) {
    for (int64_t at = line * out.step; at < line * out.step + out.bytes; at += 64) {
      prefetch_to_write(out.first + at);
      if (residual) __builtin_prefetch(residual + at, 0, 2);
    }
  }
}

}  // namespace
