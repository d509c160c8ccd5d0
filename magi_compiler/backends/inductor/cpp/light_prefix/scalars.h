// Checks, integer division and conversions of single values.
#pragma once
#include <omp.h>

#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <limits>
#include <type_traits>

#define LIGHT_INLINE inline __attribute__((always_inline))
#define C10_LIKELY(condition) (__builtin_expect(static_cast<bool>(condition), 1))
#define C10_UNLIKELY(condition) (__builtin_expect(static_cast<bool>(condition), 0))
#define TORCH_CHECK(condition, message) \
  if (C10_UNLIKELY(!(condition))) throw light::Failure(message)

namespace light {
struct Failure : std::exception {
  const char* message;
  template <int length>
  explicit Failure(const char (&literal)[length]) : message(literal) {}
  const char* what() const noexcept override { return message; }
};

template <class T, class... Allowed>
constexpr bool is_one_of = (std::is_same_v<T, Allowed> || ...);
template <class T>
constexpr bool is_integer = is_one_of<T, int32_t, int64_t>;
template <class T>
constexpr bool is_scalar = is_integer<T> || is_one_of<T, float, double, bool>;
}  // namespace light

namespace c10 {
// The quotient is 0 for a divisor of 0, and wraps where it would overflow.
template <class T>
static inline T div_floor_integer(T a, T b) {
  static_assert(light::is_integer<T>);
  if (C10_UNLIKELY(b == 0)) return 0;
  if (C10_UNLIKELY(b == -1 && a == std::numeric_limits<T>::min())) return a;
  if ((a < 0) == (b < 0)) return a / b;
  return a / b - (a % b != 0);
}

// From a float to an integer is left to torch, which decides what becomes of a value that is out of range.
template <class To, class From>
static inline To convert(From value) {
  static_assert(light::is_scalar<To> && light::is_scalar<From>);
  static_assert(!(light::is_integer<To> && std::is_floating_point_v<From>));
  return static_cast<To>(value);
}
}  // namespace c10

inline std::atomic<int>* inductor_cpu_integer_div_error_flag = nullptr;

// Nothing here sets the flag. The divisions that do are torch's alone.
static inline void inductor_cpu_throw_if_integer_div_error(std::atomic<int>& flag) {
  TORCH_CHECK(!flag.load(), "ZeroDivisionError");
}

template <class T>
static inline T max_propagate_nan(T a, T b) {
  static_assert(light::is_scalar<T>);
  return a != a || a > b ? a : b;
}

template <class T>
static inline T min_propagate_nan(T a, T b) {
  static_assert(light::is_scalar<T>);
  return a != a || a < b ? a : b;
}
