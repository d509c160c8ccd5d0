// out = activation(x @ weight^T + bias) * gate + residual, for one or several weights that are read where they lie.
//
// A product needs one operand packed into panels of vectors, while single numbers of the other are broadcast. A library
// packs the weight, and so must copy it at each call or keep a copy. This kernel packs whichever is cheaper. That is
// usually x, whose one packing then serves every sibling weight. With very few rows it packs nothing.
#include "../common/module.h"
#include "../common/simd.h"

namespace {

constexpr int PANEL = REGISTERS / 8;  // vectors across a panel
constexpr int TILE = 6;               // broadcast rows that meet a panel at once; their sums fill the registers
constexpr int STRIP = 48;             // a multiple of TILE and of LANES
constexpr int MAX_STRIPS = 2;         // in one task
constexpr int DEPTH = 768;            // terms that are summed in registers, while the tile's rows stay in L1
constexpr int FEW_ROWS = 4;           // up to here, plain dot products waste fewer lanes
constexpr int GROUP = LANES == 16 ? 8 : 96 / LANES;  // packed vectors in a task, which stay in L2 for a whole DEPTH
// Terms by which a panel is fetched ahead from L2. With AVX-512 a term takes four lines, and the hardware falls behind.
constexpr int PANEL_LEAD = LANES == 16 ? 8 : 0;
// Neighbouring columns in a task of each of the two kernels for few rows.
constexpr int DOT_WIDTH = larger(8, LANES), MAX_WIDTH = 1024;
constexpr int MAX_PRODUCTS = 8;
constexpr int64_t PACKED_BYTES = 4 << 20;    // packed at a time, unless one group is larger
constexpr int64_t MOST_SCRATCH = 256 << 20;  // a product with so many terms that it needs more is left to ATen
constexpr int64_t THREAD_WORK = 1 << 17;     // multiplications that are worth a thread

typedef float Word __attribute__((may_alias, aligned(2)));  // one float32, or two bfloat16

struct Singles {
  INLINE void add_product(Vector& sum, Vector a, Vector b) { multiply_add(sum, a, b); }
};

#if defined(__AVX512BF16__) && !defined(MAGI_LANES)
#define HAS_PAIRS
struct Pairs {
  INLINE void add_product(Vector& sum, Vector a, Vector b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
};
#endif

// x or a weight. Its rows are those of x, or the columns of the result. One of the two steps is 1.
struct Factor {
  const char* data;
  int64_t rows, row_step, term_step;
};

struct Rows {  // a matrix like the result, whose rows are dense
  char* data;
  int64_t step;
};

struct Product {
  Factor weight;
  const void* bias;
  Rows gate, residual, out;
  int64_t activation;
};

struct Problem {
  Factor x;
  int64_t terms, count;
  Product products[MAX_PRODUCTS];
  int threads;
};

// The epilogue of `count` sums of one row.
template <typename T>
NOT_INLINE void finish(const Product& p, const float* sums, int64_t row, int64_t column, int64_t count) {
  using Element = typename T::Element;
  auto start = [&](const Rows& rows) { return rows.data ? (Element*)rows.data + row * rows.step + column : nullptr; };
  const Element *bias = p.bias ? (const Element*)p.bias + column : nullptr, *gate = start(p.gate);
  const Element* residual = start(p.residual);
  Element* out = start(p.out);
  const int64_t activation = p.activation;
  for (int64_t i = 0; i < count; i += LANES) {
    const int64_t lanes = count - i;
    Vector value = load<Vector>(sums + i);
    if (bias) value += T::read(bias + i, lanes);
    value = activate(value, activation);
    if (gate) value *= T::read(gate + i, lanes);
    if (residual) value += T::read(residual + i, lanes);
    T::write(out + i, value, lanes);
  }
}

// Writes `columns` vectors, each of one column of `rows` rows. The last row stands in for those that are missing.
template <typename T>
NOT_INLINE void copy_transposed(const typename T::Element* from, int64_t from_step, int64_t rows, int64_t columns,
                                Vector* to, int64_t to_step) {
  int64_t column = 0;
  for (; rows >= LANES && column + LANES <= columns; column += LANES) {
    Vector square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = T::read(from + i * from_step + column);
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) to[(column + i) * to_step] = square[i];
  }
  for (; column < columns; column += LANES) {
    const int64_t count = smaller(LANES, columns - column);
    Vector square[LANES];
    for (int i = 0; i < LANES; i++) square[i] = T::read(from + smaller(i, rows - 1) * from_step + column, count);
    transpose(square);
    for (int64_t i = 0; i < count; i++) to[(column + i) * to_step] = square[i];
  }
}

// One panel: `depth` terms of `vectors * LANES` rows, laid out as [term][vector].
template <typename T>
void pack_panel(const Factor& f, int64_t row, int64_t term, int64_t depth, int64_t vectors, Vector* panel) {
  const auto* from = (const typename T::Element*)f.data + row * f.row_step + term * f.term_step;
  if (f.term_step == 1) {
    for (int64_t v = 0; v < vectors; v++) {
      copy_transposed<T>(from + v * LANES * f.row_step, f.row_step, f.rows - row - v * LANES, depth, panel + v, vectors);
    }
    return;
  }
  for (int64_t i = 0; i < depth; i++, from += f.term_step) {
    __builtin_prefetch(from + 8 * f.term_step + vectors * LANES);
    for (int64_t v = 0; v < vectors; v++) *panel++ = T::read(from + v * LANES, f.rows - row - v * LANES);
  }
}

// Copies rows that are stored term by term into dense rows of float32, from which they can be broadcast.
template <typename T> void make_dense(const Factor& f, int64_t row, int64_t rows, int64_t terms, const Factor& to) {
  const auto* from = (const typename T::Element*)f.data + row;
  for (int64_t i = 0; i < terms; i += LANES, from += LANES * f.term_step) {
    for (int64_t next = LANES; next < 2 * LANES; next++) {
      for (int64_t r = 0; r < rows + 16; r += 16) __builtin_prefetch(from + next * f.term_step + r);
    }
    copy_transposed<T>(from, f.term_step, terms - i, rows, (Vector*)to.data + i / LANES, to.row_step / LANES);
  }
}

// Walks over a block of the result, so that it is in the cache when the epilogue writes it.
struct Lines {
  const char* row;
  int64_t row_step, row_bytes, rows, offset = 0;

