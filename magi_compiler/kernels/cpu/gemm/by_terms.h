// Products of few rows with weights that are stored term by term, as GPT-2's are.
//
// A task keeps the sums of some columns in L1. A few lines of the weight at a time are read across those columns, and a
// multiple of each is added to the sums of each row of x. Those lines lie far apart, so that each is followed by its
// neighbour and the hardware sees a few long streams.
//
// Memory is read faster in whole lines. So with very few rows the terms are split among tasks first, and their partial
// sums are added afterwards. That split depends only on the sizes, so the result does not depend on the threads.
#pragma once
#include "by_columns.h"

namespace {

constexpr int LINES = REGISTERS / 4, ACROSS = 2;  // of the weight, and the vectors of each, that are held in registers
constexpr int64_t SUM_BYTES = 24 << 10, MOST_COLUMNS = 4096;  // in a task
constexpr int64_t SPLIT_ROWS = 4, SPLIT_COLUMNS = 16384;     // up to which the terms are split
constexpr int64_t SPLITS = 4, FEWEST_TERMS = 128;            // the latter in each split
// Bytes by which a stream is prefetched. One of whole lines has no gaps, and the hardware is then further ahead.
constexpr int64_t UNBROKEN_LEAD = 256, BROKEN_LEAD = 1536;

struct TermWork {
  const char* lines[LINES];
  int64_t vectors;  // a multiple of ACROSS
  const Word* x;
  int64_t rows, x_pitch, apart;  // the last is in words, from one of x's to the next that is used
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
        const Vector broadcast = splat(x[w * work.apart]);
        UNROLLED for (int i = 0; i < ACROSS; i++) Arithmetic::add_product(sums[i], weights[w][i], broadcast);
      }
      UNROLLED for (int i = 0; i < ACROSS; i++) to[i] += sums[i];
    }
  }
}

struct TermPlan {
  static constexpr int64_t UNIT = ACROSS * LANES;  // of columns

  const int64_t splits;
  const ColumnTasks columns;
  const int64_t pitch;         // from one row of sums to the next
  Vector* partials = nullptr;  // [split][row], if there are several splits

  explicit TermPlan(const Problem& p)
      : splits(splits_for(p)),
        columns(p, UNIT, most_units_for(p), divide_up(p.threads, splits)),
        pitch((splits > 1 ? columns.total : columns.most_units) * ACROSS + 1) {}

  static int64_t splits_for(const Problem& p) {
    if (p.x.rows > SPLIT_ROWS || p.columns() > SPLIT_COLUMNS) return 1;
    return p.x.terms >= SPLITS * FEWEST_TERMS ? SPLITS : 1;
  }

  static int64_t most_units_for(const Problem& p) {
    return smaller(MOST_COLUMNS / UNIT, larger(4, SUM_BYTES / (p.x.rows * UNIT * sizeof(float))));
  }

  static Range columns_of(const ColumnPart& part) {
    return {part.units.begin * UNIT, smaller(part.units.end * UNIT, part.product.weight.rows)};
  }

  Vector* partial(const Problem& p, int64_t split, const ColumnPart& part) const {
    return partials + split * p.x.rows * pitch + (part.earlier + part.units.begin) * ACROSS;
  }
};

// One thread's memory and work.
class TermWorker {
 public:
  TermWorker(const Problem& p, const TermPlan& plan, TermKernel kernel, Epilogue epilogue, Carver& carver)
      : p(p), plan(plan), kernel(kernel), epilogue(epilogue) {
    x_pitch = divide_up(round_up(p.x.words(), LINES), LANES) | 1;
    x = carver.take<Vector>(p.x.rows * x_pitch), sums = carver.take<Vector>(plan.partials ? 0 : p.x.rows * plan.pitch);
  }

  NOT_INLINE void run(int64_t task, int64_t previous) const {
    if (previous < 0) {
      memset(x, 0, p.x.rows * x_pitch * sizeof(Vector));
      p.x.format->by_rows(p.x, {{0, p.x.rows}, {0, p.x.words()}}, x, x_pitch);
    }
    const int64_t split = task / plan.columns.count;
    const Range steps = share(divide_up(p.x.terms, LINES), plan.splits, split);
    plan.columns.for_parts(task % plan.columns.count, [&](const ColumnPart& part) {
      const Range columns = plan.columns_of(part);
      if (!plan.partials) prefetch_results(p, part.product, columns);
      multiply(part.product.weight, columns, steps, plan.partials ? plan.partial(p, split, part) : sums);
      if (!plan.partials) epilogue(p, part.product, {sums, plan.pitch, {0, p.x.rows}, columns});
    });
  }

