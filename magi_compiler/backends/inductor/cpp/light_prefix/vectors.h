// Vectors and masks. N is the number of registers: it takes two of int64 to match the lanes of one of float32.
#pragma once
#include "registers.h"

// A value of that type, whose register number `i` is the expression.
#define LIGHT_EACH(Type, ...)                                                         \
  Type result;                                                                        \
  _Pragma("GCC unroll 2") for (int i = 0; i < N; i++) result.part[i] = (__VA_ARGS__); \
  return result

namespace light {
template <class T, int N>
constexpr bool is_covered = (is_one_of<T, float, int32_t> && N == 1) || (is_one_of<T, int64_t> && N == 2);
constexpr int WIDTH = LANES<float>;  // of every vector and mask
// GCC converts lane by lane unless the width only doubles or halves, so bools go through 16 bits.
using Bytes = Lanes<int8_t, WIDTH>::type;
using Halves = Lanes<int16_t, WIDTH>::type;

// Converts each lane, between two arrays of registers.
template <class To, class From, class Target, class Source>
LIGHT_INLINE void convert_lanes(Target& target, const Source& source) {
  typename Lanes<From, WIDTH>::type before;
  __builtin_memcpy(&before, &source, sizeof before);
  const auto after = __builtin_convertvector(before, typename Lanes<To, WIDTH>::type);
  __builtin_memcpy(&target, &after, sizeof after);
}

template <class T, int N>
struct VectorizedN;

template <class T, int N>
struct VecMask {
  static_assert(is_covered<T, N>);
  Flags<T> part[N] = {};

  template <class U, std::enable_if_t<is_scalar<U>, int> = 0>
  static LIGHT_INLINE VecMask from(U value) {
    LIGHT_EACH(VecMask, splat<IntegerLike<T>>(value ? -1 : 0));
  }
  template <class U, int M>
  static LIGHT_INLINE VecMask from(const VectorizedN<U, M>& values) {
    return (values != VectorizedN<U, M>()).template cast<T, N>();
  }
  static LIGHT_INLINE VecMask from(const bool* values, int count = WIDTH) {
    Bytes bytes = {};
    __builtin_memcpy(&bytes, values, count < WIDTH ? count : WIDTH);
    VecMask<float, 1> mask;
    mask.part[0] = __builtin_convertvector(__builtin_convertvector(bytes, Halves), Ints) != 0;
    return mask.template cast<T, N>();
  }
  LIGHT_INLINE void store(bool* to, int count = WIDTH) const {
    const Bytes bytes = __builtin_convertvector(__builtin_convertvector(cast<float, 1>().part[0], Halves), Bytes) & 1;
    __builtin_memcpy(to, &bytes, count < WIDTH ? count : WIDTH);
  }

  template <class U, int M>
  LIGHT_INLINE VecMask<U, M> cast() const {
    VecMask<U, M> result;
    convert_lanes<IntegerLike<U>, IntegerLike<T>>(result.part, part);
    return result;
  }
  template <class U, int M>
  LIGHT_INLINE VectorizedN<U, M> to() const {
    return VectorizedN<U, M>::blendv(VectorizedN<U, M>(0), VectorizedN<U, M>(1), cast<U, M>());
  }
  template <class U, int M>
  LIGHT_INLINE VectorizedN<U, M> loadu(const U* from) const {
    const VecMask<U, M> mask = cast<U, M>();
    VectorizedN<U, M> result;
    for (int i = 0; i < M; i++) result.part[i] = (Register<U>)load_masked(from + i * LANES<U>, (Ints)mask.part[i]);
    return result;
  }

  LIGHT_INLINE bool all_zero() const { return bits_of((Ints)(part[0] | part[N - 1])) == 0; }
  LIGHT_INLINE bool all_masked() const { return (~*this).all_zero(); }
  LIGHT_INLINE bool is_masked(int lane) const { return part[lane / LANES<T>][lane % LANES<T>]; }