  void fetch(int64_t count) {
    for (; count > 0 && rows > 0; count--) {
      __builtin_prefetch(row + offset, 0, 2);
      if ((offset += 64) >= row_bytes) offset = 0, row += row_step, rows--;
    }
  }
};

// Memory that the next tile will need. It is fetched at the pace at which this one is computed.
struct Ahead {
  const char* data;
  int64_t row_bytes, rows, line_bytes;  // `line_bytes` is how far 16 terms go
};

template <typename Arithmetic, int VECTORS>
NOT_INLINE void multiply_tile(const Word* const (&tile)[TILE], const Vector* panel, int64_t depth, Vector* out,
                              bool is_first, Ahead ahead) {
  Vector sums[TILE][VECTORS] = {};
  const Word* rows[TILE];
  UNROLLED for (int r = 0; r < TILE; r++) rows[r] = tile[r];
  auto add_term = [&](int64_t i) __attribute__((always_inline)) {
    Vector packed[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) packed[v] = panel[i * VECTORS + v];
    if constexpr (PANEL_LEAD > 0) {
      UNROLLED for (int v = 0; v < VECTORS; v++) __builtin_prefetch(panel + (i + PANEL_LEAD) * VECTORS + v);
    }
    UNROLLED for (int r = 0; r < TILE; r++) {
      const Vector number = splat(rows[r][i]);
      UNROLLED for (int v = 0; v < VECTORS; v++) Arithmetic::add_product(sums[r][v], packed[v], number);
    }
  };
  int64_t i = 0;
  for (; i + 16 <= depth; ahead.data += ahead.line_bytes) {
    for (int64_t r = 0; r < ahead.rows; r++) __builtin_prefetch(ahead.data + r * ahead.row_bytes, 0, 2);
    _Pragma("GCC unroll 1") for (const int64_t end = i + 16; i < end; i += 4) {
      UNROLLED for (int j = 0; j < 4; j++) add_term(i + j);
    }
  }
  _Pragma("GCC unroll 1") for (; i < depth; i++) add_term(i);
  UNROLLED for (int r = 0; r < TILE; r++) UNROLLED for (int v = 0; v < VECTORS; v++) {
    out[r * GROUP + v] = is_first ? sums[r][v] : out[r * GROUP + v] + sums[r][v];
  }
}

// Some rows of one factor, packed as [block of terms][panel][term][vector].
struct Packed {
  Vector* data;
  int64_t row, rows, vectors, terms, depth;

