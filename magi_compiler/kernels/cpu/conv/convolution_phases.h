// Transposed convolutions, as one ordinary convolution for each phase of the output.
//
// Tap k takes input i to result i * stride + k * dilation - padding. A phase is the results whose positions are equal
// modulo the stride. It gets every stride-th tap, and those in reverse order are a window that moves by 1. So no zeros
// are put between the inputs, and a NaN reaches only the results that it does in eager.
#pragma once
#include "convolution_problem.h"

namespace {

// Narrows a dim to one of its phases. Returns the tap that its window starts with, or -1 if the phase has none.
inline int64_t narrow_to_phase(Dim& dim, int64_t phase) {
  const int64_t phases = dim.stride, reach = phase + dim.padding;
  int64_t last = dim.taps - 1;
  while (last >= 0 && (last * dim.dilation - reach) % phases != 0) last--;
  dim.phases = phases, dim.phase = phase, dim.whole_out = dim.out;
  dim.out = divide_up(dim.out - phase, phases), dim.taps = last / phases + 1;
  dim.stride = 1, dim.padding = (last * dim.dilation - reach) / phases, dim.weight_stride *= -phases;
  return last;
}

// Calls `convolve` for each phase. It declines if one has no taps, as when the stride is longer than the window.
template <typename Convolve> int for_each_phase(const Convolution& whole, const Convolve& convolve) {
  Operand operands[OUT + 1];
  memcpy(operands, whole.operands, sizeof operands);
  const int64_t phases = whole.dims[0].stride * whole.dims[1].stride * whole.dims[2].stride;
  for (int64_t phase = 0; phase < phases; phase++) {
    Convolution p = whole;
    p.operands = operands, p.is_phase = true, p.taps = 1, p.pixels = p.images;
    int64_t start = 0;
    for (int64_t d = DIMS - 1, rest = phase; d >= 0; rest /= whole.dims[d--].stride) {
      const int64_t tap = narrow_to_phase(p.dims[d], rest % whole.dims[d].stride);
      if (tap < 0) return DECLINED;
      start += tap * whole.dims[d].weight_stride, p.taps *= p.dims[d].taps, p.pixels *= p.dims[d].out;
    }
    operands[WEIGHT].data = whole.at(WEIGHT, start);
    if (const int status = p.pixels ? convolve(p) : DONE; status != DONE) return status;
  }
  return DONE;
}

}  // namespace
