// The runner's team of threads, on an OpenMP of this file's own, which can keep a thread from its core. For test_team.py.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

#include "runner/team.h"
#include "threads.h"

namespace {

#define REQUIRE(condition) (condition) ? void() : (void)(fprintf(stderr, "%s\n", #condition), exit(1), 0)

thread_local int own_number;
std::atomic<bool> may_start{true};
std::atomic<pid_t> ids[8];

template <typename Condition> void wait_until(Condition holds) {
  while (!holds()) usleep(100);
}

void parallel(void (*body)(void*), void* context, unsigned threads, unsigned) {
  std::vector<std::thread> workers;
  for (unsigned number = 1; number < threads; number++) {
    workers.emplace_back([=] {
      wait_until([] { return may_start.load(); });
      own_number = number, ids[number] = gettid();
      body(context);
    });
  }
  ids[0] = gettid();
  body(context);
  for (auto& worker : workers) worker.join();
}

// The kernel's view. A thread that spins is "R", whether or not it has a core.
bool is_asleep(int number) {
  std::string line;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(ids[number]) + "/stat"), line);
  return line.find(") S ") != std::string::npos;
}

template <typename Lead> void on_a_team(int threads, Lead lead) {
  ThreadTeam team({parallel, [] { return own_number; }}, 1);
  team.resize(threads);
  team.is_at_site = true;
  current_team = &team;
  team.open(lead);
}

void run_each_task_once(int threads, int64_t tasks) {
  std::vector<int> runs(tasks);
  const auto count = [&](int64_t task, int thread) { runs[task]++, REQUIRE(thread == own_number && thread < threads); };
  in_parallel(threads, tasks, count, [](int64_t task) { return Streams{nullptr, 4096 + task, 2, 1 << 20}; });
  REQUIRE(std::count(runs.begin(), runs.end(), 1) == tasks);
}

void every_task_runs_once() {
  on_a_team(5, [] {
    for (int round = 0; round < 3000; round++) run_each_task_once(1 + round % 7, round * 37 % 3001);
  });
}

void a_thread_without_a_core_delays_nothing() {
  may_start = false;
  on_a_team(3, [] {
    for (int round = 0; round < 10; round++) run_each_task_once(3, 100);
    may_start = true;
  });
}

// Neither task can end until both have started, so the sleeping worker must have been woken.
void waiting_threads_sleep_and_are_woken() {
  on_a_team(2, [] {
    wait_until([] { return ids[1] && is_asleep(1); });
    std::atomic<int> started{0};
    std::atomic<bool> is_leader_done{false};
    in_parallel(2, 2, [&](int64_t, int thread) {
      started++;
      wait_until([&] { return started == 2; });
      if (thread == 0) is_leader_done = true;
      else wait_until([&] { return is_leader_done && is_asleep(0); });
    });
  });
}

}  // namespace

int main() {
  waiting_threads_sleep_and_are_woken();
  a_thread_without_a_core_delays_nothing();
  every_task_runs_once();
  puts("done");
}
