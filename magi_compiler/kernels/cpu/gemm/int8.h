// Weights of one byte each, with a scale and perhaps a zero point for each group of a row, that meet an x of floats.
#pragma once
#include "dot_kernels.h"
#include "integers.h"

namespace {

constexpr int64_t TABLE_LEAD = 64;  // entries by which scales and zero points are prefetched

// Writes dequantised rows as elements of T. Rounding them to bfloat16 is what eager does too.
template <typename T> NOT_INLINE void decode_bytes(const Matrix& m, const Block& block, Vector* to, int64_t pitch) {
  const Quantisation q = m.quantisation;
  const Range terms = m.terms_of(block.words);
  for (int64_t row = block.rows.begin; row < block.rows.end; row++, to += pitch) {
    const int8_t* bytes = (const int8_t*)m.at(row, 0);
    auto* out = (typename T::Element*)to;
    to[divide_up(block.words.size(), LANES) - 1] = Vector{};
    for (int64_t at = terms.begin, group = at < q.group ? 0 : at / q.group; at < terms.end; group++) {
      const int64_t entry = row * q.scale_step + group, end = smaller(terms.end, (group + 1) * q.group);
      const Vector scale = splat(q.scales[entry]);
      const Ints zero = Ints{} + (q.zeros ? q.zeros[entry] : 0);
      for (; at + LANES <= end; at += LANES, out += LANES) T::write(out, to_floats(widened(bytes + at) - zero) * scale);
      if (at == end) continue;
      const Vector padded = load_part<Vector>(bytes + at, end - at);
      T::write(out, to_floats(widened((const int8_t*)&padded) - zero) * scale, end - at);
      out += end - at, at = end;
    }
  }
}

template <typename T> constexpr Format BYTES = {1, sizeof(Word) / sizeof(typename T::Element), false, decode_bytes<T>};

// The microkernel for few rows, which converts the weights in registers and scales each group's sum. A row must be one
// group, or its groups must be whole vectors.
template <int VECTORS> NOT_INLINE void scaled_dot_products(const DotWork& work) {
  const Quantisation q = work.weight->quantisation;
  const int64_t length = work.length, group_steps = divide_up(q.group, LANES);
  const int64_t first_group = q.groups == 1 ? 0 : work.term / q.group;
  const int64_t first_end = (first_group + 1) * group_steps - work.term / LANES;
  const auto plain = [](int, const char* from) __attribute__((always_inline)) {
    return to_floats(widened((const int8_t*)from));
  };
  int64_t entries[STREAMS];  // of the streams' first rows in the tables
  UNROLLED for (int s = 0; s < STREAMS; s++) entries[s] = work.rows[s] * q.scale_step;
  Cursor cursor(work);
  for (int64_t row = 0; row < work.count; row++, cursor.next_row()) {
    Vector* to = work.sums + row * work.pitch;
    int64_t group = row * q.scale_step + first_group;
    UNROLLED for (int s = 0; s < STREAMS; s++) {
      __builtin_prefetch(q.scales.address(entries[s] + group + TABLE_LEAD));
      if (q.zeros) __builtin_prefetch(q.zeros + entries[s] + group + TABLE_LEAD);
    }
    for (int64_t step = 0, end = first_end; step < length; group++, end += group_steps) {
      const bool is_first = step == 0 && work.term == 0;
      const int64_t stop = smaller(end, length);
      int32_t zeros[STREAMS] = {}, any = 0;
      if (q.zeros) UNROLLED for (int s = 0; s < STREAMS; s++) any |= zeros[s] = q.zeros[entries[s] + group];
      Vector sums[VECTORS][STREAMS];
      clear(sums);
      if (!any) {
        if constexpr (VECTORS == 1) step = cursor.add_steps<Singles, LANES, 64 / LANES>(sums, {step, stop}, plain);
        step = cursor.add_steps<Singles, LANES, 2>(sums, {step, stop}, plain);
      }
      if (step < stop) {
        step = cursor.add_steps<Singles, LANES, 1>(sums, {step, stop}, [&](int s, const char* from) {
          return to_floats(widened((const int8_t*)from) - zeros[s]);
        });
      }
      Vector scales[STREAMS];
      UNROLLED for (int s = 0; s < STREAMS; s++) scales[s] = splat(q.scales[entries[s] + group]);
      UNROLLED for (int v = 0; v < VECTORS; v++) UNROLLED for (int s = 0; s < STREAMS; s++) sums[v][s] *= scales[s];
      keep_sums<Singles>(sums, is_first, to, STREAMS);
    }
  }
}

template <int... I> constexpr Dots scaled_dots(std::integer_sequence<int, I...>) {
  return {LANES, {scaled_dot_products<I + 1>...}, add_lanes<Singles>};
}

constexpr Dots SCALED_DOTS = scaled_dots(std::make_integer_sequence<int, NR_VECTORS>());

}  // namespace
