// The activations. Each takes several vectors through a step before the next step, to hide the steps' latency.
#pragma once
#include "simd.h"

namespace {

// Horner's rule. The coefficients start at the constant term.
template <int COUNT, int TERMS>
INLINE void polynomial(const Vector (&x)[COUNT], const float (&coefficients)[TERMS], Vector (&to)[COUNT]) {
  UNROLLED for (int i = 0; i < COUNT; i++) to[i] = splat(coefficients[TERMS - 1]);
  UNROLLED for (int term = TERMS - 2; term >= 0; term--) {
    UNROLLED for (int i = 0; i < COUNT; i++) to[i] = to[i] * x[i] + coefficients[term];
  }
}

// 2^whole, for a number to which ROUNDER has been added.
INLINE Vector whole_power(Vector shifted) { return (Vector)(((Bits)shifted + 127) << 23); }

// Replaces each x from -126 to 127 with 2^x, within 2e-7 of itself.
template <int COUNT> INLINE void power_of_two(Vector (&x)[COUNT]) {
  constexpr float SERIES[] = {1.f, 0.693146978f, 0.240222421f, 0.0555073375f, 0.00967151321f, 0.00132647269f};
  Vector shifted[COUNT], rest[COUNT];
  UNROLLED for (int i = 0; i < COUNT; i++) shifted[i] = x[i] + ROUNDER;
  UNROLLED for (int i = 0; i < COUNT; i++) rest[i] = x[i] - (shifted[i] - ROUNDER);
  polynomial(rest, SERIES, x);
  UNROLLED for (int i = 0; i < COUNT; i++) x[i] *= whole_power(shifted[i]);
}

// Replaces any x with e^x, or with 0 if that is not a normal number: 2^whole times a Taylor series of the rest.
template <int COUNT> INLINE void exponential(Vector (&x)[COUNT]) {
  constexpr float SERIES[] = {1.f, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f};
  Vector shifted[COUNT], rest[COUNT], series[COUNT];
  UNROLLED for (int i = 0; i < COUNT; i++) shifted[i] = x[i] * 1.44269504f + ROUNDER;
  UNROLLED for (int i = 0; i < COUNT; i++) {
    const Vector whole = shifted[i] - ROUNDER;
    rest[i] = (x[i] - whole * 0.693359375f) + whole * 2.12194440e-4f;
  }
  polynomial(rest, SERIES, series);
  UNROLLED for (int i = 0; i < COUNT; i++) {
    const Vector result = x[i] < -87 ? Vector{} : series[i] * whole_power(shifted[i]);
    x[i] = x[i] > 88 ? splat(__builtin_inff()) : result;
  }
}

// The normal distribution's tail is 2 to the power of a minimax polynomial, within 2e-8 up to 6 and under 1e-9 beyond.
template <int COUNT> INLINE void gelu(Vector (&x)[COUNT]) {
  constexpr float POWER[] = {-1.f, -1.15110604f, -0.45919825f, -0.052533732f, 0.0071270676f, -0.000191880432f,
                             -0.000161211927f, 3.3718791e-05f, -2.33321163e-06f};
  Vector distances[COUNT], tails[COUNT];
  UNROLLED for (int i = 0; i < COUNT; i++) distances[i] = (Vector)((Bits)x[i] & 0x7fffffff);
  polynomial(distances, POWER, tails);
  power_of_two(tails);
  UNROLLED for (int i = 0; i < COUNT; i++) {
    const Vector tail = distances[i] < 9 ? tails[i] : Vector{};
    x[i] *= x[i] < 0 ? tail : 1 - tail;
  }
}

// NaN stays NaN.
INLINE Vector clamped(Vector x, Vector low, Vector high) {
  x = low > x ? low : x;
  return high < x ? high : x;
}

// An activation, with what can be worked out ahead of a loop.
class Activator {
 public:
  explicit ALWAYS_INLINE Activator(int64_t kind)
      : kind(kind), low(splat(kind == NONE ? -__builtin_inff() : 0)),
        high(splat(kind == RELU6 || kind == HARDSWISH ? 6 : __builtin_inff())) {}

  bool is_clamp() const { return kind == NONE || kind == RELU || kind == RELU6; }
  ALWAYS_INLINE Vector clamp(Vector x) const { return clamped(x, low, high); }

  template <int COUNT> ALWAYS_INLINE void operator()(Vector (&x)[COUNT]) const {
    if (kind == NONE) return;
    if (is_clamp()) {
      UNROLLED for (int i = 0; i < COUNT; i++) x[i] = clamp(x[i]);
    } else if (kind == HARDSWISH) {
      UNROLLED for (int i = 0; i < COUNT; i++) x[i] = x[i] * clamp(x[i] + 3) * (1 / 6.f);
    } else if (kind == GELU) {
      gelu(x);
    } else {
      Vector powers[COUNT];
      UNROLLED for (int i = 0; i < COUNT; i++) {
        powers[i] = kind == SILU ? -x[i] : -1.59576912f * (x[i] + 0.044715f * x[i] * x[i] * x[i]);
      }
      exponential(powers);
      UNROLLED for (int i = 0; i < COUNT; i++) x[i] /= 1 + powers[i];
    }
  }

  ALWAYS_INLINE Vector of(Vector x) const {
    Vector one[] = {x};
    (*this)(one);
    return one[0];
  }

 private:
  const int64_t kind;
  const Vector low, high;  // against constants, GCC would compare and blend rather than take a maximum
};

}  // namespace
