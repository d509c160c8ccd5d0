// Running a loop nest of one of Inductor's kernels in parts, one for each thread. parallel_regions.py writes the calls.
//
// bindings.py pastes this after threads.h, and defines MAGI_DIVISION_FLAG if the kernels have that variable.
#include <atomic>
#include <exception>

namespace {

// Some consecutive iterations of a collapsed loop nest. A loop's `row` is the number of its first iteration, counting
// through all iterations of the loops around it, and `inner` is how many iterations of the nest each of its own has.
struct Iterations {
  int64_t start, stop;

  int64_t first(int64_t row, int64_t inner) const {
    const int64_t found = start / inner - row;
    return found > 0 ? found : 0;
  }

  int64_t end(int64_t row, int64_t inner, int64_t trips) const {
    const int64_t found = (stop + inner - 1) / inner - row;
    return found < trips ? found : trips;
  }
};

struct Part {
  int64_t index, count;

  Iterations of(int64_t total) const { return {total * index / count, total * (index + 1) / count}; }
};

// The copy of the closure lets its pointers stay in registers, although vector stores may alias anything.
template <typename Nest> [[gnu::noinline]] void run_part(const void* closure, Part part) {
  const Nest nest = *static_cast<const Nest*>(closure);
  nest(part);
}

// An exception, as from a failed bounds check, is thrown again on the calling thread.
[[gnu::noinline, maybe_unused]] void share_parts(int count, void (*run)(const void*, Part), const void* closure) {
  std::exception_ptr error;
  std::atomic<bool> has_failed{false};
#ifdef MAGI_DIVISION_FLAG
  std::atomic<int>* const callers_flag = MAGI_DIVISION_FLAG;
#endif
  in_parallel(count, count, [&](int64_t index, int) {
#ifdef MAGI_DIVISION_FLAG
    MAGI_DIVISION_FLAG = callers_flag;
#endif
    try {
      run(closure, {index, count});
    } catch (...) {
      if (!has_failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

template <typename Nest> inline void in_parts(int count, const Nest& nest) {
  if (count > 1) return share_parts(count, run_part<Nest>, &nest);
  run_part<Nest>(&nest, {0, 1});
}

}  // namespace