  Vector* panel(int64_t term, int64_t vector) const {
    return data + term * vectors + vector * smaller(depth, terms - term);
  }
};

struct Workspace {  // of one thread
  Vector sums[MAX_STRIPS * STRIP][GROUP];
  Vector transposed[LANES][MAX_STRIPS * STRIP / LANES];
  Vector widened[TILE][DEPTH / LANES + 1];
  int64_t dense_block;  // the block of rows that this thread last gave to `make_dense`
};

struct Task {  // some broadcast rows against one group of packed vectors
  int64_t row, rows, vector, vectors;
};

// `f` starts at the task's first row, and its rows are dense. `Source` is the type that they are read as.
template <typename Source, typename Arithmetic>
void multiply_block(const Factor& f, const Packed& packed, const Task& task, Lines result, Workspace& space) {
  constexpr int64_t size = sizeof(typename Source::Element);
  constexpr decltype(&multiply_tile<Arithmetic, 1>) kernels[] = {
      multiply_tile<Arithmetic, 1>, multiply_tile<Arithmetic, 2>, multiply_tile<Arithmetic, (PANEL > 2 ? 3 : 2)>,
      multiply_tile<Arithmetic, PANEL>};
  const int64_t share = divide_up(TILE, divide_up(task.vectors, PANEL));  // rows fetched beside each panel
  for (int64_t term = 0; term < packed.terms; term += packed.depth) {
    const int64_t depth = smaller(packed.depth, packed.terms - term);
    const bool is_last = term + depth == packed.terms;
    for (int64_t row = 0; row < task.rows; row += TILE) {
      const Word* tile[TILE];
      for (int r = 0; r < TILE; r++) {
        const auto* from = (const typename Source::Element*)f.data + smaller(row + r, task.rows - 1) * f.row_step + term;
        for (int64_t i = 0; size != 4 && i < depth; i += LANES) {
          space.widened[r][i / LANES] = Source::read(from + i, depth - i);
        }
        tile[r] = size == 4 ? (const Word*)from : (const Word*)space.widened[r];
      }
      int64_t next = (row + TILE) * f.row_step + term;
      if (row + TILE >= task.rows) next = is_last ? task.rows * f.row_step : term + depth;
      for (int64_t v = 0, fetched = 0; v < task.vectors; v += PANEL, fetched += share) {
        if (is_last) result.fetch(TILE * PANEL * LANES / 16 + 1);
        const Ahead ahead{f.data + (next + fetched * f.row_step) * size, f.row_step * size,
                          smaller(share, TILE - fetched), 16 * size};
        kernels[smaller(PANEL, task.vectors - v) - 1](tile, packed.panel(term, task.vector + v), depth,
                                                      &space.sums[row][v], term == 0, ahead);
      }
    }
  }
}

template <typename T> Lines lines_of(const Rows& out, const Packed& packed, bool is_of_x, const Task& task) {
  constexpr int64_t size = sizeof(typename T::Element);
  const int64_t first = packed.row + task.vector * LANES, count = task.vectors * LANES;
  if (is_of_x) return {out.data + (first * out.step + task.row) * size, out.step * size, task.rows * size, count};
  return {out.data + (task.row * out.step + first) * size, out.step * size, count * size, task.rows};
}

// `is_of_x` tells which factor was packed. If it was x, then each vector of sums runs down a column of the result.
template <typename T>
void finish_block(const Product& p, const Packed& packed, bool is_of_x, const Task& task, Workspace& space) {
  const int64_t first = packed.row + task.vector * LANES;
  const int64_t count = smaller(task.vectors * LANES, packed.row + packed.rows - first);
  if (!is_of_x) {
    for (int64_t r = 0; r < task.rows; r++) finish<T>(p, (const float*)space.sums[r], task.row + r, first, count);
    return;
  }
  for (int64_t v = 0; v < task.vectors; v++) {
    for (int64_t r = 0; r < task.rows; r += LANES) {
      copy_transposed<Float32>((const float*)&space.sums[r][v], GROUP * LANES, task.rows - r, LANES,
                               &space.transposed[0][r / LANES], MAX_STRIPS * STRIP / LANES);
    }
    for (int64_t i = 0; i < smaller(LANES, count - v * LANES); i++) {
      finish<T>(p, (const float*)space.transposed[i], first + v * LANES + i, task.row, task.rows);
    }
  }
}

template <typename Source> void pack(const Factor& f, const Packed& packed, int threads) {
  const int64_t panels = divide_up(packed.vectors, PANEL), blocks = divide_up(packed.terms, packed.depth);
  threads = threads_for(packed.vectors * LANES * packed.terms, 1 << 14, threads);
  in_parallel(threads, panels * blocks, [&](int64_t task, int) {
    const bool is_dense = f.term_step == 1;  // consecutive tasks read neighbouring memory
    const int64_t vector = (is_dense ? task / blocks : task % panels) * PANEL;
    const int64_t term = (is_dense ? task % blocks : task / panels) * packed.depth;
    pack_panel<Source>(f, packed.row + vector * LANES, term, smaller(packed.depth, packed.terms - term),
                       smaller(PANEL, packed.vectors - vector), packed.panel(term, vector));
  });
}

// Packs x and multiplies it by all the given products' weights, or packs the weight of the one product given.
template <typename T, typename Source, typename Arithmetic>
int multiply_packing(const Problem& p, bool is_of_x, const Product* products, int64_t count) {
  const Factor& factor = is_of_x ? p.x : products->weight;
  auto other = [&](int64_t i) -> const Factor& { return is_of_x ? products[i].weight : p.x; };
  int64_t other_rows = 0;
  bool are_dense = true;
  for (int64_t i = 0; i < count; i++) other_rows += other(i).rows, are_dense &= other(i).term_step == 1;

  const int64_t vector_bytes = p.terms * sizeof(Vector), all_vectors = divide_up(factor.rows, LANES);
  const int64_t most = smaller(all_vectors, larger(1, PACKED_BYTES / (GROUP * vector_bytes)) * GROUP);
  const int64_t dense_step = round_up(p.terms, 32) + 16;  // an odd number of lines spreads rows over the cache's sets
  const int64_t dense_floats = are_dense ? 0 : MAX_STRIPS * STRIP * dense_step;
  const int64_t bytes = most * vector_bytes + p.threads * (sizeof(Workspace) + dense_floats * 4);
  if (bytes > MOST_SCRATCH) return DECLINED;
  Vector* memory = (Vector*)scratch(bytes);
  if (!memory) return NO_MEMORY;
  Workspace* spaces = (Workspace*)(memory + most * p.terms);
  const int64_t depth = round_up(divide_up(p.terms, divide_up(p.terms, DEPTH)), 16);

  for (int64_t done = 0; done < all_vectors; done += most) {
    const int64_t vectors = smaller(most, all_vectors - done), row = done * LANES;
    const Packed packed{memory, row, smaller(vectors * LANES, factor.rows - row), vectors, p.terms, depth};
    pack<Source>(factor, packed, p.threads);

    const int64_t width = round_up(divide_up(vectors, divide_up(vectors, GROUP)), PANEL);
    const int64_t groups = divide_up(vectors, width);
    const int64_t height = STRIP * (other_rows * groups >= 16 * MAX_STRIPS * STRIP * p.threads ? MAX_STRIPS : 1);
    int64_t ends[MAX_PRODUCTS], blocks = 0;
    for (int64_t i = 0; i < count; i++) ends[i] = blocks += divide_up(other(i).rows, height);
    for (int thread = 0; thread < p.threads; thread++) spaces[thread].dense_block = -1;

    // A thread's next task has the same group, which is in its L2, or else the same rows, which it has made dense.
    in_parallel(p.threads, groups * blocks, [&](int64_t number, int thread) {
      const int64_t block = are_dense ? number % blocks : number / groups;
      const int64_t vector = (are_dense ? number / blocks : number % groups) * width;
      int64_t i = 0;
      while (block >= ends[i]) i++;
      const Factor& f = other(i);
      const int64_t first = (block - (i ? ends[i - 1] : 0)) * height;
      const Task task{first, smaller(height, f.rows - first), vector, smaller(width, vectors - vector)};
      const Lines result = lines_of<T>(products[i].out, packed, is_of_x, task);
      Workspace& space = spaces[thread];
      if (f.term_step == 1) {
        const Factor rows{f.data + first * f.row_step * sizeof(typename Source::Element), task.rows, f.row_step, 1};
        multiply_block<Source, Arithmetic>(rows, packed, task, result, space);
      } else {
        const Factor rows{(char*)(spaces + p.threads) + thread * dense_floats * 4, task.rows, dense_step, 1};
        if (std::exchange(space.dense_block, block) != block) make_dense<Source>(f, first, task.rows, p.terms, rows);
        multiply_block<Float32, Arithmetic>(rows, packed, task, result, space);
      }
      finish_block<T>(products[i], packed, is_of_x, task, space);
    });
  }
  return DONE;
}

template <typename T, typename Source, typename Arithmetic> int multiply_many_rows(const Problem& p) {
  int64_t columns = 0;
  bool are_dense = true;
  for (int64_t i = 0; i < p.count; i++) {
    columns += p.products[i].weight.rows;
    are_dense &= p.products[i].weight.term_step == 1;
  }
  const bool is_x_dense = p.x.term_step == 1;
  if (are_dense == is_x_dense ? p.x.rows <= (are_dense ? 2 : 1) * columns : are_dense) {
    return multiply_packing<T, Source, Arithmetic>(p, true, p.products, p.count);
  }
  for (int64_t i = 0; i < p.count; i++) {
    if (const int status = multiply_packing<T, Source, Arithmetic>(p, false, p.products + i, 1)) return status;
  }
  return DONE;
}

// Runs `body(product, column, columns)` on blocks of `width` columns, within the first of `parts` of each product.
template <typename T, typename Body>
INLINE void for_columns(const Problem& p, int64_t parts, int64_t width, Body body) {
  int64_t ends[MAX_PRODUCTS], blocks = 0;
  for (int64_t i = 0; i < p.count; i++) ends[i] = blocks += divide_up(p.products[i].weight.rows, parts * width);
  const auto find = [&](int64_t block) {
    int64_t i = 0;
    while (block >= ends[i]) i++;
    return std::pair(&p.products[i], (block - (i ? ends[i - 1] : 0)) * width);
  };
  const auto run = [&](int64_t block, int) {
    const auto [product, column] = find(block);
    body(*product, column, smaller(width, divide_up(product->weight.rows, parts) - column));
  };
  in_parallel(p.threads, blocks, run, [&](int64_t block) {
    const auto [product, column] = find(block);
    const Factor& f = product->weight;
    const int64_t rows = divide_up(f.rows, parts), row_bytes = f.row_step * sizeof(typename T::Element);
    return Streams{f.data + column * row_bytes, (rows - column) * row_bytes, parts, rows * row_bytes};
  });
}

// Dot products of one row of x with four rows of a weight, `apart` from each other. The time is that of reading the
// weight, and the hardware reads four distant streams half again as fast as one. Fetching ahead only hinders it.
template <typename T>
INLINE void four_dots(const typename T::Element* x, const Factor& f, int64_t column, int64_t apart, int64_t terms,
                      float* dots) {
  const typename T::Element* rows[4];
  UNROLLED for (int r = 0; r < 4; r++) {
    rows[r] = (const typename T::Element*)f.data + smaller(column + r * apart, f.rows - 1) * f.row_step;
  }
  Vector sums[2][4] = {};
  int64_t i = 0;
  for (; i + 2 * LANES <= terms; i += 2 * LANES) {
    UNROLLED for (int half = 0; half < 2; half++) {
      const Vector numbers = T::read(x + i + half * LANES);
      UNROLLED for (int r = 0; r < 4; r++) sums[half][r] += numbers * T::read(rows[r] + i + half * LANES);
    }
  }
  UNROLLED for (int r = 0; r < 4; r++) sums[0][r] += sums[1][r];
  for (; i < terms; i += LANES) {
    const Vector numbers = T::read(x + i, terms - i);
    UNROLLED for (int r = 0; r < 4; r++) sums[0][r] += numbers * T::read(rows[r] + i, terms - i);
  }
  UNROLLED for (int r = 0; r < 4; r++) dots[r * DOT_WIDTH] = sum_of_lanes(sums[0][r]);
}

template <typename T> void multiply_few_rows(const Problem& p) {
  for_columns<T>(p, 4, DOT_WIDTH, [&](const Product& product, int64_t column, int64_t columns) {
    const int64_t quarter = divide_up(product.weight.rows, 4);
    float dots[FEW_ROWS][4 * DOT_WIDTH] = {};
    for (int64_t i = 0; i < columns; i++) {
      for (int64_t row = 0; row < p.x.rows; row++) {
        const auto* x = (const typename T::Element*)p.x.data + row * p.x.row_step;
        four_dots<T>(x, product.weight, column + i, quarter, p.terms, dots[row] + i);
      }
    }
    for (int64_t r = 0; r < 4; r++, column += quarter) {
      const int64_t count = smaller(columns, product.weight.rows - column);
      for (int64_t row = 0; row < p.x.rows; row++) finish<T>(product, dots[row] + r * DOT_WIDTH, row, column, count);
    }
  });
}

// The same for weights that are stored term by term, as GPT-2's are: each term adds a multiple of one of their rows.
template <typename T> void multiply_few_rows_by_terms(const Problem& p) {
  const int64_t width = smaller(MAX_WIDTH, round_up(divide_up(p.products->weight.rows, p.threads), 16));
  for_columns<T>(p, 1, width, [&](const Product& product, int64_t column, int64_t columns) {
    using Element = typename T::Element;
    Vector sums[FEW_ROWS][MAX_WIDTH / LANES];
    for (int64_t row = 0; row < p.x.rows; row++) memset(sums[row], 0, round_up(columns, LANES) * sizeof(float));
    const int64_t step = product.weight.term_step;
    for (int64_t term = 0; term < p.terms; term += 4) {
      const Element* weights = (const Element*)product.weight.data + term * step + column;
      const int64_t count = smaller(4, p.terms - term);
      for (int64_t row = 0; row < p.x.rows; row++) {
        const Element* x = (const Element*)p.x.data + row * p.x.row_step + term;
        for (int64_t i = 0; i < columns; i += LANES) {
          Vector sum{};
          for (int64_t t = 0; t < count; t++) {
            __builtin_prefetch(weights + (t + 4) * step + i, 0, 2);
            sum += T::widen(x[t]) * T::read(weights + t * step + i, columns - i);
          }
          sums[row][i / LANES] += sum;
        }
      }
    }
    for (int64_t row = 0; row < p.x.rows; row++) finish<T>(product, (const float*)sums[row], row, column, columns);
  });
}

// The stride of a dim of size 1 means nothing. Returns false if neither dim is dense.
bool read_factor(const Operand& matrix, bool is_transposed, Factor& f) {
  const int rows = is_transposed, terms = !is_transposed;
  f = {(const char*)matrix.data, matrix.sizes[rows], matrix.strides[rows], matrix.strides[terms]};
  if (matrix.sizes[terms] == 1) f.term_step = 1;
  if (f.rows == 1) f.row_step = f.term_step == 1 ? 0 : 1;
  return f.term_step == 1 || f.row_step == 1;
}

bool read_rows(const Call& call, int64_t position, int64_t skipped_bytes, Rows& rows) {
  rows = {nullptr, 0};
  if (position < 0 || !call.operands[position].data) return true;
  const Operand& matrix = call.operands[position];
  rows = {(char*)matrix.data + skipped_bytes, matrix.strides[0]};
  return matrix.sizes[1] == 1 || matrix.strides[1] == 1;
}

struct Plan {  // the parameters, as in_place.py writes them
  int64_t x, are_weights_transposed, count;
  struct {
    int64_t weight, bias, gate, residual, out, out_column, activation;  // positions among the operands, or -1
  } products[MAX_PRODUCTS];
};

bool read_problem(const Call& call, int64_t element_bytes, Problem& p) {
  const Plan& plan = *(const Plan*)call.parameters;
  bool fits = read_factor(call.operands[plan.x], false, p.x);
  p.terms = call.operands[plan.x].sizes[1];
  p.count = plan.count;
  int64_t columns = 0;
  for (int64_t i = 0; i < p.count; i++) {
    const auto& given = plan.products[i];
    Product& product = p.products[i];
    const Operand* bias = given.bias < 0 ? nullptr : &call.operands[given.bias];
    product.bias = bias ? bias->data : nullptr;
    product.activation = given.activation;
    fits &= read_factor(call.operands[given.weight], plan.are_weights_transposed, product.weight) &&
            (!product.bias || bias->sizes[0] == 1 || bias->strides[0] == 1) &&
            read_rows(call, given.gate, 0, product.gate) && read_rows(call, given.residual, 0, product.residual) &&
            read_rows(call, given.out, given.out_column * element_bytes, product.out);
    columns += product.weight.rows;
  }
  p.threads = threads_for(larger(p.x.rows, 8) * columns * p.terms, THREAD_WORK, call.threads);
  return fits && p.terms > 0 && columns > 0;
}

// Reads each two bfloat16 as one word, if every factor allows it.
[[maybe_unused]] bool pair_up(Problem& p) {
  auto fits = [](const Factor& f) { return f.term_step == 1 && f.row_step % 2 == 0; };
  bool all_fit = p.terms % 2 == 0 && fits(p.x);
  for (int64_t i = 0; i < p.count; i++) all_fit &= fits(p.products[i].weight);
  if (!all_fit) return false;
  p.terms /= 2;
  p.x.row_step /= 2;
  for (int64_t i = 0; i < p.count; i++) p.products[i].weight.row_step /= 2;
  return true;
}

template <typename T> int multiply(const Call* call) {
  Problem p;
  if (!read_problem(*call, sizeof(typename T::Element), p)) return DECLINED;
  if (p.x.rows == 0) return DONE;
  int64_t dense_weights = 0;
  for (int64_t i = 0; i < p.count; i++) dense_weights += p.products[i].weight.term_step == 1;
  if (p.x.rows <= FEW_ROWS && p.x.term_step == 1 && (dense_weights == p.count || dense_weights == 0)) {
    dense_weights ? multiply_few_rows<T>(p) : multiply_few_rows_by_terms<T>(p);
    return DONE;
  }
#ifdef HAS_PAIRS
  if constexpr (sizeof(typename T::Element) == 2) {
    if (pair_up(p)) return multiply_many_rows<T, Float32, Pairs>(p);
  }
#endif
  return multiply_many_rows<T, T, Singles>(p);
}

}  // namespace

MAGI_MODULE({"float32", multiply<Float32>}, {"bfloat16", multiply<BFloat16>})