  static LIGHT_INLINE VecMask first(int64_t count) { LIGHT_EACH(VecMask, first_lanes<T>(count - i * LANES<T>)); }
  static LIGHT_INLINE VecMask blendv(const VecMask& a, const VecMask& b, const VecMask& takes_b) {
    return (a & ~takes_b) | (b & takes_b);
  }
  static LIGHT_INLINE VecMask set(const VecMask& a, const VecMask& b, int64_t count) {
    return blendv(a, b, first(count));
  }

  LIGHT_INLINE VecMask operator~() const { LIGHT_EACH(VecMask, ~part[i]); }
#define LIGHT_LOGIC(symbol, operation)                                          \
  template <class U, int M>                                                     \
  LIGHT_INLINE VecMask operator symbol(const VecMask<U, M>& other) const {      \
    LIGHT_EACH(VecMask, part[i] operation other.template cast<T, N>().part[i]); \
  }
  LIGHT_LOGIC(&, &) LIGHT_LOGIC(|, |) LIGHT_LOGIC(^, ^) LIGHT_LOGIC(!=, ^)
};

template <class T, int N>
struct VectorizedN {
  static_assert(is_covered<T, N>);
  using Self = VectorizedN;
  using Mask = VecMask<T, N>;
  using Wrapping = Register<std::conditional_t<is_integer<T>, std::make_unsigned_t<IntegerLike<T>>, T>>;
  Register<T> part[N] = {};

  VectorizedN() = default;
  explicit LIGHT_INLINE VectorizedN(T value) { part[0] = part[N - 1] = splat(value); }
  static constexpr int size() { return WIDTH; }

