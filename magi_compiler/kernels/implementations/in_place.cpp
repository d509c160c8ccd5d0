// out[m, n] = activation(x[m, k] @ weight[n, k]^T + bias[n]), reading the weight where it lies.
//
// A library vectorises along n, so it must first copy the weight into panels, or keep a packed copy. This kernel
// vectorises along m instead: it transposes x, which is small, and broadcasts single weights from their rows.
// It is built with the pieces, for this CPU. Whether it is used is decided by measuring.
#include <Python.h>
#include <omp.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16, MAX_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, MAX_VECTORS = 2;
#else
constexpr int LANES = 4, MAX_VECTORS = 4;
#endif
constexpr int BLOCK = 48;        // columns of `out` in one task
constexpr int CHUNK_ROWS = 512;  // rows of `x` that are transposed at a time
constexpr int FEW_ROWS = 4;      // up to here, plain dot products waste fewer lanes
constexpr int64_t THREAD_WORK = 1 << 18;

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef float Word __attribute__((may_alias, aligned(2)));  // one float32, or two bfloat16

enum Activation { NONE, RELU, GELU, GELU_TANH, SILU };

struct Problem {
  const Word *x, *weight;
  const void* bias;
  void* out;
  int64_t m, n, k;  // k counts words
  int activation, threads;
};

INLINE Vector splat(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return (Vector)(Bits{} + bits);
}

template <typename V> INLINE V load(const void* from, int64_t lanes) {
  V loaded{};
  if (lanes >= LANES) std::memcpy(&loaded, from, sizeof(V));
  else std::memcpy(&loaded, from, lanes * (sizeof(V) / LANES));
  return loaded;
}

template <typename V> INLINE void store(void* to, V value, int64_t lanes) {
  if (lanes >= LANES) std::memcpy(to, &value, sizeof(V));
  else std::memcpy(to, &value, lanes * (sizeof(V) / LANES));
}

struct Float32 {
  using Element = float;
  INLINE Vector multiply_add(Vector sum, Vector a, Vector b) { return sum + a * b; }
  INLINE Vector read(const Element* from, int64_t lanes) { return load<Vector>(from, lanes); }
  INLINE void write(Element* to, Vector value, int64_t lanes) { store(to, value, lanes); }
};

#ifdef __AVX512BF16__
struct BFloat16 {
  using Element = uint16_t;
  INLINE Vector multiply_add(Vector sum, Vector a, Vector b) {
    return (Vector)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
  }
  INLINE Vector read(const Element* from, int64_t lanes) {
    return (Vector)(__builtin_convertvector(load<Halves>(from, lanes), Bits) << 16);
  }
  INLINE void write(Element* to, Vector value, int64_t lanes) { store(to, (Halves)_mm512_cvtneps_pbh((__m512)value), lanes); }
};
#endif

template <int FROM, int... I> INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FROM + I / 2 + I % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Ints{(FROM + I / 2 + I % 2 * LANES)...});
#endif
}

// Interleaving the two halves of a square, log2(LANES) times over, transposes it.
INLINE void transpose(Vector (&rows)[LANES]) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    Vector mixed[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + LANES / 2], lanes);
      mixed[2 * i + 1] = interleave<LANES / 2>(rows[i], rows[i + LANES / 2], lanes);
    }
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
}

// 2^whole times the Taylor series of what remains, which is at most ln(2)/2.
INLINE Vector exponential(Vector x) {
  const Vector shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;  // adding 1.5 * 2^23 rounds
  const Vector r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
  const Vector series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r / 5040))))));
  const Vector result = series * (Vector)(((Bits)shifted + 127) << 23);
  return x > 88 ? splat(__builtin_inff()) : x < -87 ? Vector{} : result;
}

