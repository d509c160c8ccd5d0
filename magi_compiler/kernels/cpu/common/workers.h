// Running tasks on threads that each have scratch memory of their own.
#pragma once
#include <type_traits>

#include "abi.h"
#include "scratch.h"
#include "threads.h"

namespace {

// Calls `make(carver).run(task, previous)` for each task. The worker that `make` returns takes its memory from the
// carver, and gets the same for each task of a thread. `previous` is the task that the thread ran last, or -1.
// If `run` returns false, no more tasks are started and the result is DECLINED. `reads` is passed on to `in_parallel`.
template <typename Make, typename... Reads>
inline int run_workers(int most_threads, int64_t tasks, const Make& make, const Reads&... reads) {
  Carver sizes;
  sizes.take<int64_t>(1), make(sizes);
  const int threads = most_threads < tasks ? most_threads : tasks;
  char* buffer = (char*)scratch(threads * sizes.bytes);
  if (!buffer) return NO_MEMORY;
  for (int thread = 0; thread < threads; thread++) *(int64_t*)(buffer + thread * sizes.bytes) = -1;
  int status = DONE;
  const auto run = [&](int64_t task, int thread) {
    Carver carver{buffer + thread * sizes.bytes};
    int64_t& previous = *carver.take<int64_t>(1);
    if constexpr (std::is_void_v<decltype(make(carver).run(task, previous))>) {
      make(carver).run(task, previous);
    } else if (__atomic_load_n(&status, __ATOMIC_RELAXED) == DONE && !make(carver).run(task, previous)) {
      __atomic_store_n(&status, DECLINED, __ATOMIC_RELAXED);
    }
    previous = task;
  };
  in_parallel(threads, tasks, run, reads...);
  return status;
}

}  // namespace
