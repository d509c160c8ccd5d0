// Winograd's algorithm F(4x4, 3x3), for windows that are 3 high and 3 wide and move by 1. It finds a square of 4 x 4
// outputs with 36 products for each pair of channels, where the direct algorithm takes 144.
//
// A task transforms the inputs of a block of squares. Then, for each panel, it transforms the live filters a few
// channels at a time, multiplies at each of the 36 points, and transforms the sums back. Taps in depth count as
// further channels.
#pragma once
#include "convolution_epilogue.h"
#include "convolution_filters.h"

namespace {

// A panel is WIDTH filters. A wider one would not keep its 36 points in the cache.
#ifdef __aarch64__
constexpr int VECTORS = 4;
#else
constexpr int VECTORS = 2;
#endif
constexpr int WIDTH = VECTORS * LANES;
constexpr int SIDE = 4, SPAN = 6, POINTS = SPAN * SPAN;  // a square of outputs, and the inputs that it needs
constexpr int CHUNK = 64;                                 // channels that are transformed in one go
// A larger block shares the cost of transforming the filters more widely, but its transformed inputs take more memory.
constexpr int64_t FEWEST_TILES = 4, MOST_TILES = 16, BLOCK_BYTES = 8 << 20, ALL_BLOCKS_BYTES = 64 << 20;
// The points are 0, infinity, and plus and minus these two. They round several times less than the usual 1 and 2.
constexpr float A = 0.625f, B = 1.5f, A2 = A * A, B2 = B * B;
// The rounding error of one large value reaches its whole square, and so does a NaN. So the algorithm gives up where
// the Euclidean norm of a square of sums is beyond this.
constexpr float LARGEST_NORM = 1 << 20;
// Where eager's sum is exactly 0, as over a hole in a mask, rounding leaves a trace of its neighbours. So a sum that is
// below this share of the norm of its square's 36 points is taken again directly. In dense data that is rare. If it
// is more than one sum in SUMS_PER_DOUBT, the algorithm gives up.
constexpr float NOISE = 1.f / (1 << 17);
constexpr int64_t SUMS_PER_DOUBT = 4096, FEWEST_DOUBTS = 16;

INLINE void transform_inputs(const Vector (&d)[SPAN], Vector* to, int64_t stride) {
  const Vector even_a = d[4] - B2 * d[2], odd_a = d[3] - B2 * d[1];
  const Vector even_b = d[4] - A2 * d[2], odd_b = d[3] - A2 * d[1];
  to[0] = even_a - A2 * (d[2] - B2 * d[0]);
  to[stride] = even_a + A * odd_a, to[2 * stride] = even_a - A * odd_a;
  to[3 * stride] = even_b + B * odd_b, to[4 * stride] = even_b - B * odd_b;
  to[5 * stride] = d[5] - B2 * d[3] - A2 * odd_a;
}

INLINE void transform_taps(Vector first, Vector middle, Vector last, Vector* to, int64_t stride) {
  constexpr double a = 1 / (2. * A2 * (A2 - B2)), b = 1 / (2. * B2 * (B2 - A2));
  const Vector even_a = float(a) * first + float(a * A2) * last, even_b = float(b) * first + float(b * B2) * last;
  to[0] = first * float(1. / (A2 * B2));
  to[stride] = even_a + float(a * A) * middle, to[2 * stride] = even_a - float(a * A) * middle;
  to[3 * stride] = even_b + float(b * B) * middle, to[4 * stride] = even_b - float(b * B) * middle;
  to[5 * stride] = last;
}

INLINE void transform_sums(const Vector* m, int64_t from_stride, Vector* to, int64_t stride) {
  const Vector even_a = m[from_stride] + m[2 * from_stride], odd_a = m[from_stride] - m[2 * from_stride];
  const Vector even_b = m[3 * from_stride] + m[4 * from_stride], odd_b = m[3 * from_stride] - m[4 * from_stride];
  to[0] = m[0] + even_a + even_b;
  to[stride] = A * odd_a + B * odd_b;
  to[2 * stride] = A2 * even_a + B2 * even_b;
  to[3 * stride] = m[5 * from_stride] + A2 * A * odd_a + B2 * B * odd_b;
}

struct Step {  // a number for each filter of a panel
  Vector vectors[VECTORS];
};

struct Inputs {  // of a tile, at one point, for one chunk
  alignas(sizeof(Vector)) float rows[MR][CHUNK];
};

// How many channels are summed in one go. More is faster, but rounds more. With AVX-512, eager sums 16 channels at a
// time, and whole chunks would have over four times its error.
INLINE int summed_channels() {
#ifdef __x86_64__
  if (LANES < 16 && !__builtin_cpu_supports("avx512f")) return CHUNK;
#endif
  return CHUNK / 2;
}

NOT_INLINE void multiply_chunk(const Inputs& given, int64_t length, const Step* steps, bool is_first, Step* tile) {
  const Word* inputs[MR];
  UNROLLED for (int row = 0; row < MR; row++) inputs[row] = given.rows[row];
  ROLLED for (int64_t i = 0; i < length; is_first = false) {
    Vector sums[MR][VECTORS] = {};
    const int64_t end = smaller(i + summed_channels(), length);
    ROLLED for (; i + 2 <= end; i += 2) {
      __builtin_prefetch((&given + 1)->rows[0] + i * MR);  // the next tile, at the pace at which this one is read
      add_word<Singles>(sums, inputs, i, steps[i].vectors);
      add_word<Singles>(sums, inputs, i + 1, steps[i + 1].vectors);
    }
    if (i < end) add_word<Singles>(sums, inputs, i, steps[i].vectors), i++;
    keep_sums<Singles>(sums, is_first, tile->vectors, VECTORS);
  }
}

// One output's sum, before the epilogue.
NOT_INLINE float direct_sum(const Convolution& p, int64_t pixel, int64_t filter) {
  int64_t place[DIMS];
  for (int d = DIMS - 1; d >= 0; pixel /= p.dims[d--].out) place[d] = pixel % p.dims[d].out;
  const int64_t* weight_strides = p.operands[WEIGHT].strides;
  double sum = 0;
  for (int64_t tap = 0; tap < p.taps; tap++) {
    int64_t input = pixel * p.operands[X].strides[0], weight = filter * weight_strides[0], rest = tap;
    bool is_inside = true;
    for (int d = DIMS - 1; d >= 0; rest /= p.dims[d--].taps) {
      const Dim& dim = p.dims[d];
      const int64_t at = place[d] * dim.stride - dim.padding + rest % dim.taps * dim.dilation;
      is_inside &= 0 <= at && at < dim.size;
      input += at * dim.x_stride, weight += rest % dim.taps * dim.weight_stride;
    }
    for (int64_t i = 0; is_inside && i < p.channels; i++) {
      sum += double(p.floats(X)[input + i]) * p.floats(WEIGHT)[weight + i * weight_strides[1]];
    }
  }
  return sum;
}

// Whether the first filter was written by hand, to count or to find edges. Eager's sums are then often exact.
bool has_round_weights(const Convolution& p) {
  bool has_any = false;
  for (int64_t i = 0; i < p.channels * p.taps; i++) {
    int64_t index = i / p.taps * p.operands[WEIGHT].strides[1], rest = i % p.taps;
    for (int d = DIMS - 1; d >= 0; rest /= p.dims[d--].taps) index += rest % p.dims[d].taps * p.dims[d].weight_stride;
    const float sixteenths = 16 * p.floats(WEIGHT)[index];
    if (sixteenths != __builtin_floorf(sixteenths)) return false;
    has_any |= sixteenths != 0;
  }
  return has_any;
}

struct WinogradPlan {
  int64_t across, down, squares;  // squares in a line, lines of them in a plane, and all of them
  int64_t chunks, tiles, panels, blocks, groups;
  mutable int64_t doubts_left;  // all threads count it down
};

WinogradPlan plan_winograd(const Convolution& p) {
  const int64_t across = divide_up(p.dims[2].out, SIDE), down = divide_up(p.dims[1].out, SIDE);
  const int64_t squares = p.images * p.dims[0].out * down * across, tiles = divide_up(squares, MR);
  const int64_t chunks = divide_up(p.channels, CHUNK);
  const int64_t bytes = smaller(BLOCK_BYTES, ALL_BLOCKS_BYTES / p.threads);
  const int64_t fitting = bytes / (chunks * p.dims[0].taps * POINTS * sizeof(Inputs));
  int64_t blocks = divide_up(tiles, smaller(MOST_TILES, larger(FEWEST_TILES, fitting)));
  if (blocks >= p.threads) blocks = smaller(tiles, divide_up(blocks, p.threads) * p.threads);
  const int64_t panels = divide_up(p.filters, WIDTH), groups = smaller(panels, divide_up(p.threads, blocks));
  const int64_t doubts = FEWEST_DOUBTS + p.pixels * p.filters / SUMS_PER_DOUBT;
  return {across, down, squares, chunks, tiles, panels, blocks, groups, doubts};
}

struct WinogradWorker {
  const Convolution& p;
  const WinogradPlan& plan;
  const FilterPacker packer;
  // The strides from point to point are one cache line longer than needed, or all points would share a cache set.
  static constexpr int64_t filter_stride = CHUNK + 1;  // in steps
  const int64_t input_stride, sum_stride;              // in vectors, and in steps
  Vector* inputs;                                      // [chunk][tap in depth][point][tile]
  Step* packed;                                        // [tap][channel]
  Step* filters;                                       // [point][channel]
  Step* sums;                                          // [point][square]
  int64_t* pixels;                                     // [square][row][column]
  float* copies;                                       // of inputs that cannot be read where they lie
  int64_t tiles = 0;

