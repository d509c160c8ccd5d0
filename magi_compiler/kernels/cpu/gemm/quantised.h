// What the kernels for quantised weights share: their operands, and the two kinds of arithmetic on bytes.
//
// A word is 32 bits of consecutive elements along k: one float, two 16-bit integers or four bytes. Both kinds of
// arithmetic multiply vectors of words lane by lane, so the same loops serve both.
#pragma once
#include "../common/abi.h"
#include "../common/simd.h"

// The instructions are named only where the vectors are the CPU's own. GCC finds none of them by itself.
#if !defined(MAGI_LANES) && (defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__)))
#define X86_BYTES
#if defined(__AVX512VNNI__)
#define DOT_OF_BYTES "vpdpbusd"
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
#define DOT_OF_BYTES "%{vex%} vpdpbusd"
#endif
#endif

namespace {

constexpr int MAX_BLOCK = 64;  // a task is a block of columns of the result, and has at most this many

// Floats of either type, where that is not worth a template instance.
struct Floats {
  void* data;
  bool is_bfloat16;

  inline __attribute__((always_inline)) Vector read(int64_t at, int64_t lanes = LANES) const {
    return is_bfloat16 ? BFloat16::read((uint16_t*)data + at, lanes) : Float32::read((float*)data + at, lanes);
  }
  float operator[](int64_t at) const {
    return is_bfloat16 ? BFloat16::widen(((uint16_t*)data)[at]) : ((float*)data)[at];
  }
  const char* address(int64_t at) const { return (const char*)data + at * (is_bfloat16 ? 2 : 4); }
};

struct Problem {
  int64_t m, n, k;
  Floats x, scales, bias, out;
  int64_t x_stride;
  const int8_t *data, *zeros;
  int64_t groups, group;  // how many a row of the weight has, and their length
  int64_t scale_stride;   // from one row's scales to the next one's, which is 0 if all share one
  int64_t packed_block;   // the columns in a block of ATen's int4 layout, or 0 if each weight has a byte
  int64_t largest;        // the largest integer to which x is rounded, or 0 if it stays as it is
};

// Some rows of x, ready to be multiplied.
struct Rows {
  int64_t first, count;
  float* words;
  int64_t stride;
  float* steps;        // of each row that was rounded
  uint32_t* excesses;  // what each of its sums is too large by
};

INLINE Vector to_floats(Ints values) { return __builtin_convertvector(values, Vector); }

template <typename Byte> INLINE Ints widened(const Byte* from) {
  Ints wide;
#ifdef X86_BYTES
  const auto& bytes = *(const Byte(*)[LANES])from;
  if constexpr (Byte(-1) < 0) asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(bytes));
  else asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(bytes));
#else
  typedef Byte Bytes __attribute__((vector_size(LANES)));
  typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
  wide = __builtin_convertvector(__builtin_convertvector(load<Bytes>(from), Shorts), Ints);
#endif
  return wide;
}

struct FloatArithmetic {
  static constexpr int PER_WORD = 1;
  INLINE Vector weights(const int8_t* from) { return to_floats(widened(from)); }
  INLINE Vector multiply_add(Vector sums, Vector weights, Vector x) { return sums + weights * x; }
};

