// A team: OpenMP's threads, kept in one parallel region while the calling thread follows many steps of a plan.
//
// The calling thread leads. It runs small steps alone, with no barrier, and offers each parallel part of a kernel to the
// other threads. It then waits only for those that took the offer, so a thread that has lost its core delays nobody.
// The threads are OpenMP's, since a pool of our own would compete with them as they spin after each of torch's ops.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "abi.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t CACHE_LINE = 64;
constexpr int64_t MOST_FETCHED = 512 << 10;  // bytes, which must stay in a core's own cache until they are used
constexpr int64_t FETCHED_AT_ONCE = 4 * CACHE_LINE;  // of each stream, between two looks for a job
constexpr size_t SITES_AHEAD = 3;                    // how far to look for the next one that reads weights
constexpr auto LONGEST_SPIN = std::chrono::microseconds(200);  // after which a waiting thread sleeps

// Two entry points of the OpenMP runtime that torch uses. Those of LLVM and Intel have GCC's names too.
struct OpenMP {
  void (*parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags);
  int (*thread_number)();
};

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Fetches the weights that one thread will read next, going by what it read at the same site in the last call.
class Prefetcher {
 public:
  void resize(size_t sites) { reads.resize(sites); }

  void note(size_t site, const Streams& first_reads) { reads[site] = first_reads; }

  // Turns to the first site from `site` on that reads weights, unless it is at work on that one already.
  void aim(size_t site) {
    const size_t end = std::min(site + SITES_AHEAD, reads.size());
    while (site < end && !reads[site].count) site++;
    if (site == target) return;
    target = site, fetched = 0;
    streams = site < end ? reads[site] : Streams{};
    if (streams.count) streams.bytes = std::min(streams.bytes, MOST_FETCHED / streams.count);
  }

  // False if nothing is left to fetch. The weights may have gone since they were noted, which a prefetch ignores.
  bool fetch_some() {
    if (fetched >= streams.bytes) return false;
    for (int64_t stream = 0; stream < streams.count; stream++) {
      const char* start = streams.first + stream * streams.apart + fetched;
      for (int64_t at = 0; at < FETCHED_AT_ONCE; at += CACHE_LINE) __builtin_prefetch(start + at, 0, 2);
    }
    fetched += FETCHED_AT_ONCE;
    return true;
  }

 private:
  std::vector<Streams> reads;  // for each site step of the plan
  size_t target = -1;
  Streams streams{};
  int64_t fetched = 0;
};

// Where the leader offers jobs to one worker. No cache line is shared by more than those two.
class alignas(CACHE_LINE) Mailbox {
 public:
  enum State { IDLE, OFFERED, WORKING, CLOSED };

  Job* job;
  size_t next_site;  // the first site step that comes after the job's own step

  State state() const { return current.load(); }

  void set(State state) {
    current.store(state);
    if (!sleepers.load()) return;
    { std::lock_guard<std::mutex> asleep_by_now(mutex); }
    changed.notify_all();
  }

  // The worker accepts an offer, and the leader withdraws it. Only the first of them succeeds.
  bool answer_offer(State state) {
    State offered = OFFERED;
    return current.compare_exchange_strong(offered, state);
  }

  // Waits while the state is `state`. It fetches weights, then spins for a while, and then gives its core away.
  void wait_while(State state, Prefetcher& prefetcher) {
    while (current.load() == state && prefetcher.fetch_some()) continue;
    while (!changes_soon(state)) {
      std::unique_lock<std::mutex> lock(mutex);
      sleepers++;
      if (current.load() == state) changed.wait(lock);  // an offer may be gone by the time it wakes, so it spins anew
      sleepers--;
    }
  }

 private:
  std::atomic<State> current{IDLE};
  std::atomic<int> sleepers{0};
  std::mutex mutex;
  std::condition_variable changed;

  bool changes_soon(State state) const {
    for (Clock::time_point deadline;;) {
      for (int spins = 0; spins < 128; spins++) {
        if (current.load() != state) return true;
        relax();
      }
      const auto now = Clock::now();
      if (deadline == Clock::time_point()) deadline = now + LONGEST_SPIN;
      if (now > deadline) return false;
    }
  }
};

class ThreadTeam : public Team {
 public:
  bool has_shared = false;  // set by each job, for the caller to see which steps use threads
  size_t next_site = 0;     // how many site steps of the plan have finished
  bool is_at_site = false;  // whether one is running

  ThreadTeam(const OpenMP& openmp, size_t sites) : Team{share_job, false}, openmp(openmp), sites(sites) {}

  void resize(int threads) {
    if (threads == size) return;
    size = 0;  // in case memory runs out
    members.reset(new Member[threads]);
    for (int i = 0; i < threads; i++) members[i].prefetcher.resize(sites);
    size = threads;
  }

  // Runs `lead` on this thread in a parallel region, while the other threads wait for the jobs that it shares.
  template <typename Lead> void open(Lead lead) {
    auto take_part = [&] {
      if (const int thread = openmp.thread_number()) return serve(thread);
      lead();
      for (int i = 1; i < size; i++) members[i].mailbox.set(Mailbox::CLOSED);
    };
    for (int i = 1; i < size; i++) members[i].mailbox.set(Mailbox::IDLE);
    is_open = true;
    openmp.parallel([](void* body) { (*static_cast<decltype(take_part)*>(body))(); }, &take_part, size, 0);
    is_open = false;
  }

 private:
  struct Member {
    Mailbox mailbox;
    alignas(CACHE_LINE) Prefetcher prefetcher;
  };

  const OpenMP openmp;
  const size_t sites;
  int size = 0;
  std::unique_ptr<Member[]> members;

  static void share_job(Team* team, Job* job) {
    ThreadTeam& self = *static_cast<ThreadTeam*>(team);
    self.has_shared = true;
    if (self.is_open) return self.lead_job(job);
    self.open([&] { self.lead_job(job); });
  }

  void lead_job(Job* job) {
    const int threads = std::min(job->threads, size);
    const size_t following_site = next_site + is_at_site;
    for (int i = 1; i < threads; i++) {
      Mailbox& mailbox = members[i].mailbox;
      mailbox.job = job, mailbox.next_site = following_site;
      mailbox.set(Mailbox::OFFERED);
    }
    work(job, 0, following_site);
    for (int i = 1; i < threads; i++) {
      Mailbox& mailbox = members[i].mailbox;
      if (!mailbox.answer_offer(Mailbox::IDLE)) mailbox.wait_while(Mailbox::WORKING, members[0].prefetcher);
    }
  }

  void serve(int thread) {
    auto& [mailbox, prefetcher] = members[thread];
    while (mailbox.state() != Mailbox::CLOSED) {
      mailbox.wait_while(Mailbox::IDLE, prefetcher);
      if (!mailbox.answer_offer(Mailbox::WORKING)) continue;
      work(mailbox.job, thread, mailbox.next_site);
      mailbox.set(Mailbox::IDLE);
    }
  }

  void work(Job* job, int thread, size_t following_site) {
    Prefetcher& prefetcher = members[thread].prefetcher;
    if (job->first_reads) prefetcher.note(following_site - 1, job->first_reads(job, thread));  // only a site has them
    prefetcher.aim(following_site);
    job->work(job, thread);
  }
};

}  // namespace
