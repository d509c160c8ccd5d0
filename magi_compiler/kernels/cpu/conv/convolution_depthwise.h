// Depthwise convolutions, in which each filter reads one channel of x. The lanes of a vector are neighbouring channels.
#pragma once
#include "convolution_direct.h"

namespace {

constexpr int DEPTHWISE_VECTORS = 2;           // in a panel
constexpr int64_t DEPTHWISE_BYTES = 96 << 10;  // of packed filters in a block

// Sums the taps of a tile's pixels for one vector of channels that starts at `channel`, and for those after it.
template <typename T, int VECTORS>
INLINE void add_taps(Vector (&sums)[MR][VECTORS], const RowSet* sets, int64_t taps, int64_t channel, int64_t lanes,
                     const Vector* weights) {
  clear(sums);
  ROLLED for (const RowSet* set = sets; set < sets + taps; set++, weights += DEPTHWISE_VECTORS) {
    Vector factors[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) factors[v] = weights[v];
    UNROLLED for (int row = 0; row < MR; row++) {
      const auto* from = (const typename T::Element*)set->rows[row] + channel;
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        sums[row][v] += factors[v] * T::read(from + v * LANES, VECTORS == 1 ? lanes : LANES);
      }
    }
  }
}

template <typename T, int VECTORS>
NOT_INLINE void keep_taps(const RowSet* sets, int64_t taps, int64_t channel, int64_t lanes, const Vector* weights,
                          Vector* to) {
  Vector sums[MR][VECTORS];
  add_taps<T>(sums, sets, taps, channel, lanes, weights);
  keep_sums<Singles>(sums, true, to, DEPTHWISE_VECTORS);
}

struct DepthwisePlan {
  static constexpr int64_t WIDTH = DEPTHWISE_VECTORS * LANES;

  const Runs runs;
  const Division division;

  explicit DepthwisePlan(const Convolution& p)
      : runs(p, false, false),
        division(p, divide_up(p.filters, WIDTH), divide_up(DEPTHWISE_BYTES, p.taps * WIDTH * sizeof(float))) {}
};

class DepthwiseWorker {
 public:
  DepthwiseWorker(const Convolution& p, const DepthwisePlan& plan, Carver& carver)
      : p(p), division(plan.division), packer(p, singles_of(p), carver), windows(p, plan.runs, carver) {
    packed = carver.take<Vector>(division.most_panels() * DEPTHWISE_VECTORS * p.taps);
    affines = carver.take<Affine>(division.most_panels() * DEPTHWISE_VECTORS);
  }

  NOT_INLINE bool run(int64_t task, int64_t previous) {
    const Range block = division.panels_of(task), tiles = division.tiles_of(task);
    const Range filters{block.begin * WIDTH, smaller(block.end * WIDTH, p.filters)};
    if (previous < 0) windows.prepare();
    if (!division.share_panels(task, previous) && !pack(filters)) return false;
    windows.move_to(tiles.begin * MR);
    const Destination destination(p);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
      const Range pixels{tile * MR, smaller((tile + 1) * MR, p.pixels)};
      windows.find_tile(pixels.size());
      const int64_t whole = destination.is_usable && p.is_whole_tile(pixels) ? filters.size() / WIDTH : 0;
      convolve_at_once(destination, pixels.begin, filters.begin, whole);
      for (int64_t i = whole; i < block.size(); i++) {
        const Range some{filters.begin + i * WIDTH, smaller(filters.begin + (i + 1) * WIDTH, filters.end)};
        prefetch_results(p, {pixels.end, smaller(pixels.end + MR, tiles.end * MR)}, some);
        Vector sums[MR][DEPTHWISE_VECTORS];
        const Vector* weights = packed + i * DEPTHWISE_VECTORS * p.taps;
        p.is_bfloat16 ? multiply<BFloat16>(some, weights, sums[0]) : multiply<Float32>(some, weights, sums[0]);
        finish_tile(p, sums[0], DEPTHWISE_VECTORS, pixels.begin, pixels.size(), some, affines + i * DEPTHWISE_VECTORS);
      }
    }
    return true;
  }

 private:
  static constexpr int64_t WIDTH = DepthwisePlan::WIDTH;

  const Convolution& p;
  const Division& division;
  const FilterPacker packer;
  Windows windows;
  Vector* packed;  // [panel][tap][vector]
  Affine* affines;

  // For `count` whole panels of a whole tile.
  NOT_INLINE void convolve_at_once(const Destination& to, int64_t pixel, int64_t channel, int64_t count) const {
    const RowSet* const sets = windows.sets;
    const int64_t taps = p.taps, index = p.index_of(pixel);
    const int64_t step = smaller(p.dims[1].stride * p.dims[2].stride, taps) * MR * WIDTH * sizeof(float);
    const char* ahead = windows.next_in_order() + LEAD;
    for (int64_t i = 0; i < count; i++, channel += WIDTH) {
      for (const char* end = ahead + step; ahead < end; ahead += MR * 64) {
        UNROLLED for (int line = 0; line < MR; line++) __builtin_prefetch(ahead + line * 64, 0, 2);
      }
      Vector sums[MR][DEPTHWISE_VECTORS];
      add_taps<Float32>(sums, sets, taps, channel, LANES, packed + i * DEPTHWISE_VECTORS * taps);
      to.store(sums, affines + i * DEPTHWISE_VECTORS, index + channel);
    }
  }

  // Returns whether the weights are finite.
  bool pack(Range filters) const {
    Vector* to = packed;
    for (int64_t first = filters.begin; first < filters.end; first += WIDTH, to += DEPTHWISE_VECTORS * p.taps) {
      packer.pack({first, smaller(first + WIDTH, filters.end)}, {0, 1}, to, DEPTHWISE_VECTORS);
    }
    find_affines(p, filters, affines);
    return are_finite(packed, to - packed);
  }

  template <typename T> void multiply(Range channels, const Vector* weights, Vector* sums) const {
    for (int64_t v = 0, first = channels.begin; first < channels.end;) {
      const int64_t lanes = channels.end - first, vectors = lanes >= 2 * LANES ? 2 : 1;
      (vectors == 2 ? keep_taps<T, 2> : keep_taps<T, 1>)(windows.sets, p.taps, first, lanes, weights + v, sums + v);
      v += vectors, first += vectors * LANES;
    }
  }
};

int convolve_depthwise(const Convolution& p) {
  const DepthwisePlan plan(p);
  return run_plan<DepthwiseWorker>(p, plan, plan.division.tasks());
}

}  // namespace
