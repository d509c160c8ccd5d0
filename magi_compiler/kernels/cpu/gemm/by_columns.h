// How threads share a product of few rows. Memory sets its speed, so each reads its own part of the weights, once.
#pragma once
#include "../common/workers.h"
#include "epilogue.h"

namespace {

// A task's work on one product. A kernel counts columns in units of its own choice.
struct ColumnPart {
  const Product& product;
  Range units;
  Range run;        // the units that a thread has in this product, if no task is stolen
  int64_t earlier;  // the units of the products before this one
};

// Numbers the units of all the products in one sequence, and divides it evenly among threads and then among tasks.
class ColumnTasks {
 public:
  const int64_t most_units;  // in a task
  int64_t count, total = 0;  // of tasks and of units

  ColumnTasks(const Problem& p, int64_t unit, int64_t most_units, int64_t threads) : most_units(most_units), p(p) {
    for (int64_t i = 0; i < p.count; i++) ends[i] = total += divide_up(p.products[i].weight.rows, unit);
    runs = smaller(threads, total), tasks_in_run = divide_up(divide_up(total, runs), most_units);
    count = runs * tasks_in_run;
  }

  // Calls `body(part)` for each product that has a part in the task.
  template <typename Body> void for_parts(int64_t task, const Body& body) const {
    const Range run = share(total, runs, task / tasks_in_run);
    const Range own = share(run.size(), tasks_in_run, task % tasks_in_run);
    for (int64_t i = 0, start = 0; i < p.count; start = ends[i++]) {
      const auto inside = [&](int64_t begin, int64_t end) {
        return Range{larger(begin, start) - start, smaller(end, ends[i]) - start};
      };
      const Range units = inside(run.begin + own.begin, run.begin + own.end);
      if (units.size() > 0) body(ColumnPart{p.products[i], units, inside(run.begin, run.end), start});
    }
  }

 private:
  const Problem& p;
  int64_t ends[MAX_SIBLINGS], runs, tasks_in_run;
};

// Fetches what the epilogue will touch in these columns. No weight is read while it waits for them.
NOT_INLINE void prefetch_results(const Problem& p, const Product& product, Range columns) {
  const auto fetch = [&](const char* row, bool is_written) __attribute__((always_inline)) {
    const char *first = row + columns.begin * p.result_bytes, *end = row + columns.end * p.result_bytes;
    for (first -= (uintptr_t)first % 64; first < end; first += 64) {
      if (is_written) prefetch_to_write(first);
      else __builtin_prefetch(first);
    }
  };
  if (product.bias) fetch((const char*)product.bias, false);
  for (int64_t row = 0; row < p.x.rows * p.result_bytes; row += p.result_bytes) {
    if (product.gate.data) fetch(product.gate.data + row * product.gate.step, false);
    if (product.residual.data) fetch(product.residual.data + row * product.residual.step, false);
    fetch(product.out.data + row * product.out.step, true);
  }
}

}  // namespace