INLINE Vector activate(Vector x, int activation) {
  if (activation == NONE) return x;
  if (activation == RELU) return x < 0 ? Vector{} : x;
  if (activation == GELU) {  // erfc by Abramowitz and Stegun's 7.1.26, within 1.5e-7
    const Vector z = (x < 0 ? -x : x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    const Vector series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const Vector tail = 0.5f * series * exponential(-z * z);
    return x * (x < 0 ? tail : 1 - tail);
  }
  return x / (1 + exponential(activation == SILU ? -x : -1.59576912f * (x + 0.044715f * x * x * x)));
}

// Add the bias to `count` rows of sums, apply the activation, and write them at (row, column).
template <typename T>
__attribute__((noinline)) void finish(const Problem& p, const Vector* sums, int64_t count, int64_t row, int64_t column) {
  using Element = typename T::Element;
  const int64_t lanes = p.n - column;
  const Vector bias = p.bias ? T::read((const Element*)p.bias + column, lanes) : Vector{};
  Element* out = (Element*)p.out + row * p.n + column;
  for (int64_t i = 0; i < count; i++) T::write(out + i * p.n, activate(sums[i] + bias, p.activation), lanes);
}

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// One task: a panel of VECTORS * LANES rows, laid out as [k][VECTORS], against BLOCK rows of the weight.
template <typename T, int VECTORS> void multiply_panel(const Problem& p, const Vector* panel, int64_t row, int64_t column) {
  constexpr int COLUMNS = VECTORS == MAX_VECTORS ? 6 : 8;  // as many sums as the registers hold
  const int64_t k = p.k, width = smaller(BLOCK, p.n - column);
  Vector block[VECTORS][BLOCK];
  for (int64_t first = 0; first < divide_up(width, LANES) * LANES; first += COLUMNS) {
    Vector sums[COLUMNS][VECTORS] = {};
    const Word* weights[COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++) weights[c] = p.weight + smaller(column + first + c, p.n - 1) * k;
    const Word* ahead = weights[0] + COLUMNS * k;  // the next rows, fetched at the pace at which these are read
    for (int64_t i = 0; i < k; i++, ahead += COLUMNS) {
      __builtin_prefetch(ahead, 0, 2);
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        const Vector weight = splat(weights[c][i]);
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[c][v] = T::multiply_add(sums[c][v], panel[i * VECTORS + v], weight);
      }
    }
    UNROLLED for (int c = 0; c < COLUMNS; c++) UNROLLED for (int v = 0; v < VECTORS; v++) block[v][first + c] = sums[c][v];
  }
  for (int v = 0; v < VECTORS; v++) {
    for (int64_t first = 0; first < width; first += LANES) {
      Vector square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = block[v][first + i];
      transpose(square);
      finish<T>(p, square, smaller(LANES, p.m - row - v * LANES), row + v * LANES, column + first);
    }
  }
}

void pack(const Problem& p, int64_t row, int64_t start, Vector* panel, int64_t vectors) {
  const int64_t count = smaller(LANES, p.k - start);
  for (int64_t v = 0; v < vectors; v++) {
    Vector square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = load<Vector>(p.x + smaller(row + v * LANES + i, p.m - 1) * p.k + start, count);
    transpose(square);
    for (int64_t i = 0; i < count; i++) panel[(start + i) * vectors + v] = square[i];
  }
}

template <typename Body> INLINE void in_parallel(int threads, int64_t tasks, Body body) {
  if (threads == 1) {
    for (int64_t task = 0; task < tasks; task++) body(task);
    return;
  }
  #pragma omp parallel for num_threads(threads) schedule(guided)
  for (int64_t task = 0; task < tasks; task++) body(task);
}

struct Buffer {
  Vector* data = nullptr;
  int64_t size = 0;
  ~Buffer() { std::free(data); }
  Vector* with(int64_t wanted) {
    if (wanted > size) {
      std::free(data);
      data = (Vector*)std::aligned_alloc(sizeof(Vector), wanted * sizeof(Vector));
      size = data ? wanted : 0;
    }
    return data;
  }
};

