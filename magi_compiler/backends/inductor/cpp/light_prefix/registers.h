// One vector register, as the compiler's own type, and the few instructions that such types have no operator for.
#pragma once
#include "scalars.h"

#ifdef CPU_CAPABILITY_AVX512
#define LIGHT_BYTES 64
#define LIGHT_SLEEF(name, accuracy) Sleef_##name##f16_##accuracy
#else
#define LIGHT_BYTES 32
#define LIGHT_SLEEF(name, accuracy) Sleef_##name##f8_##accuracy
#endif
#define __at_align__ __attribute__((aligned(LIGHT_BYTES)))

namespace light {
template <class T, int count>
struct Lanes {
  typedef T type __attribute__((vector_size(count * sizeof(T))));
};
template <class T>
constexpr int LANES = LIGHT_BYTES / sizeof(T);
template <class T>
using Register = typename Lanes<T, LANES<T>>::type;
template <class T>
using IntegerLike = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
template <class T>
using Flags = Register<IntegerLike<T>>;  // each lane is all ones or all zeros
using Floats = Register<float>;
using Ints = Register<int32_t>;

template <class T>
LIGHT_INLINE Register<T> splat(T value) {
  return (Register<T>)(Flags<T>{} + __builtin_bit_cast(IntegerLike<T>, value));
}

// 0, 1, 2 and so on.
template <class T>
LIGHT_INLINE Flags<T> positions() {
  static constexpr IntegerLike<T> numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Flags<T> result;
  __builtin_memcpy(&result, numbers, sizeof result);
  return result;
}

template <class T>
LIGHT_INLINE Flags<T> first_lanes(int64_t count) {
  return positions<T>() < static_cast<IntegerLike<T>>(count);
}

// A masked load gives zeros elsewhere, and neither it nor a masked store touches the memory of those lanes.
#ifdef CPU_CAPABILITY_AVX512
constexpr int CURRENT_ROUNDING = 4;
LIGHT_INLINE unsigned bits_of(Ints flags) { return __builtin_ia32_cvtd2mask512(flags); }
LIGHT_INLINE Floats load_masked(const void* from, Ints flags) {
  return __builtin_ia32_loadups512_mask(static_cast<const float*>(from), Floats{}, bits_of(flags));
}
LIGHT_INLINE void store_masked(void* to, Ints flags, Floats values) {
  __builtin_ia32_storeups512_mask(static_cast<float*>(to), values, bits_of(flags));
}
LIGHT_INLINE Floats square_root(Floats x) { return __builtin_ia32_sqrtps512_mask(x, x, -1, CURRENT_ROUNDING); }
LIGHT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, CURRENT_ROUNDING);
}
template <int mode>
LIGHT_INLINE Floats rounded(Floats x) {
  return __builtin_ia32_rndscaleps_mask(x, mode, x, -1, CURRENT_ROUNDING);
}
#else
LIGHT_INLINE unsigned bits_of(Ints flags) { return __builtin_ia32_movmskps256((Floats)flags); }
LIGHT_INLINE Floats load_masked(const void* from, Ints flags) {
  return __builtin_ia32_maskloadps256(static_cast<const Floats*>(from), flags);
}
LIGHT_INLINE void store_masked(void* to, Ints flags, Floats values) {
  __builtin_ia32_maskstoreps256(static_cast<Floats*>(to), flags, values);
}
LIGHT_INLINE Floats square_root(Floats x) { return __builtin_ia32_sqrtps256(x); }
LIGHT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return __builtin_ia32_vfmaddps256(a, b, c); }
template <int mode>
LIGHT_INLINE Floats rounded(Floats x) {
  return __builtin_ia32_roundps256(x, mode);
}
#endif
enum Rounding { TO_NEAREST = 8, DOWN, UP, TO_ZERO };  // as the instruction encodes them, with no exception raised

