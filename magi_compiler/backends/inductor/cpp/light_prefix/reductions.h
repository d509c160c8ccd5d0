// Reductions over the lanes of a vector, and the long sums and variances that are taken in chunks to stay accurate.
#pragma once
#include "vectors.h"

namespace light {
using Vector = Vectorized<float>;

LIGHT_INLINE Vector swapped(Vector x, int distance) {
  x.part[0] = swapped(x.part[0], distance);
  return x;
}

template <class T, int N, class Combine>
LIGHT_INLINE T vec_reduce_all(const Combine& combine, Vector values) {
  static_assert(std::is_same_v<VectorizedN<T, N>, Vector>);
#pragma GCC unroll 4
  for (int distance = WIDTH / 2; distance; distance /= 2) {
    Vector others = swapped(values, distance);
    values = combine(values, others);
  }
  return values.part[0][0];
}

// The results of finished chunks. Level k holds 2 ** k of them or none, and the last level takes all the rest.
template <class T, uint64_t chunk>
struct Levels {
  union {
    T level[64];  // only `depth` of them are made, or else the first
  };
  int depth;
  uint64_t chunks = 0;

  explicit LIGHT_INLINE Levels(uint64_t length)
      : depth(length > chunk ? 64 - __builtin_clzll((length - 1) / chunk) : 0) {
    level[0] = T();
    for (int k = 1; k < depth; k++) level[k] = T();
  }

  // Call it when a chunk has been added to the first level.
  template <class Combine>
  void carry(Combine combine) {
    chunks++;
    for (int k = 1; k < depth && chunks % (uint64_t{1} << k) == 0; k++) {
      level[k] = combine(level[k], level[k - 1]);
      level[k - 1] = T();
    }
  }
};
}  // namespace light

namespace at::vec {
using light::vec_reduce_all;
}

// Each of these takes only the first `count` lanes of `next`.
#define LIGHT_ON_A_TAIL(name, ...)                                                                  \
  template <class T, int N, class V = light::VectorizedN<T, N>>                                     \
  static LIGHT_INLINE V name(const light::VectorizedN<T, N>& total, const V& next, int64_t count) { \
    return V::set(total, __VA_ARGS__, count);                                                       \
  }
LIGHT_ON_A_TAIL(sum_masked_reduce, total + next)
LIGHT_ON_A_TAIL(max_masked_reduce, light::maximum(total, next))
LIGHT_ON_A_TAIL(min_masked_reduce, light::minimum(total, next))

template <class T, int N, class Mask = light::VecMask<T, N>>
static LIGHT_INLINE Mask any_masked_reduce(const light::VecMask<T, N>& total, const Mask& next, int64_t count) {
  return Mask::set(total, total | next, count);
}

inline namespace light_reductions {
template <class T, uint64_t chunk>
struct CascadeSumHelper : light::Levels<T, chunk> {
  static_assert(light::is_one_of<T, float, light::Vector>);
  using light::Levels<T, chunk>::Levels;
  uint64_t added = 0;
};

// Generated code ignores what this returns, and takes the sum from `cascade_sum_final`.
template <class T, uint64_t chunk>
LIGHT_INLINE T cascade_sum_combine(const T& next, CascadeSumHelper<T, chunk>* sum) {
  sum->level[0] = sum->level[0] + next;
  if (sum->depth && ++sum->added % chunk == 0) sum->carry([](const T& a, const T& b) { return a + b; });
  return sum->level[0];
}

template <class T, uint64_t chunk>
LIGHT_INLINE T cascade_sum_combine(const T& next, int64_t count, CascadeSumHelper<T, chunk>* sum) {
  return cascade_sum_combine(T::set(T(), next, count), sum);
}

template <class T, uint64_t chunk>
LIGHT_INLINE T cascade_sum_final(CascadeSumHelper<T, chunk>* sum) {
  T total = sum->level[0];
  for (int k = 1; k < sum->depth; k++) total = total + sum->level[k];
  return total;
}

// A running mean, and the sum of squares around it. `weight` counts the values of each lane, and `index` the steps.
template <class T>
struct Welford {
  static_assert(light::is_one_of<T, float, light::Vector>);
  T mean{}, m2{}, weight{};
  uint64_t index = 0;
  LIGHT_INLINE Welford() {}  // so that it cannot be made from a list, which would leave `index` out
};

template <class T, uint64_t chunk>
using WelfordHelper = light::Levels<Welford<T>, chunk>;

LIGHT_INLINE float unless(bool is_zero, float value) { return is_zero ? 0 : value; }
LIGHT_INLINE light::Vector unless(const light::Vector::Mask& is_zero, const light::Vector& value) {
  return light::Vector::blendv(value, light::Vector(), is_zero);
}

template <class T>
inline Welford<T> welford_combine(const Welford<T>& a, const Welford<T>& b) {
  if (a.index == 0 || b.index == 0) return a.index ? a : b;
  Welford<T> both;
  both.weight = a.weight + b.weight;
  both.index = a.index + b.index;
  const T gap = unless(a.mean == b.mean, b.mean - a.mean);  // they may both be infinite
  const T share = unless(both.weight == T(), b.weight / both.weight);
  both.mean = a.mean + gap * share;
  both.m2 = a.m2 + b.m2 + gap * gap * a.weight * share;
  return both;
}

// It may move what `total` holds into `levels`.
template <class T, uint64_t chunk = 0>
LIGHT_INLINE Welford<T> welford_combine(Welford<T>& total, const T& next, WelfordHelper<T, chunk>* levels = nullptr) {
  if (levels && levels->depth && total.index == chunk) {
    levels->level[0] = welford_combine(levels->level[0], Welford<T>(total));
    levels->carry([](const Welford<T>& a, const Welford<T>& b) { return welford_combine(a, b); });
    total = Welford<T>();
  }
  Welford<T> result;
  result.weight = total.weight + T(1);
  result.index = total.index + 1;
  const T gap = next - total.mean;
  result.mean = total.mean + gap * (T(1) / result.weight);  // the next step need not wait for this division
  result.m2 = total.m2 + gap * (next - result.mean);
  return result;
}

template <class T, uint64_t chunk = 0>
LIGHT_INLINE Welford<T> welford_combine(
    Welford<T>& total, const T& next, int64_t count, WelfordHelper<T, chunk>* levels = nullptr) {
  Welford<T> result = welford_combine(total, next, levels);
  result.mean = T::set(total.mean, result.mean, count);
  result.m2 = T::set(total.m2, result.m2, count);
  result.weight = T::set(total.weight, result.weight, count);
  return result;
}

template <class T, uint64_t chunk>
LIGHT_INLINE Welford<T> welford_combine(Welford<T>& total, WelfordHelper<T, chunk>* levels) {
  for (int k = 0; k < levels->depth; k++) total = welford_combine(Welford<T>(total), levels->level[k]);
  return total;
}

inline Welford<float> welford_vec_reduce_all(Welford<light::Vector> lanes) {
  Welford<float> result;
  if (lanes.index == 0) return result;
#pragma GCC unroll 4
  for (int distance = 1; distance < light::WIDTH; distance *= 2) {
    Welford<light::Vector> others = lanes;
    others.mean = light::swapped(lanes.mean, distance);
    others.m2 = light::swapped(lanes.m2, distance);
    others.weight = light::swapped(lanes.weight, distance);
    lanes = welford_combine(lanes, others);
  }
  result.mean = lanes.mean.part[0][0];
  result.m2 = lanes.m2.part[0][0];
  result.index = result.weight = lanes.weight.part[0][0];
  return result;
}
}  // namespace light_reductions