  WinogradWorker(const Convolution& p, const WinogradPlan& plan, Carver& carver)
      : p(p), plan(plan), packer(p, singles_of(p), carver),
        input_stride((divide_up(plan.tiles, plan.blocks) * sizeof(Inputs) + 64) / sizeof(Vector)),
        sum_stride(divide_up(plan.tiles, plan.blocks) * MR + 1) {
    inputs = carver.take<Vector>(plan.chunks * p.dims[0].taps * POINTS * input_stride);
    packed = carver.take<Step>(p.taps * CHUNK), filters = carver.take<Step>(POINTS * filter_stride);
    sums = carver.take<Step>(POINTS * sum_stride), pixels = carver.take<int64_t>(sum_stride * SIDE * SIDE);
    copies = carver.take<float>(POINTS * CHUNK);
  }

  bool run(int64_t task, int64_t) {
    const Range block = share(plan.tiles, plan.blocks, task / plan.groups);
    const Range panels = share(plan.panels, plan.groups, task % plan.groups);
    tiles = block.size();
    for (int64_t i = 0; i < tiles * MR; i++) take_square(block.begin * MR + i, i);
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
      for (int64_t chunk = 0; chunk < plan.chunks; chunk++) {
        const int64_t length = smaller(CHUNK, p.channels - chunk * CHUNK);
        packer.pack(filters_of(panel), {chunk * CHUNK, chunk * CHUNK + length}, packed->vectors, VECTORS);
        for (int64_t tap = 0; tap < p.dims[0].taps; tap++) {
          transform_filters(packed + tap * 9 * length, length);
          multiply(chunk * p.dims[0].taps + tap, length, panel);
        }
      }
      if (!give_results(panel)) return false;
    }
    return true;
  }