#if defined(DOT_OF_BYTES) || defined(MAGI_LANES)
// VNNI multiplies unsigned bytes by signed ones. So 128 is added to each weight, and its share is taken off later.
struct IntegerArithmetic {
  using Element = int8_t;
  static constexpr int PER_WORD = 4, WEIGHT_OFFSET = 128;
  INLINE Vector weights(const int8_t* from) { return (Vector)(load<Bits>(from) ^ 0x80808080); }
  INLINE Vector multiply_add(Vector sums, Vector weights, Vector x) {
#ifdef DOT_OF_BYTES
    asm(DOT_OF_BYTES " %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
#else
    for (int shift = 0; shift < 32; shift += 8) {
      sums = (Vector)((Bits)sums + ((Bits)weights >> shift & 255) * (Bits)((Ints)((Bits)x << (24 - shift)) >> 24));
    }
#endif
    return sums;
  }
};
#else
// AVX2's product of bytes saturates at 16 bits, so bytes are widened, and pairs of products are summed in 32 bits.
struct IntegerArithmetic {
  using Element = int16_t;
  static constexpr int PER_WORD = 2, WEIGHT_OFFSET = 0;
  INLINE Vector weights(const int8_t* from) {
    Vector wide;
#ifdef X86_BYTES
    asm("vpmovsxbw %1, %0" : "=v"(wide) : "m"(*(const int8_t(*)[2 * LANES])from));
#else
    typedef int8_t Bytes __attribute__((vector_size(2 * LANES)));
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    wide = (Vector) __builtin_convertvector(load<Bytes>(from), Shorts);
#endif
    return wide;
  }
  INLINE Vector multiply_add(Vector sums, Vector weights, Vector x) {
#ifdef X86_BYTES
    Vector pairs;  // as one statement, or GCC would do all the products first and run out of registers
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(weights), "v"(x));
    return sums;
#else
    const Ints low = ((Ints)((Bits)weights << 16) >> 16) * ((Ints)((Bits)x << 16) >> 16);
    return (Vector)((Bits)sums + (Bits)low + (Bits)(((Ints)weights >> 16) * ((Ints)x >> 16)));
#endif
  }
};
#endif

template <typename Arithmetic> INLINE Vector added(Vector a, Vector b) {
  return Arithmetic::PER_WORD == 1 ? a + b : (Vector)((Bits)a + (Bits)b);
}

// The last weights of a row, and then zeros.
template <typename Arithmetic> NOT_INLINE Vector last_weights(const int8_t* from, int64_t count) {
  int8_t padded[LANES * Arithmetic::PER_WORD] = {};
  memcpy(padded, from, count);
  return Arithmetic::weights(padded);
}

// ATen packs int4 weights in blocks of columns, k by k. In a whole block, the low halves of the bytes are the first
// half of the columns. A last, narrower block has two neighbouring columns in each byte.
INLINE const uint8_t* packed_block_at(const Problem& p, int64_t column) {
  return (const uint8_t*)p.data + column * p.k / 2;
}

INLINE bool is_whole_block(const Problem& p, int64_t column) { return column + p.packed_block <= p.n; }

template <int FIRST, int SIZE> struct Alternate {  // every other lane of both vectors, within each block of SIZE lanes
  static constexpr int lane(int i) { return i / SIZE * SIZE + 2 * i % SIZE + FIRST + (i % SIZE >= SIZE / 2) * LANES; }
};

// Those of one group of LANES columns of int4 weights.
struct ScalesAndOffsets {
  Vector scales, offsets;

  INLINE ScalesAndOffsets read(const Problem& p, int64_t group, int64_t column) {
    const int64_t at = 2 * (group * p.n + column);
    if (p.scales.is_bfloat16) {
      const Bits pairs = load<Bits>(p.scales.address(at));
      return {(Vector)(pairs << 16), (Vector)(pairs & 0xffff0000)};
    }
    const Vector a = load<Vector>(p.scales.address(at)), b = load<Vector>(p.scales.address(at + LANES));
    if constexpr (LANES == 8) {  // AVX2 is slow to move single lanes between the halves of a vector
      const Vector first = shuffled<Exchanged<LANES / 2, 0>>(a, b), second = shuffled<Exchanged<LANES / 2, 1>>(a, b);
      return {shuffled<Alternate<0, 4>>(first, second), shuffled<Alternate<1, 4>>(first, second)};
    }
    return {shuffled<Alternate<0, LANES>>(a, b), shuffled<Alternate<1, LANES>>(a, b)};
  }
};

}  // namespace
