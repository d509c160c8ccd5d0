// The microkernel of products with many rows: a tile of MR rows by up to NR_VECTORS vectors, summed in registers.
//
// One factor is packed into a panel, laid out as [word][vector]. Single words of the other are broadcast from rows that
// a table points to, so a convolution can pass the lines of its windows without copying them.
#pragma once
#include "arithmetic.h"

namespace {

constexpr int MR = 6, NR_VECTORS = REGISTERS / 8;
constexpr int PREFETCH_WORDS = 32;  // multiplied between two steps of a `Prefetcher`, by default
// Words by which a panel is fetched ahead from L2. With AVX-512 a word takes four lines, and Intel's hardware falls
// behind. AMD's does not.
#if defined(__tune_znver3__) || defined(__tune_znver4__) || defined(__tune_znver5__)
constexpr int PANEL_LEAD = 0;
#else
constexpr int PANEL_LEAD = LANES == 16 ? 8 : 0;
#endif

struct Lines {  // a rectangle of memory
  const char* first;
  int64_t count, bytes, step;

  const char* at(int64_t line) const { return first + line * step; }
};

// Fetches memory that will be needed soon, a little at each step. Asking for all at once would stall the arithmetic.
class Prefetcher {
 public:
  static constexpr int STREAMS = 5, WRITTEN = 0;  // the first stream is for memory that will be written
  int64_t period = PREFETCH_WORDS;                // an even number

  // Has stream `index` fetch these lines in about so many steps.
  NOT_INLINE void start(int index, const Lines& lines, int64_t steps) {
    const bool is_one = lines.bytes == lines.step, is_aligned = ((uintptr_t)lines.first | lines.step) % 64 == 0;
    const int64_t count = is_one ? 1 : lines.count;
    const int64_t bytes = round_up((is_one ? lines.count : 1) * lines.bytes + (is_aligned ? 0 : 63), 64);
    const int64_t total = lines.bytes ? count * bytes : 0;
    streams[index] = {lines.first, lines.first + bytes, bytes, lines.step, total, divide_up(total / 64, steps) * 64};
    used = larger(used, index + 1);
  }

  ALWAYS_INLINE void step() {
    for (Stream* each = streams; each < streams + used; each++) {
      if (each->left == 0) continue;
      int64_t wanted = smaller(each->pace, each->left);
      each->left -= wanted;
      const char* at = each->at;
      do {
        const char* stop = at + smaller(wanted, each->end - at);
        wanted -= stop - at;
        if (each == streams + WRITTEN) do prefetch_to_write(at); while ((at += 64) < stop);
        else do __builtin_prefetch(at, 0, 2); while ((at += 64) < stop);
        if (at == each->end) each->end += each->step, at = each->end - each->bytes;
      } while (wanted > 0);
      each->at = at;
    }
  }

 private:
  struct Stream {
    const char *at, *end;  // within the line that it has reached
    int64_t bytes, step;
    int64_t left, pace;  // in bytes: all that is still to be fetched, and what one step fetches
  } streams[STREAMS] = {};
  int used = 0;
};

struct RowSet {
  const Word* rows[MR];
};

struct TileWork {
  const RowSet* sets;  // each gives the words from `start` to `start + depth` of its rows, and the panel has them all
  int64_t set_count, start, depth;
  const Vector* panel;
  Vector* sums;
  int64_t pitch;  // from one row of sums to the next
  bool is_first;  // otherwise the products are added to the sums
};

// The innermost step: adds the products of one word of each row with a line of a panel.
template <typename Arithmetic, int ROWS, int VECTORS>
INLINE void add_word(Vector (&sums)[ROWS][VECTORS], const Word* const (&rows)[ROWS], int64_t word,
                     const Vector* packed) {
  Vector factors[VECTORS];
  UNROLLED for (int v = 0; v < VECTORS; v++) factors[v] = packed[v];
  UNROLLED for (int r = 0; r < ROWS; r++) {
    const Vector broadcast = splat(rows[r][word]);
    UNROLLED for (int v = 0; v < VECTORS; v++) Arithmetic::add_product(sums[r][v], factors[v], broadcast);
  }
}

template <int ROWS, int VECTORS> INLINE void clear(Vector (&sums)[ROWS][VECTORS]) {
  UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = Vector{};
}

// A long sum is taken in parts, each from zero, because that rounds less. This adds one part to those before it.
template <typename Arithmetic, int ROWS, int VECTORS>
INLINE void keep_sums(const Vector (&sums)[ROWS][VECTORS], bool is_first, Vector* to, int64_t pitch) {
  if (is_first) {
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++) to[r * pitch + v] = sums[r][v];
    return;
  }
  UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++) {
    to[r * pitch + v] = Arithmetic::added(to[r * pitch + v], sums[r][v]);
  }
}

template <typename Arithmetic, int VECTORS> NOT_INLINE void multiply_tile(const TileWork& work, Prefetcher& ahead) {
  Vector sums[MR][VECTORS];
  clear(sums);
  const Vector* panel = work.panel;
  const RowSet* set = work.sets;
  do {
    const Word* rows[MR];
    UNROLLED for (int r = 0; r < MR; r++) rows[r] = set->rows[r] + work.start + work.depth;
    int64_t word = -work.depth;
    if (word % 2) add_word<Arithmetic>(sums, rows, word++, panel), panel += VECTORS;
    while (word < 0) {
      ahead.step();
      const int64_t end = smaller(word + ahead.period, 0);
      ROLLED do {
        UNROLLED for (int i = 0; i < 2; i++, word++, panel += VECTORS) {
          UNROLLED for (int v = 0; PANEL_LEAD && v < VECTORS; v++) __builtin_prefetch(panel + PANEL_LEAD * VECTORS + v);
          add_word<Arithmetic>(sums, rows, word, panel);
        }
      } while (word < end);
    }
  } while (++set < work.sets + work.set_count);
  keep_sums<Arithmetic>(sums, work.is_first, work.sums, work.pitch);
}

typedef void (*TileKernel)(const TileWork&, Prefetcher&);

struct Tiles {  // the microkernels of one arithmetic, by their vectors less one
  TileKernel kernels[NR_VECTORS];
};

template <typename Arithmetic, int... I> constexpr Tiles tiles_of(std::integer_sequence<int, I...>) {
  return {{multiply_tile<Arithmetic, I + 1>...}};
}

template <typename Arithmetic>
constexpr Tiles TILES = tiles_of<Arithmetic>(std::make_integer_sequence<int, NR_VECTORS>());

}  // namespace
