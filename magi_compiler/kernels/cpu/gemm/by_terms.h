// Products of few rows with weights that are stored term by term, as GPT-2's are.
//
// A task keeps the sums of some columns in L1. A few lines of the weight at a time are read across those columns, and a
// multiple of each is added to the sums of each row of x.
#pragma once
#include "by_columns.h"

namespace {

constexpr int LINES = REGISTERS / 4, ACROSS = 2;  // of the weight, and the vectors of each, that are held in registers
constexpr int64_t SUM_BYTES = 24 << 10, MOST_COLUMNS = 2048;  // in a task

struct TermWork {
  const char* lines[LINES];
  int64_t vectors;  // a multiple of ACROSS
  const Word* x;
  int64_t rows, x_pitch;
  Vector* sums;
  int64_t pitch, lead;  // `lead` is the bytes from what is read to what is prefetched
};

typedef void (*TermKernel)(const TermWork&);

template <typename Arithmetic, typename T> NOT_INLINE void add_lines(const TermWork& given) {
  using Element = typename T::Element;
  constexpr int WORDS = LINES / Arithmetic::TERMS;
  const TermWork work = given;
  for (int64_t v = 0; v < work.vectors; v += ACROSS) {
    Vector weights[WORDS][ACROSS];
    const auto at = [&](int line, int i) { return (const Element*)work.lines[line] + (v + i) * LANES; };
    UNROLLED for (int line = 0; line < LINES; line++) {
      UNROLLED for (int i = 0; i < ACROSS; i += divide_up(64, LANES * sizeof(Element))) {
        __builtin_prefetch((const char*)at(line, i) + work.lead);
      }
    }
    UNROLLED for (int w = 0; w < WORDS; w++) UNROLLED for (int i = 0; i < ACROSS; i++) {
      if constexpr (Arithmetic::TERMS == 2) weights[w][i] = paired(at(2 * w, i), at(2 * w + 1, i));
      else weights[w][i] = T::read(at(w, i));
    }
    const Word* x = work.x;
    Vector* to = work.sums + v;
    ROLLED for (int64_t row = 0; row < work.rows; row++, x += work.x_pitch, to += work.pitch) {
      Vector sums[ACROSS] = {};
      UNROLLED for (int w = 0; w < WORDS; w++) {
        const Vector broadcast = splat(x[w]);
        UNROLLED for (int i = 0; i < ACROSS; i++) Arithmetic::add_product(sums[i], weights[w][i], broadcast);
      }
      UNROLLED for (int i = 0; i < ACROSS; i++) to[i] += sums[i];
    }
  }
}

// One thread's memory and work. A unit of columns is ACROSS vectors.
class TermWorker {
 public:
  static constexpr int64_t UNIT = ACROSS * LANES;

  static int64_t most_units(const Problem& p) {
    return smaller(MOST_COLUMNS / UNIT, larger(4, SUM_BYTES / (p.x.rows * UNIT * sizeof(float))));
  }

  TermWorker(const Problem& p, TermKernel kernel, Epilogue epilogue, const ColumnTasks& tasks, Carver& carver)
      : p(p), kernel(kernel), epilogue(epilogue), tasks(tasks) {
    x_pitch = divide_up(round_up(p.x.words(), LINES), LANES) | 1, pitch = most_units(p) * ACROSS + 1;
    x = carver.take<Vector>(p.x.rows * x_pitch), sums = carver.take<Vector>(p.x.rows * pitch);
  }

  void run(int64_t task, int64_t previous) const {
    if (previous < 0) {
      memset(x, 0, p.x.rows * x_pitch * sizeof(Vector));
      p.x.format->by_rows(p.x, {{0, p.x.rows}, {0, p.x.words()}}, x, x_pitch);
    }
    tasks.for_parts(task, [&](const ColumnPart& part) {
      multiply(part.product, {part.units.begin * UNIT, smaller(part.units.end * UNIT, part.product.weight.rows)});
    });
  }

 private:
  const Problem& p;
  const TermKernel kernel;
  const Epilogue epilogue;
  const ColumnTasks& tasks;
  int64_t x_pitch, pitch;
  Vector *x, *sums;

  NOT_INLINE void multiply(const Product& product, Range columns) const {
    alignas(64) static char zeros[MOST_COLUMNS * sizeof(float)];  // stands in for the lines beyond the last
    const Matrix& weight = product.weight;
    const int64_t size = weight.format->element_bytes, whole = columns.size() / UNIT * UNIT;
    const int64_t rest = (columns.size() - whole) * size;
    const int64_t sum_bytes = round_up(columns.size(), UNIT) * sizeof(float);
    for (int64_t row = 0; row < p.x.rows; row++) memset(sums + row * pitch, 0, sum_bytes);
    prefetch_results(p, product, columns);
    const int64_t lead = smaller(4, divide_up(1536, columns.size() * size)) * LINES * weight.term_step * size;
    TermWork work{{}, 0, (const Word*)x, p.x.rows, x_pitch * LANES, nullptr, pitch, lead};
    const int64_t words = LINES / weight.format->terms_in_word;
    for (int64_t term = 0; term < weight.terms; term += LINES, work.x += words) {
      for (int i = 0; i < LINES; i++) {
        work.lines[i] = term + i < weight.terms ? weight.at(columns.begin, term + i) : zeros;
      }
      work.vectors = whole / LANES, work.sums = sums;
      kernel(work);
      if (!rest) continue;
      Vector padded[LINES][ACROSS] = {};
      for (int i = 0; i < LINES; i++) work.lines[i] = (char*)memcpy(padded[i], work.lines[i] + whole * size, rest);
      work.vectors = ACROSS, work.sums = sums + whole / LANES;
      kernel(work);
    }
    epilogue(p, product, {sums, pitch, {0, p.x.rows}, columns});
  }
};

inline int multiply_by_terms(const Problem& p, TermKernel kernel, Epilogue epilogue) {
  const ColumnTasks tasks(p, TermWorker::UNIT, TermWorker::most_units(p));
  const auto make = [&](Carver& carver) { return TermWorker(p, kernel, epilogue, tasks, carver); };
  return run_workers(p.threads, tasks.count, make);
}

}  // namespace
