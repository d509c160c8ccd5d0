// out = activation(group_norm(x) * weight + bias), on contiguous images whose last dim is the channels.
//
// One pass finds the moments of each group in each range of pixels, and a second writes the results. The ranges depend
// only on the sizes, so the result does not depend on the threads.
#include "../common/module.h"

#include "../common/activations.h"

namespace {

constexpr int BLOCK = 8;                     // pixels whose moments are found in registers
constexpr int64_t RANGE_ELEMENTS = 1 << 15;  // about so many in each task, which also pays for waking a thread

enum { X, WEIGHT, BIAS, OFFSET, OUT };
enum { GROUPS, EPSILON, ACTIVATION };

struct Moments {
  double count = 0, mean = 0, squares = 0;  // the last is the sum of the squared distances from the mean

  void add(const Moments& other) {
    const double distance = other.mean - mean, share = other.count / (count + other.count);
    squares += other.squares + distance * share * count * distance;
    mean += distance * share, count += other.count;
  }
};

template <typename T> struct GroupNorm {
  using Element = typename T::Element;

  const Call& call;
  const int64_t images, pixels, channels;
  const int64_t groups = call.parameters[GROUPS], vectors = divide_up(channels, LANES);
  const int64_t range_length = round_up(divide_up(RANGE_ELEMENTS, channels), 8 * BLOCK);
  const int64_t ranges = divide_up(pixels, range_length);

  Element* at(int operand, int64_t task, int64_t pixel) const {
    return (Element*)call.operands[operand].data + (task / ranges * pixels + pixel) * channels;
  }

  // Merges COUNT pixels into each channel's mean and squares, which cover `seen` pixels so far.
  template <int COUNT> void add_pixels(const Element* x, int64_t seen, Vector* means, Vector* squares) const {
    const float share = float(COUNT) / (seen + COUNT), weight = share * seen;
    for (int64_t v = 0; v < vectors; v++) {
      Vector distances[COUNT], mean{}, sum{};
      UNROLLED for (int i = 0; i < COUNT; i++) {
        if (i % 2 == 0) __builtin_prefetch(x + COUNT * channels + (v * COUNT + i) * LANES);
        distances[i] = T::read(x + i * channels + v * LANES, channels - v * LANES) - means[v];
        mean += distances[i] * (1.f / COUNT);
      }
      UNROLLED for (int i = 0; i < COUNT; i++) sum += (distances[i] - mean) * (distances[i] - mean);
      means[v] += mean * share, squares[v] += sum + mean * weight * mean;
    }
  }

  void measure(int64_t task, Vector* means, Vector* squares, Moments* found) const {
    const int64_t first = task % ranges * range_length, count = smaller(range_length, pixels - first);
    const Element* x = at(X, task, first);
    memset(means, 0, vectors * sizeof(Vector)), memset(squares, 0, vectors * sizeof(Vector));
    int64_t seen = 0;
    for (; seen + BLOCK <= count; seen += BLOCK) add_pixels<BLOCK>(x + seen * channels, seen, means, squares);
    for (; seen < count; seen++) add_pixels<1>(x + seen * channels, seen, means, squares);
    for (int64_t group = 0, channel = 0; group < groups; group++) {
      found[group] = {};
      for (const int64_t end = channel + channels / groups; channel < end; channel++) {
        found[group].add({double(count), ((float*)means)[channel], ((float*)squares)[channel]});
      }
    }
  }

  float given(int operand, int64_t channel, float otherwise) const {
    const Operand& vector = call.operands[operand];
    return vector.data ? T::widen(((const Element*)vector.data)[channel * vector.strides[0]]) : otherwise;
  }

  // From the moments of an image's ranges, finds what each channel is multiplied by, and what is then added.
  void settle(const Moments* found, float* scales, float* shifts) const {
    for (int64_t group = 0, channel = 0; group < groups; group++) {
      Moments all;
      for (int64_t range = 0; range < ranges; range++) all.add(found[range * groups + group]);
      const double factor = 1 / __builtin_sqrt(all.squares / all.count + as_double(call.parameters[EPSILON]));
      for (const int64_t end = channel + channels / groups; channel < end; channel++) {
        scales[channel] = factor * given(WEIGHT, channel, 1);
        shifts[channel] = given(BIAS, channel, 0) - all.mean * scales[channel];
      }
    }
  }

  void apply(int64_t task, const Vector* scales, const Vector* shifts) const {
    const int64_t first = task % ranges * range_length, count = smaller(range_length, pixels - first);
    const int64_t width = channels;
    const Activator activate(call.parameters[ACTIVATION]);
    const Element* x = at(X, task, first);
    Element* out = at(OUT, task, first);
    for (int64_t pixel = 0; pixel < count; pixel++, x += width, out += width) {
      for (int64_t i = 0, v = 0; i < width; i += LANES, v++) {
        T::write(out + i, activate.of(T::read(x + i, width - i) * scales[v] + shifts[v]), width - i);
      }
    }
  }

  int run() const {
    const int64_t tasks = images * ranges;
    const int threads = threads_for(images * pixels * channels, RANGE_ELEMENTS, call.threads);
    // A pair of rows, of one number for each channel, for each image and then for each thread.
    const int64_t rows = 2 * (images + threads);
    Vector* buffer = (Vector*)scratch(rows * vectors * sizeof(Vector) + tasks * groups * sizeof(Moments));
    if (!buffer) return NO_MEMORY;
    auto row = [&](int64_t pair, int which) { return buffer + (2 * pair + which) * vectors; };
    Moments* found = (Moments*)(buffer + rows * vectors);
    in_parallel(threads, tasks, [&](int64_t task, int thread) {
      measure(task, row(images + thread, 0), row(images + thread, 1), found + task * groups);
    });
    in_parallel(threads, images, [&](int64_t image, int) {
      settle(found + image * ranges * groups, (float*)row(image, 0), (float*)row(image, 1));
    });
    in_parallel(threads, tasks, [&](int64_t task, int) { apply(task, row(task / ranges, 0), row(task / ranges, 1)); });
    return DONE;
  }
};

template <typename T> int group_norm(const Call* call) {
  const Operand &x = call->operands[X], &out = call->operands[OUT];
  int64_t elements = 1;
  for (int64_t dim = x.rank - 1; dim >= 0; elements *= x.sizes[dim--]) {
    if (x.sizes[dim] > 1 && (x.strides[dim] != elements || out.strides[dim] != elements)) return DECLINED;
  }
  if (elements == 0 || call->operands[OFFSET].data) return DECLINED;
  const int64_t images = x.sizes[0], channels = x.sizes[x.rank - 1];
  return GroupNorm<T>{*call, images, elements / (images * channels), channels}.run();
}

}  // namespace

MAGI_MODULE({"float32", group_norm<Float32>}, {"bfloat16", group_norm<BFloat16>})