  Range filters_of(int64_t panel) const { return {panel * WIDTH, smaller((panel + 1) * WIDTH, p.filters)}; }

  // Notes the square's pixels, and transforms its inputs. One that only fills up a tile lies beyond the last image.
  NOT_INLINE void take_square(int64_t square, int64_t slot) {
    const auto& [depth, height, width] = p.dims;
    const int64_t line = square / plan.across, plane = line / plan.down, image = plane / depth.out;
    const int64_t left = square % plan.across * SIDE, top = line % plan.down * SIDE;
    for (int i = 0; i < SIDE * SIDE; i++) {
      const int64_t y = top + i / SIDE, x = left + i % SIDE;
      const bool is_inside = image < p.images && y < height.out && x < width.out;
      pixels[slot * SIDE * SIDE + i] = is_inside ? (plane * height.out + y) * width.out + x : NOWHERE;
    }
    for (int64_t tap = 0; tap < depth.taps; tap++) {
      const int64_t z = plane % depth.out * depth.stride - depth.padding + tap * depth.dilation;
      const int64_t first = image * p.operands[X].strides[0] + z * depth.x_stride;
      int64_t places[POINTS];
      ROLLED for (int i = 0; i < SPAN; i++) {
        const int64_t y = top + i - height.padding;
        const bool has_line = image < p.images && 0 <= z && z < depth.size && 0 <= y && y < height.size;
        ROLLED for (int j = 0; j < SPAN; j++) {
          const int64_t x = left + j - width.padding;
          const bool is_inside = has_line && 0 <= x && x < width.size;
          places[i * SPAN + j] = is_inside ? first + y * height.x_stride + x * width.x_stride : NOWHERE;
        }
      }
      for (int64_t chunk = 0; chunk < plan.chunks; chunk++) {
        Vector* part = inputs + (chunk * depth.taps + tap) * POINTS * input_stride;
        take_chunk(places, chunk * CHUNK, part + slot * CHUNK / LANES);
      }
    }
  }

