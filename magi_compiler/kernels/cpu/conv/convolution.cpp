// out = activation(batch_norm(convolution(x, weight) + bias) + residual), on images whose last dim is the channels.
#include "../common/module.h"

#include "convolution_depthwise.h"
#include "convolution_direct.h"
#include "convolution_phases.h"
#include "convolution_winograd.h"

namespace {

constexpr int64_t THREAD_PRODUCTS = 1 << 19, THREAD_ELEMENTS = 1 << 15;  // the least that pays for waking a thread
// For one image whose first three sizes multiply to no more than this, eager multiplies matrices in blocks. That rounds
// so little that Winograd's error would be more than four times as large.
constexpr int64_t SMALL_IMAGE = 20480;

bool takes(const Call& call) {
  const Operand& x = call.operands[X];
  const bool has_dense_pixels = x.sizes[x.rank - 1] == 1 || x.strides[x.rank - 1] == 1;
  return x.data && call.operands[OUT].data && has_dense_pixels && is_contiguous(call.operands[RESIDUAL]) &&
         is_contiguous(call.operands[OUT]);
}

NOT_INLINE int convolve(Convolution p, bool tries_winograd) {
  if (p.channels == 1 && p.groups == p.filters) {
    p.threads = threads_for(p.pixels * p.filters, THREAD_ELEMENTS / 4, p.threads);
    return convolve_depthwise(p);
  }
  p.threads = threads_for(p.pixels * round_up(p.filters, LANES) * p.taps * p.channels, THREAD_PRODUCTS, p.threads);
  const int64_t* sizes = p.operands[X].sizes;
  if (tries_winograd && (p.images > 1 || p.channels * sizes[1] * sizes[2] > SMALL_IMAGE)) {
    if (const int status = convolve_by_winograd(p); status != DECLINED) return status;
  }
  join_lines(p);
  return convolve_directly(p);
}

// Applies the epilogue alone to a range of pixels. Here x holds the sums, and may be `out` itself.
struct EpilogueWorker {
  const Convolution& p;
  const int64_t tasks, vectors;
  Affine* affines;
  Vector* sums;

  EpilogueWorker(const Convolution& p, int64_t tasks, Carver& carver)
      : p(p), tasks(tasks), vectors(divide_up(p.filters, LANES)) {
    affines = carver.take<Affine>(vectors), sums = carver.take<Vector>(MR * vectors);
  }

  bool run(int64_t task, int64_t previous) const {
    if (previous < 0) find_affines(p, {0, p.filters}, affines);
    const Matrix x{p.at(X, 0), p.pixels, p.filters, p.filters, 1, &singles_of(p)};
    const Range range = share(p.pixels, tasks, task);
    for (int64_t first = range.begin; first < range.end; first += MR) {
      const Range pixels{first, smaller(first + MR, range.end)};
      copy_rows(x, {pixels, {0, p.filters}}, sums, vectors);
      finish_tile(p, sums, vectors, first, pixels.size(), {0, p.filters}, affines);
    }
    return true;
  }
};

int epilogue(const Call* call) {
  if (!takes(*call) || !is_contiguous(call->operands[X])) return DECLINED;
  Convolution p = convolution_of(*call);
  p.threads = threads_for(p.pixels * p.filters, THREAD_ELEMENTS, call->threads);
  return run_plan<EpilogueWorker>(p, p.threads, p.threads);
}

int direct(const Call* call) {
  if (!takes(*call)) return DECLINED;
  const Convolution p = convolution_of(*call);
  const auto convolve_one = [](const Convolution& each) { return convolve(each, false); };
  return call->parameters[IS_TRANSPOSED] ? for_each_phase(p, convolve_one) : convolve_one(p);
}

int winograd(const Call* call) { return takes(*call) ? convolve(convolution_of(*call), true) : DECLINED; }

}  // namespace

MAGI_MODULE({"direct", direct}, {"winograd", winograd}, {"epilogue", epilogue})
