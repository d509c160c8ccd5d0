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
    staged = carver.take<Vector>(staged_words * p.taps), starts = carver.take<int64_t>(p.taps);
  }

  // The last filter stands in for those that a panel of so many vectors lacks. `channels` are whole words.
  NOT_INLINE void pack(Range filters, Range channels, Vector* panel, int64_t vectors) const {
    const int64_t stride = p.operands[WEIGHT].strides[1];
    const bool is_dense = (stride == p.taps || p.channels == 1) && has_taps_in_order();
    for (int64_t v = 0; v < vectors; v++) {
      const int64_t first = filters.begin + v * LANES;
      const Range some{smaller(first, filters.end - 1), smaller(first + LANES, filters.end)};
      if (is_dense && p.taps > 1) pack_dense(some, channels, panel + v, vectors);
      else if (stride == 1) pack_tap_by_tap(some, channels, panel + v, vectors);
      else if (p.is_bfloat16) gather<uint16_t>(some, channels, panel + v, vectors);
      else gather<uint32_t>(some, channels, panel + v, vectors);
    }
  }

 private:
  const Convolution& p;
  const Format& format;
  const int64_t staged_words;  // of each tap
  Vector* staged;
  int64_t* starts;  // of the taps in a filter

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

  int64_t start_of(int64_t tap) const {
    int64_t start = 0;
    for (int d = DIMS - 1; d >= 0; tap /= p.dims[d--].taps) start += tap % p.dims[d].taps * p.dims[d].weight_stride;
    return start;
  }

  // For a channels-last weight, in which each tap's channels lie together.
  void pack_tap_by_tap(Range filters, Range channels, Vector* to, int64_t pitch) const {
    const int64_t words = channels.size() / format.terms_in_word;
    for (int64_t tap = 0; tap < p.taps; tap++, to += words * pitch) {
      transpose_elements(filters, channels.begin + start_of(tap), channels.size(), to, pitch);
    }
  }

  // For any other layout, such as the taps of one phase of a transposed convolution. It reads element by element.
  template <typename Element> NOT_INLINE void gather(Range filters, Range channels, Vector* to, int64_t pitch) const {
    const int64_t together = format.terms_in_word, words = channels.size() / together, taps = p.taps;
    const int64_t filter_stride = p.operands[WEIGHT].strides[0], stride = p.operands[WEIGHT].strides[1];
    int64_t offsets[LANES];
    for (int i = 0; i < LANES; i++) offsets[i] = smaller(filters.begin + i, filters.end - 1) * filter_stride;
    for (int64_t tap = 0; tap < taps; tap++) starts[tap] = start_of(tap);
    const auto read = [&](const Element* from) __attribute__((always_inline)) {
      Bits elements;
      UNROLLED for (int i = 0; i < LANES; i++) elements[i] = from[offsets[i]];
      return elements;
    };
    const Element* channel = (const Element*)p.at(WEIGHT, channels.begin * stride);
    for (int64_t word = 0; word < words; word++, channel += together * stride) {
      for (int64_t tap = 0; tap < taps; tap++) {
        const Element* from = channel + starts[tap];
        Bits found = read(from);
        if (sizeof(Element) == 2) found = together == 1 ? found << 16 : found | read(from + stride) << 16;
        to[(tap * words + word) * pitch] = (Vector)found;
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