  void take_chunk(const int64_t (&places)[POINTS], int64_t channel, Vector* to) const {
    static const float zeros[CHUNK] = {};
    const int64_t length = smaller(CHUNK, p.channels - channel), stride = input_stride;
    const bool is_copied = p.is_bfloat16 || length % LANES;
    const float* from[POINTS];
    ROLLED for (int i = 0; i < POINTS; i++) {
      if (places[i] == NOWHERE) from[i] = zeros;
      else if (!is_copied) from[i] = (const float*)p.operands[X].data + places[i] + channel;
      else from[i] = copies + i * CHUNK, copy_inputs(p, places[i] + channel, length, copies + i * CHUNK);
    }
    const int64_t vectors = divide_up(length, LANES);
    Vector half[CHUNK / LANES][SPAN][SPAN];
    ROLLED for (int column = 0; column < SPAN; column++) {
      ROLLED for (int64_t v = 0; v < vectors; v++) {
        Vector given[SPAN];
        UNROLLED for (int i = 0; i < SPAN; i++) given[i] = load<Vector>(from[i * SPAN + column] + v * LANES, LANES);
        transform_inputs(given, &half[v][0][column], SPAN);
      }
    }
    ROLLED for (int row = 0; row < SPAN; row++) {
      ROLLED for (int64_t v = 0; v < vectors; v++) transform_inputs(half[v][row], to + row * SPAN * stride + v, stride);
    }
  }

  NOT_INLINE void transform_filters(const Step* taps, int64_t length) const {
    constexpr int64_t stride = filter_stride * VECTORS;
    const int64_t count = length * VECTORS;
    Vector* to = filters->vectors;
    for (const Vector* from = taps->vectors; from < taps->vectors + count; from++, to++) {
      Vector half[SPAN][3];
      UNROLLED for (int i = 0; i < 3; i++) {
        transform_taps(from[i * count], from[(3 + i) * count], from[(6 + i) * count], &half[0][i], 3);
      }
      UNROLLED for (int i = 0; i < SPAN; i++) {
        transform_taps(half[i][0], half[i][1], half[i][2], to + i * SPAN * stride, stride);
      }
    }
  }

