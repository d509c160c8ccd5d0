// The microkernels of dots.h. Each takes one row from each of STREAMS distant parts of a weight, where it lies.
//
// A vector of x holds `span` consecutive words of each of LANES / span rows:
// - With a span of LANES it is part of one row, and meets as many words of the weight.
// - With a span of QUAD it meets four words of the weight, repeated. That takes fewer registers for each row of x, so x
//   is read less often and there are fewer lanes to add up.
#pragma once
#include "matrix.h"

namespace {

constexpr int QUAD = 4;
constexpr int STREAMS = 4;  // the hardware reads so many a quarter faster than one, and more no faster

// One call goes through several rows of each stream, because the memory is idle while a call is set up.
struct DotWork {
  const Matrix* weight;
  int64_t rows[STREAMS];      // the first of each stream
  const char* from[STREAMS];  // where `term` is in those rows
  int64_t count, row_bytes;
  int64_t term, length;  // `length` is in units of LANES words
  const Vector* x;
  int64_t x_pitch;
  Vector* sums;  // [row][vector of x][stream]. The products are added to them unless `term` is 0
  int64_t pitch;
  int64_t lead, pace;  // the bytes from `from` to what is prefetched first, and how far that moves for each 64 read
};

typedef void (*DotKernel)(const DotWork&);

struct Dots {  // the microkernels for one span
  int64_t span;
  DotKernel kernels[NR_VECTORS];  // by their vectors of x less one
  void (*add_lanes)(const Vector* sums, int64_t pitch, int64_t span, Vector* totals, int64_t totals_pitch);
};

// Where a microkernel is in its streams.
struct Cursor {
  const char* from[STREAMS];
  const Vector* const x;
  const int64_t row_bytes, x_pitch, pace;
  int64_t lead;

  ALWAYS_INLINE explicit Cursor(const DotWork& work)
      : x(work.x), row_bytes(work.row_bytes), x_pitch(work.x_pitch), pace(work.pace), lead(work.lead) {
    UNROLLED for (int s = 0; s < STREAMS; s++) from[s] = work.from[s];
  }

  ALWAYS_INLINE void next_row() {
    UNROLLED for (int s = 0; s < STREAMS; s++) from[s] += row_bytes;
    lead += (row_bytes * pace >> 6) - row_bytes;
  }

  // The inner loop. `read(stream, address)` gives the weights of one step, which has STEP_BYTES. It takes TOGETHER
  // steps for each prefetch, for as long as so many are left, and returns the first step that it has not taken.
  template <typename Arithmetic, int STEP_BYTES, int TOGETHER, int VECTORS, typename Read>
  ALWAYS_INLINE int64_t add_steps(Vector (&sums)[VECTORS][STREAMS], Range steps, Read read) const {
    // With one multiply-add for a whole cache line, the hardware keeps ahead by itself, and prefetching hinders it.
    constexpr bool PREFETCHES = VECTORS > 1 || STEP_BYTES < 64;
    constexpr int BYTES = TOGETHER * STEP_BYTES;
    const Vector* words = x + steps.begin;
    int64_t at = steps.begin * STEP_BYTES, ahead = lead + (at * pace >> 6);
    ROLLED for (; at + BYTES <= steps.end * STEP_BYTES; at += BYTES, ahead += pace * BYTES >> 6, words += TOGETHER) {
      UNROLLED for (int s = 0; PREFETCHES && s < STREAMS; s++) __builtin_prefetch(from[s] + ahead);
      UNROLLED for (int i = 0; i < TOGETHER; i++) {
        Vector values[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) values[v] = words[v * x_pitch + i];
        UNROLLED for (int s = 0; s < STREAMS; s++) {
          const Vector weights = read(s, from[s] + at + i * STEP_BYTES);
          UNROLLED for (int v = 0; v < VECTORS; v++) Arithmetic::add_product(sums[v][s], weights, values[v]);
        }
      }
    }
    return words - x;
  }
};

INLINE Vector repeated_quad(const char* from) {
  Vector repeated;
#if defined(__AVX512F__) && !defined(MAGI_LANES)
  asm("vbroadcastf32x4 %1, %0" : "=v"(repeated) : "m"(*(const char(*)[16])from));
#elif defined(__AVX__) && !defined(MAGI_LANES)
  asm("vbroadcastf128 %1, %0" : "=x"(repeated) : "m"(*(const char(*)[16])from));
#else
  UNROLLED for (int i = 0; i < LANES / QUAD; i++) memcpy((char*)&repeated + 16 * i, from, 16);
#endif
  return repeated;
}

template <typename Arithmetic, typename Reader, int SPAN, int VECTORS>
NOT_INLINE void dot_products(const DotWork& work) {
  using Element = typename Reader::Element;
  constexpr int STEP_BYTES = SPAN * Reader::TERMS * sizeof(Element), LINE_STEPS = 64 / STEP_BYTES;
  const auto read = [](int, const char* from) __attribute__((always_inline)) {
    return SPAN == LANES ? Reader::read((const Element*)from) : repeated_quad(from);
  };
  Cursor cursor(work);
  const int64_t steps = work.length * (LANES / SPAN), pitch = work.pitch;
  const bool is_first = work.term == 0;
  for (Vector *to = work.sums, *end = to + work.count * pitch; to < end; to += pitch, cursor.next_row()) {
    Vector sums[VECTORS][STREAMS];
    clear(sums);
    int64_t step = 0;
    if constexpr (VECTORS == 1 && LINE_STEPS > LANES / SPAN) {
      step = cursor.add_steps<Arithmetic, STEP_BYTES, LINE_STEPS>(sums, {0, steps}, read);
    }
    cursor.add_steps<Arithmetic, STEP_BYTES, LANES / SPAN>(sums, {step, steps}, read);
    keep_sums<Arithmetic>(sums, is_first, to, STREAMS);
  }
}

// Takes the sums of LANES columns, and gives a vector of their totals for each of the LANES / span rows of x in them.
template <typename Arithmetic>
NOT_INLINE void add_lanes(const Vector* sums, int64_t pitch, int64_t span, Vector* totals, int64_t totals_pitch) {
  const auto halved = [](Vector a, Vector b) __attribute__((always_inline)) {
    return Arithmetic::added(shuffled<Interleaved<0>>(a, b), shuffled<Interleaved<1>>(a, b));
  };
  Vector quads[LANES / QUAD];
  UNROLLED for (int i = 0; i < LANES / QUAD; i++, sums += QUAD * pitch) {
    quads[i] = halved(halved(sums[0], sums[2 * pitch]), halved(sums[pitch], sums[3 * pitch]));
  }
  transpose_blocks(quads);
  UNROLLED for (int i = 1; i < LANES / QUAD; i++) {
    if (span == QUAD) totals[i * totals_pitch] = quads[i];
    else quads[0] = Arithmetic::added(quads[0], quads[i]);
  }
  totals[0] = quads[0];
}

template <typename Arithmetic, typename Reader, int SPAN, int... I>
constexpr Dots dots_of(std::integer_sequence<int, I...>) {
  return {SPAN, {dot_products<Arithmetic, Reader, SPAN, I + 1>...}, add_lanes<Arithmetic>};
}

// There are microkernels for up to MOST vectors of x.
template <typename Arithmetic, typename Reader, int SPAN, int MOST = NR_VECTORS>
constexpr Dots DOTS = dots_of<Arithmetic, Reader, SPAN>(std::make_integer_sequence<int, MOST>());

}  // namespace
