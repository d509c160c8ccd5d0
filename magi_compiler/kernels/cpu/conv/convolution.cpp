// out = activation(batch_norm(convolution(x, weight) + bias) + residual), on images whose last dim is the channels.
#include "../common/module.h"

#include "convolution_direct.h"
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

NOT_INLINE int convolve(const Call& call, bool tries_winograd) {
  if (!takes(call)) return DECLINED;
  Problem p = problem_of(call);
  p.threads = threads_for(p.pixels * p.panels * WIDTH * p.taps * p.channels, THREAD_PRODUCTS, call.threads);
  const int64_t* sizes = call.operands[X].sizes;
  if (tries_winograd && (p.images > 1 || p.channels * sizes[1] * sizes[2] > SMALL_IMAGE)) {
    if (const int status = convolve_by_winograd(p); status != DECLINED) return status;
  }
  return convolve_directly(p);
}

// Applies the epilogue alone to a range of pixels. Here x holds the sums, and may be `out` itself.
struct EpilogueWorker {
  const Problem& p;
  const int64_t tasks;
  Affine* affines;

  EpilogueWorker(const Problem& p, int64_t tasks, Carver& carver)
      : p(p), tasks(tasks), affines(carver.take<Affine>(p.panels)) {}

  int run(int64_t task) const {
    for (int64_t panel = 0; panel < p.panels; panel++) find_affine(p, panel, affines[panel]);
    const Range range = share(p.pixels, tasks, task);
    for (int64_t first = range.begin; first < range.end; first += ROWS) {
      for (int64_t panel = 0; panel < p.panels; panel++) run_tile(first, smaller(ROWS, range.end - first), panel);
    }
    return DONE;
  }

  void run_tile(int64_t first, int count, int64_t panel) const {
    Tile tile;
    int64_t pixels[ROWS];
    for (int row = 0; row < count; row++) {
      pixels[row] = first + row;
      for (int64_t v = 0, filter = panel * WIDTH; v < VECTORS && filter < p.filters; v++, filter += LANES) {
        tile.rows[row].vectors[v] = p.read(X, pixels[row] * p.filters + filter, p.filters - filter);
      }
    }
    finish(p, tile.rows, pixels, count, panel, affines[panel]);
  }
};

int epilogue(const Call* call) {
  if (!takes(*call) || !is_contiguous(call->operands[X])) return DECLINED;
  Problem p = problem_of(*call);
  p.threads = threads_for(p.pixels * p.filters, THREAD_ELEMENTS, call->threads);
  return run_tasks<EpilogueWorker>(p, p.threads, p.threads);
}

int direct(const Call* call) { return convolve(*call, false); }
int winograd(const Call* call) { return convolve(*call, true); }

}  // namespace

MAGI_MODULE({"direct", direct}, {"winograd", winograd}, {"epilogue", epilogue})