// Whether to move so many elements one by one, as for the channels of a picture. With AVX2, AMD's masked store is slow.
LIGHT_INLINE bool are_few(int64_t count) { return __builtin_constant_p(count) && count < 4; }

// The first `count` elements. It may be more than a register holds, or less than none.
template <class T>
LIGHT_INLINE Register<T> load(const T* from, int64_t count) {
  if (are_few(count)) {
    return Register<T>{count > 0 ? from[0] : T(), count > 1 ? from[1] : T(), count > 2 ? from[2] : T()};
  }
  if (count < LANES<T>) return (Register<T>)load_masked(from, (Ints)first_lanes<T>(count));
  typedef Register<T> Unaligned __attribute__((aligned(1), may_alias));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class T>
LIGHT_INLINE void store(T* to, Register<T> values, int64_t count) {
  if (are_few(count)) {
    for (int i = 0; i < count; i++) to[i] = values[i];
    return;
  }
  if (count < LANES<T>) return store_masked(to, (Ints)first_lanes<T>(count), (Floats)values);
  typedef Register<T> Unaligned __attribute__((aligned(1), may_alias));
  *reinterpret_cast<Unaligned*>(to) = values;
}

// Each lane changes places with the one `distance` away, which is a power of two.
LIGHT_INLINE Floats swapped(Floats x, int distance) { return __builtin_shuffle(x, positions<float>() ^ distance); }

// Torch's library exports these, and its own vectors call the same ones.
extern "C" {
[[gnu::const]] Floats LIGHT_SLEEF(exp, u10)(Floats), LIGHT_SLEEF(log, u10)(Floats), LIGHT_SLEEF(log1p, u10)(Floats),
    LIGHT_SLEEF(tanh, u10)(Floats), LIGHT_SLEEF(sin, u35)(Floats), LIGHT_SLEEF(cos, u35)(Floats),
    LIGHT_SLEEF(expm1, u10)(Floats), LIGHT_SLEEF(pow, u10)(Floats, Floats);
}

// Has the bits of Sleef's exp, whose polynomial it evaluates. A call would spill every register, and cost twice as much.
LIGHT_INLINE Floats exponential(Floats x) {
  const bool is_normal = !bits_of(((Ints)x & INT32_MAX) > (Ints)splat(86.f));  // whether every result is
  if (__builtin_expect(!is_normal, 0)) return LIGHT_SLEEF(exp, u10)(x);
  const Floats whole = rounded<TO_NEAREST>(x * 1.442695041f);
  const Floats rest = multiply_add(whole, splat(-1.428606765e-6f), multiply_add(whole, splat(-0.693145752f), x));
  Floats series = multiply_add(splat(1.985276176e-4f), rest, splat(1.393043553e-3f));
  series = multiply_add(series, rest, splat(8.333360776e-3f));
  series = multiply_add(series, rest, splat(4.166648537e-2f));
  series = multiply_add(series, rest, splat(1.666666716e-1f));
  series = multiply_add(series, rest, splat(0.5f));
  return (Floats)((Ints)(1.f + multiply_add(rest * rest, series, rest)) + (__builtin_convertvector(whole, Ints) << 23));
}

// Formula 7.1.26 of Abramowitz and Stegun, which eager's vectorised GELU uses too.
LIGHT_INLINE Floats error_function(Floats x) {
  const Ints sign = (Ints)x & INT32_MIN;
  const Floats one = splat(1.f), t = one / multiply_add(splat(0.3275911f), (Floats)((Ints)x ^ sign), one);
  Floats series = multiply_add(splat(1.061405429f), t, splat(-1.453152027f));
  series = multiply_add(series, t, splat(1.421413741f));
  series = multiply_add(series, t, splat(-0.284496736f));
  series = multiply_add(series, t, splat(0.254829592f));
  return (Floats)((Ints)multiply_add(-exponential(-(x * x)) * t, series, one) ^ sign);
}
}  // namespace light
