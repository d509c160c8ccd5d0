// Tiles of pixels that are finished in registers. With few channels, a tile has so few products that the general
// microkernel's prefetcher and a separate pass for the epilogue would take as long again.
#pragma once
#include "convolution_epilogue.h"

namespace {

constexpr int64_t PART = 256;   // the most words that are summed in one go
constexpr int64_t LEAD = 1024;  // bytes by which inputs are fetched ahead

// Applies the commonest epilogues to a whole tile that is still in registers: those in float32 that at most clamp.
class Destination {
 public:
  const bool is_usable;

  explicit Destination(const Convolution& p)
      : is_usable(!p.is_bfloat16 && Activator(p.activation).is_clamp()), activator(p.activation),
        out((float*)p.operands[OUT].data), residual((const float*)p.operands[RESIDUAL].data), step(p.result_step()) {}

  // `index` is that of the first result. It also fetches what the next tile of pixels will touch.
  template <int VECTORS>
  ALWAYS_INLINE void store(Vector (&sums)[MR][VECTORS], const Affine* affines, int64_t index) const {
    const int64_t pitch = step;
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      const auto [bias, scale, shift] = affines[v];
      UNROLLED for (int r = 0; r < MR; r++) sums[r][v] = (sums[r][v] + bias) * scale + shift;
    }
    if (residual) {
      const float* from = residual + index;
      UNROLLED for (int r = 0; r < MR; r++, from += pitch) {
        UNROLLED for (int at = 0; at < VECTORS * LANES; at += LINE_FLOATS) __builtin_prefetch(from + MR * pitch + at);
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += Float32::read(from + v * LANES);
      }
    }
    const Activator activate = activator;
    float* to = out + index;
    UNROLLED for (int r = 0; r < MR; r++, to += pitch) {
      UNROLLED for (int at = 0; at < VECTORS * LANES; at += LINE_FLOATS) prefetch_to_write(to + MR * pitch + at);
      UNROLLED for (int v = 0; v < VECTORS; v++) Float32::write(to + v * LANES, activate.clamp(sums[r][v]));
    }
  }

 private:
  static constexpr int LINE_FLOATS = 16;

  const Activator activator;
  float* const out;
  const float* const residual;
  const int64_t step;
};

struct WholeTile {  // of MR pixels, whose windows have one run, or no more than PART words in all
  const RowSet *sets, *end;
  int64_t depth;      // the words of a run
  const char* ahead;  // the inputs that are fetched next, for a later tile
  int64_t pace;       // in bytes for each two words
};

template <int VECTORS>
NOT_INLINE void convolve_tile(WholeTile& tile, const Vector* panel, const Destination& to, const Affine* affines,
                              int64_t index) {
  Vector sums[MR][VECTORS], kept[MR][VECTORS];
  const char* ahead = tile.ahead;
  const int64_t depth = tile.depth, pace = tile.pace;
  for (int64_t start = 0;; start += PART) {
    const int64_t end = smaller(start + PART, depth);
    const RowSet* set = tile.sets;
    clear(sums);
    do {
      const Word* rows[MR];
      UNROLLED for (int r = 0; r < MR; r++) rows[r] = set->rows[r];
      int64_t word = start;
      if (end % 2) add_word<Singles>(sums, rows, word++, panel), panel += VECTORS;
      ROLLED for (; word < end; word += 2, panel += 2 * VECTORS, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        add_word<Singles>(sums, rows, word, panel);
        add_word<Singles>(sums, rows, word + 1, panel + VECTORS);
      }
    } while (++set < tile.end);
    if (start > 0) {
      UNROLLED for (int r = 0; r < MR; r++) UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += kept[r][v];
    }
    if (end == depth) break;
    keep_sums<Singles>(sums, true, kept[0], VECTORS);
  }
  tile.ahead = ahead;
  to.store(sums, affines, index);
}

struct WholeTiles {  // the kernels, by their vectors less one
  decltype(&convolve_tile<1>) kernels[NR_VECTORS];
};

template <int... I> constexpr WholeTiles whole_tiles_of(std::integer_sequence<int, I...>) {
  return {{convolve_tile<I + 1>...}};
}

constexpr WholeTiles WHOLE_TILES = whole_tiles_of(std::make_integer_sequence<int, NR_VECTORS>());

}  // namespace
