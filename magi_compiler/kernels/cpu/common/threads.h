// How a kernel divides its work among threads.
//
// One thread, number 0, calls the entry point. It hands each parallel part to `in_parallel`, which returns when that
// part is done, so two calls in a row have a barrier between them. Under the runner the other threads are already
// waiting, and a part costs a few cache misses. A kernel must therefore not use `#pragma omp` itself: inside the
// runner's parallel region it would get only one thread.
#pragma once
#include <omp.h>
#include <stdint.h>

#include "abi.h"

namespace {

constexpr int MOST_THREADS = 256;
constexpr int64_t CLAIMS_PER_THREAD = 256;  // with more tasks than this, a thread claims several at a time

thread_local Team* current_team;  // that of the entry point which this thread is in, or null

// The tasks that one thread has yet to start. The owner takes them from the front, and other threads from the back.
class alignas(64) TaskRange {
 public:
  void assign(uint64_t first, uint64_t end) { __atomic_store_n(&bounds, first | end << 32, __ATOMIC_RELAXED); }

  // Returns -1 if none is left.
  int64_t take_first() {
    for (uint64_t seen = load(); first_of(seen) < end_of(seen);) {
      if (replace(seen, seen + 1)) return first_of(seen);
    }
    return -1;
  }

  // Moves the later half to `thief`, which must be empty. Returns false if none is left.
  bool give_half(TaskRange& thief) {
    for (uint64_t seen = load(); first_of(seen) < end_of(seen);) {
      const uint64_t middle = (first_of(seen) + end_of(seen)) / 2;
      if (!replace(seen, first_of(seen) | middle << 32)) continue;
      thief.assign(middle, end_of(seen));
      return true;
    }
    return false;
  }

 private:
  uint64_t bounds;

  static uint64_t first_of(uint64_t both) { return both & 0xffffffff; }
  static uint64_t end_of(uint64_t both) { return both >> 32; }
  uint64_t load() const { return __atomic_load_n(&bounds, __ATOMIC_RELAXED); }
  bool replace(uint64_t& seen, uint64_t wanted) {
    return __atomic_compare_exchange_n(&bounds, &seen, wanted, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
};

// A job of numbered tasks. Each thread starts with an equal range of them, and steals from the others when it runs out.
class Tasks : Job {
 public:
  using Run = void (*)(const void* body, int64_t first, int64_t end, int thread);
  using Reads = Streams (*)(const void* reads, int64_t task);

  Tasks(int wanted, int64_t count, Run run, const void* body, Reads find_reads = nullptr, const void* reads = nullptr)
      : count(count), run(run), body(body), find_reads(find_reads), reads(reads) {
    threads = wanted < count ? wanted : count;
    if (threads > MOST_THREADS) threads = MOST_THREADS;
    work = work_as;
    first_reads = find_reads ? first_reads_of : nullptr;
    grain = (count - 1) / (threads * CLAIMS_PER_THREAD) + 1;
    claims = (count - 1) / grain + 1;
    for (int i = 0; i < threads; i++) ranges[i].assign(first_claim(i), first_claim(i + 1));
  }

  __attribute__((noinline)) void finish() {
    if (Team* team = current_team) return team->share(team, this);
    #pragma omp parallel num_threads(threads)
    work_as(this, omp_get_thread_num());
  }

 private:
  int64_t count, grain, claims;
  Run run;
  const void* body;
  Reads find_reads;
  const void* reads;
  TaskRange ranges[MOST_THREADS];

  int64_t first_claim(int thread) const { return claims * thread / threads; }

  bool steal(int thread) {
    for (int i = 1; i < threads; i++) {
      if (ranges[(thread + i) % threads].give_half(ranges[thread])) return true;
    }
    return false;
  }

  static void work_as(Job* job, int thread) {
    Tasks& self = *static_cast<Tasks*>(job);
    do {
      for (int64_t claim; (claim = self.ranges[thread].take_first()) >= 0;) {
        const int64_t first = claim * self.grain, end = first + self.grain;
        self.run(self.body, first, end < self.count ? end : self.count, thread);
      }
    } while (self.steal(thread));
  }

  static Streams first_reads_of(const Job* job, int thread) {
    const Tasks& self = *static_cast<const Tasks*>(job);
    return self.find_reads(self.reads, self.first_claim(thread) * self.grain);
  }
};

template <typename Body> void run_tasks(const void* body, int64_t first, int64_t end, int thread) {
  for (int64_t task = first; task < end; task++) (*static_cast<const Body*>(body))(task, thread);
}

// Runs `body(task, thread)` once for each task, where `thread` is below `threads`. A thread takes consecutive tasks, so
// what they read should be consecutive too. Any thread may run any task, and so a task must not wait for another, nor
// call `in_parallel`.
template <typename Body> inline void in_parallel(int threads, int64_t tasks, const Body& body) {
  if (threads <= 1 || tasks <= 1) return run_tasks<Body>(&body, 0, tasks, 0);
  Tasks(threads, tasks, run_tasks<Body>, &body).finish();
}

// The same for tasks that stream through weights. `reads(task)` gives the `Streams` that this task and those after it
// read. When the model is next called, a thread that is waiting for this part fetches the start of its own share.
template <typename Body, typename Reads>
inline void in_parallel(int threads, int64_t tasks, const Body& body, const Reads& reads) {
  if (threads <= 1 || tasks <= 1) return run_tasks<Body>(&body, 0, tasks, 0);
  const auto find_reads = [](const void* given, int64_t task) { return (*static_cast<const Reads*>(given))(task); };
  Tasks(threads, tasks, run_tasks<Body>, &body, find_reads, &reads).finish();
}

}  // namespace