template <typename T> bool multiply_many_rows(const Problem& p) {
  static thread_local Buffer buffer;
  for (int64_t top = 0; top < p.m; top += CHUNK_ROWS) {
    const int64_t vectors = divide_up(smaller(CHUNK_ROWS, p.m - top), LANES), panels = divide_up(vectors, MAX_VECTORS);
    const int64_t strips = divide_up(p.k, LANES), blocks = divide_up(p.n, BLOCK);
    Vector* packed = buffer.with(vectors * p.k);
    if (!packed) return false;
    auto begin = [=](int64_t panel) { return panel * vectors / panels; };
    in_parallel(vectors * p.k > 4096 ? p.threads : 1, panels * strips, [&](int64_t task) {
      const int64_t panel = task / strips, at = begin(panel);
      pack(p, top + at * LANES, task % strips * LANES, packed + at * p.k, begin(panel + 1) - at);
    });
    in_parallel(p.threads, panels * blocks, [&](int64_t task) {
      constexpr decltype(&multiply_panel<T, 1>) sizes[] = {
          multiply_panel<T, 1>, multiply_panel<T, 2>, multiply_panel<T, (MAX_VECTORS > 2 ? 3 : 2)>, multiply_panel<T, MAX_VECTORS>};
      const int64_t panel = task / blocks, at = begin(panel);
      sizes[begin(panel + 1) - at - 1](p, packed + at * p.k, top + at * LANES, task % blocks * BLOCK);
    });
  }
  return true;
}

template <typename T> void multiply_few_rows(const Problem& p) {
  in_parallel(p.threads, divide_up(p.n, LANES), [&](int64_t task) {
    const int64_t column = task * LANES, k = p.k;
    for (int64_t row = 0; row < p.m; row++) {
      Vector sums[LANES] = {};
      for (int first = 0; first < LANES; first += 4) {
        Vector four[4] = {};
        const Word* weights[4];
        UNROLLED for (int c = 0; c < 4; c++) weights[c] = p.weight + smaller(column + first + c, p.n - 1) * k;
        for (int64_t i = 0; i < k; i += LANES) {
          const Vector x = load<Vector>(p.x + row * k + i, LANES);
          UNROLLED for (int c = 0; c < 4; c++) {
            __builtin_prefetch(weights[c] + i + LANES * k, 0, 2);
            four[c] = T::multiply_add(four[c], x, load<Vector>(weights[c] + i, LANES));
          }
        }
        UNROLLED for (int c = 0; c < 4; c++) sums[first + c] = four[c];
      }
      transpose(sums);
      UNROLLED for (int i = 1; i < LANES; i++) sums[0] += sums[i];
      finish<T>(p, sums, 1, row, column);
    }
  });
}

void* (*data_pointer)(PyObject*);

// (x, weight, bias or None, out, m, n, k, activation, threads). The caller has checked dtypes, sizes and contiguity.
template <typename T> PyObject* call(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 9) return PyErr_Format(PyExc_TypeError, "the matrix kernel takes 9 arguments");
  auto number = [&](int index) { return (int64_t)PyLong_AsLongLong(args[index]); };
  Problem p{(const Word*)data_pointer(args[0]), (const Word*)data_pointer(args[1]),
            args[2] == Py_None ? nullptr : data_pointer(args[2]), data_pointer(args[3]),
            number(4), number(5), number(6) * int64_t(sizeof(typename T::Element)) / 4, int(number(7)), int(number(8))};
  if (PyErr_Occurred()) return nullptr;
  const bool is_small = (p.m < LANES ? LANES : p.m) * p.n * p.k < THREAD_WORK;
  if (is_small) p.threads = 1;
  PyThreadState* released = is_small ? nullptr : PyEval_SaveThread();
  bool had_memory = true;
  if (p.m <= FEW_ROWS && p.k % LANES == 0) multiply_few_rows<T>(p);
  else had_memory = multiply_many_rows<T>(p);
  if (released) PyEval_RestoreThread(released);
  if (!had_memory) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

PyObject* set_data_pointer_function(PyObject*, PyObject* address) {
  data_pointer = reinterpret_cast<decltype(data_pointer)>(PyLong_AsVoidPtr(address));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"float32", (PyCFunction)(void*)call<Float32>, METH_FASTCALL, nullptr},
#ifdef __AVX512BF16__
    {"bfloat16", (PyCFunction)(void*)call<BFloat16>, METH_FASTCALL, nullptr},
#endif
    {"set_data_pointer_function", set_data_pointer_function, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "magi_kernels", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit_magi_kernels() { return PyModuleDef_Init(&definition); }
