// What the kernels share: vectors of this CPU's width, and element types.
//
// Vectors are the compiler's own, so one source serves AVX-512, AVX2 and Arm. Defining MAGI_LANES forces a width that
// the compiler then emulates, which is how the tests cover widths that their machine lacks.
#pragma once
#include <stdint.h>
#include <string.h>

#include <utility>

#include "abi.h"
#include "constants.h"
#include "scratch.h"
#include "threads.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINE static ALWAYS_INLINE
#define NOT_INLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

namespace {

#if defined(MAGI_LANES)
constexpr int LANES = MAGI_LANES;
#elif defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#ifdef __aarch64__
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = LANES == 16 ? 32 : 16;
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), may_alias));

INLINE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }
INLINE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// One of `parts` ranges that divide `total` things as evenly as can be.
INLINE Range share(int64_t total, int64_t parts, int64_t part) {
  return {total * part / parts, total * (part + 1) / parts};
}

inline bool is_contiguous(const Operand& operand) {
  for (int64_t dim = operand.rank - 1, stride = 1; dim >= 0; stride *= operand.sizes[dim--]) {
    if (operand.sizes[dim] > 1 && operand.strides[dim] != stride) return false;
  }
  return true;
}

// A parameter that was bound as a Python float.
INLINE double as_double(int64_t parameter) {
  double value;
  memcpy(&value, &parameter, sizeof value);
  return value;
}

INLINE Vector splat(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return (Vector)(Bits{} + bits);
}

// Fetches a cache line and takes it from any other core that has it, so that a store to it does not wait. GCC would
// need a flag for the instruction, which x86-64 CPUs either have or ignore.
INLINE void prefetch_to_write(const void* address) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" ::"r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// For the innermost loop of a product. Left to itself, GCC reorders an unrolled loop until it runs out of registers,
// and then loads operands again and again, which costs a quarter of the speed.
INLINE void multiply_add(Vector& sum, Vector a, Vector b) {
#if defined(__FMA__) && defined(__x86_64__) && !defined(MAGI_LANES)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

#if defined(__AVX512BW__) && defined(__AVX512VL__) && !defined(MAGI_LANES)
#define HAS_BYTE_MASKS
#endif

// The first `bytes` of a vector, which are fewer than all, and then zeros.
template <typename V> INLINE V load_part(const void* from, int64_t bytes) {
  V part{};
#ifdef HAS_BYTE_MASKS
  asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(part) : "m"(*(const char(*)[sizeof(V)])from), "Yk"((1ull << bytes) - 1));
#else
  memcpy(&part, from, bytes);
#endif
  return part;
}

// The first `lanes` elements, and then zeros. Nothing beyond those elements is read, and they need no alignment.
template <typename V> INLINE V load(const void* from, int64_t lanes = LANES) {
  if (__builtin_expect(lanes < LANES, 0)) return load_part<V>(from, lanes * (sizeof(V) / LANES));
  V whole;
  memcpy(&whole, from, sizeof(V));
  return whole;
}

template <typename V> INLINE void store(void* to, V value, int64_t lanes = LANES) {
  if (__builtin_expect(lanes >= LANES, 1)) {
    memcpy(to, &value, sizeof(V));
    return;
  }
  const int64_t bytes = lanes * (sizeof(V) / LANES);
#ifdef HAS_BYTE_MASKS
  asm("vmovdqu8 %1, %0%{%2%}" : "+m"(*(char(*)[sizeof(V)])to) : "v"(value), "Yk"((1ull << bytes) - 1));
#else
  const V part = value;  // so that `value` can stay in a register
  memcpy(to, &part, bytes);
#endif
}

// Lane I of the result is lane `Pick::lane(I)` of the two vectors laid end to end.
template <typename Pick, int... I> INLINE Vector shuffled(Vector a, Vector b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(I)...});
#endif
}

template <typename Pick> INLINE Vector shuffled(Vector a, Vector b) {
  return shuffled<Pick>(a, b, std::make_integer_sequence<int, LANES>());
}

// The element types of tensors. Arithmetic is in float32 for both.
struct Float32 {
  using Element = float;
  INLINE float widen(Element value) { return value; }
  INLINE Vector read(const Element* from, int64_t lanes = LANES) { return load<Vector>(from, lanes); }
  INLINE void write(Element* to, Vector value, int64_t lanes = LANES) { store(to, value, lanes); }
};