  void multiply(int64_t part, int64_t length, int64_t panel) const {
    const bool is_last = part + 1 == plan.chunks * p.dims[0].taps;
    const int64_t *ahead = pixels, *end = is_last ? pixels + tiles * MR * SIDE * SIDE : pixels;
    for (int point = 0; point < POINTS; point++) {
      const Inputs* given = (const Inputs*)(inputs + (part * POINTS + point) * input_stride);
      Step* totals = sums + point * sum_stride;
      for (int64_t tile = 0; tile < tiles; tile++) {
        if (ahead < end && *ahead != NOWHERE) prefetch_results(p, {*ahead, *ahead + SIDE}, filters_of(panel));
        ahead += ahead < end ? SIDE : 0;
        multiply_chunk(given[tile], length, filters + point * filter_stride, part == 0, totals + tile * MR);
      }
    }
  }

  // Returns whether all the sums were of moderate size, and few were in doubt.
  NOT_INLINE bool give_results(int64_t panel) const {
    Affine affines[VECTORS];
    find_affines(p, filters_of(panel), affines);
    const int64_t stride = sum_stride * VECTORS;
    Ints are_moderate = ~Ints{};
    for (int64_t square = 0; square < tiles * MR; square++) {
      Vector half[VECTORS][SIDE][SPAN], noise[VECTORS] = {}, squares{};
      Step results[SIDE][SIDE];
      ROLLED for (int i = 0; i < SPAN; i++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          Vector points[SPAN], sum{};
          UNROLLED for (int j = 0; j < SPAN; j++) points[j] = (sums[square].vectors + v)[(j * SPAN + i) * stride];
          UNROLLED for (int j = 0; j < SPAN; j++) sum += points[j] * points[j];
          noise[v] += sum * (NOISE * NOISE);
          transform_sums(points, 1, &half[v][0][i], SPAN);
        }
      }
      Ints are_in_doubt{};
      ROLLED for (int i = 0; i < SIDE; i++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          Vector line[SIDE], sum{};
          transform_sums(half[v][i], 1, line, 1);
          UNROLLED for (int j = 0; j < SIDE; j++) results[i][j].vectors[v] = line[j], sum += line[j] * line[j];
          UNROLLED for (int j = 0; j < SIDE; j++) are_in_doubt |= line[j] * line[j] < noise[v];
          squares += sum;
        }
      }
      if (sum_of_lanes(are_in_doubt ? splat(1) : Vector{}) && !settle(results[0], noise, square, panel)) return false;
      are_moderate &= squares <= LARGEST_NORM * LARGEST_NORM;
      finish(p, {results[0]->vectors, VECTORS, pixels + square * SIDE * SIDE, SIDE * SIDE, filters_of(panel), affines});
    }
    for (int i = 0; i < LANES; i++) {
      if (!are_moderate[i]) return false;
    }
    return true;
  }

  // Takes again each sum of the square that is lost in the noise. Returns whether the plan allowed so many.
  NOT_INLINE bool settle(Step* results, const Vector* noise, int64_t square, int64_t panel) const {
    for (int i = 0; i < SIDE * SIDE; i++) {
      const int64_t pixel = pixels[square * SIDE * SIDE + i];
      for (int64_t lane = 0; pixel != NOWHERE && lane < smaller(WIDTH, p.filters - panel * WIDTH); lane++) {
        const float sum = results[i].vectors[lane / LANES][lane % LANES];
        if (!(sum * sum < noise[lane / LANES][lane % LANES])) continue;
        if (__atomic_sub_fetch(&plan.doubts_left, 1, __ATOMIC_RELAXED) < 0) return false;
        results[i].vectors[lane / LANES][lane % LANES] = direct_sum(p, pixel, panel * WIDTH + lane);
      }
    }
    return true;
  }
};

// Returns DECLINED, with the output partly written, if it meets a value that is huge or not finite, or many zeros.
int convolve_by_winograd(const Convolution& p) {
  if (has_round_weights(p)) return DECLINED;
  const WinogradPlan plan = plan_winograd(p);
  return run_plan<WinogradWorker>(p, plan, plan.blocks * plan.groups);
}

}  // namespace