  static LIGHT_INLINE Self loadu(const T* from, int64_t count = WIDTH) {
    LIGHT_EACH(Self, load(from + i * LANES<T>, count - i * LANES<T>));
  }
  LIGHT_INLINE void store(T* to, int64_t count = WIDTH) const {
    for (int i = 0; i < N; i++) light::store(to + i * LANES<T>, part[i], count - i * LANES<T>);
  }
  template <class Step>
  static LIGHT_INLINE Self arange(T start, Step step) {
    static_assert(is_integer<T> && is_integer<Step>);
    LIGHT_EACH(Self, start + (positions<T>() + i * LANES<T>) * static_cast<T>(step));
  }
  static LIGHT_INLINE Self blendv(const Self& a, const Self& b, const Mask& takes_b) {
    LIGHT_EACH(Self, takes_b.part[i] < 0 ? b.part[i] : a.part[i]);
  }
  // The first `count` lanes come from `b`.
  static LIGHT_INLINE Self set(const Self& a, const Self& b, int64_t count) { return blendv(a, b, Mask::first(count)); }

#define LIGHT_ARITHMETIC(symbol)                                                       \
  LIGHT_INLINE Self operator symbol(const Self& other) const {                         \
    LIGHT_EACH(Self, (Register<T>)((Wrapping)part[i] symbol(Wrapping) other.part[i])); \
  }
  LIGHT_ARITHMETIC(+) LIGHT_ARITHMETIC(-) LIGHT_ARITHMETIC(*)
  LIGHT_INLINE Self neg() const { LIGHT_EACH(Self, (Register<T>)-(Wrapping)part[i]); }

#define LIGHT_COMPARISON(symbol) \
  LIGHT_INLINE Mask operator symbol(const Self& other) const { LIGHT_EACH(Mask, part[i] symbol other.part[i]); }
  LIGHT_COMPARISON(==) LIGHT_COMPARISON(!=) LIGHT_COMPARISON(<) LIGHT_COMPARISON(<=) LIGHT_COMPARISON(>)
  LIGHT_COMPARISON(>=)

#define LIGHT_OF_FLOATS(signature, ...)      \
  LIGHT_INLINE Self signature const {        \
    static_assert(std::is_same_v<T, float>); \
    const Register<T> x = part[0];           \
    LIGHT_EACH(Self, __VA_ARGS__);           \
  }
  LIGHT_OF_FLOATS(operator/(const Self& other), x / other.part[0])
  LIGHT_OF_FLOATS(abs(), (Floats)((Ints)x & INT32_MAX))
  LIGHT_OF_FLOATS(reciprocal(), 1.f / x)
  LIGHT_OF_FLOATS(sqrt(), square_root(x))
  LIGHT_OF_FLOATS(rsqrt(), 1.f / square_root(x))
  LIGHT_OF_FLOATS(round(), rounded<TO_NEAREST>(x))
  LIGHT_OF_FLOATS(floor(), rounded<DOWN>(x))
  LIGHT_OF_FLOATS(ceil(), rounded<UP>(x))
  LIGHT_OF_FLOATS(trunc(), rounded<TO_ZERO>(x))
  LIGHT_OF_FLOATS(erf(), error_function(x))
  LIGHT_OF_FLOATS(exp(), exponential(x))
  LIGHT_OF_FLOATS(expm1(), LIGHT_SLEEF(expm1, u10)(x))
  LIGHT_OF_FLOATS(log(), LIGHT_SLEEF(log, u10)(x))
  LIGHT_OF_FLOATS(log1p(), LIGHT_SLEEF(log1p, u10)(x))
  LIGHT_OF_FLOATS(tanh(), LIGHT_SLEEF(tanh, u10)(x))
  LIGHT_OF_FLOATS(sin(), LIGHT_SLEEF(sin, u35)(x))
  LIGHT_OF_FLOATS(cos(), LIGHT_SLEEF(cos, u35)(x))
  LIGHT_OF_FLOATS(pow(const Self& other), LIGHT_SLEEF(pow, u10)(x, other.part[0]))
};

template <class T>
using Vectorized = VectorizedN<T, 1>;

// A NaN in `x` stays.
template <class T, int N>
LIGHT_INLINE VectorizedN<T, N> clamp_min(const VectorizedN<T, N>& x, const VectorizedN<T, N>& least) {
  using Result = VectorizedN<T, N>;
  LIGHT_EACH(Result, least.part[i] > x.part[i] ? least.part[i] : x.part[i]);
}

// All ones are a NaN.
template <class Where, class Values>
LIGHT_INLINE Values nan_where(Where flags, Values values) {
  return (Values)((Where)values | flags);
}

// A NaN on either side gives NaN.
template <class T, int N>
LIGHT_INLINE VectorizedN<T, N> maximum(const VectorizedN<T, N>& a, const VectorizedN<T, N>& b) {
  using Result = VectorizedN<T, N>;
  LIGHT_EACH(Result, nan_where(a.part[i] != a.part[i], a.part[i] > b.part[i] ? a.part[i] : b.part[i]));
}

template <class T, int N>
LIGHT_INLINE VectorizedN<T, N> minimum(const VectorizedN<T, N>& a, const VectorizedN<T, N>& b) {
  using Result = VectorizedN<T, N>;
  LIGHT_EACH(Result, nan_where(a.part[i] != a.part[i], a.part[i] < b.part[i] ? a.part[i] : b.part[i]));
}

// As with single values, from floats to integers is left to torch.
template <class To, int M = 1, class From, int N>
LIGHT_INLINE VectorizedN<To, M> convert(const VectorizedN<From, N>& values) {
  static_assert(is_integer<From> || std::is_same_v<To, From>);
  VectorizedN<To, M> result;
  convert_lanes<To, From>(result.part, values.part);
  return result;
}
}  // namespace light

namespace at::vec {
using light::clamp_min, light::convert, light::maximum, light::minimum;
using light::VecMask, light::Vectorized, light::VectorizedN;
}  // namespace at::vec

// How torch 2.16 spells the cast of a mask.
template <class To, int M, class From, int N>
LIGHT_INLINE light::VecMask<To, M> inductor_vec_mask_cast(const light::VecMask<From, N>& mask) {
  return mask.template cast<To, M>();
}
