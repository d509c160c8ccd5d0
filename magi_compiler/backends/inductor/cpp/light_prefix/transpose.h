// Transposing a tile of float32, for kernels that read in one order and write in another.
#pragma once
#include "vectors.h"

namespace light {
// Each round swaps the blocks on either side of the diagonal, from the largest down to single elements.
LIGHT_INLINE void transpose_tile(const float* from, int64_t from_stride, float* to, int64_t to_stride, int m, int n) {
  Floats rows[WIDTH];
#pragma GCC unroll 16
  for (int i = 0; i < WIDTH; i++) rows[i] = i < m ? load(from + i * from_stride, n) : Floats{};
#pragma GCC unroll 4
  for (int block = WIDTH / 2; block; block /= 2) {
    const Ints lanes = positions<float>(), upper = (lanes & block) != 0 ? lanes - block + WIDTH : lanes;
#pragma GCC unroll 16
    for (int i = 0; i < WIDTH; i++) {
      if (i & block) continue;
      const Floats a = rows[i], b = rows[i + block];
      rows[i] = __builtin_shuffle(a, b, upper);
      rows[i + block] = __builtin_shuffle(a, b, upper + block);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < WIDTH; i++) {
    if (i < n) store(to + i * to_stride, rows[i], m);
  }
}
}  // namespace light

// The source has `m` rows of `n` elements.
template <class T, bool adds>
static void transpose_mxn(const float* from, int64_t from_stride, float* to, int64_t to_stride, int m, int n) {
  static_assert(std::is_same_v<T, float> && !adds);
  for (int i = 0; i < m; i += light::WIDTH) {
    for (int j = 0; j < n; j += light::WIDTH) {
      light::transpose_tile(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride, m - i, n - j);
    }
  }
}

template <class T, int m, int n, bool adds>
static inline void transpose_mxn(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  static_assert(std::is_same_v<T, float> && !adds && m <= light::WIDTH && n <= light::WIDTH);
  light::transpose_tile(from, from_stride, to, to_stride, m, n);
}
