// Packing filters into panels, from a weight in any layout.
#pragma once
#include "../gemm/packing.h"
#include "convolution_problem.h"

namespace {

// Packs words of `format`, each of which is one channel or two neighbouring ones, as [tap][word][vector].
class FilterPacker {
 public:
  FilterPacker(const Convolution& p, const Format& format, Carver& carver)
      : p(p), format(format), staged_words(divide_up(STAGED_VECTORS * LANES, p.taps)) {
    staged = carver.take<Vector>(staged_words * p.taps);
  }

  // The last filter stands in for those that a panel of so many vectors lacks. `channels` are whole words.
  NOT_INLINE void pack(Range filters, Range channels, Vector* panel, int64_t vectors) const {
    const int64_t stride = p.operands[WEIGHT].strides[1];
    const bool is_dense = (stride == p.taps || p.channels == 1) && has_taps_in_order();
    for (int64_t v = 0; v < vectors; v++) {
      const int64_t first = filters.begin + v * LANES;
      const Range some{smaller(first, filters.end - 1), smaller(first + LANES, filters.end)};
      if (is_dense && p.taps > 1) pack_dense(some, channels, panel + v, vectors);
      else pack_tap_by_tap(some, channels, panel + v, vectors);
    }
  }

 private:
  const Convolution& p;
  const Format& format;
  const int64_t staged_words;  // of each tap
  Vector* staged;

  // Whether the taps of one filter and channel follow each other in memory.
  bool has_taps_in_order() const {
    for (int64_t d = DIMS - 1, unit = 1; d >= 0; unit *= p.dims[d--].taps) {
      if (p.dims[d].taps > 1 && p.dims[d].weight_stride != unit) return false;
    }
    return true;
  }

  // Transposes `count` neighbouring elements of each filter, which begin at element `start` of it.
  void transpose_elements(Range filters, int64_t start, int64_t count, Vector* to, int64_t pitch) const {
    const Matrix m{p.at(WEIGHT, start), p.filters, count, p.operands[WEIGHT].strides[0], 1, &format};
    pack_panel(m, {filters, {0, m.words()}}, to, pitch);
  }

  // For torch's usual layout, in which each channel's taps lie together.
  void pack_dense(Range filters, Range channels, Vector* to, int64_t pitch) const {
    const int64_t together = format.terms_in_word, words = channels.size() / together, taps = p.taps;
    for (int64_t done = 0; done < words; done += staged_words) {
      const int64_t count = smaller(staged_words, words - done);
      transpose_elements(filters, (channels.begin + done * together) * taps, count * together * taps, staged, 1);
      for (int64_t tap = 0; tap < taps; tap++) {
        Vector* line = to + (tap * words + done) * pitch;
        const Vector *first = staged + tap / together, *second = staged + (taps + tap) / 2;
        if (together == 1) {
          for (int64_t i = 0; i < count; i++) line[i * pitch] = first[i * taps];
          continue;
        }
        const int first_shift = tap % 2 * 16, second_shift = (taps + tap) % 2 * 16;
        for (int64_t i = 0; i < count; i++) {
          const Bits low = (Bits)first[i * taps] >> first_shift, high = (Bits)second[i * taps] >> second_shift;
          line[i * pitch] = (Vector)((low & 0xffff) | high << 16);
        }
      }
    }
  }

  void pack_tap_by_tap(Range filters, Range channels, Vector* to, int64_t pitch) const {
    const int64_t stride = p.operands[WEIGHT].strides[1], words = channels.size() / format.terms_in_word;
    for (int64_t tap = 0; tap < p.taps; tap++, to += words * pitch) {
      int64_t start = channels.begin * stride;
      for (int64_t d = DIMS - 1, rest = tap; d >= 0; rest /= p.dims[d--].taps) {
        start += rest % p.dims[d].taps * p.dims[d].weight_stride;
      }
      if (stride == 1) transpose_elements(filters, start, channels.size(), to, pitch);
      for (int64_t word = 0; stride != 1 && word < words; word++) {
        transpose_elements(filters, start + word * format.terms_in_word * stride, 1, to + word * pitch, 1);
        if (format.terms_in_word == 1) continue;
        transpose_elements(filters, start + (2 * word + 1) * stride, 1, staged, 1);
        to[word * pitch] = (Vector)((Bits)to[word * pitch] | (Bits)*staged << 16);
      }
    }
  }
};

// The format in which a weight's elements become float32.
inline const Format& singles_of(const Convolution& p) {
  return p.is_bfloat16 ? FORMAT<WidenedBFloat16> : FORMAT<Verbatim<float>>;
}

// Times the zeros of the padding, a weight that is not finite gives NaN, where eager may leave the padding out. So the
// kernels decline such weights. This test takes each half of a word as a number if the words are pairs.
NOT_INLINE bool are_finite(const Vector* words, int64_t count, bool are_pairs = false) {
  Vector zeros{};
  for (int64_t i = 0; i < count; i++) {
    zeros += words[i] * 0;
    if (are_pairs) zeros += (Vector)((Bits)words[i] << 16) * 0;
  }
  return sum_of_lanes(zeros) == 0;
}

}  // namespace