struct BFloat16 {
  using Element = uint16_t;
  INLINE float widen(Element value) {
    const uint32_t bits = uint32_t(value) << 16;
    float wide;
    memcpy(&wide, &bits, 4);
    return wide;
  }
  // Each element in the low half of a lane.
  INLINE Bits extended(const Element* from, int64_t lanes = LANES) {
    const Halves halves = load<Halves>(from, lanes);
#if defined(__AVX2__) && !defined(MAGI_LANES)
    Bits wide;  // GCC would widen each half of the vector by itself
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(halves));
    return wide;
#else
    return __builtin_convertvector(halves, Bits);
#endif
  }
  INLINE Vector read(const Element* from, int64_t lanes = LANES) { return (Vector)(extended(from, lanes) << 16); }
  // Rounds to the nearest, and ties to even, as torch does. The results are in the low halves of the lanes.
  INLINE Bits rounded(Vector value) {
    const Bits bits = (Bits)value;
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
  }
  INLINE void write(Element* to, Vector value, int64_t lanes = LANES) {
    store(to, __builtin_convertvector(rounded(value), Halves), lanes);
  }
};

// Floats of either type, where that is not worth a template instance.
struct Floats {
  void* data;
  bool is_bfloat16;

  ALWAYS_INLINE Vector read(int64_t at, int64_t lanes = LANES) const {
    return is_bfloat16 ? BFloat16::read((uint16_t*)data + at, lanes) : Float32::read((float*)data + at, lanes);
  }
  float operator[](int64_t at) const {
    return is_bfloat16 ? BFloat16::widen(((uint16_t*)data)[at]) : ((float*)data)[at];
  }
  const char* address(int64_t at) const { return (const char*)data + at * (is_bfloat16 ? 2 : 4); }
};

template <int HALF> struct Interleaved {  // within each group of four lanes
  static constexpr int lane(int i) { return i / 4 * 4 + HALF * 2 + i % 4 / 2 + i % 2 * LANES; }
};

template <int SIZE, int HALF> struct Exchanged {  // the even or the odd blocks of SIZE lanes, from each vector in turn
  static constexpr int lane(int i) { return (i & SIZE ? LANES + i - SIZE : i) + HALF * SIZE; }
};

// Transposes a matrix whose elements are blocks of four lanes. It is square if COUNT is LANES / 4. With more vectors,
// it is several such matrices, whose rows take turns.
template <int SIZE = 4, int COUNT> INLINE void transpose_blocks(Vector (&rows)[COUNT]) {
  if constexpr (SIZE < LANES) {
    constexpr int APART = SIZE * COUNT / LANES;
    UNROLLED for (int i = 0; i < COUNT; i++) {
      if (i & APART) continue;
      const Vector a = rows[i], b = rows[i + APART];
      rows[i] = shuffled<Exchanged<SIZE, 0>>(a, b);
      rows[i + APART] = shuffled<Exchanged<SIZE, 1>>(a, b);
    }
    transpose_blocks<2 * SIZE>(rows);
  }
}

// Transposes each 4 x 4 block and then moves the blocks, so that every shuffle is one instruction.
INLINE void transpose(Vector (&rows)[LANES]) {
  UNROLLED for (int round = 0; round < 2; round++) {
    UNROLLED for (int i = 0; i < LANES; i += 4) {
      const Vector a = rows[i], b = rows[i + 1], c = rows[i + 2], d = rows[i + 3];
      rows[i] = shuffled<Interleaved<0>>(a, c);
      rows[i + 1] = shuffled<Interleaved<1>>(a, c);
      rows[i + 2] = shuffled<Interleaved<0>>(b, d);
      rows[i + 3] = shuffled<Interleaved<1>>(b, d);
    }
  }
  transpose_blocks(rows);
}

template <int SIZE> struct Swapped {
  static constexpr int lane(int i) { return i ^ SIZE; }
};

template <int SIZE = LANES / 2> INLINE float sum_of_lanes(Vector x) {
  if constexpr (SIZE == 0) return x[0];
  else return sum_of_lanes<SIZE / 2>(x + shuffled<Swapped<SIZE>>(x, x));
}

constexpr float ROUNDER = 12582912.0f;  // adding 1.5 * 2^23 rounds a float, and leaves the integer in its low bits

INLINE Vector square_root(Vector x) {
#if defined(__AVX__) && !defined(MAGI_LANES)
  asm("vsqrtps %0, %0" : "+v"(x));
#else
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#endif
  return x;
}

// How many threads some work is worth. `share` is the least that pays for waking one, in the same unit.
INLINE int threads_for(int64_t work, int64_t share, int64_t most) { return larger(1, smaller(most, work / share)); }

}  // namespace