 private:
  static constexpr int64_t UNIT = TermPlan::UNIT;

  const Problem& p;
  const TermPlan& plan;
  const TermKernel kernel;
  const Epilogue epilogue;
  int64_t x_pitch;
  Vector *x, *sums;

  // A step is LINES terms. These steps' words are divided into streams, and each step takes one word of each.
  void multiply(const Matrix& weight, Range columns, Range steps, Vector* to) const {
    alignas(64) static char zeros[MOST_COLUMNS * sizeof(float)];  // stands in for the lines beyond the last
    const int64_t size = weight.format->element_bytes, whole = columns.size() / UNIT * UNIT;
    const int64_t rest = (columns.size() - whole) * size, in_word = weight.format->terms_in_word;
    const int64_t sum_bytes = round_up(columns.size(), UNIT) * sizeof(float), apart = steps.size();
    for (int64_t row = 0; row < p.x.rows; row++) memset(to + row * plan.pitch, 0, sum_bytes);
    const bool is_unbroken = in_word == 1 && columns.size() == weight.term_step;
    const int64_t lines_ahead = smaller(4, divide_up(BROKEN_LEAD, columns.size() * size)) * in_word;
    const int64_t lead = is_unbroken ? UNBROKEN_LEAD : lines_ahead * weight.term_step * size;
    TermWork work{{}, 0, nullptr, p.x.rows, x_pitch * LANES, apart, nullptr, plan.pitch, lead};
    for (int64_t word = steps.begin * LINES / in_word, end = word + apart; word < end; word++) {
      for (int i = 0; i < LINES; i++) {
        const int64_t term = in_word == 1 ? word + i * apart : 2 * (word + i / 2 * apart) + i % 2;
        work.lines[i] = term < weight.terms ? weight.at(columns.begin, term) : zeros;
      }
      work.x = (const Word*)x + word;
      work.vectors = whole / LANES, work.sums = to;
      kernel(work);
      if (!rest) continue;
      Vector padded[LINES][ACROSS] = {};
      for (int i = 0; i < LINES; i++) work.lines[i] = (char*)memcpy(padded[i], work.lines[i] + whole * size, rest);
      work.vectors = ACROSS, work.sums = to + whole / LANES;
      kernel(work);
    }
  }
};

inline void finish_partials(const Problem& p, const TermPlan& plan, Epilogue epilogue) {
  const ColumnTasks tasks(p, TermPlan::UNIT, plan.columns.total, p.threads);
  in_parallel(p.threads, tasks.count, [&](int64_t task, int) {
    tasks.for_parts(task, [&](const ColumnPart& part) {
      prefetch_results(p, part.product, plan.columns_of(part));
      Vector* sums = plan.partial(p, 0, part);
      const int64_t pitch = plan.pitch, apart = p.x.rows * pitch, vectors = part.units.size() * ACROSS;
      for (Vector* row = sums; row < sums + apart; row += pitch) {
        for (Vector* sum = row; sum < row + vectors; sum++) {
          UNROLLED for (int split = 1; split < SPLITS; split++) *sum += sum[split * apart];
        }
      }
      epilogue(p, part.product, {sums, pitch, {0, p.x.rows}, plan.columns_of(part)});
    });
  });
}

inline int multiply_by_terms(const Problem& p, TermKernel kernel, Epilogue epilogue) {
  TermPlan plan(p);
  if (plan.splits > 1) {
    plan.partials = (Vector*)scratch<1>(plan.splits * p.x.rows * plan.pitch * sizeof(Vector));
    if (!plan.partials) return NO_MEMORY;
  }
  const auto make = [&](Carver& carver) { return TermWorker(p, plan, kernel, epilogue, carver); };
  const int status = run_workers(p.threads, plan.splits * plan.columns.count, make);
  if (status == DONE && plan.partials) finish_partials(p, plan, epilogue);
  return status;
}

}  // namespace
